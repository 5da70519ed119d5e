package translate

import (
	"cmp"
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/migrate/emit"
	"github.com/caddylimits/caddy-limits/internal/migrate/model"
	"github.com/caddylimits/caddy-limits/internal/migrate/report"
	"github.com/caddylimits/caddy-limits/internal/nginx"
)

// location writes all that happens to a request once nginx has chosen loc for it.
func (s *site) location(loc *model.Scope, p routePoint) []*emit.Node {
	if len(p.through) == 0 {
		s.routeCount = 0
	}
	if _, unreachable := s.onlyInternal(loc, p); unreachable && s.refusesAsServer(loc) {
		return s.fail(loc, "404", p)
	}
	lines := slices.Concat(leftComments(loc), s.useSettings(loc, &p), s.refusalsFor(loc.Obstacles()), s.usePages(loc, &p))
	guard, unreachable := s.onlyInternal(loc, p)
	lines = append(lines, guard...)
	if unreachable {
		return lines
	}
	if e := loc.LimitExcept; e != nil && !p.isSubrequest && s.needsOwnRoute(e, p) {
		methods := []string{"method"}
		for _, method := range e.Args {
			methods = append(methods, strings.ToUpper(method))
			if strings.EqualFold(method, "GET") {
				methods = append(methods, "HEAD")
			}
		}
		name := p.names.Matcher("other methods")
		lines = append(lines, emit.Matcher(name, emit.Not(emit.Line(slices.Compact(methods)...))), emit.Block(s.serve(e, p), "route", name).From(e.At))
	}
	return append(lines, s.locationScript(loc, p)...)
}

// onlyInternal keeps requests from outside away from an internal location. unreachable says that
// there are no others.
func (s *site) onlyInternal(loc *model.Scope, p routePoint) (lines []*emit.Node, unreachable bool) {
	st, internal := loc.Last("internal")
	if !internal || p.sentOn {
		return nil, false
	}
	if !s.reroutes && !slices.ContainsFunc(s.server.Steps(), model.IsInternalRewrite) {
		return s.fail(loc, "404", p), true
	}
	return emit.Nodes(emit.When(fromOutside, s.fail(loc, "404", p)).From(st.At)), false
}

// addSlash writes nginx's redirect from /api to a proxied location /api/.
func (s *site) addSlash(loc *model.Scope, p routePoint) []*emit.Node {
	lines, unreachable := s.onlyInternal(loc, p)
	if unreachable {
		return lines
	}
	if !model.SameStatements(loc.All("add_header"), s.server.All("add_header")) || !s.refusesAsServer(loc) || s.differsFromServer(loc, "expires") ||
		slices.ContainsFunc(loc.Settings, func(name string) bool { return strings.HasSuffix(name, "_redirect") && model.ProtocolOf(name) == "" }) {
		lines = append(s.useSettings(loc, &p), lines...)
	}
	return append(lines, emit.Line("redir", "*", "{location.path}/{?query}", "301"))
}

// needsOwnRoute reports whether a limit_except is more than the plugin's block of that name can
// say. For the other methods nginx also forgets the location's script and try_files.
func (s *site) needsOwnRoute(e *model.Scope, p routePoint) bool {
	if len(s.unwritten(e, p)) > 0 || len(e.OwnObstacles()) > 0 || e.Parent.DeniesAll() {
		return true
	}
	return !e.DeniesAll() && (e.Handler != nil || e.Owner("auth_basic", "auth_basic_user_file") == e || e.SatisfiesAny() ||
		len(e.Settings) > 0 || len(e.Parent.Own["try_files"]) > 0)
}

// refusalsFor closes a route for those obstacles that have not closed the whole server.
func (s *site) refusalsFor(obstacles []model.Obstacle) []*emit.Node {
	var lines []*emit.Node
	for _, o := range obstacles {
		if !slices.ContainsFunc(s.refusals, func(done model.Obstacle) bool { return done.At == o.At && done.Name == o.Name }) {
			lines = append(lines, s.refuse(o.Statement, o.Why)...)
		}
	}
	return lines
}

// serve writes what follows the script: limits, access, try_files and content. sc is a location,
// or an if or limit_except in one.
func (s *site) serve(sc *model.Scope, p routePoint) []*emit.Node {
	if s.hasTooManyRoutes(sc) {
		return emit.Nodes(emit.Line("respond", "500"))
	}
	obstacles := s.BrokenAt(sc)
	if sc != sc.Location() {
		obstacles = append(obstacles, sc.OwnObstacles()...)
	}
	lines := slices.Concat(s.useSettings(sc, &p), s.refusalsFor(obstacles), s.usePages(sc, &p))
	if s.needsRoot(sc) || p.isSubrequest && sc.Content() == nil {
		lines = append(lines, s.useRoot(sc, &p)...)
	}
	limits := s.ownLines(sc, s.unwritten(sc, p), p)
	if sc.DeniesAll() && !p.isSubrequest {
		return append(lines, limits...)
	}
	tried, never := s.tryFiles(sc, p)
	lines = slices.Concat(lines, timeouts(sc, s.server), limits, s.authenticate(sc, p), tried)
	if never {
		return lines
	}
	switch handler := sc.Content(); {
	case handler == nil:
		return slices.Concat(lines, s.encode(sc), s.fileServer(sc, p))
	case handler.Name == "empty_gif":
		name := p.names.Matcher("writes")
		return append(lines, emit.Matcher(name, emit.Not(emit.Line("method", "GET", "HEAD"))), emit.When(name, s.fail(sc, "405", p)),
			emit.Line("header", "Content-Type", "image/gif").From(handler.At), emit.Line("respond", "{nginx.empty_gif}", cmp.Or(p.status, "200")))
	case model.ProtocolOf(handler.Name) != "" && model.IsUpstream(handler):
		return slices.Concat(lines, s.encode(sc), s.proxy(sc, *handler, p))
	default:
		return append(lines, s.unavailable(*handler)...)
	}
}

// unavailable stands in for a content handler that Caddy lacks. Without it the files under the
// root would be served.
func (s *site) unavailable(handler nginx.Statement) []*emit.Node {
	switch text := model.AdviceOn(handler.Name); {
	case model.IsUpstream(&handler) || strings.HasPrefix(handler.Name, "passenger"):
		s.Report.Add(report.Action, handler, "Caddy does not speak this protocol, so the location answers 501; have the backend speak HTTP and use reverse_proxy")
	case text != "":
		s.Report.Add(report.Left, handler, "the location answers 501; %s", text)
	default:
		s.Report.Add(report.Left, handler, "Caddy has no equal of this, so the location answers 501")
	}
	return emit.Nodes(notCarried(handler), emit.Line("respond", "501"))
}

// named writes the routes of a named location in the place that sends a request to it.
func (s *site) named(from nginx.Statement, name string, p routePoint) []*emit.Node {
	i := slices.IndexFunc(s.server.Locations, func(loc *model.Scope) bool { return loc.IsNamed() && loc.Pattern == name })
	switch {
	case !model.IsConstant(name):
		return s.refuse(from, "a location named by a variable is not carried")
	case i < 0 && !s.Whole:
		return s.refuse(from, "location "+nginx.Excerpt(name)+" is in no file that was read")
	case i < 0:
		s.Report.Add(report.Trap, from, "there is no location %s, so the answer is 500", nginx.Excerpt(name))
		return emit.Nodes(emit.Line("respond", "500"))
	}
	return s.sendTo(s.server.Locations[i], p)
}

// sendTo writes the routes of a location for requests that are sent on to it.
func (s *site) sendTo(loc *model.Scope, p routePoint) []*emit.Node {
	const longestChain = 10 // nginx's bound on internal redirects
	if slices.Contains(p.through, loc) || len(p.through) > longestChain {
		return emit.Nodes(emit.Comment("nginx ends this cycle with 500."), emit.Line("respond", "500"))
	}
	p.sentOn, p.rewritten = true, false
	return emit.Group(hintOf(loc), emit.FirstFrom(s.location(loc, p), loc.At))
}
