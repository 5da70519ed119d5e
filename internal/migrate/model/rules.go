package model

import (
	"maps"
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/migrate/report"
	"github.com/caddylimits/caddy-limits/internal/migrate/source"
	"github.com/caddylimits/caddy-limits/internal/nginx"
)

// A Kind is a family of rules that a location inherits or replaces as a whole.
type Kind struct {
	Name     string // the key of its lines in Scope.Own
	Settings []Setting
	// StatusVar is set once a request has met a limit of this kind. nginx then passes over those
	// of any location that the request is sent on to.
	StatusVar string
	where     Context
}

// Setting is a directive that adjusts a kind of rule, with its default.
type Setting struct{ Name, Initial string }

func limitSettings(prefix string) []Setting {
	return []Setting{{prefix + "_status", "503"}, {prefix + "_dry_run", "off"}, {prefix + "_log_level", "error"}}
}

// AccessKind is that of allow and deny.
var AccessKind = Kind{Access, nil, "", anyLevel | inLimitExcept}

// Kinds are in the order in which nginx applies them.
var Kinds = []Kind{
	{"limit_req", limitSettings("limit_req"), "limit_req_status", anyLevel},
	{"limit_conn", limitSettings("limit_conn"), "limit_conn_status", anyLevel},
	AccessKind,
	{"limit_rate", []Setting{{"limit_rate_after", "0"}}, "", anyLevel | InLocationIf},
}

// kindOf returns the kind that a directive belongs to, and its key in Scope.Own.
func kindOf(directive string) (k Kind, key string, ok bool) {
	switch directive {
	case "allow", "deny", "include":
		directive = Access
	case Access:
		return Kind{}, "", false
	}
	for _, k := range Kinds {
		if k.Name == directive || slices.ContainsFunc(k.Settings, func(s Setting) bool { return s.Name == directive }) {
			return k, directive, true
		}
	}
	return Kind{}, "", false
}

// IsLimitDirective reports whether the plugin reads the directive as a rule or a rule's setting.
func IsLimitDirective(name string) bool {
	_, _, ok := kindOf(name)
	return ok
}

func (cfg *Config) addRule(sc *Scope, s nginx.Statement) error {
	k, key, _ := kindOf(s.Name)
	if k.where&sc.Context == 0 {
		return s.Errorf("nginx does not allow this directive here")
	}
	if _, err := cfg.reader.Rules(config.InLocation, source.Flatten([]nginx.Statement{s})); err != nil {
		return err
	}
	if err := checkAsNginx(s); err != nil && key != Access {
		return err
	}
	switch earlier := sc.Own[key]; {
	case key == Access || len(earlier) == 0:
	case key == "limit_rate":
		sc.Own[key] = nil // set $limit_rate overrides the directive
	default: // a setting stands once, and a limit once for each zone
		if i := slices.IndexFunc(earlier, func(other nginx.Statement) bool { return key != k.Name || zoneOf(other) == zoneOf(s) }); i >= 0 {
			return s.Errorf("repeats %s; remove one of them", earlier[i].At)
		}
	}
	cfg.Report.Carry(s)
	sc.Own[key] = append(sc.Own[key], s)
	return nil
}

// chosenRate takes the place of $limit_rate where a server's if sets it.
const chosenRate = "$chosen_rate"

func (cfg *Config) useChosenRate(server *Scope) {
	steps := server.Steps()
	i := slices.IndexFunc(steps, func(st Step) bool { return st.Name == "set" && st.Args[0] == chosenRate })
	if i < 0 {
		return
	}
	initial := nginx.Statement{At: steps[i].At, Name: "set", Args: []string{chosenRate, server.Value("limit_rate", "0")}}
	_ = cfg.Variables.assign(server, initial) // the name is a good one
	server.Script = slices.Insert(server.Script, 0, Step{Statement: initial})
	server.Own["limit_rate"] = []nginx.Statement{{At: initial.At, Name: "limit_rate", Args: []string{chosenRate}}}
	if slices.ContainsFunc(server.Walk()[1:], func(sc *Scope) bool { return len(sc.Own["limit_rate"]) > 0 }) {
		cfg.Report.Add(report.Differs, steps[i].Statement, "a location's own limit_rate wins over this one")
	}
}

// checkRules finds the rules whose zone or variables are not there.
func (cfg *Config) checkRules() error {
	for _, sc := range cfg.Scopes() {
		for _, s := range slices.Concat(sc.Own["limit_req"], sc.Own["limit_conn"]) {
			name := zoneOf(s)
			switch zone, declared := cfg.zones[name]; {
			case declared && zone.Name != s.Name+"_zone":
				return s.Errorf("zone %q is declared by %s at %s", name, zone.Name, zone.At)
			case declared:
				cfg.BrokenRules[s.String()] = cfg.Variables.LimitsFault(zone.Args[0])
			case cfg.Whole && !cfg.Source.Incomplete:
				return s.Errorf("no %s_zone declares zone %q", s.Name, name)
			default:
				cfg.BrokenRules[s.String()] = "zone " + nginx.Excerpt(name) + " is declared in no file that was read; migrate the whole nginx.conf, or the output of nginx -T"
			}
		}
		for _, s := range slices.Concat(sc.Own["limit_rate"], sc.Own["limit_rate_after"]) {
			cfg.BrokenRules[s.String()] = cfg.Variables.LimitsFault(s.Args...)
		}
	}
	maps.DeleteFunc(cfg.BrokenRules, func(_, why string) bool { return why == "" })
	return nil
}

// Scopes returns the http level and all that is in it, each before those inside it.
func (cfg *Config) Scopes() []*Scope {
	list := []*Scope{cfg.HTTP}
	for _, server := range cfg.Servers {
		list = append(list, server.Walk()...)
	}
	return list
}

// BrokenAt returns the rules in force at sc that cannot be carried.
func (cfg *Config) BrokenAt(sc *Scope) []Obstacle {
	var list []Obstacle
	for _, directive := range []string{"limit_req", "limit_conn", "limit_rate", "limit_rate_after"} {
		for _, s := range sc.All(directive) {
			if why := cfg.BrokenRules[s.String()]; why != "" {
				list = append(list, Obstacle{s, why})
			}
		}
	}
	return list
}

// Rules returns the lines of a kind that refuse requests at sc. Under satisfy any, allow and deny
// do not: they only say who needs no password.
func (sc *Scope) Rules(k Kind) []nginx.Statement {
	if k.Name == Access && sc.SatisfiesAny() {
		return nil
	}
	return sc.All(k.Name)
}

// HasRules reports whether any limit or access rule is in force.
func (sc *Scope) HasRules() bool {
	return slices.ContainsFunc(Kinds, func(k Kind) bool { return len(sc.Rules(k)) > 0 })
}

// DeniesAll reports whether the access rules let nobody in.
func (sc *Scope) DeniesAll() bool {
	list := sc.All(Access)
	if len(list) > 0 && list[0].Name == "include" {
		list = list[0].Block
	}
	return len(list) > 0 && list[0].Name == "deny" && list[0].Args[0] == "all" && !sc.SatisfiesAny()
}

// SameStatements compares words, and not blocks or positions.
func SameStatements(a, b []nginx.Statement) bool {
	if len(a) == len(b) && len(a) > 0 && &a[0] == &b[0] { // an inherited list may be very long
		return true
	}
	return slices.EqualFunc(a, b, func(a, b nginx.Statement) bool { return a.Name == b.Name && slices.Equal(a.Args, b.Args) })
}

// Keys returns the texts that the rules at sc count by.
func (cfg *Config) Keys(sc *Scope) []string {
	var list []string
	for _, s := range slices.Concat(sc.All("limit_req"), sc.All("limit_conn")) {
		if zone, ok := cfg.zones[zoneOf(s)]; ok {
			list = append(list, zone.Args[0])
		}
	}
	return append(list, sc.Value("limit_rate", ""), sc.Value("limit_rate_after", ""))
}

// SameKind reports whether two scopes have the same rules and settings of a kind.
func SameKind(k Kind, a, b *Scope) bool {
	return SameStatements(a.Rules(k), b.Rules(k)) &&
		!slices.ContainsFunc(k.Settings, func(st Setting) bool { return !SameStatements(a.All(st.Name), b.All(st.Name)) })
}

// AllowsAll reports whether rules, of which there are some, start with allow all.
func AllowsAll(rules []nginx.Statement) bool {
	return rules[0].Name == "allow" && rules[0].Args[0] == "all"
}

// FitsBlock reports whether the plugin takes a location's pattern. It refuses a final star as a mistake.
func FitsBlock(loc *Scope) bool {
	return loc.Pattern != "" && (loc.IsRegex() || !strings.HasSuffix(loc.Pattern, "*"))
}
