package addrlist

import (
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
)

// header is a table's row of column names.
type header struct {
	delimiter rune // ' ' stands for any run of blanks
	text      string
	names     []string
	line      int
	body      string // the text after it
}

// findHeader looks for a row of column names before the first address. A title may stand above it.
func (r *listReader) findHeader(text string) (h header, found bool) {
	const maxTitles = 5
	for number, titles := 1, 0; text != "" && titles <= maxTitles; number++ {
		var line string
		line, text, _ = strings.Cut(text, "\n")
		content := withoutComment(line)
		// A semicolon starts a comment, unless it ends an empty first column.
		if isBlank(content) || content[0] == ';' && (strings.Count(content, ";") == 1 || content[1] == ' ' || content[1] == ';') {
			continue
		}
		first, _ := cutColumn(content)
		if len(line) > maxRowLength || findAddress(content) != "" || startsWithVerb(content) || brokenAddress.MatchString(first) || strings.IndexAny(content, "<{[") == 0 {
			break
		}
		candidate := header{delimiter: delimiterOf(content), text: content, line: number, body: text}
		line, _, _ = strings.Cut(strings.TrimPrefix(line, "\uFEFF"), " #")
		candidate.names = candidate.rows(line).next()
		hasColumns := candidate.delimiter != ' '
		named := r.namesAnAddress(candidate.names) && (hasColumns || !strings.ContainsAny(content, ".:"))
		if named || titles == 0 && hasColumns && content[0] != ';' {
			h, found = candidate, true
		}
		titles++
	}
	return h, found
}

func (r *listReader) namesAnAddress(names []string) bool {
	var all meaning
	for _, name := range names {
		all |= r.meaningOfName(strings.TrimSpace(name))
	}
	return all&anAddress != 0 || all&rangeStart != 0 && all&rangeEnd != 0
}

// delimiterOf returns the commonest delimiter outside quotes.
func delimiterOf(line string) rune {
	var unquoted strings.Builder
	for i, part := range strings.Split(line, `"`) {
		if i%2 == 0 {
			unquoted.WriteString(part)
		}
	}
	delimiter, most := ' ', 0
	for _, candidate := range "\t;,|" {
		if count := strings.Count(unquoted.String(), string(candidate)); count > most {
			delimiter, most = candidate, count
		}
	}
	return delimiter
}

// rowReader splits a table's text into rows.
type rowReader struct {
	text   string // what is left of a table that is split at blanks
	csv    *csv.Reader
	budget io.LimitedReader // what csv may still read for one row
	// line is where the last row started.
	line    int
	tooLong bool
}

func (h header) rows(text string) *rowReader {
	if h.delimiter == ' ' {
		return &rowReader{text: text}
	}
	r := &rowReader{budget: io.LimitedReader{R: strings.NewReader(text)}}
	r.csv = csv.NewReader(&r.budget)
	r.csv.Comma, r.csv.Comment, r.csv.FieldsPerRecord = h.delimiter, '#', -1
	r.csv.LazyQuotes, r.csv.ReuseRecord, r.csv.TrimLeadingSpace = true, true, h.delimiter != '\t'
	return r
}

// next returns a row's cells, or nil at the end and at a row that is too long.
func (r *rowReader) next() []string {
	if r.csv == nil {
		line, rest, _ := strings.Cut(r.text, "\n")
		if r.tooLong = len(line) > maxRowLength; r.tooLong || r.text == "" {
			return nil
		}
		r.text = rest
		r.line++
		return append([]string{}, strings.Fields(strings.ReplaceAll(withoutComment(line), `"`, ""))...)
	}
	r.budget.N = maxRowLength
	cells, err := r.csv.Read() // with lazy quotes and any number of fields, the only error is the end
	if r.tooLong = r.budget.N == 0; r.tooLong || err != nil {
		return nil
	}
	r.line, _ = r.csv.FieldPos(0)
	return cells
}

// readTable reads the rows under a header.
func (r *listReader) readTable(h header) error {
	for i, name := range h.names {
		h.names[i] = strings.TrimSpace(name)
	}
	rows := h.rows(h.body)
	cells := rows.next()
	for cells != nil && isBlankRow(cells) {
		cells = rows.next()
	}
	if cells == nil && !rows.tooLong { // more likely a server's error message than a header
		r.line = h.line
		return fmt.Errorf("%w, and no rows follow it; to mean an empty list, put # before it", notARange(h.text))
	}
	if h.delimiter == ' ' && (len(h.names) == 1 || len(cells) != len(h.names)) && len(r.Pick.terms) == 0 {
		r.line = h.line + 1
		return r.readRows(h.body) // one column, whose name may have several words
	}
	r.isTable = true
	var fields []field
	for ; cells != nil; cells = rows.next() {
		r.line = h.line + rows.line
		if isBlankRow(cells) || slices.EqualFunc(cells, h.names, func(cell, name string) bool { return withoutComment(cell) == name }) {
			continue // files that were joined repeat the header
		}
		if len(cells) > maxFields {
			return fmt.Errorf("a row has more than %d columns", maxFields)
		}
		fields = fields[:0]
		for i, cell := range cells {
			if i == len(h.names) {
				h.names = append(h.names, fmt.Sprint("column ", i+1))
			}
			if _, later, spans := strings.Cut(cell, "\n"); spans && findAddress(strings.ReplaceAll(later, "\n", " ")) != "" {
				return errors.New("a quoted cell runs on into a line with an address; close the quote")
			}
			cell, _, _ = strings.Cut(strings.TrimPrefix(cell, "\uFEFF"), "#")
			fields = append(fields, r.field(h.names[i], strings.Trim(strings.TrimSpace(cell), "'")))
		}
		if err := r.addRow(fields); err != nil {
			return err
		}
	}
	if rows.tooLong {
		r.line = h.line + rows.line + 1
		return fmt.Errorf("a row is longer than %d MiB; is a quote left open?", maxRowLength>>20)
	}
	return nil
}

func isBlankRow(cells []string) bool {
	if len(cells) > 0 && cells[0] != "" && (withoutComment(cells[0]) == "" && strings.TrimSpace(cells[0]) != "" || cells[0][0] == ';') {
		return true // a comment
	}
	return !slices.ContainsFunc(cells, func(cell string) bool { return strings.TrimSpace(cell) != "" })
}

// addRow adds a table's row, which must have an entry unless pick= leaves it out.
func (r *listReader) addRow(fields []field) error {
	var s entryContext
	hasAddressColumn, inAddressColumn := false, false
	for _, f := range fields {
		s = r.with(s, f)
		if f.meaning&(anAddress|rangeStart) != 0 && f.meaning&versionNumber == 0 {
			inAddressColumn = inAddressColumn || isEntry(f.value)
			hasAddressColumn = hasAddressColumn || f.meaning&anAddress != 0 && (f.value == "" || brokenAddress.MatchString(f.value))
		}
	}
	kept, added, err := r.addRecord(fields, s)
	if err != nil || !kept {
		return err
	}
	// An address in another column must not stand in for one that is missing.
	if !added || hasAddressColumn && !inAddressColumn && r.Pick.names == 0 {
		i := max(slices.IndexFunc(fields, func(f field) bool { return f.meaning&(anAddress|rangeStart) != 0 }), 0)
		return fmt.Errorf("%w, in the column %s", notARange(fields[i].value), quote(fields[i].name))
	}
	return nil
}
