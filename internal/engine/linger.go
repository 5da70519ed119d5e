package engine

import (
	"context"
	"errors"
	"net/netip"
	"sync"
	"sync/atomic"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddylimits/caddy-limits/internal/clock"
)

// longestLinger is how long a request goes on after its client has left.
const longestLinger = 60 * clock.Second

// lingerContext is the context of a request whose answer decides whether it counts. If the client
// leaves before that answer, the request goes on for a while, so that it is charged by what the
// backend really says. Meanwhile it has a seat in the waiting room, which bounds such requests.
type lingerContext struct {
	context.Context // the client's
	waiter          Waiter
	client          netip.Addr
	// timedOut is set if the backend gave no answer in all that time.
	timedOut atomic.Bool
	// unauthenticated is set while the request holds places that authentication would free.
	unauthenticated atomic.Pointer[RequestState]

	mu       sync.Mutex
	answered bool
	// longer outlasts the client's context. It is made when first wanted, since most handlers never ask.
	longer        context.Context
	stopLingering context.CancelFunc
}

type lingerKey struct{}

// clientContext returns the context that ends as soon as the request's client leaves.
func clientContext(ctx context.Context) context.Context {
	if c, ok := ctx.Value(lingerKey{}).(*lingerContext); ok {
		return clientContext(c.Context)
	}
	return ctx
}

func (c *lingerContext) Value(key any) any {
	switch key {
	case lingerKey{}:
		return c
	case caddyhttp.ServerCtxKey:
		// Caddy tells nobody that it has authenticated a request, but it asks for this before each
		// handler. If it stopped asking, places would only be held longer.
		c.noticeAuthentication()
	}
	return c.Context.Value(key)
}

func (c *lingerContext) noticeAuthentication() {
	if s := c.unauthenticated.Load(); s != nil && isAuthenticated(c.Context) && c.unauthenticated.CompareAndSwap(s, nil) {
		s.freePlaces()
	}
}

func isAuthenticated(ctx context.Context) bool {
	repl, ok := ctx.Value(caddy.ReplacerCtxKey).(*caddy.Replacer)
	if ok {
		_, ok = repl.Get("http.auth.user.id")
	}
	return ok
}

func (c *lingerContext) Done() <-chan struct{} { return c.extended().Done() }

func (c *lingerContext) Err() error {
	if c.Context.Err() == nil {
		return nil
	}
	return c.extended().Err()
}

// AfterFunc spares each context that is derived from this one a goroutine.
func (c *lingerContext) AfterFunc(f func()) (stop func() bool) {
	return context.AfterFunc(c.extended(), f)
}

func (c *lingerContext) extended() context.Context {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.longer != nil:
	case c.answered:
		c.longer = c.Context
	default:
		longer, end := context.WithCancel(context.Background())
		unanswered, stop := context.WithCancel(context.Background())
		c.longer, c.stopLingering = longer, stop
		context.AfterFunc(c.Context, func() {
			defer end()
			if errors.Is(c.Context.Err(), context.Canceled) { // and not past a deadline
				c.timedOut.Store(c.waiter.Sleep(WaitingRequest{Context: unanswered, Client: c.client}, longestLinger) == nil)
			}
		})
	}
	return c.longer
}

// answer says that the status is known. From now on the context ends when the client leaves.
func (c *lingerContext) answer() {
	c.unauthenticated.Store(nil)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.answered = true
	if c.stopLingering != nil {
		c.stopLingering()
	}
}
