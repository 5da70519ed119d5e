package limits

import (
	"cmp"
	"time"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// connRules are the parameters that only limit_conn has.
type connRules struct {
	queue   int
	timeout time.Duration
	// least is adaptive=, or 0 for a cap that does not move.
	least algo.Cost
}

func (c *compiler) limitConn(conn *config.Conn, at nginx.Position) (*line, error) {
	l, err := c.newLine(conn.Use, zone.Conn, config.Charge{}, at)
	if err != nil {
		return nil, err
	}
	l.conn = connRules{queue: int(conn.Queue), timeout: cmp.Or(time.Duration(conn.Timeout), time.Minute), least: algo.Cost(conn.Adaptive)}
	l.claim.Limit, l.tier, err = c.number(l, conn.Limit)
	return l, err
}

// limitConn takes a slot for the request, waiting for one if the line has a queue.
func (v *visit) limitConn(l *line, settings *settings) *refusal {
	now := v.app.now()
	c, refused := v.claim(l, settings, len(v.claims), now)
	if c == nil {
		return refused
	}
	v.holdsSlots = true
	if c.Covered && l.adapts() { // an outer block's slot serves only if it is within this line's cap
		c.Covered = c.Level <= v.slotsFor(l, c, c.Limit, now).Level()
	}
	if !c.Covered && !v.acquire(l, c, now) {
		if l.conn.queue > 0 && v.HTTP.Context().Err() != nil {
			return clientLeft
		}
		c.Outcome, c.At = zone.Refused, max(c.At, now) // a full queue refuses without asking the ledger
		c.Count()
		if !c.DryRun {
			refused = &refusal{status: settings.kinds[zone.Conn].status, zone: l.zone}
		}
	}
	v.report(l, c, settings)
	return refused
}

func (v *visit) acquire(l *line, c *zone.Claim, now clock.Time) bool {
	most := c.Limit
	try := func(now clock.Time) bool {
		c.Limit = v.slotsFor(l, c, most, now)
		return v.app.ledger.Acquire(now, c) == zone.Admitted
	}
	if l.conn.queue == 0 || c.DryRun || most == 0 {
		return try(now)
	}
	if !c.Zone.Queued(&c.Key) && try(now) {
		return true
	}
	return v.queue(c, l.conn.queue, l.conn.timeout, func() bool { return try(v.app.now()) })
}

// releaseSlots gives back the slots of the claims from the given one on.
func (v *visit) releaseSlots(from int) {
	for i := from; i < len(v.claims); i++ {
		if c := &v.claims[i]; c.Held && c.Zone.Kind == zone.Conn {
			v.app.ledger.Release(v.app.now(), c)
		}
	}
}
