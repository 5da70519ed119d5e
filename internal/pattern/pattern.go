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

	"github.com/dlclark/regexp2/v2"
)

// Pattern is a compiled expression. It is safe for concurrent use.
type Pattern struct {
	expr  string
	names []string
	utf8  bool // the expression began with (*UTF8) and matches characters, not bytes

	// Every match contains one of these. It is nil if none are known.
	literals []literal
	// reach is how many of a text's last bytes can hold a match.
	reach int

	// The engines are built on first use: most patterns of a long list never
	// get past a Set's index. linear is nil if Go rejects the expression.
	linear       func() *regexp.Regexp
	backtracking func() (*regexp2.Regexp, error)

	// size is about how many states the linear engine has. Its time is at most
	// proportional to that times the length of the text.
	size int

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
	p := &Pattern{expr: expr, names: t.names, utf8: t.utf8, hasLineAnchor: t.hasLineAnchor, reach: unbounded}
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
		p.size, p.reach = countStates(tree), reachFromEnd(tree)
	}
	if tree != nil && !p.utf8 {
		p.literals = requiredLiterals(tree)
	}
	return p, nil
}

func countStates(re *syntax.Regexp) int {
	states := 1
	if re.Op == syntax.OpLiteral {
		states = len(re.Rune)
	}
	for _, sub := range re.Sub {
		states += countStates(sub)
	}
	return states * max(re.Min, re.Max, 1)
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
	return re, nil
}

// String returns the expression as it was written.
func (p *Pattern) String() string { return p.expr }

// Names returns the name of each group by its number, "" for the whole match
// and for unnamed groups. The caller must not change the slice.
func (p *Pattern) Names() []string { return p.names }
