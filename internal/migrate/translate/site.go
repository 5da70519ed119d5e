package translate

import (
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/migrate/emit"
	"github.com/caddylimits/caddy-limits/internal/migrate/model"
)

// site translates one server. Its routes follow nginx's phases:
//
//	the server's script
//	the locations that answer before any limit
//	the limits that can be written once
//	the other locations, each with its script, its remaining limits and its content
type site struct {
	*writer
	server  *model.Scope
	name    string
	scopes  []*model.Scope // the server and all that is in it
	choices []model.Choice
	// sharesErrors is set if other servers' errors reach this one's handle_errors.
	sharesErrors bool

	reroutes        bool           // some request may choose a location twice
	reroutesErrors  bool           // so may the request for an error page
	redirectSources []*model.Scope // the scopes that send a request on after its limits
	rawGroups       bool           // the latest regex was not on the path, so its groups are not escaped

	// Where the limits stand; see placeLimits.
	inBlocks    bool
	sharedKinds int // how many of the kinds, from the first, are written once for all locations
	early       map[int]bool

	useful        map[string]bool // the families of settings that some request can meet
	hasRoot       bool            // the server's root is written once, for all locations
	compressesAll bool
	pageSets      pageSets
	refusals      []model.Obstacle // those that close the whole server
	clientAuth    *emit.Node       // the option of its tls lines, if it asks clients for certificates
}

// A routePoint is what is known of the requests that reach a point of the routes.
type routePoint struct {
	names   emit.Names     // of the matchers in scope
	early   bool           // they are answered before the limits that are written once
	sentOn  bool           // they were sent here from another location, with no new choice
	through []*model.Scope // the locations that they came through
	inError bool
	status  string // the status that an error page must have, if not its own
	// isSubrequest is set for those of auth_request, and inOwnSite for those of a site that the user wrote.
	isSubrequest, inOwnSite bool

	root, pages string // the root and the set of error pages in force
	settings    string // the text of the location's nginx block that is in force
	isFile      bool   // the path is known not to be a folder's
	rewritten   bool   // a rewrite has surely changed the path, in this location
}

func (w *writer) newSite(server *model.Scope, name string) *site {
	s := &site{writer: w, server: server, name: name, scopes: server.Walk(), choices: model.Choices(server.Locations)}
	s.findUsefulSettings()
	s.refusals = slices.DeleteFunc(server.Obstacles(), func(o model.Obstacle) bool {
		return slices.ContainsFunc(s.scopes, func(sc *model.Scope) bool { off, ok := sc.ObstacleOf[o.Name]; return ok && off.Why == "" })
	})
	return s
}

// plan decides the site's shape. Whether it reroutes shows only once its routes are written.
func (s *site) plan() {
	s.pageSets = s.findPageSets()
	s.hasRoot = s.sharesRoot()
	s.compressesAll = s.useful["locations"] && !slices.ContainsFunc(s.scopes, func(sc *model.Scope) bool { return !sc.IsOn("gzip") })
	s.findAccelRedirects()
	for range 2 { // an internal location is written only once something can reach it
		_, _, p := s.routes(false)
		s.errorPages(p)
	}
	s.placeLimits()
}

// findAccelRedirects plans for X-Accel-Redirect, if the server has an internal location that no error
// page or auth_request explains.
func (s *site) findAccelRedirects() {
	explained := map[*model.Scope]bool{}
	for _, sc := range s.scopes {
		for _, st := range slices.Concat(sc.All("error_page"), sc.All("auth_request")) {
			c, _ := s.choose(withoutQuery(st.Args[len(st.Args)-1]))
			explained[c.Location] = c.Location != nil && (c.Exact || c.Location.Handler != nil)
		}
	}
	if !slices.ContainsFunc(s.scopes, func(sc *model.Scope) bool { return len(sc.Own["internal"]) > 0 && !explained[sc] }) {
		return
	}
	for _, sc := range s.scopes {
		if model.IsUpstream(sc.Handler) {
			s.noteRedirectFrom(sc)
		}
	}
}

// routes writes the site's lines, other than its error pages. Those of head apply to all of its
// locations, and keep their meaning however Caddy sorts them.
func (s *site) routes(withHTTP bool) (head, flow []*emit.Node, p routePoint) {
	p = routePoint{names: sharedNames()}
	head = append(leftComments(s.server), s.siteSettings())
	root := model.RootOf(s.server)
	if s.hasRoot && model.IsConstant(root.Folder) {
		head = append(head, s.useRoot(s.server, &p)...)
	}
	head = append(head, timeouts(s.server, nil)...)
	if s.compressesAll {
		head = append(head, encodeLine(s.server))
	}
	for _, o := range s.refusals {
		flow = append(flow, s.refuse(o.Statement, o.Why)...)
	}
	flow = slices.Concat(flow, s.unthrottle(), s.usePages(s.server, &p))
	script, answered := s.serverScript(&p)
	flow = append(flow, script...)
	if answered {
		return head, flow, p
	}
	if s.hasRoot && !model.IsConstant(root.Folder) {
		flow, p.root = append(flow, s.useRoot(s.server, &p)...), root.Folder
	}
	if len(s.server.Script) > 0 && s.rewritesInLocations() {
		flow = append(flow, emit.Line("reroute_point", locationsPoint))
		if s.pageSets.vary {
			p.pages = "" // a request that comes back has another location's
		}
	}
	return head, append(flow, s.locations(slices.Concat(head, flow), withHTTP, p)...), p
}

func (s *site) rewritesInLocations() bool {
	return slices.ContainsFunc(s.scopes, func(sc *model.Scope) bool {
		return sc.Context&(model.InLocation|model.InLocationIf) != 0 &&
			slices.ContainsFunc(sc.Script, func(st model.Step) bool { return model.IsInternalRewrite(st) && model.RewriteFlag(st) != "break" })
	})
}

// body returns the site's routes, which keep their order wherever they are imported, and its
// error pages, which must stand directly in a site.
func (s *site) body(withHTTP bool) (routes, errorPages []*emit.Node) {
	head, flow, p := s.routes(withHTTP)
	errorPages = s.errorPages(p)
	flow = dropUnusedVars(flow, emit.Text(slices.Concat(head, flow, errorPages, s.globalTexts())))
	// Limits that come first stay outside any route, where the global block's rules reach them.
	for len(flow) > 0 && isLimitLine(emit.Ungroup(flow[:1])[0]) {
		head, flow = append(head, flow[0]), flow[1:]
	}
	return emit.Group(s.name, append(head, emit.InOrder(flow)...)), errorPages
}

func isLimitLine(n *emit.Node) bool {
	return len(n.Words) > 0 && (n.Words[0] == "limits" || n.Words[0] == "location" || model.IsLimitDirective(n.Words[0]))
}

// globalTexts returns lines that name every variable that the global block reads.
func (s *site) globalTexts() []*emit.Node {
	var list []*emit.Node
	for _, d := range s.Declarations {
		for name := range s.Variables.Reads(append(model.DefinedBy(d), d.Args...)...) {
			list = append(list, emit.Line("{vars."+model.VarName(name)+"}"))
		}
	}
	texts := s.Keys(s.HTTP)
	for _, st := range s.HTTP.Own["log_format"] {
		texts = append(texts, st.Args...)
	}
	for _, l := range s.logs {
		texts = append(texts, l.Args...)
	}
	for name := range s.Variables.Reads(texts...) {
		list = append(list, emit.Line("{vars."+model.VarName(name)+"}"))
	}
	return list
}

// dropUnusedVars takes out the lines of set whose variable nothing reads, such as one that only
// named an upstream.
func dropUnusedVars(list []*emit.Node, all string) []*emit.Node {
	var out []*emit.Node
	for _, n := range list {
		if n.Sets != "" && !n.HasMatcher() && !strings.Contains(all, "vars."+n.Sets+"}") {
			continue
		}
		copied := *n
		copied.Children = dropUnusedVars(n.Children, all)
		out = append(out, &copied)
	}
	return out
}
