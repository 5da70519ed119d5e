package limits

import (
	"cmp"
	"encoding/json"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"

	"github.com/caddylimits/caddy-limits/internal/caddycompat"
	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/engine"
	"github.com/caddylimits/caddy-limits/internal/nginx"
)

func init() {
	httpcaddyfile.RegisterGlobalOption("limits", parseGlobal)
	// Those that cannot stand in a site are registered to say where they belong.
	misplaced := []string{"limit_req_zone", "limit_window_zone", "limit_conn_zone", "limit_except"}
	for _, name := range append(append(config.Names(config.Site), "limits"), misplaced...) {
		httpcaddyfile.RegisterDirective(name, parseLine)
		httpcaddyfile.RegisterDirectiveOrder(name, httpcaddyfile.Before, "redir")
	}
}

// parseGlobal reads the global limits block. A second block adds to the first.
func parseGlobal(d *caddyfile.Dispenser, existing any) (any, error) {
	var global config.Global
	if earlier, ok := existing.(httpcaddyfile.App); ok {
		if err := json.Unmarshal(earlier.Value, &global); err != nil {
			return nil, err
		}
	}
	tokens := caddycompat.AllTokens(d)
	body, err := caddycompat.BlockOf(tokens)
	if err != nil {
		return nil, err
	}
	if err := caddycompat.NewReader(caddycompat.CaddyfileOf(tokens[0])).Global(&global, body); err != nil {
		return nil, err
	}
	if err := global.CheckZoneNames(); err != nil {
		imports := caddycompat.Imports{}
		imports.Note(tokens)
		return nil, imports.Explain(err)
	}
	value, err := json.Marshal(global)
	return httpcaddyfile.App{Name: "limits", Value: value}, err
}

// parseLine reads one of our lines in a site, handle or route, or a limits block of them.
func parseLine(h httpcaddyfile.Helper) ([]httpcaddyfile.ConfigValue, error) {
	tokens := caddycompat.AllTokens(h.Dispenser)
	read := caddycompat.StatementsOf
	if tokens[0].Text == "limits" {
		read = caddycompat.BlockOf
	}
	statements, err := read(tokens)
	if err != nil {
		return nil, err
	}
	if tokens[0].Text == "location" && statements[0].Block == nil && caddycompat.IsNested(h) {
		statements[0].Block = []nginx.Statement{} // inside another block, Caddy drops empty braces
	}
	sites, err := sitesOf(h, tokens[0])
	if err != nil {
		return nil, err
	}
	sites.imports.Note(tokens)
	sites.reader.Matcher = func(text string) (caddy.ModuleMap, error) {
		token := tokens[0]
		token.Text = text
		d := caddyfile.NewDispenser([]caddyfile.Token{tokens[0], token})
		d.Next()
		matcher, _, err := h.WithDispenser(d).MatcherToken()
		return matcher, err
	}
	rules, err := sites.reader.Rules(config.Site, statements)
	if err != nil {
		return nil, err
	}
	route, err := caddycompat.Fold(h, rules)
	if err != nil {
		return nil, err
	}
	return route, sites.imports.Explain(sites.draft.Check(rules, caddycompat.WrittenIn(h)))
}

// sitesState is what all of a Caddyfile's sites share while it is adapted.
type sitesState struct {
	// reader is one for all, so that a list that they share is read once.
	reader  *config.Reader
	draft   *engine.Draft
	imports caddycompat.Imports
}

func sitesOf(h httpcaddyfile.Helper, token caddyfile.Token) (*sitesState, error) {
	const key = "limits.sites"
	if sites, ok := h.State[key].(*sitesState); ok {
		return sites, nil
	}
	global, _ := h.Option("limits").(httpcaddyfile.App)
	draft, err := engine.NewDraft(global.Value, families)
	if err != nil {
		return nil, err
	}
	name, _ := h.Option("filename").(string)
	sites := &sitesState{caddycompat.NewReader(cmp.Or(name, caddycompat.CaddyfileOf(token))), draft, caddycompat.Imports{}}
	if h.State != nil {
		h.State[key] = sites
	}
	return sites, nil
}
