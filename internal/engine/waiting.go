package engine

import (
	"context"
	"io"
	"net/netip"

	"github.com/caddylimits/caddy-limits/internal/blocklist"
	"github.com/caddylimits/caddy-limits/internal/clock"
)

// WaitingRequest is a request that is about to wait.
type WaitingRequest struct {
	// Context ends the wait.
	Context context.Context
	// Client is the client's address, or its /64.
	Client netip.Addr
	// Granted is the burst or the queue's length of the line that makes it wait, or 0.
	Granted int
	// Body points to a body that may be read ahead and replaced, or is nil.
	Body *io.ReadCloser
}

func (s *RequestState) waitingRequest(granted int) WaitingRequest {
	w := WaitingRequest{Context: s.HTTP.Context(), Client: blocklist.NetworkOf(s.Client()).Addr(), Granted: granted}
	if s.HTTP.ProtoMajor == 1 && s.HTTP.ContentLength != 0 {
		w.Body = s.Body
	}
	return w
}

// clientLeft reports whether the request's client has gone.
func (s *RequestState) clientLeft() bool {
	ctx := s.HTTP.Context()
	return ctx.Err() != nil || clientContext(ctx).Err() != nil
}

// Sleep delays the request, and returns its refusal if it cannot wait or its client leaves.
// granted is the burst of the line that delays it, or 0.
func (s *RequestState) Sleep(wait clock.Duration, granted int) *Refusal {
	err := s.engine.Waiter.Sleep(s.waitingRequest(granted), wait)
	s.now = s.engine.Now()
	switch {
	case err == nil:
		return nil
	case s.clientLeft():
		return ClientLeft
	}
	return Unavailable(err, wait)
}
