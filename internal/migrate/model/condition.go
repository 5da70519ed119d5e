package model

import (
	"regexp"
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/nginx"
)

// A Condition is the test of an if.
type Condition struct {
	Subject  string // a variable; empty in a test of a file
	Operator string // "", "=", "~", "~*", "-f", "-d", "-e" or "-x"
	Operand  string
	Negated  bool
}

// IsRegex reports whether it is matched by a regex.
func (c Condition) IsRegex() bool { return strings.HasPrefix(c.Operator, "~") }

// Texts returns the parts that may hold variables.
func (c Condition) Texts() []string {
	if c.IsRegex() {
		return []string{c.Subject}
	}
	return []string{c.Subject, c.Operand}
}

// Condition returns the test of a step that is an if.
func (st Step) Condition() Condition {
	c, _ := parseCondition(st.Statement) // checked when the if was read
	return c
}

var hyphenated = regexp.MustCompile(`(?i)^\$(arg|cookie|http)_\w*-[\w-]*$`)

// wholeName reads a word in the place where nginx takes all of it for a variable's name, hyphens
// too. No header is found by such a name.
func wholeName(word string) string {
	switch family := hyphenated.FindStringSubmatch(word); {
	case family == nil:
		return word
	case strings.EqualFold(family[1], "http"):
		return "$" + NeverSet
	}
	return "${" + word[1:] + "}"
}

func parseCondition(s nginx.Statement) (Condition, error) {
	words := slices.Clone(s.Args)
	var opened, closed bool
	if words[0], opened = strings.CutPrefix(words[0], "("); words[0] == "" && len(words) > 1 {
		words = words[1:]
	}
	last := len(words) - 1
	if words[last], closed = strings.CutSuffix(words[last], ")"); words[last] == "" {
		words = words[:last]
	}
	var c Condition
	operators := []string{"=", "~", "~*"}
	switch {
	case !opened || !closed || len(words) == 0:
	case len(words) == 1 && strings.HasPrefix(words[0], "$"):
		return Condition{Subject: wholeName(words[0])}, nil
	case len(words) == 3 && strings.HasPrefix(words[0], "$"):
		c = Condition{Subject: wholeName(words[0]), Operator: words[1], Operand: words[2]}
	case len(words) == 2:
		c, operators = Condition{Operator: words[0], Operand: words[1]}, []string{"-f", "-d", "-e", "-x"}
	}
	if c.Operator, c.Negated = strings.CutPrefix(c.Operator, "!"); !slices.Contains(operators, c.Operator) {
		return c, s.Errorf("the condition is not one that nginx reads, such as ($name), ($name = text), ($name ~ regex) or (-f file)")
	}
	return c, nil
}
