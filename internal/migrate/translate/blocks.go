package translate

import (
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/migrate/emit"
	"github.com/caddylimits/caddy-limits/internal/migrate/model"
	"github.com/caddylimits/caddy-limits/internal/nginx"
)

// inForce holds, by key of Scope.Own, the lines that a location block would inherit.
type inForce map[string][]nginx.Statement

// blockWriter writes a server's rules as the plugin's location blocks.
type blockWriter struct {
	*writer
	// rulesOf returns the rules that a scope's block must have.
	rulesOf func(*model.Scope, model.Kind) []nginx.Statement
	// skipped tells the locations whose requests never meet the blocks.
	skipped func(*model.Scope) bool
	// extra, if set, adds lines to the top of a block.
	extra func(*model.Scope) []*emit.Node
}

// server writes the lines of the server and its locations. withHTTP says that the global block
// has the http level's rules.
func (w blockWriter) server(server *model.Scope, withHTTP bool) []*emit.Node {
	outer := inForce{}
	for _, k := range model.Kinds {
		if withHTTP {
			outer[k.Name] = w.HTTP.Rules(k)
		}
		for _, setting := range k.Settings {
			outer[setting.Name] = w.HTTP.Own[setting.Name]
		}
	}
	return w.level(server, outer, false)
}

func (w blockWriter) level(sc *model.Scope, outer inForce, outerRegex bool) []*emit.Node {
	lines, inner := w.changes(sc, outer)
	if sc.LimitExcept != nil && len(sc.LimitExcept.Own[model.Access]) > 0 && w.rulesOf(sc.LimitExcept, model.AccessKind) != nil {
		lines = append(lines, emit.Block(w.ruleLines(sc.LimitExcept.Own[model.Access], ""), append([]string{"limit_except"}, sc.LimitExcept.Args...)...).From(sc.LimitExcept.At))
	}
	bodies := map[*model.Scope][]*emit.Node{}
	kept := map[*model.Scope]bool{}
	hasRegex := slices.ContainsFunc(sc.Locations, (*model.Scope).IsRegex)
	for _, loc := range sc.Locations {
		if !loc.IsNamed() && (loc.IsRegex() || !sc.IsRegex()) && (!w.skipped(loc) || len(loc.Locations) > 0) {
			bodies[loc] = w.level(loc, inner, outerRegex || hasRegex && loc.Modifier != "^~")
			kept[loc] = len(bodies[loc]) > 0 || outerRegex && (loc.IsExact() || loc.IsRegex())
		}
	}
	// An empty block stays if it takes paths away from one that stays.
	for grew := true; grew; {
		grew = false
		for i, loc := range sc.Locations {
			if _, candidate := bodies[loc]; candidate && !kept[loc] {
				for j, other := range sc.Locations {
					if kept[other] && !kept[loc] && shadows(loc, other, i < j) {
						kept[loc], grew = true, true
					}
				}
			}
		}
	}
	for _, loc := range sc.Locations {
		if kept[loc] {
			words := slices.DeleteFunc([]string{"location", loc.Modifier}, func(word string) bool { return word == "" })
			lines = append(lines, emit.Block(bodies[loc], emit.NginxLine(append(words, loc.Pattern)...).Words...).From(loc.At))
		}
	}
	return lines
}

// changes returns the lines that turn the outer rules into sc's, and the rules then in force.
func (w blockWriter) changes(sc *model.Scope, outer inForce) ([]*emit.Node, inForce) {
	if w.skipped(sc) {
		return nil, outer
	}
	var lines []*emit.Node
	if w.extra != nil {
		lines = w.extra(sc)
	}
	inner := inForce{}
	for _, k := range model.Kinds {
		rules := w.rulesOf(sc, k)
		if len(rules) == 0 && len(outer[k.Name]) > 0 && k.Name == model.Access {
			rules = []nginx.Statement{{Name: "allow", Args: []string{"all"}}}
		}
		inner[k.Name] = rules
		if len(rules) == 0 {
			inner[k.Name] = outer[k.Name]
		} else if !model.SameStatements(rules, outer[k.Name]) && (len(outer[k.Name]) > 0 || !model.AllowsAll(rules)) {
			lines = append(lines, w.ruleLines(rules, "")...)
		}
		for _, setting := range k.Settings {
			if inner[setting.Name] = sc.All(setting.Name); !model.SameStatements(inner[setting.Name], outer[setting.Name]) {
				lines = append(lines, w.ruleLines(inner[setting.Name], "")...)
			}
		}
	}
	return lines, inner
}

// shadows reports whether loc may be chosen for a path that would go to its sibling without it.
func shadows(loc, sibling *model.Scope, writtenFirst bool) bool {
	switch {
	case sibling.IsExact() || !choiceOf(loc).Overlaps(choiceOf(sibling)):
		return false
	case loc.IsExact():
		return true
	case loc.IsRegex() && sibling.IsRegex():
		return writtenFirst
	case loc.IsRegex():
		return sibling.Modifier != "^~"
	case sibling.IsRegex():
		return loc.Modifier == "^~" || len(loc.Locations) > 0
	}
	return strings.HasPrefix(loc.Pattern, sibling.Pattern)
}

// choiceOf returns all the paths that a location's own pattern matches.
func choiceOf(loc *model.Scope) model.Choice {
	if loc.IsRegex() {
		return model.Choice{Location: loc, Regexes: []*model.Scope{loc}}
	}
	return model.Choice{Location: loc, Path: loc.Pattern, Exact: loc.IsExact()}
}
