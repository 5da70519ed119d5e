package engine

import (
	"cmp"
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

// recovery returns how long it takes until the key may do more than now.
func recovery(c *zone.Claim) clock.Duration {
	if c.Outcome == zone.Admitted {
		return c.Reset
	}
	return c.Wait
}

// isTighter reports whether a claim has less left than another, or as much and is slower to recover.
func isTighter(c, other *zone.Claim) bool {
	return other == nil || cmp.Or(cmp.Compare(c.Outcome, other.Outcome), cmp.Compare(other.Remaining(), c.Remaining()), cmp.Compare(recovery(c), recovery(other))) > 0
}

// tightestIn returns the request's tightest claim on a rate zone, or nil.
func (s *RequestState) tightestIn(z *zone.Zone) (tightest *zone.Claim) {
	for i := range s.claims {
		if c := &s.claims[i]; c.Zone == z && z.Kind != zone.Conn && isTighter(c, tightest) {
			tightest = c
		}
	}
	return tightest
}

// secondsUntilReset returns -1 if no waiting helps.
func (s *RequestState) secondsUntilReset(c *zone.Claim) int64 {
	if recovery(c) == clock.Never {
		return -1
	}
	return wholeSeconds(max(0, c.At.Add(recovery(c)).Sub(s.engine.Now())))
}

// isShown reports whether the headers may describe a claim. A refusal for want of a store has no level.
func isShown(c *zone.Claim) bool {
	return !c.DryRun && c.Zone.Kind != zone.Conn && (isJudged(c) || c.Outcome == zone.Refused)
}

// writeLimitHeaders describes the request's rate limits, unless the upstream has described a tighter one.
func (s *RequestState) writeLimitHeaders(header http.Header) {
	if s.headers == headersXRateLimit {
		s.writeTightest(header)
	} else if s.headers > headersOff {
		s.writePolicies(header)
	}
}

func (s *RequestState) writeTightest(header http.Header) {
	var tightest *zone.Claim
	for i := range s.claims {
		if c := &s.claims[i]; isShown(c) && isTighter(c, tightest) {
			tightest = c
		}
	}
	if tightest == nil {
		return
	}
	state := ratefields.State{Limit: int64(tightest.Allowance()), Remaining: int64(tightest.Remaining()), Reset: -1}
	if wait := recovery(tightest); wait != clock.Never {
		state.Reset = wholeSeconds(tightest.At.Add(clock.Skew() + wait).Sub(0))
	}
	ratefields.WriteX(header, state)
}

// writePolicies lists each zone once, in the order in which the request met them.
func (s *RequestState) writePolicies(header http.Header) {
	policies := make([]ratefields.Policy, 0, 8)
	for i := range s.claims {
		c := &s.claims[i]
		if !isShown(c) || s.hasTighter(i) {
			continue
		}
		var window clock.Duration
		if c.Zone.Kind == zone.Req {
			window = c.Rate.Wait(c.Limit.Level())
		} else {
			start, end := c.Zone.Window.Bounds(c.At)
			window = end.Sub(start)
		}
		state := ratefields.State{Limit: int64(c.Allowance()), Remaining: int64(c.Remaining()), Reset: s.secondsUntilReset(c)}
		policies = append(policies, ratefields.Policy{Name: c.Zone.Name, Window: wholeSeconds(window), State: state})
	}
	drafts[s.headers].Write(header, policies...)
}

// hasTighter reports whether another shown claim speaks for the zone of the claim with the given index.
func (s *RequestState) hasTighter(index int) bool {
	c := &s.claims[index]
	for i := range s.claims {
		if other := &s.claims[i]; other.Zone == c.Zone && isShown(other) && (isTighter(other, c) || i < index && !isTighter(c, other)) {
			return true
		}
	}
	return false
}
