package limits

import (
	"net/http"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddylimits/caddy-limits/internal/admin"
	"github.com/caddylimits/caddy-limits/internal/app"
	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/engine"

	// These register the rest of the plugin with Caddy.
	_ "github.com/caddylimits/caddy-limits/internal/cli"
	_ "github.com/caddylimits/caddy-limits/internal/nginxroute"
	_ "github.com/caddylimits/caddy-limits/internal/transport"
)

func init() {
	caddy.RegisterModule(new(App))
	caddy.RegisterModule(new(Handler))
}

var families = engine.Families{
	Req:    compileLimitReq,
	Window: compileLimitWindow,
	Conn:   compileLimitConn,
	Access: compileAccess,
	Except: compileLimitExcept,
	Flood:  compileLimitFlood,
}

// App holds what all sites share: zones, variables, the store, and the rules that sites inherit.
// It is nginx's http level.
type App struct {
	config.Global

	runtime app.Runtime
}

// CaddyModule returns the Caddy module information.
func (*App) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "limits", New: func() caddy.Module { return new(App) }}
}

// Runtime returns the loaded config, for the plugin's other modules.
func (a *App) Runtime() *app.Runtime { return &a.runtime }

// Provision compiles the config. It changes no state that a running config uses.
func (a *App) Provision(ctx caddy.Context) error {
	if err := a.runtime.Provision(ctx, &a.Global, families); err != nil {
		return err
	}
	a.Geos, a.Maps = nil, nil // compiled, and perhaps large
	return admin.RegisterMetrics(ctx)
}

// Start opens the zones, loads saved quotas and connects to the store.
func (a *App) Start() error { return a.runtime.Start() }

// Stop does nothing: requests may still be in flight, and Cleanup follows.
func (*App) Stop() error { return nil }

// Cleanup saves quotas, and lets go of what Provision took.
func (a *App) Cleanup() error { return a.runtime.Cleanup() }

// Handler applies the limits and access rules of one block, in nginx's order: rates, any delay,
// requests in progress, access. A handler directly in a site inherits the app's rules, kind by
// kind; one in a nested block adds to those that the request has already passed.
type Handler struct {
	// The block's lines, as written.
	Rules []config.Rule `json:"rules,omitempty"`

	runtime *app.Runtime
	block   *engine.Block
}

// CaddyModule returns the Caddy module information.
func (*Handler) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.handlers.limits", New: func() caddy.Module { return new(Handler) }}
}

// Provision compiles the rules.
func (h *Handler) Provision(ctx caddy.Context) (err error) {
	if h.runtime, err = app.Of(ctx); err != nil {
		return err
	}
	h.block, err = h.runtime.Engine.CompileBlock(ctx, h.Rules)
	h.Rules = nil // compiled, and perhaps many
	return err
}

// Block returns the compiled rules, for the plugin's other modules.
func (h *Handler) Block() *engine.Block { return h.block }

// ServeHTTP implements caddyhttp.MiddlewareHandler. It is our only frame on the stack under the next
// handler. Keep it small: a stack that outgrows 8 kB is copied twice for each garbage collection.
func (h *Handler) ServeHTTP(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	if err := h.runtime.Await(); err != nil {
		return err
	}
	frame := h.block.Enter(r)
	defer frame.Leave()
	w, refused := frame.Judge(w)
	if refused != nil {
		return frame.Refuse(w, refused)
	}
	if direct, ok := next.(caddyhttp.HandlerFunc); ok { // which spares the stack a frame
		return frame.Finish(direct(w, r))
	}
	return frame.Finish(next.ServeHTTP(w, r))
}

// Interface guards
var (
	_ caddy.App                   = (*App)(nil)
	_ caddy.Provisioner           = (*App)(nil)
	_ caddy.CleanerUpper          = (*App)(nil)
	_ caddy.Provisioner           = (*Handler)(nil)
	_ caddyhttp.MiddlewareHandler = (*Handler)(nil)
)
