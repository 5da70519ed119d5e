// Package location chooses the location block that a request's path selects,
// by nginx's rules and as Caddy's router would read the same path.
package location

import (
	"errors"
	"fmt"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/pattern"
)

// Spec is one location block as written.
type Spec[T any] struct {
	Modifier string // "", "=", "^~", "~" or "~*"
	Pattern  string
	Value    T
	Nested   []Spec[T]
}

// SpecError is a fault in the location that has Value.
type SpecError[T any] struct {
	Value T
	Err   error
}

func (e *SpecError[T]) Error() string { return e.Err.Error() }

func (e *SpecError[T]) Unwrap() error { return e.Err }

// Tree holds the locations of one block, each with the tree of those nested in
// it. It is safe for concurrent use.
type Tree[T any] struct {
	asWritten  nameTable[T] // the exact and prefix locations
	lowerCased nameTable[T] // the same, for Caddy's reading
	regexes    []*node[T]
	patterns   *pattern.Set // of regexes; nil if there are none
	// hasCapitals is set if lower case may change an exact or prefix location, here or further in.
	hasCapitals bool
	hasRegexes  bool // here or further in
}

type node[T any] struct {
	modifier string
	pattern  string
	value    T
	nested   *Tree[T] // nil if there are none
}

// New builds the tree of a server's locations. It refuses what nginx refuses,
// with a *SpecError[T].
func New[T any](specs []Spec[T]) (*Tree[T], error) {
	return build(specs, nil)
}

func build[T any](specs []Spec[T], parent *Spec[T]) (*Tree[T], error) {
	type identity struct {
		exact   bool
		pattern string
	}
	var (
		tree     Tree[T]
		literal  []*node[T]
		patterns []*pattern.Pattern
		seen     = map[identity]bool{}
	)
	for i := range specs {
		spec := &specs[i]
		if err := spec.check(parent); err != nil {
			return nil, &SpecError[T]{spec.Value, err}
		}
		n := &node[T]{modifier: spec.Modifier, pattern: spec.Pattern, value: spec.Value}
		switch {
		case spec.isRegex():
			p, err := pattern.Compile(spec.Pattern, spec.Modifier == "~*")
			if err != nil {
				return nil, &SpecError[T]{spec.Value, err}
			}
			patterns, tree.regexes = append(patterns, p), append(tree.regexes, n)
		case spec.isNamed(), parent != nil && parent.isRegex():
			// nginx loads these, and no path ever selects them.
		default:
			id := identity{spec.Modifier == "=", spec.Pattern}
			if seen[id] {
				return nil, &SpecError[T]{spec.Value, fmt.Errorf("duplicate location %q; merge the two blocks", spec.Pattern)}
			}
			seen[id] = true
			literal = append(literal, n)
			tree.hasCapitals = tree.hasCapitals || !isLowerASCII(spec.Pattern)
		}
		if len(spec.Nested) > 0 {
			var err error
			if n.nested, err = build(spec.Nested, spec); err != nil {
				return nil, err
			}
			tree.hasCapitals = tree.hasCapitals || n.nested.hasCapitals
			tree.hasRegexes = tree.hasRegexes || n.nested.hasRegexes
		}
	}
	tree.asWritten = newNameTable(literal, func(name string) string { return name })
	tree.lowerCased = newNameTable(literal, strings.ToLower)
	if len(patterns) > 0 {
		tree.patterns, tree.hasRegexes = pattern.NewSet(patterns), true
	}
	return &tree, nil
}

// HasRegexes reports whether a search may run a regex.
func (t *Tree[T]) HasRegexes() bool { return t.hasRegexes }

func (s *Spec[T]) isRegex() bool { return s.Modifier == "~" || s.Modifier == "~*" }

func (s *Spec[T]) isNamed() bool { return s.Modifier == "" && strings.HasPrefix(s.Pattern, "@") }

func (s *Spec[T]) check(parent *Spec[T]) error {
	switch {
	case !s.isRegex() && s.Modifier != "" && s.Modifier != "=" && s.Modifier != "^~":
		return fmt.Errorf("invalid location modifier %q; write =, ^~, ~, ~* or none", s.Modifier)
	case parent == nil:
		return nil
	case parent.Modifier == "=":
		return fmt.Errorf("location %q cannot be inside the exact location %q; move it out", s.Pattern, parent.Pattern)
	case parent.isNamed():
		return fmt.Errorf("location %q cannot be inside the named location %q; move it out", s.Pattern, parent.Pattern)
	case s.isNamed():
		return errors.New("a named location cannot be inside another location; move it out")
	case !s.isRegex() && !strings.HasPrefix(s.Pattern, parent.Pattern):
		return fmt.Errorf("location %q is outside location %q; write its whole path or move it out", s.Pattern, parent.Pattern)
	}
	return nil
}
