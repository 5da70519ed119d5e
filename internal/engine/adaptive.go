package engine

import (
	"net/http"

	"github.com/caddylimits/caddy-limits/internal/adaptive"
	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/bounded"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/outbound"
	"github.com/caddylimits/caddy-limits/internal/table"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// AdaptiveCaps is a server's Caps.
type AdaptiveCaps struct {
	caps *bounded.Map[capID, adaptive.Cap]
}

// capID names an adaptive cap, in one config and the next.
type capID struct {
	zone string
	key  table.Key
}

// NewAdaptiveCaps returns room for so many caps. Those unused longest make way for new ones.
func NewAdaptiveCaps(most int) AdaptiveCaps {
	return AdaptiveCaps{bounded.New[capID](most, func(c *adaptive.Cap) int64 { return int64(c.LastUsed()) })}
}

// Limit implements Caps.
func (a AdaptiveCaps) Limit(now clock.Time, c *zone.Claim, least, most algo.Cost) algo.Cost {
	fresh := func() *adaptive.Cap { return new(adaptive.Cap) }
	return a.caps.Obtain(capID{c.Zone.ID, c.Key}, fresh).Limit(now, least, most)
}

// Learn implements Caps.
func (a AdaptiveCaps) Learn(now clock.Time, c *zone.Claim, outcome adaptive.Outcome) (algo.Cost, bool) {
	found := a.caps.Find(capID{c.Zone.ID, c.Key})
	if found == nil {
		return 0, false
	}
	return found.Observe(now, now.Sub(c.At), c.Level.Requests(), outcome)
}

// capOf returns how many requests the claim's key may have in progress now. The line allows no
// more than most.
func (s *RequestState) capOf(l *Line, c *zone.Claim, most algo.Cost) algo.Cost {
	if !l.Adapts() || most == 0 {
		return most
	}
	return s.engine.Caps.Limit(s.now, c, l.AdaptiveLeast, most)
}

// Adapt tells the request's adaptive caps that the backend has just answered with a status,
// or with 0 that it never will.
func (s *RequestState) Adapt(status int) {
	outcome := adaptive.Answered
	switch {
	case status == outbound.NoAnswer:
		outcome = adaptive.Abandoned
	case outbound.Failed(status):
		outcome = adaptive.Failed
	case status >= http.StatusBadRequest:
		return // turning a request away is quick under any load
	}
	for i, l := range s.lines {
		c := &s.claims[i]
		if !l.Adapts() || c.Outcome != zone.Admitted {
			continue
		}
		limit, changed := s.engine.Caps.Learn(s.engine.Now(), c, outcome)
		if changed {
			s.engine.Observer.CapMoved(l.Zone, c, limit)
		}
	}
}
