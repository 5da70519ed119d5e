package model

import (
	"maps"
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/migrate/report"
	"github.com/caddylimits/caddy-limits/internal/nginx"
)

// nginx looks a map or geo up once for a request. The plugin looks again when the source has
// changed, as the URI does in a rewrite, an internal redirect or a set of $args. Asking the same
// question again can only refuse more. Asking another may let in a request that nginx's kept answer
// refused.

// A mapUse is what one server or location does with a map.
type mapUse struct {
	scope   *Scope
	text    string // equal for uses that ask the same
	decides bool   // it may refuse or limit a request
	// differsAlone is set if the use may differ from nginx's with no other use before it.
	differsAlone bool
}

// findStaleMaps reports the maps of the URI that may be looked up again, and closes the places
// where the second answer could let a request in.
func (cfg *Config) findStaleMaps(server *Scope) {
	scopes := slices.DeleteFunc(server.Walk(), func(sc *Scope) bool { return sc != sc.Location() || sc.Context == InServerIf })
	if !slices.ContainsFunc(scopes, mayChangeURI) {
		return
	}
	for _, name := range slices.Sorted(maps.Keys(cfg.Variables.Tables)) {
		table := cfg.Variables.Tables[name]
		if table.Name == "geoip2" || !cfg.Variables.ReadsURI("$"+name) || slices.ContainsFunc(table.Block, Named("volatile")) {
			continue
		}
		var uses []mapUse
		before := map[string]bool{} // the uses that a change of the URI may follow
		for _, sc := range scopes {
			if use := cfg.useOf(sc, name); use.text != "" {
				uses = append(uses, use)
				if sc == server || mayChangeURI(sc) {
					before[use.text] = true
				}
			}
		}
		if len(before) > 0 {
			cfg.Report.Add(report.Differs, table, "when the URI changes it is looked up again, where nginx keeps its first answer")
		}
		for _, use := range uses {
			followsAnother := len(before) > 1 || len(before) == 1 && !before[use.text]
			if use.decides && (use.differsAlone || followsAnother && use.scope != server) {
				use.scope.ObstacleOf["map $"+name] = Obstacle{table, "nginx keeps the first answer for $" + name +
					" when the URI changes, and Caddy's second could let a request in; map $request_uri instead, or make sure that it cannot"}
			}
		}
	}
}

// mayChangeURI reports whether a request may go on from sc with another URI.
func mayChangeURI(sc *Scope) bool {
	return slices.ContainsFunc(sc.Steps(), changesURI) || len(sc.Own["try_files"]) > 0 || looksForIndex(sc) ||
		slices.ContainsFunc(pagesOf(sc), func(page ErrorPage) bool { return page.Status != ErrorStatus && !IsURL(page.Target) })
}

func changesURI(st Step) bool {
	return IsInternalRewrite(st) || st.Name == "set" && VariableName(st.Args[0]) == "args"
}

// looksForIndex reports whether sc sends a request for a folder on to its index, which is
// index.html if no line names one.
func looksForIndex(sc *Scope) bool {
	_, leaves := sc.AlwaysLeaves()
	namesFile := sc.IsExact() && !strings.HasSuffix(sc.Pattern, "/")
	return sc.Context == InLocation && !leaves && sc.Handler == nil && !namesFile
}

// choosersOfNextURI returns the lines that nginx reads to find where a request goes from sc.
func choosersOfNextURI(sc *Scope) []nginx.Statement {
	lines := slices.Concat(sc.Own["try_files"], sc.All("error_page"))
	if looksForIndex(sc) {
		lines = append(lines, sc.All("index")...)
	}
	if owner := sc.Owner("root", "alias"); owner != nil && (looksForIndex(sc) || len(sc.Own["try_files"]) > 0) {
		lines = slices.Concat(lines, owner.Own["root"], owner.Own["alias"])
	}
	return lines
}

func pagesOf(sc *Scope) []ErrorPage {
	var pages []ErrorPage
	for _, st := range sc.All("error_page") {
		pages = append(pages, PageOf(st))
	}
	return pages
}

func (cfg *Config) useOf(sc *Scope, name string) mapUse {
	use := mapUse{scope: sc}
	reads := func(texts ...string) bool { return cfg.Variables.Reads(texts...)[name] }
	rewritten, stores := false, false
	note := func(text string, decides bool) {
		// A server's script runs again after an internal redirect, with what it has stored.
		use.differsAlone = use.differsAlone || decides && (rewritten || stores && sc.Context == InServer)
		use.text, use.decides = use.text+text+";", use.decides || decides
	}
	for _, st := range sc.Script {
		steps := []Step{st}
		if st.Then != nil {
			steps = append(steps, st.Then.Script...)
		}
		onlySets := !slices.ContainsFunc(steps, func(st Step) bool { return st.Name != "set" && st.Name != "if" })
		if slices.ContainsFunc(steps, func(st Step) bool { return reads(st.Args...) }) {
			note(st.String(), st.Then != nil && reads(st.Args...) && (!onlySets || OverridesLocation(st.Then)))
			stores = stores || slices.ContainsFunc(steps, func(st Step) bool { return st.Name == "set" })
		}
		rewritten = rewritten || use.text != "" && slices.ContainsFunc(steps, changesURI)
	}
	if sc.Context != InLocation {
		return use
	}
	for _, st := range slices.Concat(sc.All("limit_req"), sc.All("limit_conn")) {
		if zone, ok := cfg.zones[zoneOf(st)]; ok && reads(zone.Args[0]) && !strings.Contains(use.text, st.Name+zone.Args[0]+";") {
			note(st.Name+zone.Args[0], true)
		}
	}
	if realm := sc.Value("auth_basic", ""); reads(realm) {
		note(realm, true)
	}
	for _, st := range choosersOfNextURI(sc) {
		if reads(st.Args...) {
			note(st.String(), false)
		}
	}
	return use
}
