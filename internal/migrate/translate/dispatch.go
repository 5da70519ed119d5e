package translate

import (
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/migrate/emit"
	"github.com/caddylimits/caddy-limits/internal/migrate/model"
	"github.com/caddylimits/caddy-limits/internal/migrate/report"
	"github.com/caddylimits/caddy-limits/internal/nginx"
)

// A route is a choice with the lines that serve it.
type route struct {
	model.Choice
	tests []*emit.Node
	body  []*emit.Node
	text  string
	// members are all the choices that it serves.
	members []model.Choice
}

// locations writes the routes of the server's locations, with its limits in their place among
// them. before is what precedes them in the same block.
func (s *site) locations(before []*emit.Node, withHTTP bool, p routePoint) []*emit.Node {
	limits := s.sharedLimits(withHTTP, p)
	taken := maps.Clone(p.names)
	var early, late []route
	for i, c := range s.choices {
		r := route{Choice: c, tests: pathTests(c), members: []model.Choice{c}}
		own := p
		own.names, own.early = maps.Clone(p.names), s.early[i]
		if c.AddsSlash {
			r.body = s.addSlash(c.Location, own)
		} else {
			r.body = s.location(c.Location, own)
		}
		maps.Copy(taken, own.names)
		r.text = emit.Text(r.body)
		switch {
		case s.early[i]:
			early = append(early, r)
		case len(emit.DirectivesIn(r.body)) > 0: // or else its location block denies all
			late = append(late, r)
		}
	}
	early, late = merge(early), merge(s.prune(late))

	if len(early) == 0 && len(late) == 1 && len(late[0].tests) == 0 && !clash(before, late[0].body) {
		maps.Copy(p.names, taken)
		return append(limits, emit.FirstFrom(late[0].body, late[0].Location.At)...)
	}
	directive := "handle"
	if slices.ContainsFunc(slices.Concat(early, late), func(r route) bool { return !emit.KeepsOrder(r.body) }) {
		directive = "route"
	}
	defer maps.Copy(p.names, taken) // the error pages must keep clear of these too
	first := writeRoutes(early, directive, taken)
	if len(early) > 0 && len(early[len(early)-1].tests) == 0 {
		return first // no request is left for the limits
	}
	if len(first) > 0 {
		first = append(emit.Nodes(emit.Comment("These do not meet the limits below, only those in their own routes.")), first...)
	}
	return slices.Concat(first, limits, writeRoutes(late, directive, taken))
}

// clash reports whether both have a directive of which a block can have only one.
func clash(a, b []*emit.Node) bool {
	return slices.ContainsFunc([]string{"root", "rewrite", "nginx", "timeouts"}, func(name string) bool { return emit.HasDirective(a, name) && emit.HasDirective(b, name) })
}

func (s *site) sharedLimits(withHTTP bool, p routePoint) []*emit.Node {
	if !s.inBlocks {
		return s.ownLines(s.server, model.Kinds[:s.sharedKinds], p)
	}
	skipped := map[*model.Scope]bool{}
	for i := range s.early {
		skipped[s.choices[i].Location] = skipped[s.choices[i].Location] || !s.choices[i].AddsSlash
	}
	lines := blockWriter{
		writer:  s.writer,
		skipped: func(sc *model.Scope) bool { return skipped[sc] },
		rulesOf: func(sc *model.Scope, k model.Kind) []nginx.Statement {
			if sc != s.server && !s.meetsLimitsAsSent(sc.Location()) {
				return nil
			}
			return sc.Rules(k)
		},
	}.server(s.server, withHTTP)
	if emit.HasDirective(lines, "location") {
		s.Report.Add(report.Remark, s.server.Statement, "its location blocks also apply to paths that differ only in letter case, which nginx's did not")
	}
	if len(lines) == 0 && withHTTP {
		return emit.Nodes(emit.Line("limits"))
	}
	if slices.ContainsFunc(lines, func(n *emit.Node) bool { return n.Braces && len(n.Children) == 0 }) {
		return emit.Nodes(emit.Block(lines, "limits")) // in a route, Caddy drops the braces of a directive's empty block
	}
	return lines
}

var pickedPart = regexp.MustCompile(`\{location\.(query\.)?\w+\}`)

// usesMatch reports whether lines use a part of the path that a matcher has picked out.
func usesMatch(lines string) bool {
	return pickedPart.MatchString(strings.ReplaceAll(lines, "{location.path}", "")) || strings.Contains(lines, "{vars.limit_")
}

// prune drops each route whose requests would be served alike without it.
func (s *site) prune(routes []route) []route {
	for i := len(routes) - 2; i >= 0; i-- {
		r := routes[i]
		if usesMatch(r.text) || len(r.Regexes) > 0 && model.GroupName.MatchString(r.Location.Pattern) ||
			len(s.Source.Comments(r.Location.At)) > 0 && !r.Location.HasRules() {
			continue
		}
		for _, next := range routes[i+1:] {
			if !next.Overlaps(r.Choice) {
				continue
			}
			if next.text != r.text {
				break
			}
			if next.Covers(r.Choice) {
				routes = slices.Delete(routes, i, i+1)
				break
			}
		}
	}
	return routes
}

// merge joins each route to an earlier one with the same lines and the same kind of test, if no
// route between them takes any of its paths.
func merge(routes []route) []route {
	var out []route
	for _, r := range routes {
		joined := false
		for i := len(out) - 1; i >= 0 && !joined; i-- {
			if joined = canJoin(out[i], r); joined {
				out[i].tests = emit.Nodes(emit.Line(append(slices.Clone(out[i].tests[0].Words), r.Path)...))
				out[i].members = append(out[i].members, r.Choice)
			} else if slices.ContainsFunc(out[i].members, r.Overlaps) {
				break
			}
		}
		if !joined {
			out = append(out, r)
		}
	}
	return out
}

func canJoin(a, b route) bool {
	const mostPatterns = 12
	return a.text == b.text && a.Exact == b.Exact && len(a.Regexes)+len(b.Regexes) == 0 && len(a.tests) == 1 && len(b.tests) == 1 &&
		a.tests[0].Words[0] == "location" && b.tests[0].Words[0] == "location" && len(a.tests[0].Words) <= mostPatterns
}

func writeRoutes(routes []route, directive string, taken emit.Names) []*emit.Node {
	var list []*emit.Node
	for _, r := range routes {
		n := emit.Block(r.body, directive)
		for _, c := range r.members {
			if !c.AddsSlash {
				n.From(c.Location.At)
			}
		}
		if len(r.tests) == 0 {
			return append(list, n)
		}
		name := taken.Matcher(routeHint(r))
		n.Words = append(n.Words, name)
		list = append(list, emit.Matcher(name, r.tests...), n)
	}
	return list
}

// choose returns the location that nginx picks for a path.
func (s *site) choose(path string) (model.Choice, bool) {
	i := slices.IndexFunc(s.choices, func(c model.Choice) bool { return c.Matches(path) })
	if i < 0 {
		return model.Choice{}, false
	}
	return s.choices[i], !s.choices[i].AddsSlash
}
