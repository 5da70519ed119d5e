package store

import (
	"errors"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/table"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

var errNotShared = errors.New("the store does not support this yet")

// Adjust implements zone.Ledger.
func (l *Ledger) Adjust(now clock.Time, c *zone.Claim, charge algo.Cost) {
	if !c.Zone.Shared {
		zone.Local{}.Adjust(now, c, charge)
	} else if charge == 0 {
		l.Release(now, c)
	}
}

// Name implements zone.Ledger.
func (l *Ledger) Name(now clock.Time, z *zone.Zone, key table.Key, name string) {
	zone.Local{}.Name(now, z, key, name)
}

// Grant implements zone.Ledger.
func (l *Ledger) Grant(now clock.Time, z *zone.Zone, key table.Key, amount algo.Cost) error {
	if z.Shared {
		return errNotShared
	}
	return zone.Local{}.Grant(now, z, key, amount)
}

// Export implements zone.Ledger.
func (l *Ledger) Export(now clock.Time, z *zone.Zone, each func(zone.Usage) bool) error {
	if z.Shared {
		return errNotShared
	}
	return zone.Local{}.Export(now, z, each)
}
