package observe

import (
	"context"
	"net/netip"
	"sync/atomic"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyevents"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/blocklist"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/engine"
	"github.com/caddylimits/caddy-limits/internal/store"
	"github.com/caddylimits/caddy-limits/internal/table"
	"github.com/caddylimits/caddy-limits/internal/variables"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

func init() { caddy.RegisterModule(new(eventOrigin)) }

// The events' names.
const (
	eventNear        = "limit_near"
	eventExceeded    = "limit_exceeded"
	eventBanned      = "limit_banned"
	eventZoneFull    = "limit_zone_full"
	eventCountsLost  = "limit_counts_lost"
	eventStoreDown   = "limit_store_down"
	eventStoreUp     = "limit_store_up"
	eventBreakerOpen = "limit_breaker_open"
)

var onsetEvents = [...]struct {
	onset zone.Onset
	name  string
}{{zone.NearLimit, eventNear}, {zone.OverLimit, eventExceeded}, {zone.Banned, eventBanned}}

// eventQueues hold events until their handlers take them. Clients can cause any number of events
// about keys, so those have a queue of their own and cannot crowd out the rest.
type eventQueues struct {
	keys    chan keyEvent
	server  chan serverEvent
	dropped atomic.Uint64
	// lastStoreState is what was last said of a store. During a reload two configs hear of each change.
	lastStoreState atomic.Value
}

type storeState struct {
	link *store.Link
	up   bool
}

// keyEvent is an event about a key, in a form that a request can make without allocating.
type keyEvent struct {
	name string
	zone *engine.Zone
	key  table.Key
	// client is not valid on a Unix socket, nor for an operator's ban.
	client         netip.Addr
	level          algo.Level
	limit          algo.Cost
	ban            clock.Duration
	dryRun, manual bool
	// block is set for limit_blocked, which uses no other field but the name.
	block *blocklist.Block
}

type serverEvent struct {
	name string
	data map[string]any
}

func enqueue[E any](queues *eventQueues, queue chan E, event E) {
	select {
	case queue <- event:
	default:
		queues.dropped.Add(1)
	}
}

// emitter emits one config's events, on a goroutine of its own.
type emitter struct {
	queues *eventQueues
	events *caddyevents.App
	origin *eventOrigin
	// started is set once all apps have started. Until then the events app is still taking
	// subscriptions, and must not be asked about them.
	started atomic.Bool
	running context.Context
	unwatch func()
}

// eventOrigin is the module that events come from. Caddy finds an event's origin in a list that it
// goes on writing to while it loads other modules, so the app's own context will not do.
type eventOrigin struct{ ctx caddy.Context }

// CaddyModule returns the Caddy module information.
func (*eventOrigin) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "limits.events", New: func() caddy.Module { return new(eventOrigin) }}
}

// Provision keeps the context that names this module.
func (o *eventOrigin) Provision(ctx caddy.Context) error {
	o.ctx = ctx
	return nil
}

func (a *emitter) provision(ctx caddy.Context, shared *store.Ledger) error {
	events, err := ctx.App("events")
	if err != nil {
		return err
	}
	own, _ := caddy.NewContext(ctx) // it ends with ctx; cancelling it would run ctx's cleanup functions
	origin, err := own.LoadModuleByID("limits.events", nil)
	if err != nil {
		return err
	}
	a.events, a.origin = events.(*caddyevents.App), origin.(*eventOrigin)
	if shared != nil {
		a.unwatch = shared.Watch(func(up bool, err error) { a.storeChanged(storeState{shared.Link(), up}, err) })
	}
	return a.events.On("started", a)
}

// Handle hears that Caddy has started the config.
func (a *emitter) Handle(context.Context, caddy.Event) error {
	if a.started.CompareAndSwap(false, true) {
		go a.run()
	}
	return nil
}

func (a *emitter) close() {
	if a.unwatch != nil {
		a.unwatch()
	}
}

func (a *emitter) wanted(name string) bool { return !a.started.Load() || a.events.ShouldEmit(name) }

func (a *emitter) run() {
	for a.running.Err() == nil {
		select {
		case event := <-a.queues.server:
			a.events.Emit(a.origin.ctx, event.name, event.data)
		case event := <-a.queues.keys:
			a.events.Emit(a.origin.ctx, event.name, event.data())
		case <-a.running.Done():
		}
	}
}

func (e *keyEvent) data() map[string]any {
	if e.block != nil {
		return blockData(e.block)
	}
	data := map[string]any{"zone": e.zone.Name, "key": e.zone.Key.Spell(e.key)}
	if e.name == eventBanned {
		data["seconds"], data["manual"] = e.ban.Seconds(), e.manual
	} else {
		data["used"], data["limit"], data["dry_run"] = e.level.Float(), int64(e.limit), e.dryRun
	}
	if e.client.IsValid() {
		data["client_ip"] = e.client.String()
	}
	return data
}

// announceOnsets announces that a claim has brought its key near its limit, over it, or into a ban.
func (a *emitter) announceOnsets(j engine.Judgement) {
	c := j.Claim
	for _, kind := range onsetEvents {
		if c.Onset&kind.onset != 0 {
			a.announceKey(keyEvent{
				name: kind.name, zone: j.Line.Zone, key: c.Key, client: j.Request.Client(),
				level: c.Level, limit: c.Allowance(), ban: j.Line.Claim.Ban, dryRun: c.DryRun,
			})
		}
	}
}

// BannedByOperator announces a ban that was made through the admin endpoint.
func (o *Observer) BannedByOperator(z *engine.Zone, key table.Key, duration clock.Duration) {
	o.events.announceKey(keyEvent{name: eventBanned, zone: z, key: key, ban: duration, manual: true})
}

func (a *emitter) announceKey(event keyEvent) {
	if a.wanted(event.name) {
		enqueue(a.queues, a.queues.keys, event)
	}
}

func (a *emitter) announce(name string, data map[string]any) {
	if a.wanted(name) {
		enqueue(a.queues, a.queues.server, serverEvent{name, data})
	}
}

func (a *emitter) zoneFull(z *engine.Zone) {
	a.announce(eventZoneFull, map[string]any{"zone": z.Name, "size": z.Size})
}

// CountsLost announces that a zone has dropped saved counts for lack of room.
func (o *Observer) CountsLost(z *engine.Zone, counts uint64) {
	o.events.announce(eventCountsLost, map[string]any{"zone": z.Name, "size": z.Size, "dropped": counts})
}

// BreakerOpened announces that a transport has stopped calling an upstream.
func (o *Observer) BreakerOpened(upstream string) {
	o.events.announce(eventBreakerOpen, map[string]any{"upstream": variables.Plain(upstream)})
}

func (a *emitter) storeChanged(state storeState, err error) {
	if a.queues.lastStoreState.Swap(state) == state {
		return
	}
	name, data := eventStoreDown, map[string]any{}
	if state.up {
		name = eventStoreUp
	} else if err != nil {
		data["error"] = err.Error()
	}
	a.announce(name, data)
}
