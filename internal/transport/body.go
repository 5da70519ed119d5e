package transport

import (
	"context"
	"errors"
	"io"
	"net/http"
	"sync/atomic"

	"github.com/caddylimits/caddy-limits/internal/engine"
)

func hasBody(r *http.Request) bool { return r.Body != nil && r.Body != http.NoBody }

// withBody returns a copy, since a transport must not change the request that it was given.
func withBody(r *http.Request, body io.ReadCloser) *http.Request {
	changed := *r
	changed.Body = body
	return &changed
}

// readableBody returns the body that may be read ahead while the request waits. It returns nil if
// Caddy may send the request again, since Caddy would not see the part that had been read.
func (c *call) readableBody(r *http.Request) *io.ReadCloser {
	balancing := c.proxy.LoadBalancing
	switch {
	case !hasBody(r) || (balancing != nil && (balancing.Retries > 0 || balancing.TryDuration > 0)):
		return nil
	case c.upload != nil && c.upload.begun.Load(): // it has been kept for retries
		return nil
	case c.upload != nil:
		return &c.upload.ReadCloser
	}
	return &r.Body
}

// upload notes what became of a request's body, which another goroutine may be reading.
type upload struct {
	io.ReadCloser
	begun, broken atomic.Bool
}

func (u *upload) Read(p []byte) (int, error) {
	u.begun.Store(true)
	n, err := u.ReadCloser.Read(p)
	if err != nil && err != io.EOF {
		u.broken.Store(true)
	}
	return n, err
}

// heldBody is a response's body, which keeps a request's slots until it is closed.
type heldBody struct {
	io.ReadCloser
	response *http.Response
	state    atomic.Pointer[engine.RequestState] // nil once the slots are back
}

// holdSlots hands the request's state over to the response's body.
func (t *Transport) holdSlots(s *engine.RequestState, response *http.Response) {
	held := &heldBody{ReadCloser: response.Body, response: response}
	held.state.Store(s)
	// Caddy leaves the body open if it panics: when a handle_response route aborts, or over a
	// status that cannot be written. Watching for that costs too much to do for every request.
	if len(t.proxy.HandleResponse) > 0 || response.StatusCode < http.StatusContinue {
		context.AfterFunc(s.HTTP.Context(), held.release)
	}
	if connection, writable := response.Body.(io.Writer); writable {
		response.Body = heldConnection{held, connection}
	} else {
		response.Body = held
	}
}

func (b *heldBody) release() {
	if s := b.state.Swap(nil); s != nil {
		s.Close()
	}
}

func (b *heldBody) Close() error {
	err := b.ReadCloser.Close()
	if s := b.state.Swap(nil); s != nil {
		s.SettleByTrailer(b.response.Trailer)
		s.Close()
	}
	return err
}

// heldConnection is the body of a 101 response, through which Caddy also writes.
type heldConnection struct {
	*heldBody
	io.Writer
}

// CloseWrite passes on a client's half-close.
func (c heldConnection) CloseWrite() error {
	if connection, ok := c.Writer.(interface{ CloseWrite() error }); ok {
		return connection.CloseWrite()
	}
	return errors.ErrUnsupported
}
