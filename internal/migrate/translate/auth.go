package translate

import (
	"cmp"
	"path/filepath"
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/htpasswd"
	"github.com/caddylimits/caddy-limits/internal/migrate/emit"
	"github.com/caddylimits/caddy-limits/internal/migrate/model"
	"github.com/caddylimits/caddy-limits/internal/migrate/report"
	"github.com/caddylimits/caddy-limits/internal/migrate/source"
	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/textfile"
)

// authenticate writes auth_basic and auth_request, with the access rules under satisfy any.
func (s *site) authenticate(sc *model.Scope, p routePoint) []*emit.Node {
	if !sc.Authenticates() || p.isSubrequest {
		return nil
	}
	var lines, body []*emit.Node
	for _, st := range slices.Concat(sc.All("auth_basic"), sc.All("auth_basic_user_file")) {
		if why := s.Variables.Fault(st.Args...); why != "" && sc.AsksPassword() {
			return s.refuse(st, why)
		}
	}
	realm, _ := sc.Last("auth_basic")
	if sc.AsksPassword() {
		body = emit.Nodes(emit.Line("auth_basic", cmp.Or(s.forSettings(realm.Args[0]), " ")).From(realm.At), s.userFile(sc))
	}
	if sc.AsksService() {
		body = append(body, s.authRequest(sc, p)...)
	}
	if st, ok := sc.Last("auth_delay"); ok {
		body = append(body, emit.Line("auth_delay", st.Args[0]).From(st.At))
	}
	words := []string{"nginx_auth"}
	if rules := sc.All(model.Access); sc.SatisfiesAny() {
		// With a realm that is off, a client that no rule speaks of gets in, and one that is denied does not.
		denies := slices.ContainsFunc(source.Flatten(rules), model.Named("deny"))
		if sc.AsksPassword() && (sc.AsksService() || denies && !model.IsConstant(realm.Args[0])) {
			body = append(body, emit.Line("satisfy", "any"))
		}
		if flat := source.Flatten(rules); denies && !sc.AsksService() && !model.IsConstant(realm.Args[0]) && flat[len(flat)-1].Args[0] != "all" {
			s.Report.Add(report.Differs, realm, "where the realm is off, a client that no allow line names is refused")
		}
		if len(rules) > 0 {
			satisfy, _ := sc.Last("satisfy")
			name := p.names.Matcher("not allowed by address")
			lines, words = emit.Nodes(emit.Matcher(name, emit.Not(emit.Block(s.ruleLines(rules, ""), "access_list"))).From(satisfy.At)), append(words, name)
		}
	}
	return emit.Group(hintOf(sc.Owner("auth_basic", "auth_request"))+" auth", append(lines, emit.Block(body, words...)))
}

func (s *site) userFile(sc *model.Scope) *emit.Node {
	st, _ := sc.Last("auth_basic_user_file")
	if !model.IsConstant(st.Args[0]) {
		return emit.Line("auth_basic_user_file", s.forSettings(st.Args[0]), filepath.ToSlash(s.Source.DataFile("."))).From(st.At)
	}
	name := s.Source.DataFile(st.Args[0])
	accounts, err := textfile.Read(name)
	if err != nil {
		s.Report.Add(report.Remark, st, "%s cannot be read here; nobody can sign in unless Caddy's user can read it on the server", name)
	} else {
		s.Report.Add(report.Remark, st, "Caddy reads %s for each request, as nginx did, so its user needs access to it", name)
	}
	var users []string
	for user, hash := range htpasswd.Accounts(accounts) {
		if htpasswd.IsUnsupported(hash) {
			users = append(users, nginx.Excerpt(user))
		}
	}
	if len(users) > 0 {
		s.Report.Add(report.Action, st, "these users have a kind of hash that Caddy cannot read, and need a new one from htpasswd -B: %s", strings.Join(users, ", "))
	}
	return emit.Line("auth_basic_user_file", escape(name, asText)).From(st.At)
}

// authRequest writes auth_request with the routes of the location that answers it.
func (s *site) authRequest(sc *model.Scope, p routePoint) []*emit.Node {
	st, _ := sc.Last("auth_request")
	path := st.Args[0]
	if !model.IsConstant(path) || strings.Contains(path, "?") {
		s.Report.Add(report.Trap, st, "nginx takes no variable or query here, so all of %s is a path", nginx.Excerpt(path))
	}
	// The subrequest has its caller's variables, and so its root, but starts from the site's settings.
	inner := routePoint{names: p.names, inError: true, isSubrequest: true}
	routes, inlined := s.internalRequest(path, s.scriptNotices(s.server, filepath.Base(path)), inner)
	if !inlined {
		s.noteRedirectFrom(sc)
		routes = emit.Nodes(emit.Line("reroute", "*"))
	}
	lines := emit.Nodes(emit.Block(emit.InOrder(routes), "auth_request", path).From(st.At))
	for _, set := range sc.All("auth_request_set") {
		value := s.forSettings(set.Args[1])
		if model.VariableName(set.Args[1]) == model.VariableName(set.Args[0]) {
			value = set.Args[1] // the built-in variable, which this one hides elsewhere
		}
		if why := s.Variables.Fault(set.Args[1]); why != "" {
			s.Report.Add(report.Differs, set, "%s, so the value is left empty", why)
			value = ""
		}
		lines = append(lines, emit.Line("auth_request_set", model.VarName(model.VariableName(set.Args[0])), value).From(set.At))
	}
	return lines
}
