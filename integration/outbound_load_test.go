package integration

import (
	"context"
	"maps"
	"math"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddylimits/caddy-limits/internal/testrig"
)

// paceForNginx sends a burst of 100 to an nginx that allows 10 a second, and returns the share of
// that rate which was used.
func paceForNginx(t testing.TB) float64 {
	upstream := testrig.StartNginx(t, testrig.Config{Text: testrig.NginxConf(`
		limit_req_zone $server_port zone=a:1m rate=10r/s;
		limit_req_status 429;
		server {
			listen 127.0.0.1:{$PORT};
			location / { limit_req zone=a burst=5 nodelay; empty_gif; }
			location /same { limit_req zone=b burst=5 nodelay; empty_gif; }
		}
		limit_req_zone $server_port zone=b:1m rate=10r/s;`)})
	if got := testrig.Tally(upstream.Together(100, testrig.Request{Target: "/same"})); got[429] == 0 {
		t.Fatalf("nginx refuses nothing of a burst that is not paced: %v", got)
	}
	caddy := startSite(t, "", limitedProxy(upstream.Addr, "", "limit_req zone=vendor rate=10r/s burst=100"))
	began := time.Now()
	if got := testrig.Tally(caddy.Together(100, plainGet)); !maps.Equal(got, map[int]int{200: 100}) {
		t.Errorf("got %v, want no refusal", got)
	}
	return 99 / time.Since(began).Seconds() / 10 // the first request waits for nothing
}

// It runs alone: a stall of over half a second would bunch more requests than nginx's burst allows.
func TestPacedBurstGetsNoRefusalFromNginx(t *testing.T) { paceForNginx(t) }

func BenchmarkOutboundPacing(b *testing.B) {
	for b.Loop() {
		share := paceForNginx(b)
		b.ReportMetric(share, "of-nginx-rate")
		if share < 0.95 {
			b.Errorf("used %.3f of the rate, want 0.95", share)
		}
	}
}

// adaptiveSites returns a site for each place where a limit_conn line can stand.
func adaptiveSites(upstream, parameters string) map[string]string {
	return map[string]string{
		"inbound":  "limit_conn c " + parameters + " key=$server_port\nreverse_proxy " + upstream,
		"outbound": limitedProxy(upstream, "", "limit_conn c "+parameters+" key=$upstream_addr"),
	}
}

func TestAdaptiveCapFollowsTheBackend(t *testing.T) {
	t.Parallel()
	for name, site := range adaptiveSites("{$BACKEND}", "6 adaptive=2") {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			caddy := startSite(t, "", site)
			// admits returns the cap. Its requests get a 404, which says nothing of the backend's health.
			round := 0
			admits := func() (admitted int) {
				round++
				gate := strings.Repeat("g", round)
				var refused atomic.Int64
				var all sync.WaitGroup
				for range 8 {
					all.Go(func() {
						if caddy.Get("/?status=404&gate="+gate).Status == http.StatusServiceUnavailable {
							refused.Add(1)
						}
					})
				}
				testrig.Eventually(t, "each request to be held or refused", func() bool {
					admitted = caddy.Backend.Active()
					return admitted+int(refused.Load()) == 8
				})
				caddy.Backend.Open(gate)
				all.Wait()
				return admitted
			}
			driveTo := func(want int, target string) {
				testrig.Eventually(t, "the cap to follow "+target, func() bool {
					caddy.Together(8, testrig.Request{Target: target})
					return admits() == want
				})
			}
			if got := admits(); got != 2 {
				t.Fatalf("the cap starts at %d, want 2", got)
			}
			driveTo(6, "/?hold=50")
			must(t, caddy.Reload("", "--force"))
			if got := admits(); got != 6 {
				t.Errorf("after a reload the cap is %d, want 6", got)
			}
			driveTo(2, "/?status=500")
		})
	}
}

// offer sends requests at a steady rate whether or not they are answered, and returns the rate
// and the 99th percentile latency of those that got a 200.
func offer(addr string, perSecond float64, duration time.Duration) (served float64, p99 time.Duration) {
	transport := &http.Transport{MaxIdleConnsPerHost: 1000}
	defer transport.CloseIdleConnections()
	latencies := make([]time.Duration, int(perSecond*duration.Seconds()))
	var all sync.WaitGroup
	began := time.Now()
	for i := range latencies {
		time.Sleep(time.Until(began.Add(time.Duration(float64(i) / perSecond * float64(time.Second)))))
		all.Go(func() {
			if sent := time.Now(); roundTrip(context.Background(), transport, "http://"+addr) == http.StatusOK {
				latencies[i] = time.Since(sent)
			}
		})
	}
	all.Wait()
	latencies = slices.DeleteFunc(latencies, func(d time.Duration) bool { return d == 0 })
	slices.Sort(latencies)
	return float64(len(latencies)) / time.Since(began).Seconds(), latencies[len(latencies)*99/100]
}

// BenchmarkAdaptiveCap offers a backend five times its capacity, from a cold start. Beyond its
// capacity one backend queues requests, and the other thrashes: it does less the more it is given.
func BenchmarkAdaptiveCap(b *testing.B) {
	const workers, service = 8, 50 * time.Millisecond
	const capacity = workers * float64(time.Second) / float64(service)
	busy := make(chan struct{}, workers)
	var active atomic.Int64
	backends := map[string]http.HandlerFunc{
		"queueing": func(http.ResponseWriter, *http.Request) {
			busy <- struct{}{}
			time.Sleep(service)
			<-busy
		},
		"thrashing": func(http.ResponseWriter, *http.Request) {
			defer active.Add(-1)
			time.Sleep(time.Duration(float64(service) * math.Pow(max(1, float64(active.Add(1))/workers), 1.1)))
		},
	}
	for _, kind := range slices.Sorted(maps.Keys(backends)) {
		upstream := serve(b, backends[kind])
		_, unloaded := offer(startSite(b, "", "reverse_proxy "+upstream).Addr, capacity/10, 5*time.Second)
		sites := adaptiveSites(upstream, "200 adaptive=2")
		sites["fixed"] = adaptiveSites(upstream, "200")["outbound"]
		for _, place := range slices.Sorted(maps.Keys(sites)) {
			b.Run(kind+"/"+place, func(b *testing.B) {
				for b.Loop() {
					served, p99 := offer(startSite(b, "", sites[place]).Addr, 5*capacity, 30*time.Second)
					share, slowdown := served/capacity, float64(p99)/float64(unloaded)
					b.ReportMetric(share, "of-peak")
					b.ReportMetric(slowdown, "p99/unloaded")
					if place != "fixed" && (share < 0.9 || slowdown >= 3) {
						b.Errorf("%.3f of the peak with p99 at %.2f times the unloaded, want 0.9 and under 3", share, slowdown)
					}
				}
			})
		}
	}
}
