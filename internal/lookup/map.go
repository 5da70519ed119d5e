package lookup

import (
	"fmt"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/pattern"
)

// Map maps text to values. After Seal it is safe for concurrent use.
type Map struct {
	hostnames bool

	// The keys are in lower case.
	exact    map[string]int
	suffixes map[string]int // ".example.com" for *.example.com and .example.com
	prefixes map[string]int // "www." for www.*
	longest  int            // no key is longer, which bounds the work on a long source

	patterns      []*pattern.Pattern
	patternValues []int
	set           *pattern.Set
}

// NewMap returns an empty table. With hostnames, keys may be host wildcards.
func NewMap(hostnames bool) *Map {
	return &Map{hostnames: hostnames, exact: map[string]int{}, suffixes: map[string]int{}, prefixes: map[string]int{}}
}

// Add gives a key a value. A key that starts with ~ or ~* is a regex, whose
// pattern is returned. A leading backslash makes the rest plain text.
func (m *Map) Add(key string, value int) (*pattern.Pattern, error) {
	if expr, isRegex := strings.CutPrefix(key, "~"); isRegex {
		expr, ignoreCase := strings.CutPrefix(expr, "*")
		p, err := pattern.Compile(expr, ignoreCase)
		if err != nil {
			return nil, err
		}
		m.patterns, m.patternValues = append(m.patterns, p), append(m.patternValues, value)
		return p, nil
	}

	name := pattern.Lower(strings.TrimPrefix(key, `\`))
	m.longest = max(m.longest, len(name))
	stars := strings.Count(name, "*")
	var added bool
	switch {
	case !m.hostnames:
		added = addNew(m.exact, name, value)
	case stars > 1 || strings.Contains(name, ".."):
		return nil, invalidWildcard(key)
	case len(name) > 1 && name[0] == '.':
		added = addNew(m.exact, name[1:], value) && addNew(m.suffixes, name, value)
	case len(name) > 2 && strings.HasPrefix(name, "*."):
		added = addNew(m.suffixes, name[1:], value)
	case len(name) > 2 && strings.HasSuffix(name, ".*"):
		added = addNew(m.prefixes, name[:len(name)-1], value)
	case stars > 0:
		return nil, invalidWildcard(key)
	default:
		added = addNew(m.exact, name, value)
	}
	if !added {
		return nil, fmt.Errorf("conflicting parameter %q: an earlier key covers the same text, letter case aside; remove one", key)
	}
	return nil, nil
}

func invalidWildcard(key string) error {
	return fmt.Errorf("invalid hostname or wildcard %q; write *.example.com, .example.com, www.example.* or a ~regex", key)
}

func addNew(table map[string]int, key string, value int) bool {
	if _, taken := table[key]; taken {
		return false
	}
	table[key] = value
	return true
}

// Seal builds the index. Call it after the last Add and before Find.
func (m *Map) Seal() { m.set = pattern.NewSet(m.patterns) }

// HasRegexes reports whether any key is a regex.
func (m *Map) HasRegexes() bool { return len(m.patterns) > 0 }

// Subject returns the text that Find matches regexes against. With hostnames,
// that is source without a trailing dot.
func (m *Map) Subject(source string) string {
	if m.hostnames {
		return strings.TrimSuffix(source, ".")
	}
	return source
}

// Find returns the value for source, trying in nginx's order: the text itself
// in any case, the longest *.suffix, the longest prefix.*, the first regex.
// As in nginx, no regex matches an empty source. After an error, from a regex
// that took too long, the request must be refused.
func (m *Map) Find(source string, budget *pattern.Budget) (value int, ok bool, err error) {
	source = m.Subject(source)
	if value, ok = m.findText(source); ok || source == "" {
		return value, ok, nil
	}
	index, err := m.set.First(source, budget)
	if index < 0 {
		return 0, false, err
	}
	return m.patternValues[index], true, nil
}

// findInLowerCase is a function of its own so that only it pays for the buffer on the stack.
//
//go:noinline
func (m *Map) findInLowerCase(source string) (value int, ok bool) {
	var buffer [256]byte
	value, ok = m.exact[string(pattern.AppendLower(buffer[:0], source))]
	return value, ok
}

// findText tries all keys but the regexes.
func (m *Map) findText(source string) (value int, ok bool) {
	if len(source) <= m.longest {
		value, ok = m.exact[source]
		if !ok {
			value, ok = m.findInLowerCase(source)
		}
	}
	if !ok && m.hostnames {
		return m.findWildcard(source)
	}
	return value, ok
}

func (m *Map) findWildcard(source string) (value int, ok bool) {
	var buffer [256]byte
	reach := min(len(source), m.longest)
	if len(m.suffixes) > 0 {
		tail := pattern.AppendLower(buffer[:0], source[len(source)-reach:])
		for i, c := range tail {
			if c != '.' {
				continue
			}
			if value, ok = m.suffixes[string(tail[i:])]; ok {
				return value, true
			}
		}
	}
	if len(m.prefixes) > 0 {
		for head := pattern.AppendLower(buffer[:0], source[:reach]); len(head) > 0; head = head[:len(head)-1] {
			if head[len(head)-1] != '.' {
				continue
			}
			if value, ok = m.prefixes[string(head)]; ok {
				return value, true
			}
		}
	}
	return 0, false
}
