package transport

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"net/http"
	"strconv"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
	"go.uber.org/zap"

	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/engine"
	"github.com/caddylimits/caddy-limits/internal/outbound"
	"github.com/caddylimits/caddy-limits/internal/readahead"
	"github.com/caddylimits/caddy-limits/internal/variables"
)

// call is one request's way through a transport to the upstream that was chosen for it.
type call struct {
	*Transport
	vars   map[string]any
	chosen variables.Upstream
	// upstream is nil where there is neither a breaker nor a retry budget to keep.
	upstream *outbound.Upstream
	// upload is the request's body, if it is still coming from the client and its faults matter.
	upload *upload
	// ticket is the breaker's, taken at the first attempt. A request fails or succeeds once, by
	// status: that of its last attempt which says anything of the upstream.
	ticket    outbound.Ticket
	hasTicket bool
	status    int
	// patience is how long the request may still wait for pauses to end.
	patience clock.Duration
}

// answer is the result of one attempt: a response, an error, or our own refusal.
type answer struct {
	response *http.Response
	err      error
	refused  *engine.Refusal
	// status is what the attempt says about the upstream: 502 for an error, or outbound.NoAnswer.
	status int
	// pause is how long the upstream asked to be left alone.
	pause clock.Duration
}

var (
	errPaused = errors.New("the upstream has asked for a pause")
	errOpen   = errors.New("the upstream's breaker is open")

	upstreamResults = map[error]string{errPaused: "PAUSED", errOpen: "OPEN"}
)

// RoundTrip implements http.RoundTripper.
func (t *Transport) RoundTrip(r *http.Request) (*http.Response, error) {
	vars, fromClient := r.Context().Value(caddyhttp.VarsCtxKey).(map[string]any)
	if !fromClient { // an active health check
		return t.wrapped.RoundTrip(r)
	}
	dial, _ := reverseproxy.GetDialInfo(r.Context())
	chosen, fixed := t.fixed[dial.Upstream]
	if !fixed {
		chosen = upstreamAt(dial.Network, dial.Address)
	}
	c := call{Transport: t, vars: vars, chosen: chosen, patience: micros(t.Pause.Wait)}
	if err := t.runtime.Await(); err != nil {
		return c.refuse(r, *engine.Unavailable(err, 0))
	}
	if t.Breaker != nil || t.Retry != nil {
		c.upstream = t.runtime.Process.Upstreams.Of(outbound.ID{Address: c.chosen.Address, Breaker: t.breaker}, t.engine.Now())
	}
	if hasBody(r) && (c.upstream != nil || t.adapts) {
		c.upload = &upload{ReadCloser: r.Body}
		r = withBody(r, c.upload)
	}

	if t.Breaker != nil {
		defer c.tellBreaker()
	}
	var a answer
	if t.Retry != nil {
		a = c.attemptAndRetry(r)
	} else {
		a = c.attempt(r)
	}
	if a.refused != nil {
		return c.refuse(r, *a.refused)
	}
	return a.response, a.err
}

// attempt sends the request once, if it is admitted.
func (c *call) attempt(r *http.Request) (a answer) {
	s, refused := c.admit(r)
	if refused != nil {
		return answer{refused: refused}
	}
	defer c.conclude(s, &a) // also after a panic, which leaves no answer
	if s.Body != nil {
		readahead.Stop(*s.Body) // at its end Caddy's body writes the trailers, which sending reads
	}
	if ctx := s.AwaitAnswer(); ctx != nil {
		r = r.WithContext(ctx)
	}
	a.response, a.err = c.wrapped.RoundTrip(r)
	if a.err == nil {
		a.status = a.response.StatusCode
	} else if !c.clientsFault(r, a.err) {
		a.status = http.StatusBadGateway
	}
	return a
}

// admit takes the request past the breaker, any pause, and the limits.
func (c *call) admit(r *http.Request) (s *engine.RequestState, refused *engine.Refusal) {
	for {
		s = c.newState(r)
		if refused = c.awaitUpstream(s); refused == nil {
			refused = s.Limit(c.scope, &c.scope.Settings)
		}
		// A pause may have begun while the request waited. It must then meet the limits again, or
		// all who waited would go at once when the pause ends.
		if now := c.engine.Now(); refused == nil && c.pauseLeft(s, now) == 0 {
			wait := c.passBreaker(now)
			if wait == 0 {
				return s, nil
			}
			refused = engine.Unavailable(errOpen, wait)
		}
		s.Withdraw()
		if refused != nil {
			return nil, refused
		}
	}
}

// newState begins an attempt. Its results add to those of the site's own limits.
func (c *call) newState(r *http.Request) *engine.RequestState {
	s := c.engine.NewState(r, c.vars)
	s.Upstream, s.Body = c.chosen, c.readableBody(r)
	s.KeepEarlierResults()
	return s
}

// awaitUpstream holds the request while its upstream is paused, and refuses it if that would take
// too long or the breaker is open.
func (c *call) awaitUpstream(s *engine.RequestState) *engine.Refusal {
	if c.Breaker == nil && c.Pause.Off {
		return nil
	}
	for {
		refused, wait := c.peekUpstream(s, c.upstream, c.patience)
		if refused != nil || wait == 0 {
			return refused
		}
		c.patience -= wait
		if refused := s.Sleep(wait, 0); refused != nil {
			return refused
		}
	}
}

// peekUpstream returns the refusal that a breaker or a pause has for the request now, or else how
// long it must wait.
func (t *Transport) peekUpstream(s *engine.RequestState, upstream *outbound.Upstream, patience clock.Duration) (*engine.Refusal, clock.Duration) {
	now := t.engine.Now()
	pause := t.pauseLeft(s, now)
	if t.Breaker != nil && upstream != nil {
		if wait := upstream.Wait(now); wait > 0 {
			return engine.Unavailable(errOpen, max(wait, pause)), 0
		}
	}
	if pause > max(patience, 0) {
		return engine.Unavailable(errPaused, pause), 0
	}
	return nil, pause
}

// clientsFault reports whether an error came from the request and not from the upstream.
// Otherwise any client could open a breaker.
func (c *call) clientsFault(r *http.Request, err error) bool {
	text := err.Error()
	return errors.Is(r.Context().Err(), context.Canceled) || (c.upload != nil && c.upload.broken.Load()) ||
		engine.StatusOf(err) < http.StatusInternalServerError ||
		// Go has no type for its refusal to send a header, a method or a URL.
		strings.HasPrefix(text, "net/http: invalid ") || strings.HasPrefix(text, "http2: invalid ") ||
		strings.Contains(text, "control character in Request.URL") || strings.Contains(text, "request header list larger")
}

// conclude learns from an attempt's answer, and leaves its slots to the response's body.
func (c *call) conclude(s *engine.RequestState, a *answer) {
	if a.response != nil && !c.Pause.Off {
		a.pause = c.obey(s, a.response)
	}
	c.status = cmp.Or(a.status, c.status)
	if c.adapts {
		s.Adapt(a.status)
	}
	awaitsTrailer := false
	if c.scope.NeedsAnswer {
		s.Settle(a.status)
		var header http.Header
		if a.response != nil {
			header = a.response.Header
		}
		awaitsTrailer = s.Answered(a.status, header)
	}
	if a.response != nil && (len(c.scope.Conns) > 0 || awaitsTrailer) {
		c.holdSlots(s, a.response)
		return
	}
	s.Close()
}

// passBreaker returns how long the breaker wants the request to stay away, or 0 if it may go.
func (c *call) passBreaker(now clock.Time) (wait clock.Duration) {
	if c.upstream == nil {
		return 0
	}
	if c.hasTicket {
		return c.upstream.Wait(now)
	}
	c.ticket, wait = c.upstream.Begin(now)
	c.hasTicket = wait == 0
	return wait
}

// tellBreaker tells the breaker how the request ended, if it was sent.
func (c *call) tellBreaker() {
	if !c.hasTicket {
		return
	}
	upstream := zap.String("upstream", c.chosen.Address)
	switch c.upstream.End(c.engine.Now(), c.ticket, c.status) {
	case outbound.Unchanged:
	case outbound.Opened:
		c.runtime.Observer.BreakerOpened(c.chosen.Address)
		if entry := c.log.Line(zap.WarnLevel, "breaker opened", c.engine.Now()); entry != nil {
			entry.Write(upstream, zap.Int64("failures", c.breaker.Failures), zap.Duration("cooldown", c.breaker.Cooldown.Std()))
		}
	default:
		if entry := c.log.Line(zap.InfoLevel, "breaker closed", c.engine.Now()); entry != nil {
			entry.Write(upstream)
		}
	}
}

// refuse answers in the upstream's place.
func (c *call) refuse(r *http.Request, refused engine.Refusal) (*http.Response, error) {
	if r.Body != nil {
		r.Body.Close()
	}
	switch refused.Status {
	case engine.StatusClientLeft:
		return nil, context.Canceled // the one error that Caddy does not hold against the upstream
	case engine.StatusClose:
		panic(http.ErrAbortHandler)
	}
	// Nobody knows when a slot comes free, but a client that is told nothing asks again at once.
	refused.Wait = cmp.Or(refused.Wait, clock.Second)
	header := http.Header{}
	body := refused.Body(header)
	header.Set("Content-Length", strconv.Itoa(len(body)))
	refused.Describe(header, c.vars)
	for cause, word := range upstreamResults {
		if errors.Is(refused.Cause, cause) {
			c.vars["limit_upstream_status"] = word
		}
	}
	return &http.Response{
		Status: strconv.Itoa(refused.Status) + " " + http.StatusText(refused.Status), StatusCode: refused.Status,
		Proto: "HTTP/1.1", ProtoMajor: 1, ProtoMinor: 1, Header: header, Request: r,
		Body: io.NopCloser(bytes.NewReader(body)), ContentLength: int64(len(body)),
	}, nil
}
