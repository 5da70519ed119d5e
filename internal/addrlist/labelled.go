package addrlist

import (
	"errors"
	"fmt"
	"strings"
)

// isLabelled reports whether text is lines of a name and a value, of which some name an address.
func (r *listReader) isLabelled(text string) bool {
	const maxLines = 50
	lines := 0
	for line := range strings.Lines(text) {
		if line = withoutComment(line); isBlank(line) || line[0] == ';' {
			continue
		}
		label, rest := cutColumn(line)
		value, _ := cutColumn(rest)
		lines++
		if lines > maxLines || !isLabel(label) || value == "" {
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
		s := entryContext{met: r.Pick.byName(nil, label)}
		if !r.Pick.keeps(s.met) || label != addressLabel && findAddress(rest) == "" {
			continue
		}
		// "route" and "route6" are one label.
		if s.met == 0 && addressLabel != "" && strings.TrimRight(label, "46") != strings.TrimRight(addressLabel, "46") {
			return fmt.Errorf("%s and %s both label an address; choose with pick=NAME", quote(addressLabel), quote(label))
		}
		addressLabel = label
		if s.met == 0 {
			s.mark = mark{verdict: r.meaningOfName(label) & verdicts, name: label}
		}
		if err := errors.Join(r.accept(s), r.readRow(rest)); err != nil {
			return err
		}
	}
	return nil
}
