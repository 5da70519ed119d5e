package translate

import (
	"cmp"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/migrate/emit"
	"github.com/caddylimits/caddy-limits/internal/migrate/model"
	"github.com/caddylimits/caddy-limits/internal/migrate/pathregex"
)

// rewrite writes a rewrite. stops says that it and all later steps end the script in place.
func (sc *script) rewrite(at *model.Scope, st model.Step, last, stops bool, p *routePoint) (lines []*emit.Node, ended bool) {
	expr, replacement, flag := st.Args[0], st.Args[1], model.RewriteFlag(st)
	if why := sc.Variables.Fault(replacement); why != "" {
		return sc.refuse(st.Statement, why), false
	}
	if strings.Contains(expr, "(") {
		defer func(before bool) { sc.rawGroups = before }(sc.rawGroups)
		sc.rawGroups = false
	}
	uri := sc.rewriteTarget(st)
	always := pathregex.MatchesAll(expr)
	body := emit.Nodes(emit.Line("rewrite", "*", uri))
	if hasVariableQuery(st) {
		body[0].Words[0] = "nginx_rewrite"
	}
	if sc.owner == sc.server && !model.IsRedirect(st) && slices.ContainsFunc(sc.scopes, func(loc *model.Scope) bool { return len(loc.Own["internal"]) > 0 }) {
		body, stops = append(body, emit.Line("vars", "rerouted", "yes")), false
	}
	bare := false
	switch {
	case model.IsRedirect(st):
		status := "302"
		if flag == "permanent" {
			status = "301"
		}
		body, ended = emit.Nodes(emit.Line("redir", "*", uri, status)), true
	case stops && !sc.mayHaveRewritten && sc.stops == 0 && len(sc.overridingIfs) == 0:
		bare = true
		p.isFile = false
	case sc.owner == sc.server && flag != "":
		body = append(body, sc.stop(last)...)
	case sc.owner == sc.server:
		bare = last && len(body) == 1 && len(at.Script) == 1
	case flag == "break":
		after := *p
		after.rewritten, after.isFile = true, false
		body, ended = append(body, isolate(sc.finish(at, after))...), true
	case flag == "last" || last:
		body, ended = emit.Nodes(sc.chooseAgain(uri)), true
	default:
		body, sc.mayHaveRewritten = append(body, emit.Line("vars", "rewritten", "yes")), true
	}
	if always && (bare || ended) && !strings.Contains(uri, "{location.") && !strings.Contains(uri, "{vars.limit_") {
		return body, ended
	}
	name := p.names.Matcher("rewrite " + patternHint(expr))
	test := emit.Matcher(name, emit.Line("location", "~", expr))
	if bare {
		return emit.Nodes(test, emit.Line(body[0].Words[0], name, uri)), false
	}
	return emit.Nodes(test, emit.When(name, body)), ended && always
}

// isolate lets lines that hold a rewrite follow another rewrite.
func isolate(lines []*emit.Node) []*emit.Node {
	if emit.HasDirective(lines, "rewrite") {
		return emit.Nodes(emit.Block(lines, "route"))
	}
	return lines
}

func (s *site) chooseAgain(uri string) *emit.Node {
	s.reroutes = true
	words := []string{"reroute", "*"}
	if uri != "" {
		words = append(words, uri)
	}
	if len(s.server.Script) > 0 {
		words = append(words, "point="+locationsPoint)
	}
	return emit.Line(words...)
}

// hasVariableQuery reports whether a rewrite builds a query that Caddy's rewrite would escape.
func hasVariableQuery(st model.Step) bool {
	replacement, dropsQuery := strings.CutSuffix(st.Args[1], "?")
	_, query, hasQuery := strings.Cut(replacement, "?")
	return hasQuery && (!dropsQuery || !model.IsConstant(query))
}

// rewriteTarget follows nginx: the old query is kept after any new one, unless a "?" ends the text.
func (s *site) rewriteTarget(st model.Step) string {
	replacement, dropsQuery := strings.CutSuffix(model.WithOwnGroups(st), "?")
	path, query, hasQuery := strings.Cut(replacement, "?")
	uri := s.expand(path, asWholePath)
	if model.IsRedirect(st) {
		uri = s.expand(path, asURL)
	}
	if hasQuery {
		uri += "?" + s.expand(query, asQuery)
	}
	switch {
	case hasQuery && !dropsQuery:
		return uri + "{nginx.and_query}"
	case model.IsRedirect(st) && !dropsQuery:
		return uri + "{?query}"
	case !model.IsRedirect(st) && dropsQuery && !hasQuery:
		return uri + "?"
	}
	return uri
}

var statusUse = regexp.MustCompile(`\$(?:status\b|\{status\})`)

// answer writes a return.
func (s *site) answer(at *model.Scope, st model.Step, p routePoint) []*emit.Node {
	code, body := "302", st.Args[len(st.Args)-1]
	if model.IsStatus(st.Args[0]) {
		code = st.Args[0]
		if len(st.Args) == 1 {
			body = ""
		}
	}
	if why := s.Variables.Fault(body); why != "" {
		return s.refuse(st.Statement, why)
	}
	switch {
	case body == "" && code >= "300":
		return s.fail(at, code, p)
	case model.IsRedirectStatus(code):
		return emit.Nodes(emit.Line("redir", "*", s.expand(body, asURL), code))
	case p.status != "":
		code = p.status
	}
	var lines []*emit.Node
	if model.HasBody(st) && !p.isSubrequest && !p.inOwnSite {
		lines = emit.Nodes(emit.Line("header", "Content-Type", s.typeOfReturn(at, p)))
	}
	if body == "" && model.IsStatus(code) {
		return append(lines, emit.Line("respond", code))
	}
	if model.IsStatus(code) { // there is no response yet for $status to read
		body = statusUse.ReplaceAllString(body, code)
	}
	return append(lines, withoutMatcher("respond", s.expand(body, asText), code))
}

// typeOfReturn is the media type that nginx gives a return's text, by the URI's extension.
func (s *site) typeOfReturn(at *model.Scope, p routePoint) string {
	if loc := at.Location(); loc.IsExact() && !p.sentOn && !slices.ContainsFunc(loc.Steps(), model.IsInternalRewrite) && !strings.Contains(loc.Pattern, "/.") {
		extension := strings.ToLower(strings.TrimPrefix(path.Ext(loc.Pattern), "."))
		return escape(cmp.Or(at.MediaTypes()[extension], at.Value("default_type", "text/plain")), asText)
	}
	return "{nginx.uri_type}"
}

// withoutMatcher keeps Caddy from reading the first argument as a matcher.
func withoutMatcher(directive string, args ...string) *emit.Node {
	if strings.IndexAny(args[0], "/@*") == 0 {
		args = append([]string{"*"}, args...)
	}
	return emit.Line(append([]string{directive}, args...)...)
}

// fail ends a request with a status, through the error page for it if there is one.
func (s *site) fail(at *model.Scope, code string, p routePoint) []*emit.Node {
	switch {
	case code == "444":
		return emit.Nodes(emit.Line("abort"))
	case !p.inError && slices.Contains(model.PageCodes(at), code):
		return append(s.usePages(at, &p), emit.Line("error", code))
	}
	return emit.Nodes(emit.Line("respond", code))
}
