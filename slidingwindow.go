package limits

import (
	"slices"
	"time"

	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

func (c *compiler) limitWindow(window *config.Window, at nginx.Position) (*line, error) {
	l, err := c.newLine(window.Use, zone.Window, window.Charge, at)
	if err != nil {
		return nil, err
	}
	l.counted, l.claim.Tentative = window.Count, len(window.Count) > 0
	return l, nil
}

// With count=, a request's cost is pending until its answer is known. A request that would fit
// only if pending ones turn out not to count waits its turn, for at most this long.
const longestTurn = time.Minute

// behindOthers leaves undecided a claim on whose key requests wait their turn, if there is one.
func behindOthers(claims []zone.Claim) bool {
	for i := range claims {
		if c := &claims[i]; c.Tentative && c.Credit == 0 && c.Zone.Queued(&c.Key) {
			c.Outcome = zone.Undecided
			return true
		}
	}
	return false
}

// awaitTurn decides the claims once pending requests have left room, or have used it up.
func (v *visit) awaitTurn(claims []zone.Claim) (outcome zone.Outcome) {
	blocked := &claims[slices.IndexFunc(claims, func(c zone.Claim) bool { return c.Outcome == zone.Undecided })]
	if v.queue(blocked, config.MaxWaiting, longestTurn, func() bool {
		outcome = v.app.ledger.Decide(v.app.now(), claims)
		return outcome != zone.Undecided
	}) {
		return outcome
	}
	blocked.Verdict = zone.Verdict{Outcome: zone.Refused, At: v.app.now(), Wait: clock.Second}
	if v.HTTP.Context().Err() == nil {
		blocked.Count()
	}
	return zone.Refused
}

// settle ends the request's pending costs. With status 0 there was no answer, and they count:
// otherwise a client could try passwords without limit by hanging up.
func (v *visit) settle(status int) {
	for i := range v.claims {
		if c := &v.claims[i]; c.Tentative && c.Held {
			if v.counts(c, status) {
				c.Onset = 0
				v.app.ledger.Confirm(v.app.now(), c)
				v.observe(v.lines[i], c)
			} else {
				v.app.ledger.Release(v.app.now(), c)
			}
		}
	}
}

// counts reports whether a pending cost is to be charged. One claim holds it for all the lines on
// its key, and a line without count= has charged the request already.
func (v *visit) counts(c *zone.Claim, status int) bool {
	counted := status == 0
	for i, l := range v.lines {
		if other := &v.claims[i]; other.SameKey(c) {
			if !other.Tentative && other.Held && other.Cost >= c.Cost {
				return false
			}
			counted = counted || slices.Contains(l.counted, status)
		}
	}
	return counted
}
