package outbound

import (
	"math/rand/v2"
	"net/http"

	"github.com/caddylimits/caddy-limits/internal/clock"
)

// Backoff returns the wait before a retry, counted from 0: "full jitter", a random share of a
// ceiling that starts at base and doubles up to most.
func Backoff(retry int64, base, most clock.Duration) clock.Duration {
	ceiling := most
	if base <= most>>retry {
		ceiling = base << retry
	}
	return rand.N(ceiling + 1)
}

// Transient reports whether asking again may get a better answer than this status.
func Transient(status int) bool {
	switch status {
	case http.StatusTooManyRequests, http.StatusInternalServerError, http.StatusBadGateway,
		http.StatusServiceUnavailable, http.StatusGatewayTimeout:
		return true
	}
	return false
}

// Idempotent reports whether a request may reach its server twice.
func Idempotent(r *http.Request) bool {
	switch r.Method {
	case http.MethodGet, http.MethodHead, http.MethodOptions, http.MethodTrace, http.MethodPut, http.MethodDelete:
		return true
	}
	return r.Header.Get("Idempotency-Key") != ""
}

const (
	budgetWindow = 10 * clock.Second
	// spareRetries lets an upstream with little traffic have retries at all.
	spareRetries = 10
)

// budget counts requests and retries in the present window and in the one before it.
type budget struct {
	window            int64
	requests, retries [2]int64
}

func (b *budget) advance(now clock.Time) {
	switch window := int64(now) / int64(budgetWindow); {
	case window == b.window+1:
		*b = budget{window, [2]int64{1: b.requests[0]}, [2]int64{1: b.retries[0]}}
	case window > b.window:
		*b = budget{window: window}
	}
}

// Earn adds a request, but not a retry, to those that the retry budget is a share of.
func (u *Upstream) Earn(now clock.Time) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.budget.advance(now)
	u.budget.requests[0]++
}

// Spend takes a retry from the budget, which is a percentage of recent requests and a few more.
// It reports false if none is left.
func (u *Upstream) Spend(now clock.Time, percent int64) bool {
	u.mu.Lock()
	defer u.mu.Unlock()
	b := &u.budget
	b.advance(now)
	if b.retries[0]+b.retries[1] >= spareRetries+(b.requests[0]+b.requests[1])*percent/100 {
		return false
	}
	b.retries[0]++
	return true
}
