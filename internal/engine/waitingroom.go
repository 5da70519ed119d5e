package engine

import (
	"context"
	"errors"
	"net/netip"
	"sync"
	"time"

	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/fairqueue"
	"github.com/caddylimits/caddy-limits/internal/readahead"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// One client may have waitingPerClient requests waiting. A line with a larger burst or queue
// raises that, up to mostWaitingPerClient.
const (
	waitingPerClient     = 1000
	mostWaitingPerClient = 10_000
)

var (
	errRoomFull     = errors.New("too many requests are waiting, and this client has the most")
	errClientsShare = errors.New("this client has too many requests waiting already")
	errShuttingDown = errors.New("the server is shutting down")
)

// WaitingRoom is a server's Waiter. It bounds the requests that are delayed or queued, since each
// holds memory. When it is full, the client with the most requests in it gives way.
type WaitingRoom struct {
	// Capacity is how many requests may wait.
	Capacity int

	mu      sync.Mutex
	waiting fairqueue.Groups[netip.Addr, context.CancelCauseFunc]
	closed  bool
	bodies  readahead.Budget
}

type seat = fairqueue.Item[netip.Addr, context.CancelCauseFunc]

// Len returns how many requests are waiting.
func (room *WaitingRoom) Len() int {
	room.mu.Lock()
	defer room.mu.Unlock()
	return room.waiting.Len()
}

// Close refuses the requests that are waiting, and all that would wait later.
func (room *WaitingRoom) Close() {
	room.mu.Lock()
	defer room.mu.Unlock()
	room.closed = true
	for room.waiting.Len() > 0 {
		room.evictOne(errShuttingDown)
	}
}

// Sleep implements Waiter.
func (room *WaitingRoom) Sleep(r WaitingRequest, wait clock.Duration) error {
	ctx, leave := room.enter(r)
	defer leave()
	if ctx.Err() == nil {
		select {
		case <-time.After(wait.Std()):
		case <-ctx.Done():
		}
	}
	return context.Cause(ctx)
}

// Queue implements Waiter.
func (room *WaitingRoom) Queue(r WaitingRequest, c *zone.Claim, options zone.QueueOptions, timeout time.Duration, try func() bool) bool {
	ctx, leave := room.enter(r)
	defer leave()
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	return ctx.Err() == nil && c.Zone.Queue(ctx, c.Key, options, try)
}

// enter seats a request. The context ends, perhaps at once, when the request may wait no longer.
func (room *WaitingRoom) enter(r WaitingRequest) (_ context.Context, leave func()) {
	ctx, end := context.WithCancelCause(r.Context)
	client := clientContext(r.Context)
	if client.Err() != nil {
		end(nil)
		return ctx, func() {}
	}
	taken := room.takeSeat(r, end)
	if taken == nil {
		return ctx, func() {}
	}
	if r.Body != nil { // Go notices that an HTTP/1 client has left only once the body has been read
		*r.Body = room.bodies.Start(client, *r.Body)
	}
	unwatch := context.AfterFunc(client, func() { end(nil) })
	return ctx, func() {
		unwatch()
		end(nil)
		room.mu.Lock()
		defer room.mu.Unlock()
		room.waiting.Remove(taken)
	}
}

// takeSeat returns the request's seat, or else calls end with the reason why it has none.
func (room *WaitingRoom) takeSeat(r WaitingRequest, end context.CancelCauseFunc) *seat {
	room.mu.Lock()
	defer room.mu.Unlock()
	switch {
	case room.closed:
		end(errShuttingDown)
		return nil
	case room.waiting.Count(r.Client) >= min(max(r.Granted, waitingPerClient), mostWaitingPerClient):
		end(errClientsShare)
		return nil
	}
	taken := room.waiting.Add(r.Client, end)
	if room.waiting.Len() > room.Capacity {
		room.evictOne(errRoomFull)
	}
	if taken.Removed() {
		return nil
	}
	return taken
}

func (room *WaitingRoom) evictOne(cause error) {
	victim := room.waiting.NewestOfLargest()
	room.waiting.Remove(victim)
	victim.Value(cause)
}
