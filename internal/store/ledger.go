// Package store shares zones between nodes through Redis or Valkey.
//
// A Ledger judges claims as zone.Local does, but for a shared zone it asks a script in the store,
// which goes by the store's clock. Requests that arrive together share one call (pipeline.go), each
// call runs exactly once (call.go), and keys that were just refused are refused without one
// (refusals.go). The node keeps a mirror of each key that it sees. It judges by that in zones with
// an interval and while the store is down, reports what it admitted later (tallies.go), and gives
// the mirror back to a store that has lost data (restore.go). A Link holds what must outlive a reload.
package store

import (
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/storeconfig"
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

var _ zone.Ledger = (*Ledger)(nil)

// NewLedger returns a ledger on the link, which it leaves as it is until Start.
func NewLedger(link *Link, settings *storeconfig.Settings) *Ledger {
	return &Ledger{link: link, timeout: settings.Timeout, onError: settings.OnError}
}

// Link returns the link that the ledger is on.
func (l *Ledger) Link() *Link { return l.link }

// Start connects in the background, unless the link is connected already. The config's zones must
// be open, and have their saved counts.
func (l *Ledger) Start(logger *zap.Logger, zones ...*zone.Zone) {
	l.logger = logger
	for _, z := range zones {
		if z.Shared || z.Origin() == zone.Mirrored {
			l.link.zones.add(z)
		}
	}
	l.link.changeUsers(func(users []*Ledger) []*Ledger { return append(users, l) })
	l.link.start()
}

// Stop must follow the closing of the config's zones. It copies back those that have lost sync, and
// hands the link back to an earlier ledger, if one is still in use, as after a reload that failed.
// The ledger stays usable for requests in flight.
func (l *Ledger) Stop() {
	select {
	case <-l.link.unshareZones():
	case <-time.After(copyWait):
	}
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
