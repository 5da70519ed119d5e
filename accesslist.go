package limits

import (
	"net/http"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddylimits/caddy-limits/internal/app"
	"github.com/caddylimits/caddy-limits/internal/caddycompat"
	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/engine"
)

func init() { caddy.RegisterModule(new(MatchAccessList)) }

// compileAccess adds an allow, deny or include line to the end of a block's list.
//
//	allow|deny [MATCHER] ADDRESS|CIDR|private_ranges|unix:... | all
//	allow|deny [MATCHER] file=PATH [pick=PART]
//	allow|deny [MATCHER] url=URL [pick=PART] [refresh=1d]
//	include FILE
//
// The first line that matches the client decides, and a client that none matches is allowed.
// A list follows its file or URL, and an included file is read when the config loads.
// With block=DURATION[,DURATION...], a deny line also shuts the client out of every site.
func compileAccess(c *engine.Compiler, list *engine.AccessList, rule *config.Rule, match caddyhttp.MatcherSet) error {
	if rule.Include != nil {
		lines, err := c.Include(rule)
		list.AddIncluded(lines)
		c.NeverBlockIncluded(lines)
		return err
	}
	text, allow := rule.Access()
	compiled := engine.AccessRule{Allow: allow, At: rule.At, Block: c.Penalty(rule.Block, rule.At)}
	named, err := rule.NamedList()
	if err != nil {
		return rule.Errorf("%w", err)
	}
	if named != nil {
		live, err := c.OpenList(named)
		if err != nil {
			return rule.Errorf("%w", err)
		}
		list.AddFile(live, compiled, match)
		if allow {
			c.NeverBlockList(live)
		}
		return nil
	}
	var clients []config.Clients
	err = config.EachClients(strings.Fields(text), func(some config.Clients, warning string) {
		clients = append(clients, some)
		if warning != "" {
			c.Warn(rule.Errorf("%s", warning))
		}
	})
	if err != nil {
		return rule.Errorf("%w", err)
	}
	list.AddClients(clients, compiled, match)
	if allow {
		c.NeverBlockClients(clients)
	}
	return nil
}

// LimitExcept is a limit_except block in a location.
//
//	limit_except METHOD... {
//		allow|deny|include ...
//	}
//
// For all other methods, its lines replace the location's allow and deny lines. GET implies HEAD.
type LimitExcept = config.Except

func compileLimitExcept(c *engine.Compiler, except *LimitExcept) (*engine.MethodException, error) {
	inner, err := c.Scope(except.Rules, config.AccessOnly, &engine.Scope{})
	if err != nil {
		return nil, err
	}
	exception := &engine.MethodException{Methods: except.Methods, Access: inner.Access}
	if slices.Contains(exception.Methods, http.MethodGet) {
		exception.Methods = append(exception.Methods, http.MethodHead)
	}
	return exception, nil
}

// MatchAccessList matches a client that its list explicitly allows.
type MatchAccessList struct {
	// Rules of the kinds allow, deny and include. The first that matches decides.
	Rules []config.Rule `json:"rules"`

	list *engine.AccessList
}

// CaddyModule returns the Caddy module information.
func (*MatchAccessList) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.matchers.access_list", New: func() caddy.Module { return new(MatchAccessList) }}
}

// UnmarshalCaddyfile reads:
//
//	access_list {
//		allow|deny|include ...
//	}
func (m *MatchAccessList) UnmarshalCaddyfile(d *caddyfile.Dispenser) error {
	for d.Next() {
		tokens := d.NextSegment()
		body, err := caddycompat.BlockOf(tokens)
		if err != nil {
			return err
		}
		rules, err := caddycompat.NewReader(caddycompat.CaddyfileOf(tokens[0])).Rules(config.AccessOnly, body)
		if err != nil {
			return err
		}
		if len(body) == 0 {
			return d.Err("access_list: needs a block of allow, deny and include lines")
		}
		m.Rules = append(m.Rules, rules...)
	}
	return nil
}

// Provision compiles the list.
func (m *MatchAccessList) Provision(ctx caddy.Context) error {
	runtime, err := app.Of(ctx)
	if err != nil {
		return err
	}
	m.list, err = runtime.Engine.CompileAccessList(ctx, m.Rules)
	m.Rules = nil // compiled, and perhaps many
	return err
}

// MatchWithError implements caddyhttp.RequestMatcherWithError.
func (m *MatchAccessList) MatchWithError(r *http.Request) (bool, error) { return m.list.Allows(r) }

// Interface guards
var (
	_ caddy.Provisioner                 = (*MatchAccessList)(nil)
	_ caddyfile.Unmarshaler             = (*MatchAccessList)(nil)
	_ caddyhttp.RequestMatcherWithError = (*MatchAccessList)(nil)
)
