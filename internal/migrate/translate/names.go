package translate

import (
	"cmp"
	"regexp"
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/migrate/model"
)

// What follows suggests names for matchers and snippets, in the configuration's own words.

// regexNoise is the part of a regex that makes no good name for it.
var regexNoise = regexp.MustCompile(`\[[^\]]*\]+|\\[a-zA-Z]|\{[\d,]+\}|\(\?P?<\w+>|\(\?i\)|%[\dA-Fa-f]{2}`)

var lookahead = regexp.MustCompile(`\(\?!.*`)

var hintWords = regexp.MustCompile(`[a-z][a-z0-9]*|\d+`)

// patternHint picks the telling words of a path or a regex: the last ones, or the first of its choices.
func patternHint(pattern string) string {
	wordsOf := func(text string) (words []string) {
		for _, word := range hintWords.FindAllString(strings.ToLower(regexNoise.ReplaceAllString(text, " ")), -1) {
			words = append(slices.DeleteFunc(words, func(earlier string) bool { return earlier == word }), word)
		}
		return words
	}
	before, choices := pattern, []string(nil)
	if bar := strings.IndexByte(pattern, '|'); bar >= 0 {
		open := strings.LastIndexByte(pattern[:bar], '(') + 1
		before, choices = pattern[:open], wordsOf(pattern[open:])
		choices = choices[:min(len(choices), 2)]
	}
	words := wordsOf(before + " " + strings.Join(choices, " "))
	return strings.Join(words[max(0, len(words)-3):], " ")
}

// hintOf names a level.
func hintOf(sc *model.Scope) string {
	switch loc := sc.Location(); {
	case sc.Context == model.InHTTP:
		return "http"
	case sc.Context == model.InServerIf:
		return hintOf(sc.Parent)
	case sc.Context == model.InServer:
		return cmp.Or(strings.Join(hintWords.FindAllString(regexNoise.ReplaceAllString(model.ServerNames(sc)[0], " "), 2), " "), "site")
	case loc.Pattern == "/":
		return "root"
	case loc.IsRegex() && strings.Contains(loc.Pattern, `/\.`):
		return "hidden " + patternHint(lookahead.ReplaceAllString(loc.Pattern, ""))
	default:
		return cmp.Or(patternHint(loc.Pattern), "path")
	}
}

// routeHint names a route, which may serve several locations.
func routeHint(r route) string {
	switch {
	case r.AddsSlash:
		return hintOf(r.Location) + " slash"
	case len(r.members) == 1:
		return hintOf(r.Location)
	case !slices.ContainsFunc(r.members, func(c model.Choice) bool { return !refusesOutsiders(c.Location) && !c.Location.DeniesAll() }):
		return "refused paths"
	}
	last := func(c model.Choice) string {
		words := strings.Fields(hintOf(c.Location))
		return slices.MaxFunc(words, func(a, b string) int { return len(a) - len(b) })
	}
	if len(r.members) == 2 && last(r.members[0]) != last(r.members[1]) {
		return last(r.members[0]) + " or " + last(r.members[1])
	}
	return last(r.members[0]) + " and others"
}

func conditionHint(c model.Condition) string {
	subject := strings.TrimPrefix(strings.TrimPrefix(model.VariableName(c.Subject), "http_"), "request_")
	subject = cmp.Or(map[string]string{"query_string": "query", "args": "query", "user_agent": "agent"}[subject], subject)
	operand := patternHint(model.VariableUse.ReplaceAllStringFunc(c.Operand, model.VariableName))
	switch {
	case c.Subject == "" && c.Negated:
		return "missing"
	case c.Subject == "":
		return "exists"
	case c.Operator == "=" && c.Operand == "" && c.Negated:
		return "has " + subject
	case c.Operator == "=" && c.Operand == "":
		return "no " + subject
	case c.Negated:
		return subject + " not " + operand
	case subject == "method" || operand == "1":
		return strings.TrimSpace(strings.TrimPrefix(subject, "method") + " " + strings.TrimSuffix(operand, "1"))
	}
	return subject + " " + operand
}
