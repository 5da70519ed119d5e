package remotelist

import (
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"
)

// newTLSSource returns a source on HTTPS, and a list that trusts it and holds 192.0.2.1.
func newTLSSource(t *testing.T, http2 bool) (*source, *List) {
	s := newSource(t)
	server := httptest.NewUnstartedServer(s)
	server.EnableHTTP2, server.Config.ErrorLog = http2, log.New(io.Discard, "", 0)
	server.StartTLS()
	t.Cleanup(server.Close)
	s.config.URL.Scheme, s.config.URL.Host = "https", server.Listener.Addr().String()
	list := s.open()
	list.transport.TLSClientConfig = server.Client().Transport.(*http.Transport).TLSClientConfig
	s.mustUpdate(list, text("192.0.2.1\n"))
	return s, list
}

// mustFail checks that an update fails, and changes neither the list nor its copy.
func (s *source) mustFail(list *List, handler http.HandlerFunc, want string) {
	s.t.Helper()
	changed, err := s.update(list, handler)
	if changed || err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "secret") {
		s.t.Errorf("changed: %v, %v, want %q", changed, err, want)
	}
	for _, l := range []*List{list, s.open()} {
		if !holds(l, "192.0.2.1") || holds(l, "192.0.2.2") {
			s.t.Fatalf("%s: the list or its copy changed", want)
		}
	}
}

func redirectTo(url string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Location", url)
		w.WriteHeader(http.StatusFound)
	}
}

func TestBadCertificates(t *testing.T) {
	s, list := newTLSSource(t, false)
	s.mustFail(s.open(), text("192.0.2.2\n"), "failed to verify certificate")
	list.transport.TLSClientConfig.ServerName = "another.test"
	s.mustFail(list, text("192.0.2.2\n"), "not another.test")
	if got := s.requests.Load(); got != 1 {
		t.Errorf("the server had %d requests, want only the first", got)
	}
}

func TestRedirectsFromHTTPS(t *testing.T) {
	s, list := newTLSSource(t, false)
	plain := newSource(t)
	plain.handler.Store(new(text("192.0.2.2\n")))
	s.mustFail(list, redirectTo(plain.config.URL.String()), "not HTTPS")
	s.mustFail(list, redirectTo("http://"+s.config.URL.Host+"/list"), "not HTTPS")
	if plain.requests.Load() != 0 {
		t.Error("the redirect to HTTP was followed")
	}

	mirror, _ := newTLSSource(t, false)
	mirror.handler.Store(new(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") != "" || r.Referer() != "" {
			t.Errorf("another server was sent %v", r.Header)
		}
		fmt.Fprintln(w, "192.0.2.2")
	})))
	s.mustUpdate(list, redirectTo("https://"+mirror.config.URL.Host+"/list"))
	if !holds(list, "192.0.2.2") {
		t.Error("the redirect to HTTPS was not followed")
	}
}

func TestStalledDownloadsEnd(t *testing.T) {
	inHeader := func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }
	inBody := func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintln(w, "192.0.2.2")
		w.(http.Flusher).Flush()
		<-r.Context().Done()
		panic(http.ErrAbortHandler) // returning would end the body, and so make it whole
	}
	for _, http2 := range []bool{false, true} {
		s, list := newTLSSource(t, http2)
		if list.timeout != 2*time.Minute {
			t.Fatalf("the time limit is %v", list.timeout)
		}
		list.timeout = 100 * time.Millisecond
		for _, stall := range []http.HandlerFunc{inHeader, inBody} {
			s.mustFail(list, stall, "the download took over 100ms")
		}
	}
}

// HTTP/2 keeps a connection after a request on it times out, so each retry would stall there too.
func TestEachDownloadHasItsOwnConnection(t *testing.T) {
	s, list := newTLSSource(t, true)
	peers := make(chan string, 2)
	for range cap(peers) {
		s.mustUpdate(list, func(w http.ResponseWriter, r *http.Request) {
			if r.ProtoMajor != 2 {
				t.Errorf("the request came by %s", r.Proto)
			}
			peers <- r.RemoteAddr
			fmt.Fprintln(w, "192.0.2.1")
		})
	}
	if first, second := <-peers, <-peers; first == second {
		t.Errorf("both came from %s", first)
	}
}
