package integration

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net/http"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddylimits/caddy-limits/internal/testrig"
)

// What Caddy may grow by in a soak of any length, beyond the size of its zones.
const (
	soakLiveHeapAllowance   = 8 << 20
	soakPeakMemoryAllowance = 64 << 20
)

// soakStoreMemory is the shared zones' sizes, and what an empty Redis takes.
const soakStoreMemory = 6 << 20

// TestSoak floods a zone and two quotas with new keys while Caddy reloads every second, clients
// hang up at random, the store is slow and comes and goes, and the wall clock jumps. The zone has
// one byte for each key, so the full run puts ten million keys through 10m:
//
//	CADDY_LIMITS_SOAK_KEYS=10000000 go test ./integration -run TestSoak -v -timeout 0
func TestSoak(t *testing.T) {
	keys := sizeFromEnv(t, "CADDY_LIMITS_SOAK_KEYS", 20_000)
	zoneSize := max(64<<10, keys/1_000_000<<20, keys>>10<<10)
	redis := testrig.StartRedis(t, testrig.Config{Text: "appendonly yes"})
	proxy := testrig.StartRedisProxy(t, redis)
	s := scenario{
		http: fmt.Sprintf(`
			store %s {
				timeout 50ms
			}
			limit_req_zone $arg_shared zone=shared:64k rate=1r/d sync
			limit_window_zone $arg_delayed zone=busy:64k empty=skip limit=50 window=1s sync
			limit_req_zone $arg_key zone=flood:%dk rate=1r/d
			limit_req_zone $arg_delayed zone=delays:64k rate=20r/s
			limit_window_zone $arg_holder zone=failures:64k empty=skip limit=50 window=1s
			limit_window_zone $arg_quota zone=saved:64k empty=skip limit=1 window=24h
			limit_window_zone $arg_plan zone=plans:1m empty=skip limit=30 window=240h sync
			limit_window_zone $arg_billed zone=billed:1m empty=skip limit=2000000000 window=240h sync
			limit_conn_zone $arg_holder zone=slots:64k`, proxy.URL, zoneSize>>10),
		server: `
			limit_req zone=flood burst=9 nodelay
			limit_req zone=shared burst=9 nodelay
			limit_req zone=delays burst=5
			limit_window zone=busy
			limit_window zone=failures count=401
			limit_window zone=saved
			limit_window zone=plans
			limit_window zone=billed
			limit_window_status 503
			limit_conn slots 3
			location /queued {
				limit_conn slots 3 queue=3 timeout=1s
				limit_rate 10k
			}
			deny file=list`,
		caddy: "respond /flood ok\nreverse_proxy {$BACKEND} {\ntransport http {\nkeepalive off\n}\n}",
		files: files{"list": "192.0.2.1\n"},
	}
	server := s.mustStart(t, pasted)
	expectSteps(t, server, "/flood?key=abuser => 200*10 503\n/flood?shared=abuser => 200*10 503\n/flood?quota=abuser => 200 503")
	expectSteps(t, server, "/flood?plan=customer => 200*30 503")
	testrig.Eventually(t, "a key in the store", func() bool {
		server.Get("/flood?shared=early")
		return redis.Command("KEYS", "*:req:shared:*") != ""
	})
	idle := measureResources(t, server)

	var held sync.WaitGroup
	held.Go(func() { server.Together(3, testrig.Request{Target: "/?holder=full&gate=end", Timeout: 24 * time.Hour}) })
	server.waitActive(t, 3)

	var admitted, nextKey, checks atomic.Int64
	var workers sync.WaitGroup
	flooding := func() bool { return admitted.Load() < int64(keys) && !t.Failed() }
	repeat := func(n int, work func()) {
		for range n {
			workers.Go(func() {
				for flooding() {
					work()
				}
			})
		}
	}
	// No answer at all, status 0, is a connection that a reload has closed.
	transport := &http.Transport{MaxIdleConnsPerHost: 8}
	repeat(8, func() {
		key := nextKey.Add(1)
		target := fmt.Sprint("/flood?key=", key, "&quota=", key)
		if key%8 == 0 {
			target += fmt.Sprint("&plan=", key)
		}
		switch status := roundTrip(t.Context(), transport, "http://"+server.Addr+target); status {
		case http.StatusOK:
			admitted.Add(1)
		case 0:
		default:
			t.Errorf("a new key got %d", status)
		}
	})
	repeat(6, func() {
		server.Do(testrig.Request{
			Target:  fmt.Sprint("/queued?holder=leaver&delayed=1&bytes=30000&status=", 200+201*rand.IntN(2), "&hold=", rand.IntN(100)),
			Timeout: time.Duration(1+rand.IntN(200)) * time.Millisecond,
		})
		time.Sleep(50 * time.Millisecond)
	})
	repeat(1, func() {
		for _, target := range []string{"/flood?key=abuser", "/flood?shared=abuser", "/flood?quota=abuser", "/flood?plan=customer", "/flood?holder=full"} {
			if status := server.Get(target).Status; status != http.StatusServiceUnavailable && status != 0 {
				t.Errorf("%s got %d after %d keys", target, status, admitted.Load())
			}
		}
		checks.Add(1)
		time.Sleep(10 * time.Millisecond)
	})
	var billed, unanswered atomic.Int64
	repeat(2, func() {
		if server.Get("/flood?billed=customer").Status == http.StatusOK {
			billed.Add(1)
		} else {
			unanswered.Add(1)
		}
		time.Sleep(10 * time.Millisecond)
	})
	repeat(1, func() {
		faults := []testrig.Fault{{}, {}, {Delay: 30 * time.Millisecond}, {Delay: 80 * time.Millisecond}, {Freeze: true}, {LoseAnswers: true}}
		proxy.Set(faults[rand.IntN(len(faults))])
		time.Sleep(time.Duration(rand.IntN(400)) * time.Millisecond)
	})
	jumps := []time.Duration{1000 * time.Hour, -1000 * time.Hour, 13 * time.Hour, -13 * time.Hour, 0}
	reloads, broken := 0, brokenVersions(s, server.Backend.Addr)
	for ; flooding() || reloads < 2*len(broken); reloads++ {
		next := time.After(time.Second)
		text := s.caddyfile()
		if reloads%2 == 0 {
			text = broken[reloads/2%len(broken)]
		}
		if err := server.caddy.Reload(text, "--force"); (err == nil) != (text == s.caddyfile()) {
			t.Errorf("reload %d gave %v", reloads, err)
		}
		setWallClock(t, server, jumps[reloads%len(jumps)])
		if reloads%3 == 1 {
			redis.Kill()
		}
		if flooding() {
			<-next
		}
		if reloads%3 == 1 {
			redis.Start()
		}
	}
	workers.Wait()
	proxy.Set(testrig.Fault{})
	testrig.Eventually(t, "the store to have every billed request, once", func() bool {
		used := int64(usedIn(server.caddy, "billed", "customer"))
		return used >= billed.Load() && used <= billed.Load()+unanswered.Load()
	})
	if used := redis.Info("memory", "used_memory:"); used > soakStoreMemory {
		t.Errorf("the store uses %.0f bytes", used)
	}
	transport.CloseIdleConnections()
	server.Backend.Open("end")
	held.Wait()

	var after resources
	defer func() {
		t.Logf("%d keys, %d reloads, %d checks\nidle:  %+v\nafter: %+v", admitted.Load(), reloads, checks.Load(), idle, after)
	}()
	testrig.Eventually(t, "goroutines and descriptors to fall back", func() bool {
		after = measureResources(t, server)
		// net/http may or may not have started a reader for the request that counts them.
		return after.goroutines <= idle.goroutines+1 && after.Descriptors <= idle.Descriptors+2
	})
	if grown := after.liveHeap - idle.liveHeap; grown > zoneSize+soakLiveHeapAllowance {
		t.Errorf("the live heap grew by %d bytes", grown)
	}
	// The collector lets the heap double, and the race detector multiplies it.
	if grown := after.PeakMemory - idle.PeakMemory; grown > 2*zoneSize+soakPeakMemoryAllowance && !testrig.RaceDetector() {
		t.Errorf("peak memory grew by %d bytes", grown)
	}
	expectSteps(t, server, `
		/flood?key=abuser => 503
		until /?holder=leaver => 200
		& together /?holder=leaver&gate=last => 200*3
		& together /?holder=full&gate=last => 200*3
		active 6
		/?holder=leaver => 503
		open last`)
}

// setWallClock puts Caddy's wall clock ahead of the system's, where the test binary can.
func setWallClock(t *testing.T, server running, ahead time.Duration) {
	if runtime.GOOS != "linux" || runtime.GOARCH != "amd64" {
		return
	}
	testrig.Eventually(t, "the wall clock to be set", func() bool {
		answer := server.caddy.Admin.Get(fmt.Sprint("/wall-clock?ahead=", int64(ahead.Seconds())))
		date, err := http.ParseTime(answer.Header.Get("Date"))
		return err == nil && (time.Until(date)-ahead).Abs() < time.Minute
	})
}

type resources struct {
	testrig.Usage
	goroutines, liveHeap int
}

func measureResources(t *testing.T, server running) resources {
	admin := server.caddy.Admin
	admin.Expect(testrig.Request{Target: "/debug/pprof/heap?gc=1"}, 200)
	var vars struct{ Memstats struct{ HeapAlloc int } }
	must(t, json.NewDecoder(strings.NewReader(admin.Get("/debug/vars").Body)).Decode(&vars))
	r := resources{Usage: server.Usage(), liveHeap: vars.Memstats.HeapAlloc}
	_, err := fmt.Sscanf(admin.Get("/debug/pprof/goroutine?debug=1").Body, "goroutine profile: total %d", &r.goroutines)
	must(t, err)
	return r
}
