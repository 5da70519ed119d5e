// Package outbound remembers how upstreams have answered: their breakers, their retry budgets and
// the pauses that they asked for. The time is always a parameter.
package outbound

import (
	"net/http"
	"sync"

	"github.com/caddylimits/caddy-limits/internal/bounded"
	"github.com/caddylimits/caddy-limits/internal/clock"
)

// NoAnswer stands for the status of a request that says nothing about the upstream, such as one
// whose client left.
const NoAnswer = 0

// Failed reports whether a status counts against the server that gave it. A 429 does not: it is
// about one client, and the server is well.
func Failed(status int) bool { return status >= http.StatusInternalServerError }

// Breaker says when an upstream's breaker opens, and for how long. The zero value never opens.
type Breaker struct {
	Failures int64
	Cooldown clock.Duration
}

// ID names an upstream's state. Transports with equal breakers share it, in one config or the next.
type ID struct {
	Address string
	Breaker Breaker
}

// Upstreams holds the state of the upstreams in use.
type Upstreams struct{ *bounded.Map[ID, Upstream] }

// NewUpstreams returns a table of at most that many upstreams. When it is full, idle ones go first, and open ones last.
func NewUpstreams(most int) Upstreams {
	return Upstreams{bounded.New[ID](most, func(u *Upstream) int64 {
		u.mu.Lock()
		defer u.mu.Unlock()
		if u.open {
			return int64(u.until.Add(3600 * clock.Second))
		}
		return int64(u.used)
	})}
}

// Of returns an upstream's state.
func (all Upstreams) Of(id ID, now clock.Time) *Upstream {
	return all.Obtain(id, func() *Upstream { return &Upstream{breaker: id.Breaker, used: now} })
}

// Upstream is one upstream's breaker and retry budget. It is safe for concurrent use.
//
// An open breaker lets one request through after each cooldown, as a probe. So a probe that is
// never answered holds nothing up for long.
type Upstream struct {
	breaker Breaker

	mu            sync.Mutex
	used          clock.Time
	failures      int64 // in a row
	open, probing bool
	until         clock.Time // when an open breaker lets the next probe through
	period        Ticket
	budget        budget
}

// Ticket counts the times that a breaker has opened or closed. The answer to a request that was
// sent under an earlier ticket no longer counts.
type Ticket uint64

// Change is what an answer did to a breaker.
type Change uint8

// The changes. A failed probe is none, since the breaker was open already.
const (
	Unchanged Change = iota
	Opened
	Closed
)

// Wait returns how long a request should stay away, or 0 if the breaker would let it through.
func (u *Upstream) Wait(now clock.Time) clock.Duration {
	u.mu.Lock()
	defer u.mu.Unlock()
	return u.wait(now)
}

func (u *Upstream) wait(now clock.Time) clock.Duration {
	switch {
	case !u.open || now >= u.until:
		return 0
	case u.probing: // its answer may come at any moment
		return min(u.until.Sub(now), clock.Second)
	}
	return u.until.Sub(now)
}

// Begin is Wait for a request that is sent at once if the wait is 0. End must then follow.
func (u *Upstream) Begin(now clock.Time) (ticket Ticket, wait clock.Duration) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.used = now
	if wait = u.wait(now); wait == 0 && u.open {
		u.probing, u.until = true, now.Add(u.breaker.Cooldown)
	}
	return u.period, wait
}

// End records a request's status, which may be NoAnswer.
func (u *Upstream) End(now clock.Time, ticket Ticket, status int) Change {
	u.mu.Lock()
	defer u.mu.Unlock()
	wasOpen := u.open
	switch {
	case ticket != u.period:
	case status == NoAnswer:
		u.probing, u.until = false, now // the next request may probe
	case !Failed(status):
		u.failures = 0
		if wasOpen {
			u.open, u.probing = false, false
			u.period++
			return Closed
		}
	default:
		u.failures++
		if u.breaker.Failures > 0 && u.failures >= u.breaker.Failures {
			u.open, u.probing, u.until = true, false, now.Add(u.breaker.Cooldown)
			u.period++
			if !wasOpen {
				return Opened
			}
		}
	}
	return Unchanged
}

// The states of a breaker, as operators see them.
const (
	StateClosed   = "closed"
	StateHalfOpen = "half-open"
	StateOpen     = "open"
)

// State returns the state of the breaker.
func (u *Upstream) State(now clock.Time) string {
	u.mu.Lock()
	defer u.mu.Unlock()
	switch {
	case !u.open:
		return StateClosed
	case u.probing || now >= u.until:
		return StateHalfOpen
	}
	return StateOpen
}
