package translate

import (
	"regexp"
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/migrate/emit"
	"github.com/caddylimits/caddy-limits/internal/migrate/model"
)

// test returns the matcher for an if, with lines that must come before it, or says why there is none.
func (s *site) test(c model.Condition) (before []*emit.Node, test *emit.Node, why string) {
	if why = s.Variables.Fault(c.Texts()...); why != "" {
		return nil, nil, why
	}
	subject := model.VariableName(c.Subject)
	variable, value := s.forLimits(c.Subject, nil), s.expand(c.Subject, asValue)
	compares := !model.IsConstant(c.Operand) && !c.IsRegex()
	if c.Subject != "" && (model.IsConstant(c.Subject) || compares && model.VariableUse.FindString(c.Subject) != c.Subject) { // the matchers need a variable
		before = emit.Nodes(emit.Line("vars", "limit_tested", value))
		variable, value = "{vars.limit_tested}", "{vars.limit_tested}"
	}
	switch {
	case c.Subject == "":
		test = emit.Line("nginx_file", c.Operator, s.forSettings(c.Operand))
	case c.Operator == "":
		test = emit.Not(emit.Line("limit_var", variable, "", "0"))
	case compares:
		test = emit.Line("vars", value, s.expand(c.Operand, asValue))
	case subject == "uri" || subject == "document_uri":
		test = emit.Line("location", c.Operator, c.Operand)
	case c.IsRegex():
		test = emit.Line("limit_var", variable, c.Operator+c.Operand)
	default: // for a method too, since "post" would slip past Caddy's method matcher
		test = emit.Line("limit_var", variable, literalValue(c.Operand))
	}
	if c.Negated {
		test = emit.Not(test)
	}
	return before, test, ""
}

// literalValue keeps limit_var from reading text as a regex.
func literalValue(text string) string {
	if strings.HasPrefix(text, "~") || strings.HasPrefix(text, `\`) {
		return `\` + text
	}
	return text
}

// hostRegex turns a name such as *.example.com into a regex.
func hostRegex(name string) string { return strings.ReplaceAll(regexp.QuoteMeta(name), `\*`, `[^/:]+`) }

// pathTests returns the matchers that tell c's paths.
func pathTests(c model.Choice) []*emit.Node {
	if c.Exact {
		return emit.Nodes(emit.Line("location", "=", c.Path))
	}
	var tests []*emit.Node
	implied := slices.ContainsFunc(c.Regexes, func(loc *model.Scope) bool {
		return loc.Modifier == "~" && strings.HasPrefix(loc.Start, c.Path)
	})
	if c.Path != "" && c.Path != "/" && !implied {
		tests = append(tests, emit.Line("location", c.Path))
	}
	for _, loc := range c.Regexes {
		tests = append(tests, emit.Line("location", loc.Modifier, loc.Pattern))
	}
	var outside []string
	for _, e := range c.Unless {
		switch {
		case !c.MayReach(e.Prefix):
		case len(e.But) == 0:
			outside = append(outside, e.Prefix)
		default:
			tests = append(tests, emit.Not(emit.Line("location", e.Prefix), emit.Not(emit.Line(append([]string{"location"}, e.But...)...))))
		}
	}
	if len(outside) > 0 {
		tests = append(tests, emit.Not(emit.Line(append([]string{"location"}, outside...)...)))
	}
	return tests
}
