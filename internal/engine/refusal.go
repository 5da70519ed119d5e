package engine

import (
	"cmp"
	"errors"
	"net/http"
	"strconv"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/variables"
)

// Refusal is why a request goes no further. A nil *Refusal lets it go on.
type Refusal struct {
	Status int
	Zone   *Zone
	// Wait is how long the client should stay away. With 0 or clock.Never it is told nothing.
	Wait  clock.Duration
	Cause error
}

// nginx's statuses for requests that get no answer.
const (
	StatusClose      = 444
	StatusClientLeft = 499
)

var (
	// ClientLeft is the refusal of a request whose client did not wait.
	ClientLeft = &Refusal{Status: StatusClientLeft, Cause: errors.New("the client left while it waited")}

	tooEarly   = &Refusal{Status: http.StatusTooEarly, Cause: errors.New("the client address is not verified in early data")}
	errLimited = errors.New("refused by a limit")
)

// Unavailable returns a refusal with status 503.
func Unavailable(cause error, wait clock.Duration) *Refusal {
	return &Refusal{Status: http.StatusServiceUnavailable, Wait: wait, Cause: cause}
}

// CheckEarlyData refuses a request in QUIC early data if a rule needs its address, which anyone
// may claim there. Clients answer the refusal by asking again.
func CheckEarlyData(r *http.Request, needs variables.Needs) *Refusal {
	if r.TLS != nil && !r.TLS.HandshakeComplete && needs&(variables.NeedsClient|variables.NeedsPeer) != 0 {
		return tooEarly
	}
	return nil
}

// Describe puts the refusal in the response's header and in the request's variables.
func (r *Refusal) Describe(header http.Header, vars map[string]any) {
	if r.Zone != nil {
		vars["limit_zone"] = r.Zone.nameVar
	}
	if r.Wait != 0 && r.Wait != clock.Never {
		wait := strconv.FormatInt(wholeSeconds(r.Wait), 10)
		header["Retry-After"], vars["limit_retry_after"] = []string{wait}, wait
	}
}

var (
	plainText  = []string{"text/plain; charset=utf-8"}
	tooMany    = []byte("Too many requests. Please try again later.\n")
	statusText = func() (texts [600][]byte) {
		for status := range texts {
			texts[status] = []byte(cmp.Or(http.StatusText(status), "Refused") + "\n")
		}
		return texts
	}()
)

// Body returns a short text for people, and gives the header its type. An empty 503 would look like an outage.
func (r *Refusal) Body(header http.Header) []byte {
	header["Content-Type"] = plainText
	if r.Zone != nil && r.Cause == nil {
		return tooMany
	}
	return statusText[min(r.Status, len(statusText)-1)]
}

// wholeSeconds rounds up.
func wholeSeconds(d clock.Duration) int64 { return int64((d-1)/clock.Second + min(d, 1)) }

// AsError returns the refusal as a handler's error.
func (r *Refusal) AsError() error {
	if _, ok := errors.AsType[caddyhttp.HandlerError](r.Cause); ok {
		return r.Cause
	}
	// caddyhttp.Error would add a trace and a random ID, at several times the cost of the refusal.
	return caddyhttp.HandlerError{StatusCode: r.Status, Err: cmp.Or(r.Cause, errLimited)}
}

// StatusOf returns the status that a handler's result leads to, if it has written none.
func StatusOf(err error) int {
	if err == nil {
		return http.StatusOK
	}
	failure, _ := errors.AsType[caddyhttp.HandlerError](err)
	return cmp.Or(failure.StatusCode, http.StatusInternalServerError)
}
