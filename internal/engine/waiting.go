package engine

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// ErrWaitingRoomFull says that no more requests may wait.
var ErrWaitingRoomFull = fmt.Errorf("%d requests are waiting already", config.MaxWaiting)

// Sleep delays a request, and returns its refusal if it cannot wait or its client leaves.
func (e *Engine) Sleep(ctx context.Context, wait clock.Duration) *Refusal {
	switch err := e.Waiter.Sleep(ctx, wait); {
	case err == nil:
		return nil
	case errors.Is(err, ErrWaitingRoomFull):
		return Unavailable(err, wait)
	}
	return ClientLeft
}

// WaitingRoom is a server's Waiter. It bounds the requests that are delayed or queued, since each
// holds memory.
type WaitingRoom struct {
	// Capacity is how many requests may wait.
	Capacity int64

	waiting atomic.Int64
}

// Len returns how many requests are waiting.
func (w *WaitingRoom) Len() int64 { return w.waiting.Load() }

// Sleep implements Waiter.
func (w *WaitingRoom) Sleep(ctx context.Context, wait clock.Duration) error {
	defer w.waiting.Add(-1)
	if w.waiting.Add(1) > w.Capacity {
		return ErrWaitingRoomFull
	}
	select {
	case <-time.After(wait.Std()):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Queue implements Waiter.
func (w *WaitingRoom) Queue(ctx context.Context, c *zone.Claim, length int, timeout time.Duration, try func() bool) bool {
	defer w.waiting.Add(-1)
	if w.waiting.Add(1) > w.Capacity {
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	return c.Zone.Queue(ctx, c.Key, length, try)
}
