package model

import (
	"maps"
	"slices"
)

// In nginx the regex of every if and rewrite empties $1 to $9, even if it does not match. Caddy's
// matchers keep the groups that they do not set.

// RegexOf returns the regex that a step tries, if any.
func RegexOf(st Step) (expr string, ok bool) {
	switch st.Name {
	case "rewrite":
		return st.Args[0], true
	case "if":
		return st.Condition().Operand, st.Condition().IsRegex()
	}
	return "", false
}

// SetsGroup reports whether a step's regex has the numbered group.
func SetsGroup(st Step, number string) bool {
	expr, _ := RegexOf(st)
	regex, err := Compile(st.Statement, expr)
	return err == nil && int(number[0]-'0') < len(regex.Names())
}

// WithOwnGroups returns a rewrite's replacement, less the numbered groups that its regex lacks.
func WithOwnGroups(st Step) string {
	return VariableUse.ReplaceAllStringFunc(st.Args[1], func(use string) string {
		if name := VariableName(use); IsGroupNumber(name) && !SetsGroup(st, name) {
			return ""
		}
		return use
	})
}

// NumberedGroups returns the $1 to $9 that the texts use, as digits.
func NumberedGroups(texts ...string) []string {
	return slices.DeleteFunc(VariablesIn(texts...), func(name string) bool { return !IsGroupNumber(name) })
}

// GroupsRead returns the numbered groups that sc's directives read, and those that the steps read
// before one of them tries a regex.
func GroupsRead(sc *Scope, steps []Step) []string {
	var list []string
	for _, s := range slices.Concat(slices.Collect(maps.Values(sc.Own))...) {
		list = append(list, NumberedGroups(s.Args...)...)
	}
	if sc.Handler != nil {
		list = append(list, NumberedGroups(sc.Handler.Args...)...)
	}
	for _, st := range steps {
		if _, tries := RegexOf(st); tries {
			break
		}
		list = append(list, NumberedGroups(st.Args...)...)
		if st.Then != nil {
			list = append(list, GroupsRead(st.Then, st.Then.Script)...)
		}
	}
	return list
}
