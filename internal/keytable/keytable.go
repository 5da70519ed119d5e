// Package keytable reads the files of a map block: keys and values in two columns. Keys may be
// secrets, so no error repeats one.
package keytable

import (
	"cmp"
	"encoding/csv"
	"errors"
	"fmt"
	"iter"
	"maps"
	"slices"
	"strings"
	"unicode"
)

// MaxRows is the most rows that a table may have.
const MaxRows = 5_000_000

// Table is one version of a file. It does not change.
type Table struct {
	name string
	rows map[string]int32 // the number of each key's value
	// values has each different value once, with the first line that gives it.
	values []value
}

type value struct {
	text string
	line int
	// uses counts the rows that have it.
	uses int
}

// Find returns the value of a key, which must be in the same letter case.
func (t *Table) Find(key string) (string, bool) {
	number, found := t.rows[key]
	if !found {
		return "", false
	}
	return t.values[number].text, true
}

// Keys yields the keys, in no order.
func (t *Table) Keys() iter.Seq[string] { return maps.Keys(t.rows) }

// Len returns the number of keys.
func (t *Table) Len() int { return len(t.rows) }

// Check returns the first error that check has for a value, with its line. It passes over a first
// row that can only be a heading.
func (t *Table) Check(check func(value string) error) error {
	for i, v := range t.values {
		if heading := i == 0 && v.uses == 1 && !strings.ContainsAny(v.text, "0123456789"); heading {
			continue
		}
		if err := check(v.text); err != nil {
			return fmt.Errorf("%s:%d: %w", t.name, v.line, err)
		}
	}
	return nil
}

// Parse reads a table whose columns are set apart by commas, tabs, semicolons or spaces, whichever
// its first row has. Fields may be quoted as in CSV. A line that starts with # is a comment.
func Parse(name, text string) (*Table, error) {
	t, numbers := &Table{name: name, rows: map[string]int32{}}, map[string]int32{}
	var separator rune
	line := 0
	for row := range strings.Lines(text) {
		line++
		row = strings.TrimSpace(row)
		if strings.Trim(row, ",;") == "" || row[0] == '#' {
			continue
		}
		separator = cmp.Or(separator, separatorOf(row))
		key, text, err := split(row, separator)
		if err != nil {
			return nil, fmt.Errorf("%s:%d: %w", name, line, err)
		}
		if earlier, given := t.Find(key); given && earlier != text {
			return nil, fmt.Errorf("%s:%d: an earlier row gives this key another value; remove one", name, line)
		}
		if len(t.rows) == MaxRows {
			return nil, fmt.Errorf("%s: more than %d rows", name, MaxRows)
		}
		number, known := numbers[text]
		if !known {
			number = int32(len(t.values))
			numbers[text], t.values = number, append(t.values, value{text: text, line: line})
		}
		t.rows[key] = number
		t.values[number].uses++
	}
	return t, nil
}

// separatorOf returns the separator of a table that starts with the row.
func separatorOf(row string) rune {
	if strings.HasPrefix(row, `"`) { // what a quoted key holds is no separator
		_, row, _ = strings.Cut(row[1:], `"`)
	}
	row, _, _ = strings.Cut(row, `"`)
	for _, separator := range "\t;," {
		if strings.ContainsRune(row, separator) {
			return separator
		}
	}
	return ' '
}

func split(row string, separator rune) (key, value string, err error) {
	var fields []string
	switch blank := unicode.IsSpace(separator); {
	case strings.Contains(row, `"`):
		reader := csv.NewReader(strings.NewReader(row))
		reader.Comma, reader.TrimLeadingSpace = separator, true
		if fields, err = reader.Read(); err != nil {
			return "", "", errors.New("a quote is not closed, or stands inside a field; quote a whole field, and double any quote in it")
		}
	case blank && !strings.Contains(row, "\t"):
		fields = strings.Fields(row)
	default:
		fields = strings.FieldsFunc(row, func(r rune) bool { return r == separator || blank && r == '\t' })
	}
	for i := range fields {
		fields[i] = strings.TrimSpace(fields[i])
	}
	fields = slices.DeleteFunc(fields, func(field string) bool { return field == "" })
	switch {
	case len(fields) != 2 || strings.HasPrefix(row, string(separator)):
		return "", "", fmt.Errorf("a row is a key and a value, with %q between them as in the first row, but this one has text in %d of its columns", separator, len(fields))
	case strings.HasSuffix(fields[1], ";"), strings.Contains(fields[1], " #"):
		return "", "", errors.New(`a value ends at the end of its line; remove the ";" or the comment after it`)
	}
	return fields[0], fields[1], nil
}
