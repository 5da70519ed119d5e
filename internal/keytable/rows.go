package keytable

import (
	"encoding/csv"
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"
)

// trim also removes the invisible characters that come with pasted text and with joined files.
func trim(text string) string {
	return strings.TrimFunc(text, func(r rune) bool { return unicode.IsSpace(r) || r == '\u200B' || r == '\uFEFF' })
}

// checkText refuses a row whose key would look right in an editor and match no request.
func checkText(row string) error {
	switch {
	case !utf8.ValidString(row), strings.Contains(row, "\x00"):
		return errors.New("the row is not UTF-8 text; save the file as UTF-8")
	case strings.ContainsFunc(row, func(r rune) bool { return r != '\t' && unicode.IsControl(r) }):
		return errors.New("the row has a control character, such as a terminal's colour code; remove it")
	}
	return nil
}

// isSeparatorHint reports whether the row is a line such as "sep=;", which is written for Excel.
func isSeparatorHint(row string) bool {
	rest, found := strings.CutPrefix(strings.Trim(row, `"`), "sep=")
	return found && len(rest) <= 1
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

// split returns a row's key and value.
func split(row string, separator rune) (key, value string, err error) {
	if err := checkText(row); err != nil {
		return "", "", err
	}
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
		fields[i] = trim(fields[i])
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

var headingWords = strings.Fields(`key apikey api token id name account customer client user username tenant org organization email
	ip address host path value plan tier limit rate quota burst cost max requests per second minute hour day month daily monthly`)

// isColumnName reports whether text has only words such as those of "API key" or "monthly_limit".
// A looser test would take a row such as "alice,unlimited" for a heading.
func isColumnName(text string) bool {
	words := strings.FieldsFunc(strings.ToLower(text), func(r rune) bool { return strings.ContainsRune(" _-/", r) })
	return len(words) > 0 && !slices.ContainsFunc(words, func(word string) bool { return !slices.Contains(headingWords, word) })
}
