package addrlist

import (
	"errors"
	"fmt"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/follow"
)

// ErrEmpty means that a file holds nothing but white space, as after a failed
// download. A list that is empty on purpose holds a comment.
var ErrEmpty = errors.New("the file is empty; to mean an empty list, put a # comment in it")

// Bounds on a list, far above any real one.
const (
	maxIPv6Entries = 16_000_000 // they take 32 bytes each, however short their text
	maxRowLength   = 1 << 20    // of a table
	maxDepth       = 32         // of JSON
	maxFields      = 10_000     // a row's columns, or an object's plain members
)

// maxWarnings bounds the warnings of one file; one more counts the rest.
const maxWarnings = 10

// Options says what a list is read for.
type Options struct {
	// Verb is the line that loads the list: "allow" or "deny".
	Verb string
	Pick Pick
}

// Open reads a list file, ready to be followed.
func Open(path string, options Options) (*follow.File[Set], error) {
	return follow.Open(path, func(text follow.Text) (*Set, error) { return Parse(path, text, options) })
}

// listReader collects the entries of one list.
type listReader struct {
	Options
	name string
	set  setBuilder

	line     int
	jsonRead string // the JSON before the value being read; it stands in for line
	counted  int    // how much of jsonRead line has counted

	verb    string // of a file of nginx's statements
	isTable bool
	rows    columnHints

	names      map[string]meaning
	outer      []string // the names of the members around the value being read
	entryNames []string // members that are the entry, whatever else their object holds
	picked     termSet  // the terms that have chosen an entry

	warnings   []string
	unreported int // warnings beyond maxWarnings
}

// Parse reads a list, in the formats that docs/lists.md describes. Errors and warnings start
// with the name and the line.
func Parse(name string, text follow.Text, options Options) (*Set, error) {
	r := &listReader{Options: options, name: name, line: 1, names: map[string]meaning{}}
	var err error
	switch content := strings.TrimSpace(text.Content); {
	case content == "":
		return nil, fmt.Errorf("%s: %w", name, ErrEmpty)
	case content[0] == '[' || content[0] == '{':
		err = r.readJSON(text.Content)
	default:
		err = r.readLines(text.Content)
		if lastLine := strings.Count(text.Content, "\n") + 1; (err == nil || r.line == lastLine) && r.isUnfinished(text, err) {
			r.line, err = lastLine, unfinished(err)
		}
	}
	if err != nil {
		return nil, fmt.Errorf("%s:%d: %w", name, r.lineNumber(), err)
	}
	if r.verb != "" && r.Verb != "" && r.verb != r.Verb {
		return nil, fmt.Errorf("%s: the file has %s lines, which only \"%[2]s file=\" may load", name, r.verb)
	}
	if err := r.Pick.check(r.picked); err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	if r.unreported > 0 {
		r.warnings = append(r.warnings, fmt.Sprintf("%s: %d more warnings are not shown", name, r.unreported))
	}
	set := r.set.build()
	set.warnings = r.warnings
	return set, nil
}

func unfinished(fault error) error {
	if fault == nil {
		return follow.ErrUnfinished
	}
	return fmt.Errorf("%w; %w", fault, follow.ErrUnfinished)
}

// lineNumber returns the line being read.
func (r *listReader) lineNumber() int {
	if len(r.jsonRead) < r.counted {
		r.line, r.counted = 1, 0
	}
	r.line += strings.Count(r.jsonRead[r.counted:], "\n")
	r.counted = len(r.jsonRead)
	return r.line
}

// isUnfinished reports whether the text ends in a line that could be the start of another entry.
// fault is what reading that line gave.
func (r *listReader) isUnfinished(text follow.Text, fault error) bool {
	line := text.Content[strings.LastIndexByte(text.Content, '\n')+1:]
	content := withoutComment(line)
	switch {
	case content == "" || strings.Contains(line, "#") || content[0] == ';' && !r.isTable:
		return false
	case text.MayBeCut && (fault != nil || r.isTable || r.rows.hasLevels):
		return true // a column that is still to come may change the entry
	}
	last := line[strings.LastIndexAny(line, separators+`-"'`)+1:]
	_, hostBits, err := ParseRange(last)
	if err != nil {
		return false
	}
	// 192.0.2.0/24 can only be whole, but 192.0.2.0/2 and 192.0.2.1 may not be.
	mayBeLonger := isEntry(last+"0") || isAddr(last) && strings.Contains(last, ":")
	return mayBeLonger && (text.MayBeCut || hostBits)
}

func (r *listReader) warn(message func() string) {
	if len(r.warnings) == maxWarnings {
		r.unreported++
		return
	}
	r.warnings = append(r.warnings, fmt.Sprintf("%s:%d: %s", r.name, r.lineNumber(), message()))
}

// addEntry adds an address, a CIDR range or FIRST-LAST.
func (r *listReader) addEntry(text string) error {
	if first, last, isSpan := strings.Cut(text, "-"); isSpan {
		return r.addSpan(strings.TrimSpace(first), strings.TrimSpace(last))
	}
	prefix, hostBits, err := ParseRange(text)
	if err != nil {
		return err
	}
	if hostBits {
		r.warn(func() string { return HostBitsWarning(text, prefix) })
	}
	return r.set.add(prefix.Addr(), lastAddr(prefix))
}

func (r *listReader) addSpan(firstText, lastText string) error {
	first, firstOK := ParseAddr(firstText)
	last, lastOK := ParseAddr(lastText)
	switch {
	case !firstOK || !lastOK:
		return notARange(firstText + "-" + lastText)
	case first.BitLen() != last.BitLen():
		return fmt.Errorf("the range from %s to %s mixes IPv4 and IPv6; if they are two entries, give each its own line", first, last)
	case last.Less(first):
		return fmt.Errorf("the range from %s to %s runs backwards; if they are two entries, give each its own line", first, last)
	}
	return r.set.add(first, last)
}
