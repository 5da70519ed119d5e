// Package keytable reads the files of a map block: keys and values in two columns. Keys may be
// secrets, so no error repeats one.
package keytable

import (
	"fmt"
	"iter"
	"maps"
	"strings"

	"golang.org/x/text/unicode/norm"
)

// MaxRows is the most rows that a table may have.
const MaxRows = 5_000_000

// Table is one version of a file. It does not change.
type Table struct {
	name string
	rows map[string]int32 // the number of each key's value
	// values has each different value once, with the first line that gives it.
	values []value
	// firstLine is that of the first row, which may be a heading that was not recognised.
	firstLine int
}

type value struct {
	text string
	line int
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

// Check returns the first error that check has for a value, with its line.
func (t *Table) Check(check func(value string) error) error {
	for _, v := range t.values {
		if err := check(v.text); err != nil {
			return t.errorAt(v.line, err)
		}
	}
	return nil
}

func (t *Table) errorAt(line int, err error) error {
	if line == t.firstLine {
		err = fmt.Errorf("%w; if this row is a title or a heading, put # before it", err)
	}
	return fmt.Errorf("%s:%d: %w", t.name, line, err)
}

// Parse reads a table whose columns are set apart by commas, tabs, semicolons or spaces, whichever
// its first row has. Fields may be quoted as in CSV. A line that starts with # is a comment, and a
// first row of column names is left out. Accented letters are composed, as keyboards type them.
func Parse(name, text string) (*Table, error) {
	t, numbers := &Table{name: name, rows: map[string]int32{}}, map[string]int32{}
	var separator rune
	line := 0
	for row := range strings.Lines(norm.NFC.String(text)) {
		line++
		row = trim(row)
		if strings.Trim(row, ",;") == "" || row[0] == '#' || t.firstLine == 0 && isSeparatorHint(row) {
			continue
		}
		if t.firstLine == 0 {
			t.firstLine, separator = line, separatorOf(row)
		}
		key, text, err := split(row, separator)
		if err != nil {
			return nil, t.errorAt(line, err)
		}
		if line == t.firstLine && isColumnName(key) && isColumnName(text) {
			continue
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
			numbers[text], t.values = number, append(t.values, value{text, line})
		}
		t.rows[key] = number
	}
	return t, nil
}
