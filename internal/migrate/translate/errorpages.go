package translate

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/migrate/emit"
	"github.com/caddylimits/caddy-limits/internal/migrate/model"
	"github.com/caddylimits/caddy-limits/internal/migrate/report"
	"github.com/caddylimits/caddy-limits/internal/nginx"
)

// pageSets are a server's different lists of error pages. A request notes in a variable which
// one is in force, unless it can only be the one.
type pageSets struct {
	lists  [][]nginx.Statement
	owners []string // names for the levels that have them
	vary   bool
	tagged bool
}

func (s *site) findPageSets() pageSets {
	sets, taken := pageSets{}, emit.Names{}
	for _, sc := range s.scopes {
		if list := sc.All("error_page"); sets.index(list) < 0 {
			sets.lists, sets.owners = append(sets.lists, list), append(sets.owners, taken.Fresh(hintOf(sc)))
		}
	}
	sets.vary = len(sets.lists) > 1
	sets.tagged = sets.vary || s.sharesErrors && len(sets.lists[0]) > 0
	return sets
}

func (sets pageSets) index(list []nginx.Statement) int {
	return slices.IndexFunc(sets.lists, func(other []nginx.Statement) bool { return model.SameStatements(list, other) })
}

func (s *site) pagesTag(i int) string {
	if len(s.pageSets.lists[i]) == 0 {
		return "none"
	}
	if i == 0 {
		return s.name
	}
	return s.name + "_" + s.pageSets.owners[i]
}

func (s *site) usePages(sc *model.Scope, p *routePoint) []*emit.Node {
	if !s.pageSets.tagged || p.inError {
		return nil
	}
	tag := s.pagesTag(s.pageSets.index(sc.All("error_page")))
	unchanged := tag == p.pages || p.pages == "" && tag == "none" && !s.reroutes
	p.pages = tag
	if unchanged {
		return nil
	}
	return emit.Nodes(emit.Line("vars", "error_pages", tag))
}

func (s *site) errorPages(outer routePoint) []*emit.Node {
	var lines []*emit.Node
	for i, list := range s.pageSets.lists {
		for _, st := range list {
			page := model.PageOf(st)
			p := routePoint{names: maps.Clone(outer.names), inError: true, status: page.Status}
			if slices.ContainsFunc(page.Codes, func(code string) bool { return code >= "494" && code <= "497" }) {
				s.Report.Add(report.Differs, st, "Caddy answers a bad header, certificate or protocol itself, so codes 494 to 497 reach no page")
			}
			body := s.errorPage(st, page, p)
			if first := emit.DirectivesIn(body); len(first) == 0 || first[0].Words[0] != "nginx" {
				body = append(emit.Nodes(emit.Line("nginx")), body...)
			}
			if s.pageSets.tagged {
				name := p.names.Matcher("own pages")
				body = emit.Nodes(emit.Matcher(name, emit.Line("vars", "error_pages", s.pagesTag(i))), emit.When(name, body))
			}
			lines = append(lines, emit.Block(emit.InOrder(body), append([]string{"handle_errors"}, page.Codes...)...).From(st.At))
		}
	}
	return emit.Group(hintOf(cmp.Or(s.server.Owner("error_page"), s.server))+" error pages", lines)
}

// mayRedirectInternally reports whether a request for a path may be sent on from loc to a location by its URI.
func mayRedirectInternally(loc *model.Scope, path string) bool {
	tryFiles := loc.Own["try_files"]
	return strings.HasSuffix(path, "/") && loc.ServesFiles() ||
		len(tryFiles) > 0 && strings.IndexAny(tryFiles[0].Args[len(tryFiles[0].Args)-1], "=@") != 0 ||
		slices.ContainsFunc(loc.Steps(), func(st model.Step) bool { return model.IsInternalRewrite(st) && model.RewriteFlag(st) != "break" })
}

func (s *site) errorPage(st nginx.Statement, page model.ErrorPage, p routePoint) []*emit.Node {
	if why := s.Variables.Fault(page.Target); why != "" {
		s.Report.Add(report.Left, st, "%s", why)
		return emit.Nodes(notCarried(st))
	}
	if strings.HasPrefix(page.Target, "@") {
		return s.named(st, page.Target, p)
	}
	redirectStatus := page.Status
	if !model.IsRedirectStatus(redirectStatus) {
		redirectStatus = "302"
	}
	redirect := emit.Line("redir", "*", s.expand(page.Target, asURL), redirectStatus)
	if model.IsURL(page.Target) || !strings.HasPrefix(page.Target, "/") && !strings.HasPrefix(page.Target, "$") {
		return emit.Nodes(redirect)
	}
	var lines []*emit.Node
	if first := model.VariableUse.FindString(page.Target); strings.HasPrefix(page.Target, "$") && !strings.HasSuffix(model.VariableName(first), "uri") {
		name := p.names.Matcher("page elsewhere")
		lines = emit.Nodes(emit.Matcher(name, emit.Not(emit.Line("limit_var", s.forLimits(page.Target, nil), "~^/"))), emit.When(name, emit.Nodes(redirect)))
	}
	uri, path := s.withOwnQuery(page.Target), withoutQuery(page.Target)
	// nginx runs the server's script again, which may refuse what would now be a success.
	runsScript := page.Status != model.ErrorStatus || s.scriptNotices(s.server, path[strings.LastIndexByte(path, '/')+1:])
	if routes, inlined := s.internalRequest(path, runsScript, p); inlined {
		rewrite := "nginx_rewrite"
		if model.IsConstant(page.Target) {
			rewrite = "rewrite"
		}
		return append(emit.Nodes(emit.Line("method", "GET"), emit.Line(rewrite, "*", uri)), isolate(routes)...)
	}
	s.noteRedirectFrom(s.server)
	s.reroutesErrors = true
	reroute := emit.Line("reroute", "*", uri)
	if page.Status != "" {
		reroute.Words = append(reroute.Words, "status="+page.Status)
	}
	return append(lines, emit.Line("method", "GET"), reroute)
}

// internalRequest writes, in place, the routes that a request for a fixed path would take. It does
// not if that request may be sent on again.
func (s *site) internalRequest(path string, runsScript bool, p routePoint) (lines []*emit.Node, inlined bool) {
	c, known := s.choose(path)
	rewritten := func(st model.Step) bool {
		if !model.IsInternalRewrite(st) {
			return false
		}
		regex, _ := model.Compile(st.Statement, st.Args[0]) // checked when it was read
		return model.MayMatch(regex, path)
	}
	if !known || !model.IsConstant(path) && !p.isSubrequest || mayRedirectInternally(c.Location, path) || slices.ContainsFunc(s.server.Steps(), rewritten) {
		return nil, false
	}
	p.isFile = true
	if runsScript {
		script, _ := s.serverScript(&p)
		lines = isolate(script)
	}
	body := isolate(s.sendTo(c.Location, p))
	if len(c.Regexes) > 0 && usesMatch(emit.Text(body)) {
		name := p.names.Matcher(hintOf(c.Location)) // to set the regex's groups
		body = emit.Nodes(emit.Matcher(name, pathTests(c)...), emit.Block(body, "route", name))
	} else if clash(lines, body) {
		body = emit.Nodes(emit.Block(body, "route"))
	}
	return append(lines, body...), true
}
