package variables

import (
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/caddylimits/caddy-limits/internal/suggest"
)

// appender appends a value for the request.
type appender func(dst []byte, r *Request) []byte

// part is a variable or a run of plain text.
type part struct {
	Uses
	append appender
	// sentByClient is set for a header, cookie or argument, which the client can leave out.
	sentByClient bool
}

// Template is compiled text. It is safe for concurrent use.
type Template struct {
	Uses
	// sentByClient is set if that is true of all its parts.
	sentByClient bool
	parts        []appender
	text         string // the value, if there are no parts
}

// Append appends the text's value for the request.
func (t *Template) Append(dst []byte, r *Request) []byte {
	dst = append(dst, t.text...)
	for _, part := range t.parts {
		dst = part(dst, r)
	}
	return dst
}

// Value returns the text's value. It is valid until the request's next evaluation.
func (t *Template) Value(r *Request) []byte {
	if r.buffer == nil {
		r.buffer = make([]byte, 0, 512) // maps use the unused capacity for their sources
	}
	r.buffer = t.Append(r.buffer[:0], r)
	return r.buffer
}

// Text returns the text's value for a placeholder. Another handler may have changed the client
// address since the last evaluation, and Caddy's map may ask in the middle of one.
func (t *Template) Text(r *Request) string {
	r.client = netip.Addr{}
	text, _ := r.appendSource(make([]byte, 0, 64), t)
	return View(text)
}

// View reads bytes as a string, which must not be kept once they change.
func View(b []byte) string { return unsafe.String(unsafe.SliceData(b), len(b)) }

// Set is the variables that a config can use. Compiling is not safe for concurrent use.
type Set struct {
	// ServerName returns the value of $server_name.
	ServerName func(*http.Request) string
	// Now returns the time for $msec and the like.
	Now func() time.Time

	// Unrecorded is set in a replay. It reports a header that the log does not record, and so that a
	// request may have had. A key is not taken to be missing for want of such a header.
	Unrecorded func(header string) bool

	// Headers are the request headers that compiled text reads.
	Headers map[string]bool

	defined map[string]*definition
	maps    []*mapTable

	named      sync.Map // the *Template of each name that Named was asked for
	namedCount atomic.Int64
}

// Compile compiles text with variables and placeholders.
func (s *Set) Compile(text string) (*Template, error) { return s.compile(text, nil) }

// compile takes the names of the regex groups that the text may use, by their numbers.
func (s *Set) compile(text string, groups []string) (*Template, error) {
	text = ExpandShorthands(text)
	t := &Template{sentByClient: true}
	plainFrom := 0
	endPlain := func(end int) {
		if plain := text[plainFrom:end]; plain != "" {
			t.sentByClient = false
			t.parts = append(t.parts, func(dst []byte, _ *Request) []byte { return append(dst, plain...) })
		}
	}
	for i := 0; i < len(text); {
		found, length, err := s.partAt(text[i:], groups)
		if err != nil {
			return nil, err
		}
		if length == 0 {
			i++
			continue
		}
		for _, input := range found.Inputs {
			if input.Kind == HeaderInput {
				s.Headers[input.Name] = true
			}
		}
		endPlain(i)
		t.parts, t.sentByClient = append(t.parts, found.append), t.sentByClient && found.sentByClient
		t.Add(found.Uses)
		i += length
		plainFrom = i
	}
	if t.parts == nil {
		t.text, t.sentByClient = text, false
	} else {
		endPlain(len(text))
	}
	return t, nil
}

// partAt compiles the variable or placeholder that text starts with; length 0 means none.
func (s *Set) partAt(text string, groups []string) (found part, length int, err error) {
	if text[0] == '{' {
		name := placeholderPattern.FindString(text)
		if name != "" {
			found, err = s.placeholder(name[1 : len(name)-1])
		}
		return found, len(name), err
	}
	if text[0] != '$' {
		return found, 0, nil
	}
	if len(text) > 1 && '1' <= text[1] && text[1] <= '9' {
		if groups == nil {
			return found, 0, fmt.Errorf("%s is a regex's group, which only that map entry's own value can use", text[:2])
		}
		return group(int(text[1] - '0')), 2, nil
	}
	rest, braced := strings.CutPrefix(text[1:], "{")
	name := rest[:len(rest)-len(strings.TrimLeftFunc(rest, isNameRune))]
	if braced && mayHaveHyphens(name) {
		name = rest[:len(rest)-len(strings.TrimLeftFunc(rest, isFieldRune))]
	}
	length = 1 + len(name)
	if braced {
		length += 2
		if !strings.HasPrefix(rest[len(name):], "}") {
			return found, 0, fmt.Errorf(`%q: a variable in braces lacks its "}"`, text)
		}
	}
	if name == "" {
		return found, 0, errors.New(`a "$" needs a variable's name after it`)
	}
	if number := groupNumber(groups, name); number >= 0 {
		return group(number), length, nil
	}
	found, err = s.variable(strings.ToLower(name))
	return found, length, err
}

func isNameRune(r rune) bool {
	return r == '_' || ('0' <= r && r <= '9') || ('a' <= r && r <= 'z') || ('A' <= r && r <= 'Z')
}

func (s *Set) variable(name string) (part, error) {
	if d := s.defined[name]; d != nil {
		return d.resolve(name)
	}
	if found, ok := s.builtin(name); ok {
		return found, nil
	}
	known := slices.AppendSeq(Names(), maps.Keys(s.defined))
	if closest := suggest.Closest(name, known); closest != "" {
		return part{}, fmt.Errorf("unknown variable $%s; did you mean $%s?", name, closest)
	}
	return part{}, fmt.Errorf("unknown variable $%s; define it with a geo or map, or use a Caddy placeholder", name)
}

// Builtin reports whether the name, given without "$", is one of the nginx variables that we support.
func Builtin(name string) bool {
	_, ok := new(Set).builtin(strings.ToLower(name))
	return ok
}

// Named returns the variable of that name, or nil. Unlike Compile, it may be called while serving.
func (s *Set) Named(name string) *Template {
	if known, ok := s.named.Load(name); ok {
		return known.(*Template)
	}
	lower := strings.ToLower(name)
	found, ok := s.builtin(lower)
	if d := s.defined[lower]; d != nil {
		found, ok = *d.compiled, true
	}
	if !ok {
		return nil
	}
	t := &Template{Uses: found.Uses, parts: []appender{found.append}}
	const mostNames = 1000 // a template file may make up names from a client's text
	if s.namedCount.Add(1) <= mostNames {
		s.named.Store(strings.Clone(name), t)
	}
	return t
}
