package nginxroute

import (
	"context"
	"errors"
	"maps"
	"net/http"
	"net/http/httptrace"
	"net/url"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/throttle"
)

// readTimeout ends a call whose backend sends nothing for too long. The transport's read_timeout
// would not do, because it also counts the time that a connection has been idle.
type readTimeout struct {
	timer *time.Timer
	after time.Duration
}

func (t readTimeout) start() { t.timer.Reset(t.after) }
func (t readTimeout) stop()  { t.timer.Stop() }

// upstreamWriter stands between reverse_proxy and the client.
type upstreamWriter struct {
	http.ResponseWriter
	req     *request
	timeout readTimeout
	// received collects the backend's headers apart from those that the response already has.
	received http.Header
	started  bool
	// accelRedirect is where the backend has sent the request on to. Its body is then dropped.
	accelRedirect string
}

func newUpstreamWriter(w http.ResponseWriter, req *request, cancel context.CancelCauseFunc) *upstreamWriter {
	// A little later than the transport's own time-out, after which reverse_proxy tries the next server.
	const grace = 50 * time.Millisecond
	timeout := readTimeout{after: req.upstream.protocol.readTimeout.of(req) + grace}
	timeout.timer = time.AfterFunc(timeout.after, func() { cancel(os.ErrDeadlineExceeded) })
	timeout.stop()
	return &upstreamWriter{ResponseWriter: w, req: req, timeout: timeout, received: http.Header{}}
}

// watch readies the body for each server that is tried, and starts the clock once it has been sent.
func (w *upstreamWriter) watch(ctx context.Context) context.Context {
	return httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{
		GetConn: func(string) {
			w.timeout.stop()
			w.req.body.rewind()
		},
		WroteRequest: func(httptrace.WroteRequestInfo) { w.timeout.start() },
	})
}

// droppedBodyWait is how long the body of an X-Accel-Redirect may take. Reading it keeps the
// connection usable, but many backends state the length of the file that they name and send nothing.
const droppedBodyWait = 50 * time.Millisecond

// proxy runs reverse_proxy. That aborts the request if the backend's body is cut short, which does
// not matter for a body that is dropped.
func (w *upstreamWriter) proxy(out *http.Request, next caddyhttp.Handler) error {
	defer func() {
		if w.accelRedirect == "" {
			return
		}
		if cause := recover(); cause != nil && cause != http.ErrAbortHandler { //nolint:errorlint // net/http compares it so
			panic(cause)
		}
	}()
	return next.ServeHTTP(w, out)
}

func (w *upstreamWriter) Header() http.Header {
	if w.started && w.accelRedirect == "" { // for trailers
		return w.ResponseWriter.Header()
	}
	return w.received
}

// keptAfterAccelRedirect are the backend's headers that stay on the response to which it redirects.
var keptAfterAccelRedirect = []string{"Content-Type", "Set-Cookie", "Content-Disposition", "Cache-Control", "Expires", "Accept-Ranges"}

func (w *upstreamWriter) WriteHeader(status int) {
	if w.started || status < http.StatusOK && status != http.StatusSwitchingProtocols {
		return
	}
	w.started = true
	if status == http.StatusSwitchingProtocols {
		w.timeout.stop()
	} else {
		w.timeout.start()
	}
	req, call := w.req, w.req.upstream
	if via := w.received["Via"]; len(via) > 0 && strings.HasSuffix(via[0], " Caddy") {
		w.received["Via"] = via[1:]
	}
	w.limitRate()
	w.accelRedirect = w.accel("X-Accel-Redirect")
	header := w.ResponseWriter.Header()
	req.editUpstreamHeader(w.received)
	for name, values := range w.received {
		switch {
		case len(values) == 0 || w.accelRedirect != "" && !slices.Contains(keptAfterAccelRedirect, name):
		case name == "Server" || len(header[name]) == 0:
			header[name] = values
		default:
			header[name] = append(slices.Clip(header[name]), values...)
		}
	}
	if w.accelRedirect != "" {
		call.keepsLocation = false
		w.timeout.timer.Reset(droppedBodyWait)
		return
	}
	if header["Content-Type"] == nil {
		header["Content-Type"] = nil // keeps Go from guessing one
	}
	w.ResponseWriter.WriteHeader(status)
}

// accel returns one of the backend's X-Accel headers, unless the settings ignore it.
func (w *upstreamWriter) accel(name string) string {
	if value := w.received.Get(name); value != "" && !w.req.upstream.protocol.ignored.of(w.req).has(name) {
		return value
	}
	return ""
}

// limitRate applies X-Accel-Limit-Rate, which replaces limit_rate, and proxy_limit_rate, which adds to it.
func (w *upstreamWriter) limitRate() {
	ctx := w.req.http.Context()
	if rate, given := config.Whole(w.accel("X-Accel-Limit-Rate")); given {
		var after int64
		if paced := pacedWriter(w.ResponseWriter); paced != nil {
			after = paced.After()
			paced.SetRate(0, 0)
		}
		w.ResponseWriter = throttle.Wrap(w.ResponseWriter, ctx, rate, after)
	}
	if rate, _ := config.Size(w.req.upstream.protocol.limitRate.of(w.req).value(w.req)); rate > 0 && w.accel("X-Accel-Redirect") == "" {
		w.ResponseWriter = throttle.Wrap(w.ResponseWriter, ctx, rate, 0)
	}
}

// pacedWriter finds limit_rate's writer among those that w wraps, or returns nil.
func pacedWriter(w http.ResponseWriter) *throttle.Writer {
	for {
		switch wrapper := w.(type) {
		case *throttle.Writer:
			return wrapper
		case interface{ Unwrap() http.ResponseWriter }:
			w = wrapper.Unwrap()
		default:
			return nil
		}
	}
}

func (w *upstreamWriter) Write(body []byte) (int, error) {
	w.WriteHeader(http.StatusOK)
	if w.accelRedirect != "" {
		return len(body), nil
	}
	w.timeout.stop() // a slow client is not the backend's fault
	defer w.timeout.start()
	return w.ResponseWriter.Write(body)
}

func (w *upstreamWriter) FlushError() error {
	if !w.started || w.accelRedirect != "" {
		return nil
	}
	return http.NewResponseController(w.ResponseWriter).Flush()
}

func (w *upstreamWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

// editUpstreamHeader hides and rewrites the backend's headers.
func (req *request) editUpstreamHeader(header http.Header) {
	call := req.upstream
	hidden, passed := call.protocol.hidden.of(req), call.protocol.passed.of(req)
	maps.DeleteFunc(header, func(name string, _ []string) bool {
		byDefault := strings.HasPrefix(name, "X-Accel-") || call.protocol.gateway == nil && (name == "Date" || name == "Server" || name == "X-Pad")
		return (byDefault || hidden.has(name)) && !passed.has(name)
	})
	call.keepsLocation = header["Location"] != nil
	if call.Protocol == "proxy" {
		req.rewriteRedirects(header)
		req.rewriteCookies(header)
	}
}

var errUnsafeRedirect = errors.New("the backend's X-Accel-Redirect is not a safe path")

// followAccelRedirect serves the path that a backend has named, in the place of its response.
func (req *request) followAccelRedirect(w http.ResponseWriter, target string) error {
	raw, query, _ := strings.Cut(target, "?")
	path, err := url.PathUnescape(raw)
	if err != nil {
		path = raw
	}
	if !strings.HasPrefix(path, "/") || strings.Contains(path+"/", "/../") || strings.Contains(path, "\x00") {
		return caddyhttp.Error(http.StatusNotFound, errUnsafeRedirect)
	}
	r := req.http.WithContext(req.http.Context())
	req.body.dropped = true
	if r.Method != http.MethodHead {
		r.Method = http.MethodGet
	}
	return reroute(w, r, "", func() {
		req.setPath(path)
		r.URL.RawQuery = escapeBytes(query, "")
	})
}
