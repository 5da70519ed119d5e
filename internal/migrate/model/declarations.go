package model

import (
	"regexp"
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/migrate/report"
	"github.com/caddylimits/caddy-limits/internal/migrate/source"
	"github.com/caddylimits/caddy-limits/internal/nginx"
)

// IsDeclaration reports whether a directive declares a zone or defines variables.
func IsDeclaration(name string) bool {
	return slices.Contains([]string{"geo", "map", "split_clients", "geoip2", "geoip2_proxy", "geoip2_proxy_recursive", "limit_req_zone", "limit_conn_zone"}, name)
}

// IsZone reports whether a declaration is a zone's.
func IsZone(s nginx.Statement) bool { return strings.HasSuffix(s.Name, "_zone") }

// declare takes a zone, or a block that defines variables.
func (cfg *Config) declare(sc *Scope, s nginx.Statement) error {
	if sc.Context != InHTTP {
		return s.Errorf("nginx allows this only directly in the http block")
	}
	if s.Name == "geo" && len(s.Args) == 2 {
		s.Args = []string{wholeName(s.Args[0]), s.Args[1]}
	}
	checked := s
	if s.Block != nil {
		checked.Block = source.Flatten(s.Block)
	}
	var declared config.Global
	if err := cfg.reader.Global(&declared, []nginx.Statement{checked}); err != nil {
		return err
	}
	if err := checkAsNginx(checked); err != nil {
		return err
	}
	cfg.Report.Carry(s)
	if !IsZone(s) {
		return cfg.declareVariables(s)
	}
	zone := declared.Zones[0]
	if earlier, ok := cfg.zones[zone.Name]; ok {
		return s.Errorf("zone %q is already declared at %s; remove or rename one of them", zone.Name, earlier.At)
	}
	if zone.Sync {
		cfg.Report.Add(report.Differs, s, "the zone is not shared until you add a store and put sync back")
		s.Args = slices.DeleteFunc(slices.Clone(s.Args), func(arg string) bool { return arg == "sync" })
	}
	if key := s.Args[0]; IsConstant(key) && isBuiltIn(strings.ToLower(key)) {
		cfg.Report.Add(report.Trap, s, `the key %s lacks its "$", so all clients share one limit; it is written as "all"`, key)
		s.Args = append([]string{"all"}, s.Args[1:]...)
	}
	cfg.zones[zone.Name] = s
	cfg.Declarations = append(cfg.Declarations, s)
	return nil
}

func (cfg *Config) declareVariables(s nginx.Statement) error {
	for _, use := range DefinedBy(s) {
		if err := checkName(s, use); err != nil {
			return err
		}
		name := VariableName(use)
		if earlier, ok := cfg.Variables.Tables[name]; ok && earlier.At != s.At {
			cfg.Report.Add(report.Trap, earlier, "has no effect, because %s defines the same variable", s.At)
		}
		cfg.Declarations = slices.DeleteFunc(cfg.Declarations, func(earlier nginx.Statement) bool {
			return cfg.Variables.Tables[name].Name != "" && slices.ContainsFunc(DefinedBy(earlier), func(other string) bool { return VariableName(other) == name })
		})
		cfg.Variables.define(name, s)
	}
	cfg.Declarations = append(cfg.Declarations, s)
	return nil
}

// nginxParameters are those that nginx itself takes. The plugin takes more.
var nginxParameters = map[string]*regexp.Regexp{
	"limit_req":       regexp.MustCompile(`^(zone=[^$]+|burst=\d+|delay=\d+|nodelay)$`),
	"limit_req_zone":  regexp.MustCompile(`^(zone=[^$]+|rate=[^${]+|sync)$`),
	"limit_conn":      regexp.MustCompile(`^[^$=]+$`),
	"limit_conn_zone": regexp.MustCompile(`^zone=[^$]+$`),
}

// checkAsNginx finds the faults in a statement that the plugin's reader has let pass.
func checkAsNginx(s nginx.Statement) error {
	for i, arg := range s.Args {
		if allowed := nginxParameters[s.Name]; allowed != nil && (i > 0 || !IsZone(s)) && !allowed.MatchString(arg) {
			return s.Errorf("nginx has no parameter %q", arg)
		}
	}
	if err := checkDollars(s, s.Args...); err != nil {
		return err
	}
	if s.Name != "map" {
		return nil
	}
	for _, entry := range s.Block {
		if err := checkDollars(nginx.Statement{At: entry.At, Name: s.Name}, entry.Args...); err != nil {
			return err
		}
	}
	return nil
}

// zoneOf returns the name of the zone that a statement declares or uses.
func zoneOf(s nginx.Statement) string {
	if s.Name == "limit_conn" {
		return s.Args[0]
	}
	for _, arg := range s.Args {
		if value, ok := strings.CutPrefix(arg, "zone="); ok {
			name, _, _ := strings.Cut(value, ":")
			return name
		}
	}
	return ""
}
