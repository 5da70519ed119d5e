package limits

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"go.uber.org/zap"

	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/location"
	"github.com/caddylimits/caddy-limits/internal/variables"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

func init() {
	caddy.RegisterModule(new(App))
	caddy.RegisterModule(new(Handler))
}

// App holds what all sites share: zones, variables, the store, and the rules that sites inherit.
// It is nginx's http level.
type App struct {
	config.Global

	logger    *zap.Logger
	variables variables.Set
	zones     map[string]*liveZone
	lists     accessFiles
	inherited *scope
	ledger    zone.Ledger
	store     *storeRef
	saved     savedQuotas
	observer  observer
	denials   *reporter
	faults    *reporter
	siteNames sync.Map // *caddyhttp.Server to its *siteNames

	// upstreams has a function for each limited transport, to show its upstreams to operators.
	upstreams []func() []upstreamStatus

	handlers []*Handler
	// roaming is set by what may meet a request anywhere, or take it to a handler twice.
	roaming bool
	// placeholders is set if requests are to be offered {limits.NAME}, which costs an allocation.
	placeholders bool
	rehearsal    *rehearsal

	startOnce sync.Once
	startErr  error
	// ready is set once requests may be judged. In a reload, accepted is closed then.
	ready    atomic.Bool
	accepted chan struct{}
	gated    map[*caddyhttp.Server]bool
	// running ends at Cleanup.
	running context.Context
	stop    context.CancelFunc
}

// CaddyModule returns the Caddy module information.
func (*App) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "limits", New: func() caddy.Module { return new(App) }}
}

// appOf returns the config's app, which has its defaults if the config does not mention it. The
// server of the module that asks now depends on it.
func appOf(ctx caddy.Context) (*App, error) {
	loaded, err := ctx.App("limits")
	if err != nil {
		return nil, err
	}
	app := loaded.(*App)
	app.gate(serverOf(ctx))
	return app, nil
}

// Provision compiles the config. It changes no state that a running config uses.
func (a *App) Provision(ctx caddy.Context) (err error) {
	a.running, a.stop = context.WithCancel(context.Background())
	a.logger, a.ledger, a.zones = ctx.Logger(), zone.Local{}, map[string]*liveZone{}
	a.denials, a.faults = newReporter(a.logger), newReporter(a.logger)
	if a.NearPercent = cmp.Or(a.NearPercent, 80); a.NearPercent < 1 || a.NearPercent > 100 {
		return errors.New("near_percent must be from 1 to 100")
	}
	a.variables = variables.Set{ServerName: a.serverName, Now: func() time.Time { return a.now().Add(clock.Skew()).Std() }}
	if err := a.variables.Define(a.Geos, a.Maps); err != nil {
		return err
	}
	a.placeholders = len(a.Geos)+len(a.Maps) > 0
	a.Geos, a.Maps = nil, nil // compiled, and perhaps large
	if a.Store != nil {
		if a.store, err = openStore(a.Store, a.logger); err != nil {
			return err
		}
		a.ledger = a.store.ledger()
	}
	for _, declared := range a.Zones {
		if err := a.declareGlobal(declared); err != nil {
			return err
		}
	}
	if err := a.observer.provision(ctx, a); err != nil {
		return err
	}
	if err := a.holdDuringReload(ctx); err != nil {
		return err
	}
	global := compiler{app: a, ctx: ctx}
	if a.inherited, _, err = global.block(a.Rules, config.InGlobal, &scope{settings: defaultSettings}); err != nil {
		return err
	}
	if a.inherited.acts() {
		return checkEverySiteInherits(ctx)
	}
	return nil
}

// Start opens the zones. Apps start in no fixed order, so an early request may be what calls it.
func (a *App) Start() error {
	a.startOnce.Do(func() {
		a.startErr = a.start()
		a.ready.Store(a.startErr == nil && a.accepted == nil)
	})
	return a.startErr
}

func (a *App) start() error {
	for _, z := range a.zones {
		z.Open(a.now())
	}
	if !a.roaming {
		markLoneHandlers(a.handlers)
	}
	if a.rehearsal != nil {
		return nil
	}
	if err := a.saved.open(a); err != nil {
		return err
	}
	if a.store != nil {
		a.store.start()
	}
	a.observer.start()
	a.lists.watch(a.running, a.logger)
	return nil
}

// Stop does nothing: requests may still be in flight, and Cleanup follows.
func (*App) Stop() error { return nil }

// Cleanup lets go of what Provision took. It also runs after a Provision that failed.
func (a *App) Cleanup() error {
	a.startOnce.Do(func() { a.startErr = errors.New("the config was never started") })
	a.stop()
	a.observer.close()
	err := a.saved.close()
	for _, z := range a.zones {
		z.release(a.now())
	}
	if a.store != nil {
		a.store.close()
	}
	return err
}

func (a *App) now() clock.Time {
	if a.rehearsal != nil {
		return a.rehearsal.now
	}
	return clock.Now()
}

// Handler applies the limits and access rules of one block, in nginx's order: rates, any delay,
// requests in progress, access. A handler directly in a site inherits the app's rules, kind by
// kind; one in a nested block adds to those that the request has already passed.
type Handler struct {
	// The block's lines, as written.
	Rules []config.Rule `json:"rules,omitempty"`

	app       *App
	place     place
	scope     *scope
	locations *location.Tree[*scope]
	// alone is set if its requests meet nothing else of ours, so that nothing needs passing on.
	alone bool
}

// CaddyModule returns the Caddy module information.
func (*Handler) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.handlers.limits", New: func() caddy.Module { return new(Handler) }}
}

// Provision compiles the rules.
func (h *Handler) Provision(ctx caddy.Context) (err error) {
	if h.app, err = appOf(ctx); err != nil {
		return err
	}
	h.place = placeOf(ctx)
	h.app.handlers = append(h.app.handlers, h)
	if h.place.unreachable && len(h.Rules) > 0 {
		return h.Rules[0].Errorf("no request gets this far, because a handler before it answers them all; move the line up, or drop the order option")
	}
	outer := &scope{}
	if h.place.inSite {
		outer = h.app.inherited
	}
	c := compiler{app: h.app, ctx: ctx}
	if h.scope, h.locations, err = c.site(h.Rules, outer); err != nil {
		return err
	}
	h.app.placeholders = h.app.placeholders || (len(h.Rules) == 0 && !h.place.inSite) // its only use there
	h.Rules = nil                                                                     // compiled, and perhaps many
	return checkAddressIsSound(ctx, cmp.Or(c.clientAt, h.scope.clientAt))
}

// ServeHTTP implements caddyhttp.MiddlewareHandler. It leaves as little as it can on the stack
// under the next handler: a small site just fits a goroutine's 8 kB, and a stack that outgrows
// them is copied twice for each garbage collection.
func (h *Handler) ServeHTTP(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	if err := h.app.await(); err != nil {
		return unavailable(err, 0).asError()
	}
	step, err := h.serve(w, r, next)
	if step == answered {
		return err
	}
	if direct, ok := next.(caddyhttp.HandlerFunc); ok {
		return direct(w, r)
	}
	return next.ServeHTTP(w, r)
}

// step is what remains to be done with a request.
type step uint8

const (
	answered step = iota
	passOn
)

// serve calls the next handler itself only if it has something to do afterwards.
func (h *Handler) serve(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) (_ step, err error) {
	var s stay
	defer s.leave(&err)
	w, refused := h.judge(w, r, &s)
	switch {
	case refused != nil:
		err = h.refuse(w, r, s.visit.Vars, refused)
	case s.isOver():
		return passOn, nil
	default:
		err = next.ServeHTTP(w, r)
	}
	if s.watcher != nil {
		s.watcher.finish(err)
	}
	return answered, err
}

// judge takes the request through the handler's rules. It returns the writer for the response.
func (h *Handler) judge(w http.ResponseWriter, r *http.Request, s *stay) (http.ResponseWriter, *refusal) {
	v, first := h.app.visit(r, h.alone)
	*s = stay{visit: v, first: first, alone: h.alone, claims: len(v.claims)}
	if !first && (h.place.afterContent || r.Context().Value(caddyhttp.ErrorCtxKey) != nil) {
		v.spent = len(v.claims)
	}

	chosen, second, refused := h.choose(v)
	if refused == nil {
		w, refused = h.enforce(w, s, chosen, true)
	}
	if refused == nil && second != nil {
		w, refused = h.enforce(w, s, second, false)
	}
	if refused != nil && v.watcher != nil {
		v.watcher.answer(refused.status) // nothing reached the backend, whether or not the client left
	}
	return w, refused
}

// choose returns the location that nginx would choose, and the one that goes with Caddy's
// reading of the path if that is another.
func (h *Handler) choose(v *visit) (chosen, second *scope, _ *refusal) {
	if refused := checkRequestLine(v.HTTP); refused != nil {
		return nil, nil, refused
	}
	if h.locations == nil {
		return h.scope, nil, nil
	}
	path := v.HTTP.URL.Path
	chosen, _, err := h.locations.Find(location.Normalize(path))
	if err == nil {
		second, _, err = h.locations.FindLikeCaddy(location.CaddyReading(path))
	}
	if err != nil {
		return nil, nil, v.fault(h.scope.at, err, http.StatusServiceUnavailable)
	}
	if chosen, second = cmp.Or(chosen, h.scope), cmp.Or(second, h.scope); chosen == second {
		second = nil
	}
	return chosen, second, nil
}

// enforce takes the request through one location's rules. It returns the writer for the response.
func (h *Handler) enforce(w http.ResponseWriter, s *stay, rules *scope, main bool) (http.ResponseWriter, *refusal) {
	v := s.visit
	settings := v.settingsFor(h, rules, main)
	if h.app.rehearsal != nil {
		h.app.rehearsal.enter(v, rules, settings, main)
	}
	if main {
		v.headers = settings.headers
	}
	if v.watcher == nil && (rules.counts || settings.headers > headersOff) {
		s.watcher = v.watch(w)
		w = s.watcher
	}
	refused := v.limit(rules, settings)
	if refused == nil && (rules.access != nil || rules.except != nil) {
		refused = v.checkAccess(rules)
	}
	if refused == nil && settings.rate != nil {
		w, refused = v.limitRate(w, s, settings, main)
	}
	return w, refused
}

// Interface guards
var (
	_ caddy.App                   = (*App)(nil)
	_ caddy.Provisioner           = (*App)(nil)
	_ caddy.CleanerUpper          = (*App)(nil)
	_ caddy.Provisioner           = (*Handler)(nil)
	_ caddyhttp.MiddlewareHandler = (*Handler)(nil)
)
