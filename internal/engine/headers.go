package engine

import (
	"net/http"

	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/ratefields"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// headerStyle is the value of limit_headers.
type headerStyle uint8

const (
	headersOff headerStyle = iota + 1
	headersXRateLimit
	headersDraft11
	headersDraft12
)

var (
	headerStyles = map[config.Value]headerStyle{
		"off": headersOff, "x-ratelimit": headersXRateLimit, "draft-11": headersDraft11, "draft-12": headersDraft12,
	}
	drafts = [...]ratefields.Draft{headersDraft11: ratefields.Draft11, headersDraft12: ratefields.Draft12}
)

// tightest returns the enforced rate claim with the least left, and of those the slowest to recover.
func (s *RequestState) tightest() (tightest *zone.Claim) {
	for i := range s.claims {
		c := &s.claims[i]
		if c.DryRun || c.Zone.Kind == zone.Conn {
			continue
		}
		if tightest == nil || c.Outcome > tightest.Outcome || (c.Outcome == tightest.Outcome &&
			(c.Remaining() < tightest.Remaining() || (c.Remaining() == tightest.Remaining() && recovery(c) > recovery(tightest)))) {
			tightest = c
		}
	}
	return tightest
}

// recovery returns how long it takes until the key may do more than now.
func recovery(c *zone.Claim) clock.Duration {
	if c.Outcome == zone.Admitted {
		return c.Reset
	}
	return c.Wait
}

// writeLimitHeaders describes the tightest rule, unless the upstream has described a tighter one.
func (s *RequestState) writeLimitHeaders(header http.Header) {
	if s.headers <= headersOff {
		return
	}
	c := s.tightest()
	if c == nil {
		return
	}
	state := ratefields.State{Limit: int64(c.Limit), Remaining: int64(c.Remaining()), Reset: -1}
	wait := recovery(c)
	if s.headers == headersXRateLimit {
		if wait != clock.Never {
			state.Reset = wholeSeconds(c.At.Add(clock.Skew() + wait).Sub(0))
		}
		ratefields.WriteX(header, state)
		return
	}
	if wait != clock.Never {
		state.Reset = wholeSeconds(max(0, c.At.Add(wait).Sub(s.engine.Now())))
	}
	var window clock.Duration
	if c.Zone.Kind == zone.Req {
		window = c.Rate.Wait(c.Limit.Level())
	} else {
		start, end := c.Zone.Window.Bounds(c.At)
		window = end.Sub(start)
	}
	drafts[s.headers].Write(header, ratefields.Policy{Name: c.Zone.Name, Window: wholeSeconds(window), State: state})
}
