package engine

import (
	"encoding/json"
	"fmt"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"go.uber.org/zap"

	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/nginx"
)

// Draft compiles rules while a Caddyfile is adapted, only to find their mistakes: an error from
// provisioning comes behind the names of all the modules around it. It has no Caddy context and
// opens no file, so it leaves out matchers and access lines.
type Draft struct{ engine *Engine }

// definition is as much of a geo or geoip2 variable as a draft needs. The rest may be large.
type definition struct {
	Name string         `json:"name"`
	At   nginx.Position `json:"at"`
}

// NewDraft compiles the JSON of the global block, which may be empty.
func NewDraft(globalJSON []byte, families Families) (*Draft, error) {
	var read struct {
		config.Global
		Geos []definition `json:"geos"`
	}
	if len(globalJSON) > 0 {
		if err := json.Unmarshal(globalJSON, &read); err != nil {
			return nil, err
		}
	}
	global, defined := &read.Global, read.Geos
	for _, database := range global.GeoIP2 {
		for _, variable := range database.Variables {
			defined = append(defined, definition{variable.Name, variable.At})
		}
	}
	for _, variable := range defined {
		global.Geos = append(global.Geos, config.Geo{Name: variable.Name, At: variable.At})
	}
	for i := range global.Maps {
		global.Maps[i].Files = nil
	}
	global.GeoIP2, global.Rules = nil, draftOf(global.Rules)
	d := &Draft{New(Env{}, families, caddy.NewUsagePool(), zap.NewNop())}
	return d, d.engine.CompileGlobal(caddy.Context{}, global)
}

// Check compiles some of a block's lines. written has what the block's earlier lines have given.
func (d *Draft) Check(rules []config.Rule, written map[string]nginx.Position) error {
	rules = draftOf(rules)
	_, specs, err := d.engine.Compiler(caddy.Context{}).scopeAndLocations(rules, config.Site, &Scope{})
	if err != nil {
		return err
	}
	if _, err := newLocationTree(specs); err != nil {
		return err
	}
	for _, rule := range rules {
		for name := range rule.Settings {
			if err := writtenOnce(written).add(name, rule.At); err != nil {
				return err
			}
		}
		if l := rule.Location; l != nil && !strings.HasPrefix(l.Modifier, "~") {
			name := fmt.Sprint(l.Modifier == "=", l.Pattern)
			if earlier, given := written[name]; given {
				return rule.Errorf("duplicate location %q; merge it with the block at %s", l.Pattern, earlier)
			}
			written[name] = rule.At
		}
	}
	return nil
}

func draftOf(rules []config.Rule) (kept []config.Rule) {
	for _, rule := range rules {
		if rule.Location != nil {
			inner := *rule.Location
			inner.Rules = draftOf(inner.Rules)
			rule.Location = &inner
		} else if rule.Req == nil && rule.Window == nil && rule.Conn == nil && rule.Settings == nil {
			continue
		}
		rule.Match, rule.Block = nil, nil // whether a key may have block= depends on what a map gives
		kept = append(kept, rule)
	}
	return kept
}
