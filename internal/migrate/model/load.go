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
	"github.com/caddylimits/caddy-limits/internal/nginxroute"
	"github.com/caddylimits/caddy-limits/internal/pattern"
)

// Named returns a test for the statements of some directives.
func Named(names ...string) func(nginx.Statement) bool {
	return func(s nginx.Statement) bool { return slices.Contains(names, s.Name) }
}

// load sorts the statements into scopes.
func (cfg *Config) load(statements []nginx.Statement) error {
	cfg.HTTP = (*Scope)(nil).child(nginx.Statement{Name: "http"}, InHTTP)
	if cfg.Whole = slices.ContainsFunc(statements, Named("http", "events")); !cfg.Whole {
		return cfg.fillHTTP(asHTTPLevel(statements))
	}
	for _, s := range statements {
		var err error
		switch {
		case s.Name == "http":
			cfg.HTTP.At = s.At
			err = cfg.fillHTTP(s.Block)
		case s.Name == "include":
			cfg.Report.Add(report.Remark, s, "%s cannot be read; outside the http block it holds no rules", s.Args[0])
		case syntaxOf(s.Name).where != 0 || IsLimitDirective(s.Name):
			err = s.Errorf("belongs inside the http block")
		case s.Block != nil && s.Name != "events":
			cfg.Report.Add(report.Action, s, "only the http block is carried; nothing listens for this one")
			cfg.HTTP.Left = append(cfg.HTTP.Left, s)
		case s.Name == "error_log":
			cfg.addNotCarried(cfg.HTTP, s)
		default:
			cfg.Report.List(report.TuningList, s.Name)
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

func (cfg *Config) fillHTTP(statements []nginx.Statement) error {
	if err := cfg.fill(cfg.HTTP, statements); err != nil {
		return err
	}
	cfg.assumeTypes()
	for _, sc := range cfg.Scopes()[1:] { // the headers-more module adds to the outer lines
		if own := sc.Own[MoreHeaders]; len(own) > 0 {
			sc.Own[MoreHeaders] = slices.Concat(sc.Parent.All(MoreHeaders), own)
		}
	}
	return nil
}

func (cfg *Config) fill(sc *Scope, statements []nginx.Statement) error {
	for _, s := range statements {
		if err := cfg.add(sc, s); err != nil {
			return err
		}
	}
	return nil
}

// add sorts one statement of sc by its directive.
func (cfg *Config) add(sc *Scope, s nginx.Statement) error {
	if setsRate := s.Name == "set" && len(s.Args) == 2 && s.Args[0] == "$limit_rate"; setsRate && sc.Context == InServerIf {
		s.Args = []string{chosenRate, s.Args[1]}
	} else if setsRate {
		s.Name, s.Args = "limit_rate", s.Args[1:]
	}
	want := syntaxOf(s.Name)
	switch {
	case s.Name == "include" && s.Block == nil:
		sc.ObstacleOf[s.Args[0]] = Obstacle{s, s.Args[0] + " cannot be read and may hold rules; supply it, with --conf-dir if need be, and migrate again"}
		return nil
	case IsDeclaration(s.Name):
		return cfg.declare(sc, s)
	case s.Name == "include" || IsLimitDirective(s.Name):
		return cfg.addRule(sc, s)
	case want.where == 0:
		cfg.addNotCarried(sc, s)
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
	switch err := checkSetting(s); {
	case errors.Is(err, nginxroute.ErrHeaderName):
		cfg.Report.Add(report.Left, s, "Caddy sends no header of such a name")
		sc.Left = append(sc.Left, s)
		return nil
	case err != nil:
		return err
	}
	cfg.Report.Carry(s)
	return cfg.addCarried(sc, s)
}

// addCarried files a statement that has the form that nginx wants.
func (cfg *Config) addCarried(sc *Scope, s nginx.Statement) error {
	switch s.Name {
	case "server":
		return cfg.addServer(s)
	case "location":
		return cfg.addLocation(sc, s)
	case "limit_except":
		sc.LimitExcept = sc.child(s, inLimitExcept)
		if _, err := cfg.reader.Rules(config.InLocation, []nginx.Statement{{At: s.At, Name: s.Name, Args: s.Args, Block: []nginx.Statement{}}}); err != nil {
			return err
		}
		return cfg.fill(sc.LimitExcept, s.Block)
	case "upstream":
		cfg.Upstreams[strings.ToLower(s.Args[0])] = s
	case "if", "set", "return", "rewrite", "break":
		return cfg.addStep(sc, s)
	case "proxy_pass", "grpc_pass", "fastcgi_pass", "uwsgi_pass", "scgi_pass":
		sc.Handler = &s
	case "auth_request_set":
		sc.addOwn(s)
		return cfg.Variables.assign(sc, s)
	case "proxy_redirect", "proxy_cookie_path", "proxy_cookie_domain":
		sc.addOwn(s)
		if strings.HasPrefix(s.Args[0], "~") {
			return cfg.Variables.noteGroups(s, strings.TrimLeft(s.Args[0], "~*"))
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

func (cfg *Config) addServer(s nginx.Statement) error {
	server := cfg.HTTP.child(s, InServer)
	cfg.Servers = append(cfg.Servers, server)
	if err := cfg.fill(server, s.Block); err != nil {
		return err
	}
	cfg.useChosenRate(server)
	for _, name := range ServerNames(server) {
		if expr, ok := strings.CutPrefix(name, "~"); ok {
			if err := cfg.Variables.noteGroups(s, expr); err != nil {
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

func (cfg *Config) addLocation(sc *Scope, s nginx.Statement) error {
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
		if err = cfg.Variables.noteGroups(s, loc.Pattern); err == nil {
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
	return cfg.fill(loc, s.Block)
}

func (cfg *Config) addStep(sc *Scope, s nginx.Statement) error {
	st := Step{Statement: s}
	var err error
	switch s.Name {
	case "set":
		err = cfg.Variables.assign(sc, s)
	case "return":
		if !IsStatus(s.Args[0]) && (len(s.Args) > 1 || !IsURL(s.Args[0])) {
			err = s.Errorf("%q is neither a status nor a URL", s.Args[0])
		}
	case "rewrite":
		err = cfg.Variables.noteGroups(s, s.Args[0])
		if s.Args[1] == "" || !slices.Contains([]string{"", "last", "break", "redirect", "permanent"}, RewriteFlag(st)) {
			err = s.Errorf("takes a regex, a replacement and one of last, break, redirect and permanent")
		}
	case "if":
		var c Condition
		if c, err = parseCondition(s); err == nil && c.Subject != "" {
			err = checkName(s, c.Subject)
		}
		if err == nil && c.IsRegex() {
			err = cfg.Variables.noteGroups(s, c.Operand)
		} else if err == nil {
			err = checkDollars(s, c.Operand)
		}
		st.Then = sc.child(s, InLocationIf)
		if sc.Context == InServer {
			st.Then.Context = InServerIf
		}
		if err == nil {
			err = cfg.fill(st.Then, s.Block)
		}
	}
	sc.Script = append(sc.Script, st)
	return err
}
