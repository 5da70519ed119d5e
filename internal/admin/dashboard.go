package admin

import (
	"errors"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"golang.org/x/net/http/httpguts"

	"github.com/caddylimits/caddy-limits/internal/app"
	"github.com/caddylimits/caddy-limits/internal/caddycompat"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/dashboard"
	"github.com/caddylimits/caddy-limits/internal/engine"
	"github.com/caddylimits/caddy-limits/internal/forwarded"
	"github.com/caddylimits/caddy-limits/internal/history"
	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/status"
	"github.com/caddylimits/caddy-limits/internal/suggest"
)

func init() {
	caddy.RegisterModule(new(Dashboard))
	httpcaddyfile.RegisterHandlerDirective("limits_dashboard", parseDashboard)
	// After authentication, and before a handle block can take every request.
	httpcaddyfile.RegisterDirectiveOrder("limits_dashboard", httpcaddyfile.Before, "templates")
}

// Dashboard serves a read-only page about all of the server's limits. A request may see it if
// either Allow or Users lets it; any other gets 403.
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

	runtime *app.Runtime
	allowed *engine.AccessList
	// userFrom is a placeholder that no client can set.
	userFrom string

	mu    sync.Mutex
	pages map[history.Period]renderedPage
}

type renderedPage struct {
	body  []byte
	until time.Time
}

// CaddyModule returns the Caddy module information.
func (*Dashboard) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.handlers.limits_dashboard", New: func() caddy.Module { return new(Dashboard) }}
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
func (d *Dashboard) Provision(ctx caddy.Context) (err error) {
	if err := d.check(); err != nil {
		return err
	}
	if d.runtime, err = app.Of(ctx); err != nil {
		return err
	}
	d.pages, d.userFrom = map[history.Period]renderedPage{}, "http.auth.user.id"
	if d.UserHeader != "" {
		d.userFrom = "http.reverse_proxy.header." + http.CanonicalHeaderKey(d.UserHeader)
	}
	var rules []config.Rule
	for _, clients := range d.Allow {
		rules = append(rules, config.Rule{Allow: clients, At: d.At})
	}
	d.allowed, err = d.runtime.Engine.CompileAccessList(ctx, rules)
	return err
}

// ServeHTTP implements caddyhttp.MiddlewareHandler.
func (d *Dashboard) ServeHTTP(w http.ResponseWriter, r *http.Request, _ caddyhttp.Handler) error {
	if admitted, err := d.admits(r); err != nil {
		return err
	} else if !admitted {
		return caddyhttp.Error(http.StatusForbidden, errors.New("no allow or user line of limits_dashboard lets this client look"))
	}
	if r.Method != http.MethodGet && r.Method != http.MethodHead {
		w.Header().Set("Allow", "GET, HEAD")
		return caddyhttp.Error(http.StatusMethodNotAllowed, errors.New("the dashboard is read-only"))
	}
	period, ok := history.ParsePeriod(r.URL.Query().Get("period"))
	if !ok {
		return caddyhttp.Error(http.StatusBadRequest, errors.New("the period is hour or day"))
	}
	if err := d.runtime.Await(); err != nil {
		return caddyhttp.Error(http.StatusServiceUnavailable, err)
	}
	body, err := d.page(period)
	if err != nil {
		return err
	}
	dashboard.SetHeaders(w.Header())
	_, err = w.Write(body)
	return err
}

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

// page renders the page, or returns a recent one. It takes a pass over every key, so however many
// people look and however large the zones are, it gets only a small share of one core.
func (d *Dashboard) page(period history.Period) ([]byte, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	began := time.Now()
	if page := d.pages[period]; began.Before(page.until) {
		return page.body, nil
	}
	body, err := dashboard.Render(pictureOf(d.runtime, period))
	if err == nil {
		d.pages[period] = renderedPage{body, began.Add(20 * time.Since(began))}
	}
	return body, err
}

// pictureOf gathers what the dashboard shows.
func pictureOf(runtime *app.Runtime, period history.Period) dashboard.Picture {
	picture := dashboard.Picture{Server: serverStatus(runtime), At: time.Now(), Period: period.String(), Step: period.Step().Std()}
	for i, z := range runtime.Engine.Zones() {
		shown := dashboard.Zone{Zone: picture.Server.Zones[i], Top: inspect(runtime, z).top(period, dashboard.KeysShown)}
		steps, _ := runtime.Observer.History(z).Read(clock.Now(), period)
		for _, step := range steps {
			shown.Steps = append(shown.Steps, status.Step{Start: step.Start.Add(clock.Skew()).Std(), Counts: namedCounts(step.Counts)})
		}
		picture.Zones = append(picture.Zones, shown)
	}
	return picture
}

// Interface guards
var (
	_ caddy.Provisioner           = (*Dashboard)(nil)
	_ caddyfile.Unmarshaler       = (*Dashboard)(nil)
	_ caddyhttp.MiddlewareHandler = (*Dashboard)(nil)
)
