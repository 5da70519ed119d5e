// Package observe shows operators what the limits do, through logs, events and a history of who
// was limited. Counts are read from the zones when someone asks, so a request that simply passes
// costs nothing here.
package observe

import (
	"context"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/caddyserver/caddy/v2"
	"go.uber.org/zap"

	"github.com/caddylimits/caddy-limits/internal/blocklist"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/engine"
	"github.com/caddylimits/caddy-limits/internal/history"
	"github.com/caddylimits/caddy-limits/internal/store"
	"github.com/caddylimits/caddy-limits/internal/table"
	"github.com/caddylimits/caddy-limits/internal/topkeys"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// Records is what the observers of one process keep from one config to the next.
type Records struct {
	// Denied counts the requests that an access rule refused.
	Denied atomic.Uint64
	// BlockedRequests counts those of clients that were blocked.
	BlockedRequests atomic.Uint64
	// Tally counts the requests that were not denied, while a config has a dashboard.
	Tally engine.Tally

	archive archive
	zones   *caddy.UsagePool // a *zoneRecord for each zone's ID
	events  eventQueues
}

// NewRecords returns empty records.
func NewRecords() *Records {
	return &Records{zones: caddy.NewUsagePool(), events: eventQueues{keys: make(chan keyEvent, 1024), server: make(chan serverEvent, 256)}}
}

// EventsDropped counts the events that were dropped because their handlers fell behind.
func (r *Records) EventsDropped() uint64 { return r.events.dropped.Load() }

type zoneRecord struct {
	// clients has only the addresses that were refused, in a zone whose key is something else.
	history, clients *history.History
	// lastFull is when the zone last lacked room, to the second.
	lastFull clock.AtomicTime
}

// Observer is the engine.Observer of one running config.
type Observer struct {
	records         *Records
	logger          *zap.Logger
	denials, faults *Log
	blocks          *Log
	events          emitter
	proxy           undeclaredProxy
	// zones is indexed by engine.Zone.Index, once the config has started.
	zones []observedZone
	// path and closed are set by KeepOverview.
	path   string
	closed func() uint64
}

type observedZone struct {
	*zoneRecord
	id  string
	log *Log
	// warnedFull is when the log last said that the zone is full.
	warnedFull clock.AtomicTime
}

// New returns an observer for a config that runs until running ends.
func New(running context.Context, records *Records, logger *zap.Logger) *Observer {
	return &Observer{
		records: records, logger: logger, denials: NewLog(logger), faults: NewLog(logger), blocks: NewLog(logger),
		events: emitter{queues: &records.events, running: running},
	}
}

// Provision connects the observer to Caddy's events, and to the store unless that is nil.
func (o *Observer) Provision(ctx caddy.Context, shared *store.Ledger) error {
	return o.events.provision(ctx, shared)
}

// Start takes up the records of all the config's zones. It must come before the first request.
func (o *Observer) Start(zones []*engine.Zone) {
	o.zones = make([]observedZone, len(zones))
	for _, z := range zones {
		state := z.State // and not z, which would keep this whole config alive
		fresh := &zoneRecord{
			history: history.New(history.Now(), func() topkeys.Counts { return state.Stats().Results }),
			clients: history.New(history.Now(), func() topkeys.Counts { return topkeys.Counts{} }),
		}
		record, _ := o.records.zones.LoadOrStore(z.ID, fresh)
		o.zones[z.Index] = observedZone{zoneRecord: record.(*zoneRecord), id: z.ID, log: NewLog(o.logger.With(zap.String("zone", z.Name)))}
	}
	if o.path != "" {
		o.openArchive()
	}
	go o.keepHistory()
}

// History returns the history of one of the started config's zones.
func (o *Observer) History(z *engine.Zone) *history.History { return o.zones[z.Index].history }

// RefusedClients returns the addresses that a zone refused most, unless they are its keys. They are
// noted only for a dashboard.
func (o *Observer) RefusedClients(z *engine.Zone) *history.History { return o.zones[z.Index].clients }

// ClientKey returns an address's key in RefusedClients, where an IPv6 subscriber's /64 is one client.
func ClientKey(address netip.Addr) table.Key {
	return table.AddressKey(blocklist.NetworkOf(address).Addr())
}

// keepHistory advances the histories as each minute begins. It does so at once too, in case one
// began during the reload.
func (o *Observer) keepHistory() {
	for {
		now := history.Now()
		if o.path != "" {
			o.save(false)
		} else {
			for i := range o.zones {
				o.zones[i].history.Advance(now)
			}
		}
		select {
		case <-time.After(now.Truncate(history.Minute).Add(history.Minute).Sub(history.Now()).Std()):
		case <-o.events.running.Done():
			return
		}
	}
}

// Close gives up the config's hold on the records.
func (o *Observer) Close() {
	o.events.close()
	if o.path != "" && o.zones != nil {
		o.save(true)
	}
	for i := range o.zones {
		_, _ = o.records.zones.Delete(o.zones[i].id) // fails only where a destructor does
	}
}

// Entered implements engine.Observer.
func (*Observer) Entered(engine.Entry) {}

// Judged implements engine.Observer.
func (o *Observer) Judged(j engine.Judgement) {
	passed := j.Claim.Result() == zone.Passed
	if j.Uncharged || (passed && j.Claim.Onset == 0) {
		return
	}
	if !passed {
		o.logLimited(j)
	}
	o.record(j)
}

// Counted implements engine.Observer.
func (o *Observer) Counted(j engine.Judgement) { o.record(j) }

// record notes a claim in the history, and announces what began with it. A refused flood comes
// through here, so it takes no lock that all keys share, and allocates nothing.
func (o *Observer) record(j engine.Judgement) {
	z, c := j.Line.Zone, j.Claim
	observed := &o.zones[z.Index]
	// A key near its limit is noted too, for the sake of its text and its limit.
	if result := c.Result(); result != zone.Passed || c.Onset&zone.NearLimit != 0 {
		sketch := observed.history.Sketch()
		if isNew := sketch.Add(c.Key, result, c.Limit); isNew {
			if text := z.Key.Reveal(&j.Request.Request, c.Key); text != nil {
				sketch.Name(c.Key, text)
			}
		}
	}
	if c.Result() == zone.Rejected && o.path != "" && !z.Key.IsClient() && j.Request.Client().IsValid() {
		observed.clients.Sketch().Add(ClientKey(j.Request.Client()), zone.Rejected, 0)
	}
	if c.Onset&zone.Full != 0 {
		observed.warnFull(z, c.At)
		if observed.beginsFull(c.At) {
			o.events.zoneFull(z)
		}
	}
	if c.Onset&^zone.Full != 0 {
		o.events.announceOnsets(j)
	}
}

// beginsFull notes that the zone lacks room, and reports whether that follows ten minutes with enough.
func (r *zoneRecord) beginsFull(now clock.Time) bool {
	const quiet = 10 * 60 * clock.Second
	second, last := now.Truncate(clock.Second), r.lastFull.Load()
	return second > last && r.lastFull.CompareAndSwap(last, second) && second.Sub(last) >= quiet
}
