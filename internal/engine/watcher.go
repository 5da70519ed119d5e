package engine

import (
	"bufio"
	"io"
	"net"
	"net/http"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddylimits/caddy-limits/internal/caddycompat"
	"github.com/caddylimits/caddy-limits/internal/variables"
)

// watcher acts at the moment when a response's status becomes known: it settles count= lines,
// so that a long download holds nobody up, and writes the limit headers.
type watcher struct {
	caddyhttp.ResponseWriterWrapper
	state *RequestState // nil once it has acted
}

func (s *RequestState) watch(w http.ResponseWriter) *watcher {
	s.watcher = &watcher{caddyhttp.ResponseWriterWrapper{ResponseWriter: w}, s}
	return s.watcher
}

func (w *watcher) answer(status int) {
	if s := w.state; s != nil {
		w.state = nil
		if s.engine.recordsStatus && status != 0 {
			caddycompat.Replacer(s.HTTP).Set(variables.StatusPlaceholder, status)
		}
		s.Settle(status)
		s.Answered(status, w.Header())
		s.writeLimitHeaders(w.Header())
	}
}

// see notes a status that came from further in. Once the client has left it says nothing about
// what the backend did.
func (w *watcher) see(status int) {
	if s := w.state; s != nil {
		if s.HTTP.Context().Err() != nil {
			status = 0
		}
		s.Adapt(status)
	}
	w.answer(status)
}

func (w *watcher) WriteHeader(status int) {
	if status >= http.StatusOK || status == http.StatusSwitchingProtocols {
		w.see(status)
	}
	w.ResponseWriter.WriteHeader(status)
}

func (w *watcher) Write(p []byte) (int, error) {
	w.see(http.StatusOK)
	return w.ResponseWriter.Write(p)
}

func (w *watcher) ReadFrom(r io.Reader) (int64, error) {
	w.see(http.StatusOK)
	return w.ResponseWriterWrapper.ReadFrom(r)
}

func (w *watcher) FlushError() error {
	w.see(http.StatusOK)
	return http.NewResponseController(w.ResponseWriter).Flush()
}

func (w *watcher) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	w.see(http.StatusSwitchingProtocols)
	return http.NewResponseController(w.ResponseWriter).Hijack()
}
