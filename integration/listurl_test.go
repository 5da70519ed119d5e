package integration

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/caddylimits/caddy-limits/internal/testrig"
)

// listServer publishes a list on loopback. While its text is empty, it answers 503.
type listServer struct {
	*httptest.Server
	text     atomic.Value
	requests atomic.Int64
}

func startListServer(t *testing.T, text string) *listServer {
	s := &listServer{}
	s.text.Store(text)
	s.Server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		s.requests.Add(1)
		text := s.text.Load()
		if text == "" {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
		fmt.Fprint(w, text)
	}))
	t.Cleanup(s.Close)
	return s
}

func TestDownloadedList(t *testing.T) {
	t.Parallel()
	cloud := func(picked string) string {
		return `{"prefixes":[{"ip_prefix":"` + picked + `","service":"VM"},{"ip_prefix":"203.0.113.0/24","service":"CDN"}]}`
	}
	source := startListServer(t, cloud("192.0.2.1/32"))
	caddy := newListSite(t, "deny url="+source.URL+"/ranges?token=secret pick=service=VM refresh=1s", nil)
	explain := func() string {
		return caddy.Run("limits", "explain", "--config", "Caddyfile", "--client", "192.0.2.2", "localhost/").Stdout
	}
	must(t, caddy.Run("validate", "--config", "Caddyfile").Err)
	if said := explain(); !strings.Contains(said, "has not been downloaded") || source.requests.Load() != 0 {
		t.Errorf("after %d requests, explain says:\n%s", source.requests.Load(), said)
	}

	must(t, caddy.Start())
	awaitDenied(t, caddy, "192.0.2.1")
	source.text.Store(cloud("192.0.2.2/32"))
	awaitDenied(t, caddy, "192.0.2.2")
	source.text.Store(cloud("200.0.0.0/5"))
	caddy.WaitLog("much wider")
	caddy.Expect(visitorFrom("203.0.113.1"), 200)

	source.text.Store("")
	caddy.Stop()
	must(t, caddy.Start())
	caddy.Expect(visitorFrom("192.0.2.2"), 403)
	caddy.Expect(visitorFrom("192.0.2.1"), 200)
	if said := explain(); !strings.Contains(said, "refused with 403") {
		t.Errorf("explain does not use the saved copy:\n%s", said)
	}
	if strings.Contains(caddy.Log(), "secret") {
		t.Error("the URL's query is in the log")
	}
}

func TestAllowListBeforeItsFirstDownload(t *testing.T) {
	t.Parallel()
	source := startListServer(t, "")
	caddy := newListSite(t, "allow url="+source.URL+" refresh=1s\ndeny all", nil)
	must(t, caddy.Start())
	caddy.WaitLog("not downloaded yet")
	caddy.Expect(visitorFrom("192.0.2.1"), 403)
	if shown := caddy.Run("limits", "status", "--address", caddy.Admin.Addr); !strings.Contains(shown.Stdout, "not downloaded yet") {
		t.Errorf("status: %+v", shown)
	}
	source.text.Store("192.0.2.1")
	testrig.Eventually(t, "the list to arrive", func() bool { return caddy.Do(visitorFrom("192.0.2.1")).Status == http.StatusOK })
}
