package model

import (
	"errors"
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/location"
	"github.com/caddylimits/caddy-limits/internal/migrate/pathregex"
	"github.com/caddylimits/caddy-limits/internal/migrate/report"
	"github.com/caddylimits/caddy-limits/internal/migrate/source"
	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/pattern"
)

// Named returns a test for the statements of some directives.
func Named(names ...string) func(nginx.Statement) bool {
	return func(s nginx.Statement) bool { return slices.Contains(names, s.Name) }
}

// load sorts the statements into scopes.
func (t *Config) load(statements []nginx.Statement) error {
	t.HTTP = (*Scope)(nil).child(nginx.Statement{Name: "http"}, InHTTP)
	if t.Whole = slices.ContainsFunc(statements, Named("http", "events")); !t.Whole {
		return t.fillHTTP(asHTTPLevel(statements))
	}
	for _, s := range statements {
		var err error
		switch {
		case s.Name == "http":
			t.HTTP.At = s.At
			err = t.fillHTTP(s.Block)
		case s.Name == "include":
			t.Report.Add(report.Remark, s, "%s cannot be read; outside the http block it holds no rules", s.Args[0])
		case syntaxOf(s.Name).where != 0 || IsLimitDirective(s.Name):
			err = s.Errorf("belongs inside the http block")
		case s.Block != nil && s.Name != "events":
			t.Report.Add(report.Action, s, "only the http block is carried; nothing listens for this one")
			t.HTTP.Left = append(t.HTTP.Left, s)
		case s.Name == "error_log":
			t.setAside(t.HTTP, s)
		default:
			t.Report.List(report.TuningList, s.Name)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// asHTTPLevel puts around a fragment the server and location blocks that it needs.
func asHTTPLevel(statements []nginx.Statement) []nginx.Statement {
	for _, wrap := range []struct {
		outer Context
		nginx.Statement
	}{{InHTTP | InServer, nginx.Statement{Name: "location", Args: []string{"/"}}}, {InHTTP, nginx.Statement{Name: "server"}}} {
		needsBlock := func(s nginx.Statement) bool {
			where := syntaxOf(s.Name).where
			return where != 0 && where&wrap.outer == 0
		}
		first := slices.IndexFunc(statements, needsBlock)
		if first < 0 || slices.ContainsFunc(statements, Named(wrap.Name, "server")) {
			continue
		}
		wrap.At = statements[first].At
		var outside []nginx.Statement
		for _, s := range statements {
			if where := syntaxOf(s.Name).where; IsDeclaration(s.Name) || where != 0 && where&^wrap.outer == 0 {
				outside = append(outside, s)
			} else {
				wrap.Block = append(wrap.Block, s)
			}
		}
		statements = append(outside, wrap.Statement)
	}
	return statements
}

func (t *Config) fillHTTP(statements []nginx.Statement) error {
	if err := t.fill(t.HTTP, statements); err != nil {
		return err
	}
	t.assumeTypes()
	for _, sc := range t.Scopes()[1:] { // the headers-more module adds to the outer lines
		if own := sc.Own[MoreHeaders]; len(own) > 0 {
			sc.Own[MoreHeaders] = slices.Concat(sc.Parent.All(MoreHeaders), own)
		}
	}
	return nil
}

func (t *Config) fill(sc *Scope, statements []nginx.Statement) error {
	for _, s := range statements {
		if err := t.add(sc, s); err != nil {
			return err
		}
	}
	return nil
}

func (t *Config) add(sc *Scope, s nginx.Statement) error {
	if setsRate := s.Name == "set" && len(s.Args) == 2 && s.Args[0] == "$limit_rate"; setsRate && sc.Context == InServerIf {
		s.Args = []string{chosenRate, s.Args[1]}
	} else if setsRate {
		s.Name, s.Args = "limit_rate", s.Args[1:]
	}
	want := syntaxOf(s.Name)
	switch {
	case s.Name == "include" && s.Block == nil:
		sc.Unknown[s.Args[0]] = Obstacle{s, s.Args[0] + " cannot be read and may hold rules; supply it, with --conf-dir if need be, and migrate again"}
		return nil
	case IsDeclaration(s.Name):
		return t.declare(sc, s)
	case s.Name == "include" || IsLimitDirective(s.Name):
		return t.addRule(sc, s)
	case want.where == 0:
		t.setAside(sc, s)
		return nil
	}
	if err := checkSyntax(s, want, sc.Context); err != nil {
		return err
	}
	if first, ok := firstWithVariables[s.Name]; ok && first < len(s.Args) {
		if err := checkDollars(s, s.Args[first:]...); err != nil {
			return err
		}
	}
	if err := checkSetting(s); err != nil && strings.Contains(s.Name, "_header") && strings.HasSuffix(err.Error(), "cannot name a header") {
		t.Report.Add(report.Left, s, "Caddy sends no header of such a name")
		sc.Left = append(sc.Left, s)
		return nil
	} else if err != nil {
		return err
	}
	t.Report.Carry(s)
	switch s.Name {
	case "server":
		return t.addServer(s)
	case "location":
		return t.addLocation(sc, s)
	case "limit_except":
		sc.LimitExcept = sc.child(s, inLimitExcept)
		if _, err := t.reader.Rules(config.InLocation, []nginx.Statement{{At: s.At, Name: s.Name, Args: s.Args, Block: []nginx.Statement{}}}); err != nil {
			return err
		}
		return t.fill(sc.LimitExcept, s.Block)
	case "upstream":
		t.Upstreams[strings.ToLower(s.Args[0])] = s
	case "if", "set", "return", "rewrite", "break":
		return t.addStep(sc, s)
	case "proxy_pass", "grpc_pass", "fastcgi_pass", "uwsgi_pass", "scgi_pass":
		sc.Handler = &s
	case "auth_request_set":
		sc.addOwn(s)
		return t.Variables.assign(sc, s)
	case "proxy_redirect", "proxy_cookie_path", "proxy_cookie_domain":
		sc.addOwn(s)
		if strings.HasPrefix(s.Args[0], "~") {
			return t.Variables.noteGroups(s, strings.TrimLeft(s.Args[0], "~*"))
		}
	case "types":
		s.Block = source.Flatten(s.Block)
		sc.addOwn(s)
	case "alias":
		sc.Own["root"] = []nginx.Statement{s}
	default:
		sc.addOwn(s)
	}
	return checkValues(s)
}

func (t *Config) addServer(s nginx.Statement) error {
	server := t.HTTP.child(s, InServer)
	t.Servers = append(t.Servers, server)
	if err := t.fill(server, s.Block); err != nil {
		return err
	}
	t.useChosenRate(server)
	for _, name := range ServerNames(server) {
		if expr, ok := strings.CutPrefix(name, "~"); ok {
			if err := t.Variables.noteGroups(s, expr); err != nil {
				return err
			}
		}
	}
	if _, err := location.New(specs(server.Locations)); err != nil {
		if fault, ok := errors.AsType[*location.SpecError[*Scope]](err); ok {
			return fault.Value.Errorf("%w", fault.Err)
		}
		return err
	}
	if !slices.ContainsFunc(server.Locations, func(loc *Scope) bool { return loc.Pattern == "/" && !loc.IsExact() && !loc.IsRegex() }) {
		// nginx serves a path that no location matches with the server's own directives.
		rest := server.child(nginx.Statement{At: s.At, Name: "location", Args: []string{"/"}}, InLocation)
		rest.Pattern, rest.Handler = "/", server.Handler
		rest.Own["try_files"] = server.Own["try_files"]
		server.Locations = append(server.Locations, rest)
	}
	return nil
}

func specs(locations []*Scope) []location.Spec[*Scope] {
	var list []location.Spec[*Scope]
	for _, loc := range locations {
		if !loc.IsNamed() {
			list = append(list, location.Spec[*Scope]{Modifier: loc.Modifier, Pattern: loc.Pattern, Value: loc, Nested: specs(loc.Locations)})
		}
	}
	return list
}

func (t *Config) addLocation(sc *Scope, s nginx.Statement) error {
	spec, err := config.LocationOf(s.Args)
	if err != nil {
		return s.Errorf("%w", err)
	}
	loc := sc.child(s, InLocation)
	loc.Modifier, loc.Pattern = spec.Modifier, spec.Pattern
	switch {
	case spec.Modifier == "@" || sc.IsNamed():
		return s.Errorf("nginx does not allow this location here")
	case loc.IsRegex():
		if err = t.Variables.noteGroups(s, loc.Pattern); err == nil {
			loc.Start = pathregex.AnchoredPrefix(loc.Pattern)
			loc.regex, err = pattern.Compile(loc.Pattern, loc.Modifier == "~*")
		}
	case spec.Modifier == "" && strings.HasPrefix(spec.Pattern, "@"):
		loc.Modifier = "@"
		if sc.Context != InServer {
			return s.Errorf("a named location must stand directly in a server")
		}
	}
	if err != nil {
		return err
	}
	sc.Locations = append(sc.Locations, loc)
	return t.fill(loc, s.Block)
}

func (t *Config) addStep(sc *Scope, s nginx.Statement) error {
	st := Step{Statement: s}
	var err error
	switch s.Name {
	case "set":
		err = t.Variables.assign(sc, s)
	case "return":
		if !IsStatus(s.Args[0]) && (len(s.Args) > 1 || !IsURL(s.Args[0])) {
			err = s.Errorf("%q is neither a status nor a URL", s.Args[0])
		}
	case "rewrite":
		err = t.Variables.noteGroups(s, s.Args[0])
		if s.Args[1] == "" || !slices.Contains([]string{"", "last", "break", "redirect", "permanent"}, RewriteFlag(st)) {
			err = s.Errorf("takes a regex, a replacement and one of last, break, redirect and permanent")
		}
	case "if":
		var c Condition
		if c, err = parseCondition(s); err == nil && c.Subject != "" {
			err = checkName(s, c.Subject)
		}
		if err == nil && c.IsRegex() {
			err = t.Variables.noteGroups(s, c.Operand)
		} else if err == nil {
			err = checkDollars(s, c.Operand)
		}
		st.Then = sc.child(s, InLocationIf)
		if sc.Context == InServer {
			st.Then.Context = InServerIf
		}
		if err == nil {
			err = t.fill(st.Then, s.Block)
		}
	}
	sc.Script = append(sc.Script, st)
	return err
}
