package integration

import (
	"fmt"
	"io"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddylimits/caddy-limits/internal/testrig"
)

// offerFrom sends requests at a steady rate, the i-th from address(i). It returns how long each
// took, or an hour for one that got no 200.
func offerFrom(addr string, perSecond int, duration time.Duration, address func(i int) string) []time.Duration {
	transport := &http.Transport{MaxIdleConnsPerHost: 1000}
	defer transport.CloseIdleConnections()
	took := slices.Repeat([]time.Duration{time.Hour}, perSecond*int(duration.Seconds()))
	var all sync.WaitGroup
	began := time.Now()
	for i := range took {
		time.Sleep(time.Until(began.Add(time.Duration(i) * time.Second / time.Duration(perSecond))))
		all.Go(func() {
			request, _ := http.NewRequest(http.MethodGet, "http://"+addr, nil) // the address is the rig's own
			request.Header.Set("X-Forwarded-For", address(i))
			sent := time.Now()
			if response, err := transport.RoundTrip(request); err == nil {
				_, err = io.Copy(io.Discard, response.Body)
				response.Body.Close()
				if err == nil && response.StatusCode == http.StatusOK {
					took[i] = time.Since(sent)
				}
			}
		})
	}
	all.Wait()
	slices.Sort(took)
	return took
}

// BenchmarkCrawlers has 20,000 addresses in five networks offer ten times what a backend can serve,
// and sees how visitors from other networks fare. Each server caps the backend at its workers.
func BenchmarkCrawlers(b *testing.B) {
	const (
		workers, service = 8, 50 * time.Millisecond
		capacity         = int(workers * time.Second / service)
		duration         = 20 * time.Second
		networks         = "geo $network {\ndefault other\n10.1.0.0/16 1\n10.2.0.0/16 2\n10.3.0.0/16 3\n10.4.0.0/16 4\n10.5.0.0/16 5\n}"
		proxies          = "trusted_proxies static 127.0.0.1/32\ntrusted_proxies_strict"
	)
	crawler := func(i int) string { return fmt.Sprintf("10.%d.%d.%d", 1+i%5, i%20_000/5/250, i%20_000/5%250) }
	visitor := func(i int) string { return fmt.Sprintf("172.16.%d.%d", i/250, i%250) }
	busy := make(chan struct{}, workers)
	var worked atomic.Int64
	backend := serve(b, func(http.ResponseWriter, *http.Request) {
		busy <- struct{}{}
		began := time.Now()
		time.Sleep(service)
		worked.Add(int64(time.Since(began)))
		<-busy
	})
	caddy := func(b *testing.B, order string) string {
		return startSite(b, block("servers", proxies)+block("limits", networks),
			fmt.Sprintf("limit_conn backend %d key=all queue=100 timeout=5s %s\nreverse_proxy %s", workers, order, backend)).Addr
	}
	for _, server := range []struct {
		name  string
		start func(*testing.B) string
	}{
		{"fair", func(b *testing.B) string { return caddy(b, "fair=$network") }},
		{"plain-queue", func(b *testing.B) string { return caddy(b, "") }},
		{"nginx", func(b *testing.B) string {
			return testrig.StartNginx(b, testrig.Config{Text: testrig.NginxConf(fmt.Sprintf(`limit_conn_zone all zone=c:1m;
				server { listen 127.0.0.1:{$PORT}; limit_conn c %d; location / { proxy_pass http://%s; } }`, workers, backend))}).Addr
		}},
		{"haproxy", func(b *testing.B) string {
			return testrig.StartServer(b, testrig.Config{Text: fmt.Sprintf("global\nmaxconn 4000\nlisten site\nmode http\nbind 127.0.0.1:{$PORT}\n"+
				"timeout client 1m\ntimeout server 1m\ntimeout connect 5s\nhttp-request deny deny_status 503 if { queue ge 100 }\n"+
				"server backend %s maxconn %d\n", backend, workers)}, "haproxy", "-db", "-f", "server.conf").Addr
		}},
	} {
		b.Run(server.name, func(b *testing.B) {
			addr := server.start(b)
			for b.Loop() {
				unloaded := offerFrom(addr, 20, 2*time.Second, visitor)[20]
				var crawling sync.WaitGroup
				crawling.Go(func() { offerFrom(addr, 10*capacity, duration+2*time.Second, crawler) })
				time.Sleep(time.Second)
				before, began := worked.Load(), time.Now()
				took := offerFrom(addr, 20, duration, visitor)
				busyShare := float64(worked.Load()-before) / float64(workers*time.Since(began))
				crawling.Wait()

				within := func(limit time.Duration) float64 {
					n, _ := slices.BinarySearch(took, limit)
					return float64(n) / float64(len(took))
				}
				b.ReportMetric(within(time.Hour), "served")
				b.ReportMetric(within(2*unloaded), "served-in-2x")
				b.ReportMetric(busyShare, "backend-busy")
				if server.name == "fair" && (within(2*unloaded) < 0.99 || busyShare < 0.9) {
					b.Errorf("%.3f of visitors' requests served in time and the backend %.3f busy, want 0.99 and 0.9", within(2*unloaded), busyShare)
				}
			}
		})
	}
}
