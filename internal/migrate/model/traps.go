package model

import (
	"slices"
	"strconv"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/migrate/report"
	"github.com/caddylimits/caddy-limits/internal/migrate/source"
	"github.com/caddylimits/caddy-limits/internal/nginx"
)

// findTraps reports what nginx does otherwise than the configuration seems to mean.
func (cfg *Config) findTraps() {
	used := map[string]bool{}
	for _, sc := range cfg.Scopes() {
		for _, s := range slices.Concat(sc.Own["limit_req"], sc.Own["limit_conn"]) {
			used[zoneOf(s)] = true
		}
		cfg.findBypass(sc)
		cfg.findRuleTraps(sc)
		cfg.findScriptTraps(sc)
		cfg.findMissingSemicolon(sc)
	}
	for name, zone := range cfg.zones {
		if !used[name] && len(cfg.Servers) > 0 {
			cfg.Report.Add(report.Trap, zone, "no rule uses zone %s", name)
		}
		if perMinute, ok := strings.CutSuffix(Parameter(zone, "rate", ""), "r/m"); ok {
			if n, _ := strconv.Atoi(perMinute); n*1000%60 != 0 {
				cfg.Report.Add(report.Differs, zone, "the rate per minute is kept exactly, where nginx rounds it down a little (1r/m to one in 62.5 s)")
			}
		}
		reads := cfg.Variables.Reads(zone.Args[0])
		if reads["http_x_forwarded_for"] || reads["http_x_real_ip"] {
			cfg.Report.Add(report.Trap, zone, "a client that can reach the server directly can change this key at will")
		}
	}
	for _, server := range cfg.Servers {
		cfg.findStaleMaps(server)
	}
}

// findBypass reports rules that no request meets, because a return or rewrite comes first.
func (cfg *Config) findBypass(sc *Scope) {
	st, leaves := sc.AlwaysLeaves()
	if !leaves || sc.Context&(InServer|InLocation) == 0 || IsRefusal(st) {
		return
	}
	var bypassed []string
	for _, name := range []string{"limit_req", "limit_conn", Access} {
		if rules := sc.All(name); len(rules) > 0 && !AllowsAll(rules) {
			bypassed = append(bypassed, strings.Replace(name, Access, "allow and deny", 1)+" ("+rules[0].At.String()+")")
		}
	}
	if sc.AsksPassword() {
		bypassed = append(bypassed, "auth_basic")
	}
	if sc.AsksService() && sc.Owner("internal") == nil {
		bypassed = append(bypassed, "auth_request")
	}
	if len(bypassed) > 0 {
		cfg.Report.Add(report.Trap, st.Statement, "runs first, so it bypasses %s", strings.Join(bypassed, ", "))
	}
}

func (cfg *Config) findRuleTraps(sc *Scope) {
	for _, pair := range [][2]string{{"limit_req", "limit_conn"}, {"limit_conn", "limit_req"}} {
		status, chosen := sc.Last(pair[0] + "_status")
		if rules := sc.All(pair[1]); chosen && status.Args[0] != "503" && len(rules) > 0 && sc.Owner(pair[1]+"_status") == nil {
			cfg.Report.Add(report.Trap, rules[0], "still answers 503, although %s_status is %s; add %s_status", pair[0], status.Args[0], pair[1])
		}
	}
	for _, name := range []string{"limit_req_dry_run", "limit_conn_dry_run"} {
		if sc.Owner(name) == sc && sc.IsOn(name) {
			cfg.Report.Add(report.Trap, sc.Own[name][0], "these limits are only logged, never enforced")
		}
	}
	for _, st := range sc.Own["set_real_ip_from"] {
		if strings.HasSuffix(st.Args[0], "/0") {
			cfg.Report.Add(report.Trap, st, "trusts every address, so a client that can reach the server directly can choose its own")
		}
	}
	rules := source.Flatten(sc.Own[Access])
	if len(rules) == 0 {
		return
	}
	if all := slices.IndexFunc(rules, func(s nginx.Statement) bool { return s.Args[0] == "all" }); all >= 0 && all < len(rules)-1 {
		cfg.Report.Add(report.Trap, rules[all+1], "is never reached, because %s comes first", rules[all].String())
	}
	if !slices.ContainsFunc(rules, Named("deny")) && !AllowsAll(rules) && !sc.SatisfiesAny() {
		cfg.Report.Add(report.Trap, rules[0], "keeps nobody out, because no deny follows it")
	}
	if sc.Parent != nil && !sc.DeniesAll() && !AllowsAll(rules) && rules[len(rules)-1].Args[0] != "all" {
		if outer := source.Flatten(sc.Parent.All(Access)); slices.ContainsFunc(outer, Named("deny")) {
			cfg.Report.Add(report.Trap, rules[0], "replaces the outer allow and deny lines (%s), which do not apply here", outer[0].At)
		}
	}
}

func (cfg *Config) findScriptTraps(sc *Scope) {
	if _, leaves := sc.AlwaysLeaves(); sc.Context == InLocationIf && !leaves && len(sc.Parent.Own["try_files"]) > 0 {
		cfg.Report.Add(report.Trap, sc.Statement, "when it is true, nginx skips the location's try_files")
	}
	if sc.Context == InServer && slices.ContainsFunc(sc.Walk(), replacesPrefix) {
		for _, st := range sc.Steps() {
			if IsInternalRewrite(st) && RewriteFlag(st) == "break" {
				cfg.Report.Add(report.Differs, st.Statement, "is carried as last; after break, nginx would ignore the path of a proxy_pass and fail on an alias")
			}
		}
	}
	if sc.Context == InLocation && sc.Pattern != "" && !FitsBlock(sc) {
		cfg.Report.Add(report.Trap, sc.Statement, "a prefix has no wildcards, so this matches only a literal star")
	}
	if sc.Name == "if" && strings.Contains((Step{Statement: sc.Statement}).Condition().Subject, NeverSet) {
		cfg.Report.Add(report.Trap, sc.Statement, "the variable is always empty; write a header's hyphens as underscores")
	}
	for _, st := range sc.All("fastcgi_param") {
		if IsUpstream(sc.Handler) && RootOf(sc).Name == "alias" && st.Args[0] == "SCRIPT_FILENAME" && WithBraces(st.Args[1]) == "${document_root}${fastcgi_script_name}" {
			cfg.Report.Add(report.Trap, st, "under an alias nginx adds the whole path to the alias, where there is seldom a script; write $request_filename")
		}
	}
	if sc.Context == inLimitExcept && len(sc.Parent.Script) > 0 {
		cfg.Report.Add(report.Trap, sc.Statement, "for the other methods nginx skips the location's return, rewrite and if")
	}
	if st, ok := sc.Last("auth_basic"); ok && st.Args[0] != "off" && !sc.AsksPassword() && sc.Context == InLocation {
		cfg.Report.Add(report.Trap, st, "asks for no password without auth_basic_user_file")
	}
}

// findMissingSemicolon reports a directive that a list of names has taken in for want of a ";".
func (cfg *Config) findMissingSemicolon(sc *Scope) {
	for _, s := range slices.Concat(sc.Own["server_name"], sc.Own["index"], sc.Own["valid_referers"]) {
		for _, arg := range s.Args[1:] {
			if syntaxOf(arg).where != 0 && arg != "index" || IsLimitDirective(arg) {
				cfg.Report.Add(report.Trap, s, `takes %s for one more name; is a ";" missing before it?`, arg)
			}
		}
	}
}

func replacesPrefix(sc *Scope) bool {
	return RootOf(sc).Name == "alias" || IsUpstream(sc.Handler) && SplitUpstream(sc.Handler.Args[0]).URI != ""
}
