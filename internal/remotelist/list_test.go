package remotelist

import (
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"net/url"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddylimits/caddy-limits/internal/addrlist"
)

// source is a list's server, whose answer a test changes.
type source struct {
	t        *testing.T
	config   Config
	handler  atomic.Pointer[http.HandlerFunc]
	requests atomic.Int64
}

func newSource(t *testing.T) *source {
	s := &source{t: t}
	server := httptest.NewServer(s)
	t.Cleanup(server.Close)
	address := &url.URL{Scheme: "http", User: url.UserPassword("u", "secret"), Host: server.Listener.Addr().String(), Path: "/list", RawQuery: "key=secret"}
	s.config = Config{URL: address, Refresh: time.Hour, Options: addrlist.Options{Verb: "allow"}, CopyPath: t.TempDir() + "/lists/copy"}
	return s
}

func (s *source) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	s.requests.Add(1)
	(*s.handler.Load())(w, r)
}

func text(body string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, body) }
}

// raw writes an answer and closes the connection.
func raw(answer string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		if conn, _, err := http.NewResponseController(w).Hijack(); err == nil {
			fmt.Fprint(conn, answer)
			conn.Close()
		}
	}
}

func (s *source) open() *List {
	s.t.Helper()
	list, err := Open(s.config)
	if err != nil {
		s.t.Fatal(err)
	}
	return list
}

func (s *source) update(list *List, handler http.HandlerFunc) (bool, error) {
	s.handler.Store(&handler)
	return list.update(s.t.Context())
}

func (s *source) mustUpdate(list *List, handler http.HandlerFunc) {
	s.t.Helper()
	if changed, err := s.update(list, handler); !changed || err != nil {
		s.t.Fatalf("changed: %v, %v", changed, err)
	}
}

func holds(list *List, address string) bool {
	return list.Current().Contains(netip.MustParseAddr(address))
}

func TestBadDownloadsChangeNothing(t *testing.T) {
	s, elsewhere := newSource(t), newSource(t)
	elsewhere.handler.Store(new(text("192.0.2.2\n")))
	list := s.open()
	if _, err := s.update(list, text("0.0.0.0/0\n")); err == nil || holds(list, "192.0.2.2") {
		t.Errorf("a first download of everything: %v", err)
	}
	s.mustUpdate(list, text("192.0.2.1"))
	for _, c := range []struct {
		want    string
		handler http.HandlerFunc
	}{
		{"status 404", http.NotFound},
		{"status 304", raw("HTTP/1.1 304 x\r\n\r\n")},
		{"status 206", raw("HTTP/1.1 206 x\r\n\r\n192.0.2.2\n")},
		{"holds no address", text("")},
		{"holds no address", text("# none\n")},
		{"holds no address", text("[]")},
		{`"<html>" is not`, text("<html>\n")},
		{"has deny lines", text("deny 192.0.2.2;\n")},
		{"65536 IPv4 addresses instead of 1", text("192.0.0.0/16\n")},
		{"IPv6 /64 networks", text("192.0.2.2\n2000::/3\n")},
		{"unexpected EOF", raw("HTTP/1.1 200 OK\r\nContent-Length: 11\r\n\r\n192.0.2.2")},
		{"half written", raw("HTTP/1.0 200 OK\r\n\r\n192.0.2.2")},
		{"larger than the limit", raw("HTTP/1.1 200 OK\r\nContent-Length: 300000000\r\n\r\n")},
		{"EOF", raw("")},
		{"more than 5 redirects", http.RedirectHandler("/list", http.StatusFound).ServeHTTP},
		{"not HTTPS", http.RedirectHandler(elsewhere.config.URL.String(), http.StatusFound).ServeHTTP},
	} {
		s.mustFail(list, c.handler, c.want)
	}
	s.mustUpdate(list, func(w http.ResponseWriter, _ *http.Request) {
		zipped := gzip.NewWriter(w)
		defer zipped.Close()
		fmt.Fprint(zipped, "192.0.2.0/24\r\n2001:db8::/32\r\n")
	})
	if !holds(s.open(), "192.0.2.2") {
		t.Error("a list that grew a little was not saved")
	}
}

func TestConditionalRequestsGoOnFromTheCopy(t *testing.T) {
	s := newSource(t)
	tagged := func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("ETag", `"1"`)
		http.ServeContent(w, r, "", time.Time{}, strings.NewReader("192.0.2.1\n"))
	}
	dated := func(w http.ResponseWriter, r *http.Request) {
		http.ServeContent(w, r, "", time.Unix(1e9, 0), strings.NewReader("192.0.2.1\n"))
	}
	for _, handler := range []http.HandlerFunc{tagged, dated} {
		s.config.CopyPath += "2"
		s.mustUpdate(s.open(), handler)
		if err := os.Chtimes(s.config.CopyPath, time.Time{}, time.Unix(1e9, 0)); err != nil {
			t.Fatal(err)
		}
		if changed, err := s.update(s.open(), handler); changed || err != nil || s.open().LoadedAt().Year() == 2001 {
			t.Errorf("changed: %v, %v, checked at %v", changed, err, s.open().LoadedAt())
		}
	}
	if got := s.requests.Load(); got != 4 {
		t.Errorf("%d requests for four updates", got)
	}
}

func TestCopyIsReadAsItWasSaved(t *testing.T) {
	s := newSource(t)
	s.mustUpdate(s.open(), text("\uFEFF\uFEFF192.0.2.1\n")) // the download loses only the first mark
	if !holds(s.open(), "192.0.2.1") {
		t.Error("the copy lacks the address")
	}
}

func TestDamagedAndUnwritableCopies(t *testing.T) {
	s := newSource(t)
	s.mustUpdate(s.open(), text("192.0.2.123\n"))
	saved, err := os.ReadFile(s.config.CopyPath)
	if err = errors.Join(err, os.Truncate(s.config.CopyPath, int64(len(saved)-2))); err != nil {
		t.Fatal(err)
	}
	if list, err := Open(s.config); err == nil || list.Current().Len() != 0 {
		t.Errorf("a cut copy: %v", err)
	}

	s.config.CopyPath += "/under-a-file"
	list, _ := Open(s.config)
	if _, err := s.update(list, text("192.0.2.1\n")); !errors.Is(err, ErrNotSaved) {
		t.Errorf("got %v", err)
	}
	reloaded, _ := Open(s.config)
	reloaded.Inherit(list)
	if !holds(reloaded, "192.0.2.1") {
		t.Error("a reload lost the list")
	}
}

func TestWatchTriesAgain(t *testing.T) {
	s := newSource(t)
	s.config.Refresh = time.Millisecond
	s.handler.Store(new(http.HandlerFunc(http.NotFound)))
	list := s.open()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	list.Watch(ctx, func(err error) {
		s.handler.Store(new(text("192.0.2.1\n")))
		if err == nil {
			cancel()
		}
	})
	if !holds(list, "192.0.2.1") || s.requests.Load() != 2 {
		t.Errorf("%d entries after %d requests", list.Current().Len(), s.requests.Load())
	}
}
