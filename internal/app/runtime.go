// Package app is the life of one config: it gives the engine a live environment, starts it, takes
// it through a reload, and cleans up. Process holds what one config hands to the next.
package app

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"go.uber.org/zap"

	"github.com/caddylimits/caddy-limits/internal/caddycompat"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/engine"
	"github.com/caddylimits/caddy-limits/internal/observe"
	"github.com/caddylimits/caddy-limits/internal/saved"
	"github.com/caddylimits/caddy-limits/internal/status"
	"github.com/caddylimits/caddy-limits/internal/store"
	"github.com/caddylimits/caddy-limits/internal/variables"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// Runtime is one loaded config's limits. Other packages read its fields and write none.
type Runtime struct {
	Process  *Process
	Engine   *engine.Engine
	Observer *observe.Observer
	Logger   *zap.Logger
	// Store is nil if the config has none.
	Store *store.Ledger

	// replaces is the config that was running when this one was provisioned, until this one starts.
	replaces *Runtime

	closeStore func()
	saved      *saved.Hold
	upstreams  []func() []status.Upstream

	dashboards     map[*caddyhttp.Server]func()
	keepProxyConns sync.Once
	behindGate     []*caddyhttp.Server
	redirectLimit  redirectLimit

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

// module is Caddy's "limits" app, which the root package defines.
type module interface{ Runtime() *Runtime }

// Of returns the runtime of the config that a module is being provisioned for. If the config does
// not mention the app, it has its defaults. The module's server now waits for the runtime to start,
// and checks the request line and Host of every request.
func Of(ctx caddy.Context) (*Runtime, error) {
	loaded, err := ctx.App("limits")
	if err != nil {
		return nil, err
	}
	r := loaded.(module).Runtime()
	r.gate(caddycompat.ServerOf(ctx))
	r.keepProxyConns.Do(func() { caddycompat.KeepProxyConns(ctx) })
	r.keepBlockedOut(ctx, caddycompat.HTTPAppOf(ctx))
	r.Engine.Servers.Guard(ctx)
	return r, nil
}

// Running returns the runtime of the config that is in force, or nil.
func Running() *Runtime {
	loaded, _ := caddy.ActiveContext().AppIfConfigured("limits")
	if m, ok := loaded.(module); ok && m.Runtime().ready.Load() {
		return m.Runtime()
	}
	return nil
}

// Provision compiles the global block. It changes no state that a running config uses.
func (r *Runtime) Provision(ctx caddy.Context, global *config.Global, families engine.Families) error {
	r.running, r.stop = context.WithCancel(context.Background())
	r.Process, r.Logger, r.replaces = ThisProcess, ctx.Logger(), Running()
	r.Observer = observe.New(r.running, r.Process.Records, r.Logger)
	env := engine.Env{Ledger: zone.Local{}, Now: clock.Now, Observer: r.Observer, Waiter: &r.Process.Waiting, Caps: r.Process.caps}
	env.Blocks, env.Spare = &r.Process.Blocks.List, r.Process.Blocks.Gate.Spare
	r.Engine = engine.New(env, families, r.Process.zoneStates, r.Logger)
	if err := caddycompat.Check(); err != nil {
		return err
	}
	if global.Store != nil {
		if err := r.openStore(global.Store); err != nil {
			return err
		}
		r.Engine.Ledger = r.Store
	}
	if err := r.Observer.Provision(ctx, r.Store); err != nil {
		return err
	}
	if err := errors.Join(r.holdDuringReload(ctx), r.watchForShutdown(ctx)); err != nil {
		return err
	}
	if err := r.Engine.CompileGlobal(ctx, global); err != nil {
		return err
	}
	if err := r.reachBareServers(ctx); err != nil {
		return err
	}
	if r.Engine.Global.Acts() {
		return caddycompat.CheckEverySiteInherits(ctx)
	}
	return nil
}

// Start opens the zones. Apps start in no fixed order, so an early request may be what calls it.
func (r *Runtime) Start() error {
	r.startOnce.Do(func() {
		r.startErr = r.start()
		r.ready.Store(r.startErr == nil && r.accepted == nil)
	})
	return r.startErr
}

func (r *Runtime) start() error {
	r.Engine.Servers.Install()
	r.Engine.Open()
	if err := r.openSaved(); err != nil {
		return err
	}
	if r.Store != nil {
		r.startStore()
	}
	r.startBlocks()
	r.startDashboards()
	r.Observer.Start(r.Engine.Zones())
	if r.replaces != nil {
		r.Engine.Lists.Inherit(&r.replaces.Engine.Lists)
		r.replaces = nil
	}
	r.Engine.Variables.WatchFiles(r.running, r.reportMapFile)
	r.Engine.Lists.Watch(r.running, r.Logger)
	return nil
}

func (r *Runtime) reportMapFile(file *variables.MapFile, err error) {
	logger := r.Logger.With(zap.String("file", file.Path()), zap.Int("entries", file.Current().Len()))
	if err != nil {
		logger.Error("keeping the last good table", zap.Error(err))
	} else {
		logger.Info("table reloaded")
	}
}

// Simulate takes the place of Start for explain and replay. The engine runs in env, and nothing
// is contacted, saved, watched or logged.
func (r *Runtime) Simulate(env engine.Env) {
	r.startOnce.Do(func() {
		r.Engine.Env = env
		r.Engine.Servers.Install()
		r.Engine.Open()
		r.ready.Store(true)
	})
}

// Cleanup lets go of what Provision took. It also runs after a Provision that failed.
func (r *Runtime) Cleanup() (err error) {
	r.startOnce.Do(func() { r.startErr = errors.New("the config was never started") })
	r.stop()
	r.Process.Blocks.stop(r.Engine)
	r.Observer.Close()
	if r.saved != nil {
		err = r.saved.Close()
	}
	r.Engine.Close()
	if r.Store != nil {
		r.closeStore()
	}
	return err
}

// AddUpstreams registers a function that lists a transport's upstreams for operators.
func (r *Runtime) AddUpstreams(list func() []status.Upstream) {
	r.upstreams = append(r.upstreams, list)
}

// Upstreams lists the upstreams as each transport sees them.
func (r *Runtime) Upstreams() (all []status.Upstream) {
	for _, list := range r.upstreams {
		all = append(all, list()...)
	}
	return all
}
