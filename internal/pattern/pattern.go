// Package pattern matches regular expressions as nginx's PCRE does.
//
// An expression is translated to Go's syntax and runs on Go's regexp, in time
// proportional to the text. Only what Go cannot express, such as lookaround
// and back references, runs on a backtracking engine under a time limit.
package pattern

import (
	"errors"
	"fmt"
	"regexp"
	"regexp/syntax"
	"strings"
	"sync"
	"time"
	"unsafe"

	"github.com/dlclark/regexp2/v2"
)

// ErrTimeout means that a match used up its time or memory. The answer is
// unknown, so the request must be refused.
var ErrTimeout = errors.New("regular expression took too long to match")

// timeLimit bounds one match on the backtracking engine.
const timeLimit = 100 * time.Millisecond

// Pattern is a compiled expression. It is safe for concurrent use.
type Pattern struct {
	expr  string
	names []string
	utf8  bool // the expression began with (*UTF8) and matches characters, not bytes

	// Every match contains one of these. It is nil if none are known.
	literals []literal

	// The engines are built on first use: most patterns of a long list never
	// get past a Set's index. linear is nil if Go rejects the expression.
	linear       func() *regexp.Regexp
	backtracking func() (*regexp2.Regexp, error)

	// PCRE's $ also matches before a final newline, and Go's does not. If this is
	// set, text that ends in a newline needs the backtracking engine.
	hasLineAnchor bool
}

// Compile reads a PCRE expression; ignoreCase is nginx's ~*.
func Compile(expr string, ignoreCase bool) (*Pattern, error) {
	t, err := translate(expr, ignoreCase, forLinear)
	if err != nil {
		return nil, fmt.Errorf("invalid regular expression %#q: %w", expr, err)
	}
	p := &Pattern{expr: expr, names: t.names, utf8: t.utf8, hasLineAnchor: t.hasLineAnchor}
	p.backtracking = sync.OnceValues(func() (*regexp2.Regexp, error) {
		return compileBacktracking(expr, ignoreCase)
	})

	source := string(t.out)
	tree, err := syntax.Parse(source, syntax.Perl)
	if err != nil {
		if _, err := p.backtracking(); err != nil {
			return nil, fmt.Errorf("invalid regular expression %#q: %w", expr, err)
		}
		tree = parseWithoutLookaround(expr, ignoreCase)
	} else {
		// Parsing is the only step of regexp.Compile that can fail.
		p.linear = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(source) })
	}
	if tree != nil && !p.utf8 {
		p.literals = requiredLiterals(tree)
	}
	return p, nil
}

// parseWithoutLookaround lets a Set skip a common expression such as /\.(?!well-known)
// for most texts. It returns nil if the expression has more that Go cannot parse.
func parseWithoutLookaround(expr string, ignoreCase bool) *syntax.Regexp {
	t, err := translate(expr, ignoreCase, forLiterals)
	if err != nil {
		return nil
	}
	tree, _ := syntax.Parse(string(t.out), syntax.Perl)
	return tree
}

func compileBacktracking(expr string, ignoreCase bool) (*regexp2.Regexp, error) {
	t, err := translate(expr, ignoreCase, forBacktracking)
	if err != nil {
		return nil, err
	}
	re, err := regexp2.Compile(string(t.out), regexp2.RE2)
	if err != nil {
		// The message ends by quoting the translation, which the user never wrote.
		cause, _, _ := strings.Cut(strings.TrimPrefix(err.Error(), "error parsing regexp: "), " in `")
		return nil, errors.New(cause)
	}
	re.MatchTimeout = timeLimit
	return re, nil
}

// String returns the expression as it was written.
func (p *Pattern) String() string { return p.expr }

// Names returns the name of each group by its number, "" for the whole match
// and for unnamed groups. The caller must not change the slice.
func (p *Pattern) Names() []string { return p.names }

// encodingBuffers let Match encode text without allocating.
var encodingBuffers = sync.Pool{New: func() any { return new([3 * 1024]byte) }}

// Match reports whether s contains a match.
func (p *Pattern) Match(s string) (bool, error) {
	if p.utf8 || isASCII(s) {
		return p.match(s)
	}
	buffer := encodingBuffers.Get().(*[3 * 1024]byte)
	defer encodingBuffers.Put(buffer)
	encoded := appendEncoded(buffer[:0], s)
	return p.match(unsafe.String(&encoded[0], len(encoded))) // match keeps no part of the text
}

func (p *Pattern) match(s string) (bool, error) {
	if p.runsLinear(s) {
		return p.linear().MatchString(s), nil
	}
	re, err := p.backtracking()
	if err != nil {
		return false, err
	}
	matched, err := re.MatchString(s)
	if err != nil {
		return false, ErrTimeout
	}
	return matched, nil
}

// Groups returns the first match in s and its groups by number, or nil.
func (p *Pattern) Groups(s string) ([]string, error) {
	if p.utf8 || isASCII(s) {
		return p.groups(s)
	}
	groups, err := p.groups(string(appendEncoded(nil, s)))
	for i, group := range groups {
		groups[i] = decodeBytes(group)
	}
	return groups, err
}

func (p *Pattern) groups(s string) ([]string, error) {
	if p.runsLinear(s) {
		return p.linear().FindStringSubmatch(s), nil
	}
	re, err := p.backtracking()
	if err != nil {
		return nil, err
	}
	match, err := re.FindStringMatch(s)
	if err != nil {
		return nil, ErrTimeout
	}
	if match == nil {
		return nil, nil
	}
	groups := make([]string, len(p.names))
	for i := range groups {
		if group := match.GroupByNumber(i); group != nil {
			groups[i] = group.String()
		}
	}
	return groups, nil
}

func (p *Pattern) runsLinear(s string) bool {
	return p.linear != nil && (!p.hasLineAnchor || !strings.HasSuffix(s, "\n"))
}
