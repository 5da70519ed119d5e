package model

import (
	"regexp"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/nginx"
)

// VariableUse finds a variable in text.
var VariableUse = regexp.MustCompile(`\$(?:\d|\{\w+\}|\{(?i:arg|cookie)_[\w-]+\}|\w+)`)

// QueryUse is the query with its "?", if there is one.
var QueryUse = regexp.MustCompile(`\$\{?is_args\}?\$\{?(args|query_string)\b\}?`)

// PlaceholderLike is text that Caddy may take for a placeholder.
var PlaceholderLike = regexp.MustCompile(`\{([\w.?%/:\[\]-]+)\}`)

// NeverSet names a variable that is always empty.
const NeverSet = "never__set"

// WithBraces puts braces around the names of variables, so that no text after one joins its name.
func WithBraces(text string) string {
	return Substitute(text, AsIs, func(name, _ string) string { return "${" + name + "}" })
}

// IsConstant reports whether text has no variable.
func IsConstant(text string) bool {
	return !strings.Contains(text, "$") || !VariableUse.MatchString(text)
}

// VariableName returns the name in a variable's use, in lower case.
func VariableName(use string) string { return strings.ToLower(strings.Trim(use, "${}")) }

// IsGroupNumber reports whether a name is a digit, as in $1.
func IsGroupNumber(name string) bool { return len(name) == 1 && name[0] >= '0' && name[0] <= '9' }

// VariablesIn returns the names that the texts use directly.
func VariablesIn(texts ...string) []string {
	var list []string
	for _, text := range texts {
		if strings.Contains(text, "$") {
			for _, use := range VariableUse.FindAllString(text, -1) {
				list = append(list, VariableName(use))
			}
		}
	}
	return list
}

// Substitute rebuilds text from its literal parts and its variables.
func Substitute(text string, literal func(string) string, variable func(name, after string) string) string {
	var b strings.Builder
	done := 0
	if strings.Contains(text, "$") {
		for _, span := range VariableUse.FindAllStringIndex(text, -1) {
			b.WriteString(literal(text[done:span[0]]))
			b.WriteString(variable(VariableName(text[span[0]:span[1]]), text[span[1]:]))
			done = span[1]
		}
	}
	return b.String() + literal(text[done:])
}

// checkName makes sure that text is one variable and nothing more.
func checkName(s nginx.Statement, text string) error {
	if !strings.HasPrefix(text, "$") || VariableUse.FindString(text) != text || s.Name != "if" && IsGroupNumber(VariableName(text)) {
		return s.Errorf(`%q is not a variable's name; write "$" and then letters, digits and underscores`, text)
	}
	return nil
}

// checkDollars makes sure that each "$" in the texts starts a variable, as nginx does.
func checkDollars(s nginx.Statement, texts ...string) error {
	for _, text := range texts {
		if strings.Contains(text, "$") && strings.Contains(VariableUse.ReplaceAllString(text, ""), "$") {
			return s.Errorf(`%q has a "$" with no variable's name after it`, text)
		}
	}
	return nil
}

// AsIs is the literal function of Substitute that changes nothing.
func AsIs(text string) string { return text }
