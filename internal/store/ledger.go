// Package store shares zones between nodes through Redis or Valkey.
//
// A Ledger judges claims as zone.Local does, but for a shared zone it asks a script in the store,
// which goes by the store's clock. Requests that arrive together share one call (pipeline.go), keys that
// were just refused are refused without one (refusals.go), and zones with a sync interval are
// judged on this node and reconciled later (tally.go). A Link holds what must outlive a reload.
package store

import (
	"fmt"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/storeconfig"
	"github.com/caddylimits/caddy-limits/internal/table"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// Ledger is one configuration's use of a link. It is safe for concurrent use, and no call waits
// for the store longer than the configuration's timeout.
type Ledger struct {
	link    *Link
	timeout time.Duration
	onError storeconfig.OnError
	logger  *zap.Logger
}

// Config is the store directive.
type Config = storeconfig.Config

var _ zone.Ledger = (*Ledger)(nil)

// NewLedger returns a ledger on the link, which it leaves as it is until Start.
func NewLedger(link *Link, settings *storeconfig.Settings) *Ledger {
	return &Ledger{link: link, timeout: settings.Timeout, onError: settings.OnError}
}

// Start connects in the background, unless the link is connected already.
func (l *Ledger) Start(logger *zap.Logger) {
	l.logger = logger
	l.link.changeUsers(func(users []*Ledger) []*Ledger { return append(users, l) })
	l.link.start()
}

// Stop hands the link back to an earlier ledger, if one is still in use, as after a reload that
// failed. The ledger stays usable for requests in flight.
func (l *Ledger) Stop() {
	l.link.changeUsers(func(users []*Ledger) []*Ledger {
		return slices.DeleteFunc(users, func(user *Ledger) bool { return user == l })
	})
}

// Stats returns the store's state and counts.
func (l *Ledger) Stats() Stats {
	stats := l.link.counters.stats()
	tried, err := l.link.status()
	stats.Up = tried && err == nil
	return stats
}

// Watch calls watch each time the store goes down or comes back, until cancel is called.
// watch must not block.
func (l *Ledger) Watch(watch func(up bool, err error)) (cancel func()) {
	return l.link.watchers.add(watch)
}

// ticket is what Claim.Ticket holds: where the claim is held, and the store's time when it was judged.
type ticket uint64

const (
	heldLocally ticket = 1 << (63 - iota)
	underLease
	tallied
)

func (t ticket) storeTime() clock.Time { return clock.Time(t & (tallied - 1)) }

// Decide implements zone.Ledger.
func (l *Ledger) Decide(now clock.Time, claims []zone.Claim) zone.Outcome {
	for i := range claims {
		if c := &claims[i]; c.Zone.Shared && !c.Covered {
			return l.decideShared(now, claims)
		}
	}
	return zone.Local{}.Decide(now, claims)
}

func (l *Ledger) decideShared(now clock.Time, claims []zone.Claim) zone.Outcome {
	d := decisions.Get().(*decision)
	defer d.recycle()
	return d.decide(l, now, claims)
}

// Acquire implements zone.Ledger.
func (l *Ledger) Acquire(now clock.Time, c *zone.Claim) zone.Outcome {
	if !c.Zone.Shared {
		return zone.Local{}.Acquire(now, c)
	}
	d := decisions.Get().(*decision)
	defer d.recycle()
	d.only[0] = *c
	outcome := d.decide(l, now, d.only[:])
	*c = d.only[0]
	return outcome
}

// Release implements zone.Ledger. It waits for the store, so that the client's next request finds
// the room on any node.
func (l *Ledger) Release(now clock.Time, c *zone.Claim) { l.settle(now, c, false) }

// Confirm implements zone.Ledger.
func (l *Ledger) Confirm(now clock.Time, c *zone.Claim) { l.settle(now, c, true) }

func (l *Ledger) settle(now clock.Time, c *zone.Claim, confirmed bool) {
	t := ticket(c.Ticket)
	switch {
	case !c.Held:
	case !c.Zone.Shared || t == heldLocally:
		settleLocally(now, c, confirmed)
	case t&tallied != 0:
		l.settleTally(now, c, confirmed)
	default:
		l.settleInStore(now, c, confirmed)
	}
}

func settleLocally(now clock.Time, c *zone.Claim, confirmed bool) {
	if confirmed {
		zone.Local{}.Confirm(now, c)
	} else {
		zone.Local{}.Release(now, c)
	}
}

func (l *Ledger) settleTally(now clock.Time, c *zone.Claim, confirmed bool) {
	tallies := &l.link.tallies
	defer tallies.unlock(tallies.lockKey(&c.Key))
	switch settleLocally(now, c, confirmed); {
	case c.Zone.Kind == zone.Conn:
		l.link.leases.add(c.Zone, &c.Key, -c.Charge)
		tallies.touch(c.Zone, &c.Key, c.Rate, now)
	case confirmed:
		tallies.charge(c, now, c.Charge)
	case !c.Tentative:
		tallies.charge(c, c.At, -c.Charge)
	}
}

func (l *Ledger) settleInStore(now clock.Time, c *zone.Claim, confirmed bool) {
	t, pipe := ticket(c.Ticket), l.link.pipeline(&c.Key)
	o := op{verb: refund, zone: c.Zone, key: c.Key, rate: c.Rate, charge: c.Charge, at: t.storeTime(), level: c.Level}
	if t&underLease != 0 {
		if o.verb, o.release, o.at = read, c.Charge, 0; confirmed {
			o.verb = add
		}
	}
	// The op is queued before any waiting request is woken, whose own must come after it.
	// A pending cost makes others wait but refuses none, so its end need not be waited for.
	var j *job
	if c.Tentative || !pipe.up.Load() {
		pipe.enqueue(o)
	} else {
		j = awaitedJob()
		j.ops = append(j.ops, o)
		pipe.submit(j)
	}
	if !confirmed {
		l.link.refusals.forget(c.Zone, &c.Key)
	}
	if t&heldLocally != 0 {
		settleLocally(now, c, confirmed)
	} else {
		c.Held = false
		c.Zone.Wake(&c.Key)
	}
	if j != nil && pipe.wait(j, time.Now().Add(l.timeout)) == nil {
		j.recycle()
	}
}

// Inspect implements zone.Ledger.
func (l *Ledger) Inspect(now clock.Time, z *zone.Zone, key table.Key) (zone.Usage, error) {
	usage, err := zone.Local{}.Inspect(now, z, key)
	if !z.Shared {
		return usage, err
	}
	a, err := l.perform(op{verb: read, zone: z, key: key, rate: z.SlowestRate(0)})
	if err != nil {
		return usage, err
	}
	if usage.Used, usage.BanLeft = a.level(z).Float(), a.banLeft; z.Kind == zone.Conn {
		usage.Used = float64(a.own + a.others)
	}
	usage.Refused = usage.Refused && usage.Used > 0
	return usage, nil
}

// Reset implements zone.Ledger. While the store is down it acts on this node, and says so.
func (l *Ledger) Reset(now clock.Time, z *zone.Zone, key table.Key) error {
	return l.administer(op{verb: reset, zone: z, key: key}, func() error { return zone.Local{}.Reset(now, z, key) })
}

// Ban implements zone.Ledger. While the store is down it acts on this node, and says so.
func (l *Ledger) Ban(now clock.Time, z *zone.Zone, key table.Key, duration clock.Duration) error {
	return l.administer(op{verb: ban, zone: z, key: key, ban: duration}, func() error { return zone.Local{}.Ban(now, z, key, duration) })
}

// administer does a thing in the store, and then on this node.
func (l *Ledger) administer(o op, here func() error) error {
	if !o.zone.Shared {
		return here()
	}
	_, err := l.perform(o)
	l.link.refusals.forget(o.zone, &o.key)
	defer l.link.tallies.unlock(l.link.tallies.lockKey(&o.key))
	l.link.tallies.forget(o.zone, &o.key, o.verb == reset)
	if hereErr := here(); hereErr != nil && (err != nil || o.zone.SyncEvery > 0) {
		return hereErr
	} else if err != nil {
		return fmt.Errorf("%w; this was done on this node only, and lasts only until the store is back", err)
	}
	return nil
}

func (l *Ledger) perform(o op) (answer, error) {
	l.link.awaitFirstTry()
	j := awaitedJob()
	j.ops = append(j.ops, o)
	if err := l.link.pipeline(&o.key).await(j, time.Now().Add(l.timeout)); err != nil {
		return answer{}, l.link.withoutSecrets(err)
	}
	defer j.recycle()
	return j.ops[0].answer, nil
}
