package model

import (
	"maps"
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/migrate/source"
	"github.com/caddylimits/caddy-limits/internal/nginx"
)

// dropUnused takes out the sets, geos and maps that only served what is not carried, such as a
// cache or a log format, and the ifs that are then empty.
func (cfg *Config) dropUnused() {
	if len(cfg.Servers) == 0 {
		return // the servers that use them are in other files
	}
	cfg.Needed = cfg.neededVariables()
	needed := cfg.Needed
	isUnused := func(s nginx.Statement, uses ...string) bool {
		unused := len(uses) > 0 && !slices.ContainsFunc(uses, func(use string) bool {
			name := VariableName(use)
			return needed[name] || name == "args" || isBuiltIn(name)
		})
		if unused {
			cfg.Report.LeaveUnused(s, strings.ToLower(strings.Join(uses, " or ")))
		}
		return unused
	}
	cfg.Declarations = slices.DeleteFunc(cfg.Declarations, func(s nginx.Statement) bool { return isUnused(s, DefinedBy(s)...) })
	usesGroups := slices.ContainsFunc(slices.Collect(maps.Keys(needed)), func(name string) bool {
		return IsGroupNumber(name) || cfg.Variables.Groups[name] != ""
	})
	for _, sc := range slices.Backward(cfg.Scopes()) { // each if before the scope that holds it
		// Even an empty if takes a request away from try_files, and from the ifs before it.
		ifsCount := slices.ContainsFunc(sc.Script, func(st Step) bool { return st.Then != nil && OverridesLocation(st.Then) })
		sc.Script = slices.DeleteFunc(sc.Script, func(st Step) bool {
			if st.Then == nil {
				return st.Name == "set" && isUnused(st.Statement, st.Args[0])
			}
			c := st.Condition()
			return !ifsCount && len(st.Then.Script)+len(st.Then.Left)+len(st.Then.Own) == 0 && (!usesGroups || !c.IsRegex() || !strings.Contains(c.Operand, "("))
		})
	}
}

// neededVariables returns the variables that the carried directives depend on.
func (cfg *Config) neededVariables() map[string]bool {
	var texts []string
	for _, zone := range cfg.zones {
		texts = append(texts, zone.Args...)
	}
	for _, sc := range cfg.Scopes() {
		for _, s := range slices.Concat(slices.Collect(maps.Values(sc.Own))...) {
			if s.Name != "log_format" {
				texts = append(texts, s.Args...)
			}
			if s.Name == "access_log" {
				format, _ := cfg.LogFormat(FormatName(s))
				texts = append(texts, format.Args...)
			}
			if strings.HasSuffix(s.Name, "_param") && s.Args[0] == source.StandardParams {
				texts = append(texts, "$server_name")
			}
		}
		for _, o := range sc.ObstacleOf { // whoever rebuilds a protection needs what it read
			if o.Why != "" {
				texts = append(texts, o.Args...)
			}
		}
		if sc.Handler != nil {
			texts = append(texts, sc.Handler.Args...)
		}
		acts := func(st Step) bool { return st.Name != "set" || st.Args[0] == "$args" }
		for _, st := range sc.Script {
			stays := st.Then == nil && acts(st) || st.Then != nil && (slices.ContainsFunc(st.Then.Script, acts) || len(st.Then.Left) > 0 ||
				slices.ContainsFunc(sc.Script, func(other Step) bool { return other.Then != nil && OverridesLocation(other.Then) }))
			if stays || st.Then != nil && strings.Contains(strings.Join(st.Args[1:], ""), "(") { // a regex's groups may be read
				texts = append(texts, st.Args...)
			}
		}
	}
	// Several maps may set the same named group.
	needed := cfg.Variables.Reads(texts...)
	for name, table := range cfg.Variables.Tables {
		for _, entry := range source.Flatten(table.Block) {
			if slices.ContainsFunc(namedGroups(entry), func(group string) bool { return needed[group] }) {
				texts = append(texts, "$"+name)
			}
		}
	}
	return cfg.Variables.Reads(texts...)
}
