package limits

import (
	"cmp"
	"errors"
	"net/http"
	"strconv"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddylimits/caddy-limits/internal/clock"
)

// refusal is why a request goes no further. Nil lets it go on.
type refusal struct {
	status int
	zone   *liveZone
	// wait is how long the client should stay away, in microseconds; 0 or clock.Never promise nothing.
	wait  clock.Duration
	cause error
}

const (
	statusClose      = 444 // nginx's word for closing the connection
	statusClientLeft = 499
)

var (
	clientLeft = &refusal{status: statusClientLeft, cause: errors.New("the client left while it waited")}
	// In early data anyone may claim any address. Clients answer 425 by asking again.
	tooEarly = &refusal{status: http.StatusTooEarly, cause: errors.New("the client address is not verified in early data")}

	errLimited = errors.New("refused by a limit")
)

func unavailable(cause error, wait clock.Duration) *refusal {
	return &refusal{status: http.StatusServiceUnavailable, wait: wait, cause: cause}
}

func unverified(r *http.Request) bool { return r.TLS != nil && !r.TLS.HandshakeComplete }

// retryAfter returns the wait in whole seconds, rounded up, or "" if there is none to promise.
func (r *refusal) retryAfter() string {
	if r.wait == 0 || r.wait == clock.Never {
		return ""
	}
	return strconv.FormatInt(seconds(r.wait), 10)
}

func seconds(micros clock.Duration) int64 { return int64((micros-1)/clock.Second + min(micros, 1)) }

// describe puts the refusal in the response's header and in the request's variables.
func (r *refusal) describe(header http.Header, vars map[string]any) {
	if r.zone != nil {
		vars["limit_zone"] = r.zone.nameVar
	}
	if wait := r.retryAfter(); wait != "" {
		header["Retry-After"], vars["limit_retry_after"] = []string{wait}, wait
	}
}

func (r *refusal) asError() error {
	if _, ok := errors.AsType[caddyhttp.HandlerError](r.cause); ok {
		return r.cause
	}
	// caddyhttp.Error would add a trace and a random ID, at several times the cost of the refusal.
	return caddyhttp.HandlerError{StatusCode: r.status, Err: cmp.Or(r.cause, errLimited)}
}

// refuse answers the request, or returns the error that handle_errors will.
func (h *Handler) refuse(w http.ResponseWriter, r *http.Request, vars map[string]any, refused *refusal) error {
	if refused.status != statusClientLeft {
		refused.describe(w.Header(), vars)
	}
	switch {
	case refused.status == statusClose && h.app.rehearsal == nil:
		panic(http.ErrAbortHandler)
	case refused.status != statusClientLeft && h.place.handlesErrors && r.Context().Value(caddyhttp.ErrorCtxKey) == nil:
		return refused.asError()
	}
	// An error that nothing handles would cost the server a log line for every request.
	w.WriteHeader(refused.status)
	return nil
}

// statusOf returns the status that a handler's result leads to, if it has written none.
func statusOf(err error) int {
	if err == nil {
		return http.StatusOK
	}
	failure, _ := errors.AsType[caddyhttp.HandlerError](err)
	return cmp.Or(failure.StatusCode, http.StatusInternalServerError)
}
