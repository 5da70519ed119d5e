package transport

import (
	"bytes"
	"errors"
	"io"
	"maps"
	"net/http"
	"sync"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
	"go.uber.org/zap"

	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/engine"
	"github.com/caddylimits/caddy-limits/internal/outbound"
	"github.com/caddylimits/caddy-limits/internal/ratefields"
)

// attemptAndRetry sends the request until it gets a good answer or may not be sent again. Each
// attempt meets the limits, and if they refuse a retry, the upstream's last answer stands.
func (c *call) attemptAndRetry(r *http.Request) answer {
	body, repeatable, err := c.keepBody(r)
	if err != nil {
		return answer{err: err}
	}
	next := func() *http.Request {
		if body == nil {
			return r
		}
		return withBody(r, io.NopCloser(bytes.NewReader(body)))
	}
	last := c.attempt(next())
	if last.refused == nil {
		c.upstream.Earn(c.engine.Now())
	}
	for retry := int64(0); retry < c.Retry.Times && outbound.Transient(last.status); retry++ {
		if !repeatable && !c.neverSent(last) {
			break
		}
		wait, allowed := c.backoff(retry, last)
		if !allowed {
			break
		}
		c.logRetry(last, wait)
		setAside(last.response)
		if refused := c.sleep(r, wait); refused == engine.ClientLeft {
			return answer{refused: refused}
		} else if refused != nil {
			break
		}
		// A dial that the last attempt began may still be reading the request's own variables.
		c.vars = maps.Clone(c.vars)
		again := c.attempt(next())
		if again.refused != nil && again.refused != engine.ClientLeft {
			break
		}
		last = again
	}
	return last
}

func (c *call) sleep(r *http.Request, wait clock.Duration) *engine.Refusal {
	s := c.engine.NewState(r, c.vars)
	defer s.Close()
	return s.Sleep(wait, 0)
}

// keepBody reports whether the request may reach the upstream twice, and reads its body if that is
// what it takes. Any other body streams through as it would without retry.
func (c *call) keepBody(r *http.Request) (body []byte, repeatable bool, err error) {
	repeatable = outbound.Idempotent(r)
	if !repeatable || !hasBody(r) {
		return nil, repeatable, nil
	}
	if r.ContentLength < 0 || r.ContentLength > c.Retry.Body || r.Header.Get("Expect") != "" || caddyhttp.IsIncremental(r.Header) {
		return nil, false, nil
	}
	defer r.Body.Close()
	// One byte more lets the wrapped transport notice a body that is longer than announced.
	body, err = io.ReadAll(io.LimitReader(r.Body, r.ContentLength+1))
	return body, true, err
}

// neverSent reports whether the attempt failed to connect, and so left the request untouched.
func (c *call) neverSent(a answer) bool {
	_, undialed := errors.AsType[reverseproxy.DialError](a.err)
	return undialed && (c.upload == nil || !c.upload.begun.Load())
}

// backoff returns the wait before a retry, and takes the retry from the budget if it is allowed.
func (c *call) backoff(retry int64, last answer) (wait clock.Duration, allowed bool) {
	now, most := c.engine.Now(), micros(c.Retry.Max)
	wait = max(outbound.Backoff(retry, micros(c.Retry.Base), most), last.pause)
	if last.response != nil {
		asked, _ := ratefields.RetryAfter(last.response.Header, time.Now())
		wait = max(wait, clock.FromStd(asked))
	}
	return wait, wait <= most && c.upstream.Wait(now) == 0 && c.upstream.Spend(now, c.Retry.Budget)
}

func (c *call) logRetry(last answer, wait clock.Duration) {
	if entry := c.log.Line(zap.InfoLevel, "retrying request", c.engine.Now()); entry != nil {
		cause := zap.Error(last.err)
		if last.err == nil {
			cause = zap.Int("status", last.status)
		}
		entry.Write(zap.String("upstream", c.chosen.Address), cause, zap.Duration("delay", wait.Std()))
	}
}

// setAside frees a response's connection and slots, and keeps it fit to be passed on in case no
// retry follows after all. A body that is long or slow is dropped.
func setAside(response *http.Response) {
	if response == nil {
		return
	}
	const longest, slowest = 64 << 10, time.Second
	source := response.Body
	closeSource := sync.OnceFunc(func() { source.Close() }) // a second call waits for the first
	timer := time.AfterFunc(slowest, closeSource)
	body, err := io.ReadAll(io.LimitReader(source, longest+1))
	timer.Stop()
	closeSource()
	if err != nil || len(body) > longest {
		body, response.ContentLength, response.Trailer = nil, 0, nil
		response.Header.Set("Content-Length", "0")
		response.Header.Del("Content-Encoding")
	}
	response.Body = io.NopCloser(bytes.NewReader(body))
}
