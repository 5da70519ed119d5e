package translate

import (
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/migrate/emit"
	"github.com/caddylimits/caddy-limits/internal/migrate/model"
	"github.com/caddylimits/caddy-limits/internal/migrate/pathregex"
)

const notFollowed = "the snippet goes by the path as sent, so it lacks the rules of the location that this leads to; add them to your own routes, or migrate without --limits-only"

// closedRewrites refuses the paths that a rewrite takes to a location with other rules.
func (s *snippet) closedRewrites(sc *model.Scope, within func() []*emit.Node) []*emit.Node {
	var lines []*emit.Node
	for _, st := range sc.Steps() {
		if !model.IsInternalRewrite(st) || sc != s.server && model.RewriteFlag(st) == "break" {
			continue
		}
		sources := []*model.Scope{sc}
		if sc == s.server {
			sources = s.mayChoose(model.Choice{Path: pathregex.AnchoredPrefix(st.Args[0])})
		}
		if !slices.ContainsFunc(sources, func(from *model.Scope) bool { return s.addsRules(from, st.Args[1], false) }) {
			continue
		}
		tests := emit.Nodes(emit.Line("location", "~", st.Args[0]))
		if within != nil {
			tests = append(within(), tests...)
		}
		name := s.point.names.Matcher("nginx rewrite")
		lines = append(lines, emit.Matcher(name, tests...), emit.Block(s.refuse(st.Statement, notFollowed), "handle", name))
	}
	return lines
}

// fallbacksAt returns the directives that send a location's requests on to one with more rules.
func (s *snippet) fallbacksAt(sc *model.Scope) []model.Obstacle {
	if sc.Context != model.InLocation || sc.DeniesAll() {
		return nil
	}
	var list []model.Obstacle
	for _, st := range sc.Own["try_files"] {
		if s.addsRules(sc, st.Args[len(st.Args)-1], true) {
			list = append(list, model.Obstacle{Statement: st, Why: notFollowed})
		}
	}
	for _, st := range sc.All("error_page") {
		// Other pages answer a request that has been refused or has failed already.
		if page := model.PageOf(st); page.Status != model.ErrorStatus && slices.Contains(page.Codes, "404") && s.addsRules(sc, page.Target, true) {
			list = append(list, model.Obstacle{Statement: st, Why: notFollowed})
		}
	}
	if _, leaves := sc.AlwaysLeaves(); sc.Handler == nil && !leaves && !sc.IsRegex() && strings.HasSuffix(sc.Pattern, "/") {
		for _, st := range sc.All("index") {
			if slices.ContainsFunc(st.Args, func(name string) bool { return s.addsRules(sc, indexPath(sc.Pattern, name), true) }) {
				list = append(list, model.Obstacle{Statement: st, Why: notFollowed})
			}
		}
	}
	return list
}

// mayChoose returns the locations that may take some of a choice's paths.
func (s *snippet) mayChoose(paths model.Choice) []*model.Scope {
	var list []*model.Scope
	for _, c := range s.choices {
		ruledOut := slices.ContainsFunc(c.Regexes, func(loc *model.Scope) bool {
			return !pathregex.MayStartWith(loc.Pattern, loc.Modifier == "~*", paths.Path)
		})
		if !c.AddsSlash && c.Overlaps(paths) && !ruledOut {
			list = append(list, c.Location)
			if c.Covers(paths) {
				break
			}
		}
	}
	return list
}

// addsRules reports whether a target may lead to a protection that the snippet does not give the
// paths of from. counted says that the request has met from's limits, so that nginx skips others.
func (s *snippet) addsRules(from *model.Scope, target string, counted bool) bool {
	path := withoutQuery(target)
	targets := slices.DeleteFunc(slices.Clone(s.server.Locations), func(loc *model.Scope) bool { return !loc.IsNamed() || loc.Pattern != path })
	if strings.IndexAny(path, "/$") == 0 {
		targets = s.mayChoose(model.Choice{Path: model.VariableUse.Split(path, 2)[0], Exact: model.IsConstant(path)})
	}
	return slices.ContainsFunc(targets, func(to *model.Scope) bool {
		if to == from {
			return false
		}
		addsKind := func(k model.Kind) bool {
			rules := to.All(k.Name)
			skipped := k.Name == "limit_rate" || counted && k.StatusVar != "" && len(from.All(k.Name)) > 0
			return len(rules) > 0 && !model.AllowsAll(rules) && !skipped && !model.SameStatements(rules, from.All(k.Name))
		}
		return to.Authenticates() && !from.Authenticates() || len(to.OwnObstacles()) > 0 || to.LimitExcept != nil ||
			refusesByScript(to) || slices.ContainsFunc(model.Kinds, addsKind)
	})
}

// refusesByScript leaves out a test for a missing file, which protects nothing.
func refusesByScript(loc *model.Scope) bool {
	return slices.ContainsFunc(loc.Script, func(st model.Step) bool {
		if st.Then == nil {
			return model.IsRefusal(st)
		}
		c := st.Condition()
		return (c.Subject != "" || !c.Negated) && slices.ContainsFunc(st.Then.Script, model.IsRefusal)
	})
}

func indexPath(folder, name string) string {
	if strings.HasPrefix(name, "/") {
		return name
	}
	return folder + name
}
