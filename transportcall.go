package limits

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
	"go.uber.org/zap"

	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/outbound"
	"github.com/caddylimits/caddy-limits/internal/variables"
	"github.com/caddylimits/caddy-limits/internal/zone"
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
	// patience is how long the request may still wait for pauses to end.
	patience clock.Duration
}

// answer is the result of one attempt: a response, an error, or our own refusal.
type answer struct {
	response *http.Response
	err      error
	refused  *refusal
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
	if err := t.app.await(); err != nil {
		return c.refuse(r, *unavailable(err, 0))
	}
	if refused := checkRequestLine(r); refused != nil {
		return c.refuse(r, *refused)
	}
	if t.Breaker != nil || t.Retry != nil {
		c.upstream = upstreams.Of(outbound.ID{Address: c.chosen.Address, Breaker: t.breaker}, t.app.now())
	}
	if hasBody(r) && (c.upstream != nil || t.adapts) {
		c.upload = &upload{ReadCloser: r.Body}
		r = withBody(r, c.upload)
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
	v, ticket, refused := c.admit(r)
	if refused != nil {
		return answer{refused: refused}
	}
	defer c.conclude(v, ticket, &a) // also after a panic, which leaves no answer
	a.response, a.err = c.wrapped.RoundTrip(r)
	if a.err == nil {
		a.status = a.response.StatusCode
	} else if !c.clientsFault(r, a.err) {
		a.status = http.StatusBadGateway
	}
	return a
}

// admit takes the request past the breaker, any pause, and the limits.
func (c *call) admit(r *http.Request) (v *visit, ticket outbound.Ticket, refused *refusal) {
	for {
		v = c.visit(r)
		if refused = c.awaitUpstream(v); refused == nil {
			refused = v.limit(c.scope, &c.scope.settings)
		}
		// A pause may have begun while the request waited. It must then meet the limits again, or
		// all who waited would go at once when the pause ends.
		if now := c.app.now(); refused == nil && c.pauseLeft(v, now) == 0 {
			var wait clock.Duration
			if c.upstream != nil {
				ticket, wait = c.upstream.Begin(now)
			}
			if wait == 0 {
				return v, ticket, nil
			}
			refused = unavailable(errOpen, wait)
		}
		if v.withdraw(); refused != nil {
			return nil, 0, refused
		}
	}
}

// visit begins an attempt. Its results add to those of the site's own limits.
func (c *call) visit(r *http.Request) *visit {
	v := c.app.newVisit(r, c.vars)
	v.Upstream = c.chosen
	if len(c.app.handlers) > 0 {
		for kind, name := range resultVars {
			if result := slices.Index(resultWords[:], c.vars[name]); result >= 0 {
				v.results[kind] = gravity[result]
			}
		}
	}
	return v
}

// awaitUpstream holds the request while its upstream is paused, and refuses it if that would take
// too long or the breaker is open.
func (c *call) awaitUpstream(v *visit) *refusal {
	if c.Breaker == nil && c.Pause.Off {
		return nil
	}
	for {
		refused, wait := c.peekUpstream(v, c.upstream, c.patience)
		if refused != nil || wait == 0 {
			return refused
		}
		c.patience -= wait
		if refused := hold(v.HTTP.Context(), wait); refused != nil {
			return refused
		}
	}
}

// peekUpstream returns the refusal that a breaker or a pause has for the request now, or else how
// long it must wait.
func (t *Transport) peekUpstream(v *visit, upstream *outbound.Upstream, patience clock.Duration) (*refusal, clock.Duration) {
	now := t.app.now()
	pause := t.pauseLeft(v, now)
	if t.Breaker != nil && upstream != nil {
		if wait := upstream.Wait(now); wait > 0 {
			return unavailable(errOpen, max(wait, pause)), 0
		}
	}
	if pause > max(patience, 0) {
		return unavailable(errPaused, pause), 0
	}
	return nil, pause
}

// withdraw ends the visit of a request that was not sent. It gives back slots and what windows
// were charged, but not a place in limit_req's schedule, which later requests already stand behind.
func (v *visit) withdraw() {
	for i := range v.claims {
		if c := &v.claims[i]; c.Held && c.Zone.Kind != zone.Req {
			v.app.ledger.Release(v.app.now(), c)
		}
	}
	v.recycle()
}

// clientsFault reports whether an error came from the request and not from the upstream.
// Otherwise any client could open a breaker.
func (c *call) clientsFault(r *http.Request, err error) bool {
	text := err.Error()
	return errors.Is(r.Context().Err(), context.Canceled) || (c.upload != nil && c.upload.broken.Load()) ||
		statusOf(err) < http.StatusInternalServerError ||
		// Go has no type for its refusal to send a header, a method or a URL.
		strings.HasPrefix(text, "net/http: invalid ") || strings.HasPrefix(text, "http2: invalid ") ||
		strings.Contains(text, "control character in Request.URL") || strings.Contains(text, "request header list larger")
}

// conclude learns from an attempt's answer, and leaves its slots to the response's body.
func (c *call) conclude(v *visit, ticket outbound.Ticket, a *answer) {
	if a.response != nil && !c.Pause.Off {
		a.pause = c.obey(v, a.response)
	}
	if c.Breaker != nil {
		c.reportBreaker(c.upstream.End(c.app.now(), ticket, a.status))
	}
	if c.adapts {
		v.adapt(a.status)
	}
	if c.scope.counts {
		v.settle(a.status)
	}
	if a.response != nil && len(c.scope.conns) > 0 {
		c.holdSlots(v, a.response)
		return
	}
	v.releaseSlots(0)
	v.recycle()
}

func (c *call) reportBreaker(change outbound.Change) {
	if change == outbound.Unchanged {
		return
	}
	allowed, upstream := c.reporter.budget.Allow(c.app.now()), zap.String("upstream", c.chosen.Address)
	if change == outbound.Opened {
		c.app.observer.breakerOpened(c.chosen.Address)
	}
	if allowed && change == outbound.Opened {
		c.reporter.logger.Warn("breaker opened", upstream,
			zap.Int64("failures", c.breaker.Failures), zap.Duration("cooldown", c.breaker.Cooldown.Std()))
	} else if allowed {
		c.reporter.logger.Info("breaker closed", upstream)
	}
}

// refuse answers in the upstream's place.
func (c *call) refuse(r *http.Request, refused refusal) (*http.Response, error) {
	if r.Body != nil {
		r.Body.Close()
	}
	switch refused.status {
	case statusClientLeft:
		return nil, context.Canceled // the one error that Caddy does not hold against the upstream
	case statusClose:
		panic(http.ErrAbortHandler)
	}
	// Nobody knows when a slot comes free, but a client that is told nothing asks again at once.
	refused.wait = cmp.Or(refused.wait, clock.Second)
	header := http.Header{"Content-Length": {"0"}}
	refused.describe(header, c.vars)
	for cause, word := range upstreamResults {
		if errors.Is(refused.cause, cause) {
			c.vars["limit_upstream_status"] = word
		}
	}
	return &http.Response{
		Status: strconv.Itoa(refused.status) + " " + http.StatusText(refused.status), StatusCode: refused.status,
		Proto: "HTTP/1.1", ProtoMajor: 1, ProtoMinor: 1, Header: header, Body: http.NoBody, Request: r,
	}, nil
}
