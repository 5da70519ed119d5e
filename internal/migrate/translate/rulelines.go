package translate

import (
	"cmp"
	"slices"

	"github.com/caddylimits/caddy-limits/internal/migrate/emit"
	"github.com/caddylimits/caddy-limits/internal/migrate/model"
	"github.com/caddylimits/caddy-limits/internal/nginx"
)

func (w *writer) ruleLine(s nginx.Statement) *emit.Node {
	words := []string{s.Name}
	for _, arg := range s.Args {
		if s.Name != "include" {
			arg = w.forLimits(arg, nil)
		}
		words = append(words, arg)
	}
	return emit.NginxLine(words...).From(s.At)
}

// ruleLines writes rules, each with the matcher if there is one.
func (w *writer) ruleLines(rules []nginx.Statement, matcher string) []*emit.Node {
	var list []*emit.Node
	for _, s := range rules {
		if len(w.BrokenRules) > 0 && w.BrokenRules[s.String()] != "" {
			list = append(list, notCarried(s))
			continue
		}
		n := w.ruleLine(s)
		if matcher != "" {
			n.Words = slices.Insert(n.Words, 1, matcher)
		}
		list = append(list, n)
	}
	return list
}

// ownLines writes the rules of some kinds that are in force at sc, as lines of a handle or route.
func (s *site) ownLines(sc *model.Scope, kinds []model.Kind, p routePoint) []*emit.Node {
	var list []*emit.Node
	for _, k := range kinds {
		rules := sc.Rules(k)
		if p.isSubrequest && k.StatusVar == "" { // nginx checks no subrequest's access, and sends none of it
			continue
		}
		if len(rules) == 0 && k.Name == "limit_rate" && slices.ContainsFunc(p.through, isThrottled) {
			list = append(list, emit.Line(k.Name, "0"))
		}
		if len(rules) == 0 || model.AllowsAll(rules) {
			continue
		}
		guard := ""
		if k.StatusVar != "" && s.mayBeCounted(sc, k, p) {
			guard = firstLimit + k.Name
		}
		list = append(list, s.ruleLines(rules, guard)...)
		for _, setting := range k.Settings {
			// Settings carry inward, from the global block and from the locations that led here.
			value := sc.Value(setting.Name, setting.Initial)
			if slices.ContainsFunc(append([]*model.Scope{s.HTTP, s.server}, p.through...), func(outer *model.Scope) bool {
				return outer.Value(setting.Name, setting.Initial) != value
			}) || p.inError && s.setsBelowHTTP(setting.Name) {
				list = append(list, s.ruleLines([]nginx.Statement{{Name: setting.Name, Args: []string{value}}}, "")...)
			}
		}
	}
	return emit.Group(hintOf(cmp.Or(sc.Owner("limit_req", "limit_conn", model.Access), sc))+" rules", list)
}

func isThrottled(sc *model.Scope) bool { return len(sc.All("limit_rate")) > 0 }

// unthrottle ends the limit_rate of the location that a rerouted request has left.
func (s *site) unthrottle() []*emit.Node {
	if !slices.ContainsFunc(s.redirectSources, isThrottled) || isThrottled(s.server) {
		return nil
	}
	return emit.Nodes(emit.Comment("A request that is sent on leaves its location's limit_rate behind."), emit.Block(emit.Nodes(emit.Line("limit_rate", "0")), "route"))
}

func (s *site) setsBelowHTTP(directive string) bool {
	return slices.ContainsFunc(s.scopes, func(sc *model.Scope) bool { return len(sc.Own[directive]) > 0 })
}

// mayBeCounted reports whether a request may already have met a limit of the kind that
// makes nginx pass over those of sc.
func (s *site) mayBeCounted(sc *model.Scope, k model.Kind, p routePoint) bool {
	before := slices.Concat(p.through, s.redirectSources)
	afterRefusal := p.inError || s.reroutesErrors
	if afterRefusal {
		before = s.scopes
	}
	// The plugin itself charges the same lines only once, if they admitted the request and their
	// keys have not changed.
	return slices.ContainsFunc(before, func(other *model.Scope) bool {
		return len(other.Rules(k)) > 0 && (afterRefusal || !model.SameKind(k, sc, other) || s.Variables.Changes(s.Keys(sc)...))
	})
}
