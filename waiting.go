package limits

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// waiting counts the process's requests that are delayed or queued, since each holds memory.
var waiting atomic.Int64

var errWaitingRoomFull = fmt.Errorf("%d requests are waiting already", config.MaxWaiting)

func enterWaitingRoom() bool {
	if waiting.Add(1) > config.MaxWaiting {
		leaveWaitingRoom()
		return false
	}
	return true
}

func leaveWaitingRoom() { waiting.Add(-1) }

// hold keeps a request waiting for so many microseconds.
func hold(ctx context.Context, wait clock.Duration) *refusal {
	if !enterWaitingRoom() {
		return unavailable(errWaitingRoomFull, wait)
	}
	defer leaveWaitingRoom()
	if !sleep(ctx, wait) {
		return clientLeft
	}
	return nil
}

// sleep reports false if ctx ends first.
func sleep(ctx context.Context, micros clock.Duration) bool {
	timer := time.NewTimer(micros.Std())
	defer timer.Stop()
	select {
	case <-timer.C:
		return true
	case <-ctx.Done():
		return false
	}
}

// queue waits in line on the claim's key until try succeeds, and reports whether it did.
func (v *visit) queue(c *zone.Claim, longest int, timeout time.Duration, try func() bool) bool {
	if v.app.rehearsal != nil { // a logged duration includes the wait, so the queue is just more room
		c.Limit += algo.Cost(longest)
		return try()
	}
	if !enterWaitingRoom() {
		return false
	}
	defer leaveWaitingRoom()
	if c.Zone.Kind == zone.Conn && c.Credit > 0 {
		// Waiters that kept their outer blocks' slots on this key would wait for each other.
		for i := range v.claims {
			if outer := &v.claims[i]; outer.Held && outer.SameKey(c) {
				v.app.ledger.Release(v.app.now(), outer)
			}
		}
		c.Credit, c.Charge = 0, c.Cost
	}
	ctx, cancel := context.WithTimeout(v.HTTP.Context(), timeout)
	defer cancel()
	return c.Zone.Queue(ctx, c.Key, longest, try)
}
