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
	const mostTitles = 5
	for number, titles := 1, 0; text != "" && titles <= mostTitles; number++ {
		var line string
		line, text, _ = strings.Cut(text, "\n")
		content := withoutComment(line)
		// A semicolon starts a comment, unless it ends an empty first column.
		if isBlank(content) || content[0] == ';' && (strings.Count(content, ";") == 1 || content[1] == ' ' || content[1] == ';') {
			continue
		}
		if first, _ := cutColumn(content); findAddress(content) != "" || startsWithVerb(content) || brokenAddress.MatchString(first) || content[0] == '<' {
			break
		}
		candidate := header{delimiter: delimiterOf(content), text: content, line: number, body: text}
		line, _, _ = strings.Cut(strings.TrimPrefix(line, "\uFEFF"), " #")
		candidate.names, _ = candidate.reader(line)()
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

// reader returns a function that gives the cells of each row of text and the row's line, and
// nil at the end.
func (h header) reader(text string) func() (cells []string, line int) {
	if h.delimiter == ' ' {
		number := 0
		return func() ([]string, int) {
			if text == "" {
				return nil, number
			}
			var line string
			line, text, _ = strings.Cut(text, "\n")
			number++
			return append([]string{}, strings.Fields(strings.ReplaceAll(withoutComment(line), `"`, ""))...), number
		}
	}
	rows := csv.NewReader(strings.NewReader(text))
	rows.Comma, rows.Comment, rows.FieldsPerRecord = h.delimiter, '#', -1
	rows.LazyQuotes, rows.ReuseRecord, rows.TrimLeadingSpace = true, true, h.delimiter != '\t'
	return func() ([]string, int) {
		// With lazy quotes and any number of fields, nothing else is an error.
		cells, err := rows.Read()
		if errors.Is(err, io.EOF) {
			return nil, 0
		}
		line, _ := rows.FieldPos(0)
		return cells, line
	}
}

// readTable reads the rows under a header.
func (r *listReader) readTable(h header) error {
	for i, name := range h.names {
		h.names[i] = strings.TrimSpace(name)
	}
	next := h.reader(h.body)
	cells, line := next()
	for cells != nil && isBlankRow(cells) {
		cells, line = next()
	}
	if cells == nil { // more likely a server's error message than a header
		r.line = h.line
		return notARange(h.text)
	}
	if h.delimiter == ' ' && (len(h.names) == 1 || len(cells) != len(h.names)) && len(r.Pick.terms) == 0 {
		r.line = h.line + 1
		return r.readRows(h.body) // one column, whose name may have several words
	}
	r.isTable = true
	var fields []field
	for ; cells != nil; cells, line = next() {
		r.line = h.line + line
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
	var s surroundings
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

// isLabelled reports whether text is lines of a name and a value, of which some name an address.
func (r *listReader) isLabelled(text string) bool {
	const mostLines = 50
	lines := 0
	for line := range strings.Lines(text) {
		if line = withoutComment(line); isBlank(line) || line[0] == ';' {
			continue
		}
		label, rest := cutColumn(line)
		value, _ := cutColumn(rest)
		if lines++; lines > mostLines || !isLabel(label) || value == "" {
			return false
		}
		if isEntry(value) {
			return r.meaningOfName(label)&anAddress != 0
		}
	}
	return false
}

func isLabel(word string) bool {
	word = strings.TrimSuffix(word, ":")
	return word != "" && !startsWithDigit(word) && !strings.ContainsAny(word, ".:/<")
}

// readLabelled reads lines such as "ExitAddress 192.0.2.1", and passes over those with other labels.
func (r *listReader) readLabelled(text string) error {
	var addressLabel string
	for r.line = 1; text != ""; r.line++ {
		var line string
		line, text, _ = strings.Cut(text, "\n")
		if line = withoutComment(line); isBlank(line) || line[0] == ';' {
			continue
		}
		label, rest := cutColumn(line)
		if !isLabel(label) {
			return fmt.Errorf("%s has no label, unlike the lines above it", quote(line))
		}
		label = strings.TrimSuffix(label, ":")
		s := surroundings{met: r.Pick.byName(nil, label)}
		if !r.Pick.keeps(s.met) || label != addressLabel && findAddress(rest) == "" {
			continue
		}
		// "route" and "route6" are one label.
		if s.met == 0 && addressLabel != "" && strings.TrimRight(label, "46") != strings.TrimRight(addressLabel, "46") {
			return fmt.Errorf("%s and %s both label an address; choose with pick=NAME", quote(addressLabel), quote(label))
		}
		if addressLabel = label; s.met == 0 {
			s.mark = mark{verdict: r.meaningOfName(label) & verdicts, name: label}
		}
		if err := errors.Join(r.accept(s), r.readRow(rest)); err != nil {
			return err
		}
	}
	return nil
}
