package limits

import (
	"net/http"

	"go.uber.org/zap"

	"github.com/caddylimits/caddy-limits/internal/adaptive"
	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/bounded"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/outbound"
	"github.com/caddylimits/caddy-limits/internal/table"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// capID names an adaptive cap, in one config and the next.
type capID struct {
	zone string
	key  table.Key
}

const mostAdaptiveCaps = 20_000

// adaptiveCaps belongs to the process, so that a reload forgets nothing about a backend.
var adaptiveCaps = bounded.New[capID](mostAdaptiveCaps, func(c *adaptive.Cap) int64 { return int64(c.LastUsed()) })

// adapts reports whether the line has adaptive=.
func (l *line) adapts() bool { return l.conn.least > 0 }

// slotsFor returns how many requests the claim's key may have in progress, on a line that
// allows it no more than most.
func (v *visit) slotsFor(l *line, c *zone.Claim, most algo.Cost, now clock.Time) algo.Cost {
	if !l.adapts() || most == 0 || v.app.rehearsal != nil {
		return most
	}
	fresh := func() *adaptive.Cap { return new(adaptive.Cap) }
	return adaptiveCaps.Obtain(capID{l.zone.ID, c.Key}, fresh).Limit(now, l.conn.least, most)
}

// adapt tells the request's adaptive caps that the backend has just answered with a status,
// or with 0 that it never will.
func (v *visit) adapt(status int) {
	outcome := adaptive.Answered
	switch {
	case status == outbound.NoAnswer:
		outcome = adaptive.Abandoned
	case outbound.Failed(status):
		outcome = adaptive.Failed
	case status >= http.StatusBadRequest:
		return // turning a request away is quick under any load
	}
	for i, l := range v.lines {
		c := &v.claims[i]
		if !l.adapts() || c.Outcome != zone.Admitted {
			continue
		}
		slots := adaptiveCaps.Find(capID{l.zone.ID, c.Key})
		if slots == nil {
			continue
		}
		now := v.app.now()
		if limit, changed := slots.Observe(now, now.Sub(c.At), c.Level.Requests(), outcome); changed {
			if entry := v.logLine(l.zone.reporter, zap.DebugLevel, "adaptive cap moved", now); entry != nil {
				entry.Write(zap.Stringer("key", c.Key), zap.Int64("cap", int64(limit)))
			}
		}
	}
}
