package addrlist

import (
	"cmp"
	"fmt"
	"net/netip"
	"strconv"
	"strings"
)

// readLines reads every format but JSON.
func (r *listReader) readLines(text string) error {
	if r.isLabelled(text) {
		return r.readLabelled(text)
	}
	if h, found := r.findHeader(text); found {
		return r.readTable(h)
	}
	return r.readRows(text)
}

// withoutComment returns a line without its comment and the blanks around it.
func withoutComment(line string) string {
	line, _, _ = strings.Cut(line, "#")
	// Files that were joined with cat have byte-order marks inside.
	if line = strings.TrimSpace(strings.TrimPrefix(line, "\uFEFF")); strings.HasPrefix(line, "//") {
		return ""
	}
	return line
}

// isBlank also holds for a spreadsheet's empty row.
func isBlank(line string) bool {
	return line == "" || !startsWithDigit(line) && strings.Trim(line, separators+`"`) == ""
}

// readRows reads lines that start with an entry, or nginx's statements.
func (r *listReader) readRows(text string) error {
	for ; text != ""; r.line++ {
		var line string
		line, text, _ = strings.Cut(text, "\n")
		line = withoutComment(line)
		if r.verb != "" { // here a semicolon ends a statement; it starts no comment
			line = strings.TrimLeft(line, "; \t")
		}
		var err error
		switch {
		case isBlank(line) || line[0] == ';':
		case r.verb != "" || startsWithVerb(line):
			text, err = r.readStatements(line, text)
		default:
			err = r.readRow(line)
		}
		if err != nil {
			return err
		}
	}
	if r.rows.shortNetwork != "" && r.rows.withLength == r.set.entries {
		r.line = r.rows.shortNetworkLine
		return fmt.Errorf("%s could be a network or an address with a score; write ADDRESS/LENGTH, or add a row of column names", quote(r.rows.shortNetwork))
	}
	return nil
}

// columnHints is what the columns after the entries have shown so far.
type columnHints struct {
	geoValue  string // of a line such as "192.0.2.0/24 1;"
	hasLevels bool
	// withLength counts the rows whose second column could be the prefix length of the first.
	withLength       int
	shortNetwork     string
	shortNetworkLine int
}

// readRow reads a line that starts with an entry. The other columns describe it.
func (r *listReader) readRow(line string) error {
	entry, rest := cutColumn(line)
	if rest == "" {
		return r.addEntry(entry)
	}
	separator, second, afterSecond := rest[0], "", ""
	if separator == ',' || separator == '-' {
		second, afterSecond = cutColumn(strings.TrimSpace(rest[1:]))
	}
	switch {
	case separator == ',' && afterSecond == "" && isAddr(entry) && isAddr(second):
		// Read as a range, "allow these two" would allow everything between them.
		return fmt.Errorf("%s could be two addresses or a range; give each its own line, or write %s-%s", quote(line), entry, second)
	case separator == '-' && (second == "" || startsLikeAddress(second)), separator == ',' && isAddr(entry) && isSpanEnd(second):
		entry, rest = entry+"-"+second, afterSecond
	case strings.HasSuffix(entry, "-"):
		second, rest = cutColumn(rest)
		entry += second
	case separator == '/':
		return notARange(line)
	case line[0] == '{' || line[0] == '[':
		return fmt.Errorf("%w; a list in JSON takes no comment or other text before it", notARange(line))
	default:
		entry, rest = joinSpelledOutNetwork(entry, rest)
	}
	if strings.Contains(entry, "-") && isEntry(entry) && r.hasPermittingLevel(line, entry, rest) {
		return nil
	}
	if err := r.addEntry(entry); err != nil {
		if other := findAddress(rest); other != "" && !isEntry(entry) && !brokenAddress.MatchString(entry) {
			return fmt.Errorf("%w; for %s to be read, put it first on its line or add a row of column names", err, quote(other))
		}
		return err
	}
	if err := checkDescription(rest); err != nil {
		return err
	}
	return r.noteColumns(line, entry, rest)
}

// joinSpelledOutNetwork takes a first address, a last one and a prefix length for one network, if they agree.
func joinSpelledOutNetwork(first, rest string) (entry, remainder string) {
	last, afterLast := cutColumn(rest)
	if !isAddr(last) {
		return first, rest
	}
	length, afterLength := cutColumn(afterLast)
	prefix, hostBits, err := ParseRange(first + "/" + length)
	if end, _ := ParseAddr(last); err != nil || hostBits || end != lastAddr(prefix) {
		return first, rest
	}
	return prefix.String(), afterLength
}

// hasPermittingLevel reports whether a range is followed by an ipfilter.dat level of 128 or more,
// which means that it is not filtered. The padding of that format tells a level from another number.
func (r *listReader) hasPermittingLevel(line, entry, rest string) bool {
	rest, isColumn := strings.CutPrefix(rest, ",")
	text, _ := cutColumn(strings.TrimSpace(rest))
	level, err := strconv.ParseUint(text, 10, 8)
	if !isColumn || err != nil {
		return false
	}
	padded := strings.Contains(line, " , ") || len(text) > 1 && text[0] == '0' || strings.Contains(entry, ".00")
	r.rows.hasLevels = r.rows.hasLevels || padded
	return r.rows.hasLevels && level >= 128
}

// noteColumns looks for signs that the columns after an entry change its meaning.
func (r *listReader) noteColumns(line, entry, rest string) error {
	second, afterSecond := cutColumn(strings.TrimLeft(rest, separators))
	if afterSecond == ";" && rest[0] != ';' && rest[0] != ',' {
		if r.rows.geoValue = cmp.Or(r.rows.geoValue, second); second != r.rows.geoValue {
			return fmt.Errorf("the entries have different values, %s and %s, as in a geo block; include the file in one",
				quote(r.rows.geoValue), quote(second))
		}
		return nil
	}
	if length, ok := parseLength(second); ok && length >= 8 && r.rows.withLength == r.set.entries-1 {
		addr, _ := ParseAddr(entry)
		if prefix := netip.PrefixFrom(addr, length); prefix.IsValid() && prefix == prefix.Masked() {
			r.rows.withLength++
			if length <= addr.BitLen()-2 && r.rows.shortNetwork == "" {
				r.rows.shortNetwork, r.rows.shortNetworkLine = line, r.line
			}
		}
	}
	columns, _, _ := strings.Cut(rest, ";")
	if rest != "" && rest[0] == ';' && !strings.HasPrefix(rest, "; ") {
		columns = rest
	}
	for column := range strings.FieldsFuncSeq(columns, func(c rune) bool { return c == ',' || c == '\t' || c == '|' || c == ';' }) {
		if verdict := verdictOfWord(strings.Trim(column, ` "'`)); verdict != 0 {
			return r.accept(entryContext{mark: mark{verdict: verdict, value: strings.TrimSpace(column)}})
		}
	}
	return nil
}

// checkDescription refuses an entry that would go unread after the first.
func checkDescription(rest string) error {
	columns, comment, _ := strings.Cut(rest, ";")
	extra := findAddress(columns)
	if first, _ := cutColumn(strings.TrimSpace(comment)); extra == "" {
		extra = findAddress(first)
	}
	if extra != "" {
		return fmt.Errorf("%s is a second address on the line; give it its own line, or put # before a comment", quote(extra))
	}
	return nil
}

// findAddress returns the first word of text that is an entry, or "".
func findAddress(text string) string {
	for text != "" {
		var word string
		word, text = cutColumn(strings.TrimLeft(text, separators+"-"))
		first, _, _ := strings.Cut(word, "-")
		if _, ok := parsePrefix(first); ok {
			return word
		}
	}
	return ""
}

const separators = " \t,;|"

// cutColumn returns the first column without quotes, and what follows it
// without leading blanks.
func cutColumn(line string) (column, rest string) {
	end := 0
	for end < len(line) && !isSeparator(line[end]) {
		end++
	}
	column = line[:end]
	if strings.HasPrefix(column, `"`) || strings.HasPrefix(column, "'") {
		column = strings.Trim(column, `"'`)
	}
	return column, strings.TrimSpace(line[end:])
}

func isSeparator(c byte) bool { return c == ' ' || c == '\t' || c == ',' || c == ';' || c == '|' }

func isAddr(text string) bool {
	_, ok := parseAddr(text)
	return ok
}

// isSpanEnd also holds for a mistyped IPv4 address, which must be reported
// rather than taken for a description.
func isSpanEnd(text string) bool {
	return isAddr(text) || strings.Count(text, ".") >= 3 && strings.Trim(text, "0123456789.") == ""
}

func startsLikeAddress(text string) bool { return startsWithDigit(text) || isAddr(text) }

func startsWithDigit(text string) bool { return text != "" && '0' <= text[0] && text[0] <= '9' }
