package admin

import (
	"errors"
	"net/http"
	"slices"
	"sync"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"golang.org/x/net/http/httpguts"

	"github.com/caddylimits/caddy-limits/internal/app"
	"github.com/caddylimits/caddy-limits/internal/caddycompat"
	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/dashboard"
	"github.com/caddylimits/caddy-limits/internal/engine"
	"github.com/caddylimits/caddy-limits/internal/forwarded"
	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/suggest"
)

const dashboardName = "limits_dashboard"

func init() {
	caddy.RegisterModule(new(Dashboard))
	httpcaddyfile.RegisterHandlerDirective(dashboardName, parseDashboard)
	// After authentication, and before a handle block can take every request.
	httpcaddyfile.RegisterDirectiveOrder(dashboardName, httpcaddyfile.Before, "templates")
}

// Dashboard serves a read-only page about all of the server's limits. A request may see it if
// either Allow or Users lets it; any other gets 403. The site's limits do not apply to one that may.
type Dashboard struct {
	// Clients that may look: each an address, a CIDR range, "unix:", "all", or "file=" and the
	// path of a list.
	Allow []string `json:"allow,omitempty"`
	// Users that may look, once Caddy has authenticated them.
	Users []string `json:"users,omitempty"`
	// The header of forward_auth's answer that names the user. Default: the user is the one that
	// basic_auth or another authentication provider found.
	UserHeader string `json:"user_header,omitempty"`
	// Where the directive was written, as "file:line", for messages.
	At nginx.Position `json:"at,omitzero"`

	allowed *engine.AccessList
	// userFrom is a placeholder that no client can set.
	userFrom string
	pages    pages
}

// CaddyModule returns the Caddy module information.
func (*Dashboard) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.handlers." + dashboardName, New: func() caddy.Module { return new(Dashboard) }}
}

func parseDashboard(h httpcaddyfile.Helper) (caddyhttp.MiddlewareHandler, error) {
	d := new(Dashboard)
	return d, d.UnmarshalCaddyfile(h.Dispenser)
}

// UnmarshalCaddyfile reads:
//
//	limits_dashboard [matcher] {
//		allow ADDRESS|CIDR...
//		user NAME...
//		user_header FIELD
//	}
func (d *Dashboard) UnmarshalCaddyfile(dispenser *caddyfile.Dispenser) error {
	tokens := caddycompat.AllTokens(dispenser)
	d.At = nginx.Position{File: tokens[0].File, Line: tokens[0].Line}
	body, err := caddycompat.BlockOf(tokens)
	if err != nil {
		return err
	}
	reader := caddycompat.NewReader(caddycompat.CaddyfileOf(tokens[0]))
	for _, s := range body {
		if err := d.read(reader, s); err != nil {
			return err
		}
	}
	return d.check()
}

func (d *Dashboard) read(reader *config.Reader, s nginx.Statement) error {
	switch known := []string{"allow", "user", "user_header"}; {
	case !slices.Contains(known, s.Name):
		return s.Errorf("limits_dashboard takes only allow, user and user_header lines%s", suggest.Hint(s.Name, known))
	case len(s.Args) == 0 || s.Block != nil:
		return s.Errorf("needs a value, and takes no block")
	case s.Name == "user":
		d.Users = append(d.Users, s.Args...)
	case s.Name == "user_header":
		if len(s.Args) > 1 || d.UserHeader != "" {
			return s.Errorf("takes one header's name, once")
		}
		d.UserHeader = s.Args[0]
	default:
		for _, clients := range s.Args {
			rules, err := reader.Rules(config.AccessOnly, []nginx.Statement{{At: s.At, Name: s.Name, Args: []string{clients}}})
			if err != nil {
				return err
			}
			d.Allow = append(d.Allow, rules[0].Allow)
		}
	}
	return nil
}

func (d *Dashboard) check() error {
	var fault string
	switch {
	case len(d.Allow)+len(d.Users) == 0:
		fault = `must say who may look; give it a block with a line such as "allow 10.0.0.0/8", or "user alice" after basic_auth`
	case slices.Contains(d.Users, ""):
		fault = "a user's name is empty"
	case d.UserHeader != "" && !httpguts.ValidHeaderFieldName(d.UserHeader):
		fault = "user_header takes a header's name, such as Remote-User"
	case d.UserHeader != "" && len(d.Users) == 0:
		fault = "user_header needs a user line"
	default:
		return nil
	}
	return d.At.Errorf("limits_dashboard: %s", fault)
}

// Provision compiles who may look.
func (d *Dashboard) Provision(ctx caddy.Context) error {
	if err := d.check(); err != nil {
		return err
	}
	runtime, err := app.Of(ctx)
	if err != nil {
		return err
	}
	server, httpApp := caddycompat.ServerOf(ctx), caddycompat.HTTPAppOf(ctx)
	if server == nil || httpApp == nil {
		return d.At.Errorf("limits_dashboard: must stand in a server's routes")
	}
	runtime.AddDashboard(server, func() { exemptViewers(runtime, server) })
	d.pages.runtime, d.pages.rendered = runtime, map[pageID]renderedPage{}
	d.pages.inventory = sync.OnceValue(func() *inventory { return takeInventory(runtime.Engine, httpApp.Servers) })
	d.userFrom = userID
	if d.UserHeader != "" {
		d.userFrom = "http.reverse_proxy.header." + http.CanonicalHeaderKey(d.UserHeader)
	}
	var rules []config.Rule
	for _, clients := range d.Allow {
		rules = append(rules, config.Rule{Allow: clients, At: d.At})
	}
	d.allowed, err = runtime.Engine.CompileAccessList(ctx, rules)
	return err
}

// ServeHTTP implements caddyhttp.MiddlewareHandler.
func (d *Dashboard) ServeHTTP(w http.ResponseWriter, r *http.Request, _ caddyhttp.Handler) error {
	admitted, err := d.admits(r)
	if attempt := attemptOf(r); attempt != nil {
		admitted = attempt.arrive(admitted, len(d.Users) > 0)
	}
	if err != nil {
		return err
	} else if !admitted {
		return errNotAdmitted
	}
	if err := d.pages.runtime.Await(); err != nil {
		return caddyhttp.Error(http.StatusServiceUnavailable, err)
	}
	body, err := d.pages.answer(w, r)
	if err != nil {
		return err
	}
	dashboard.SetHeaders(w.Header())
	_, err = w.Write(body)
	return err
}

var errNotAdmitted = caddyhttp.HandlerError{StatusCode: http.StatusForbidden, Err: errors.New("no allow or user line of limits_dashboard lets this client look")}

func (d *Dashboard) admits(r *http.Request) (bool, error) {
	if repl := caddycompat.Replacer(r); repl != nil {
		if user, _ := repl.GetString(d.userFrom); slices.Contains(d.Users, user) {
			return true, nil
		}
	}
	allowed, err := d.allowed.Allows(r)
	// Behind such a proxy everyone has its address, which an allow line for the local network covers.
	if forwarded.FromUndeclaredProxy(r, caddycompat.Vars(r)) && !slices.Contains(d.Allow, "all") {
		return false, err
	}
	return allowed, err
}

// Interface guards
var (
	_ caddy.Provisioner           = (*Dashboard)(nil)
	_ caddyfile.Unmarshaler       = (*Dashboard)(nil)
	_ caddyhttp.MiddlewareHandler = (*Dashboard)(nil)
)
