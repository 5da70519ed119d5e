package integration

import (
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/caddylimits/caddy-limits/internal/testrig"
)

// sharedSite has a path for each kind of limit. Clients name themselves in X-Client.
const sharedSite = `
	location /req     { limit_req zone=req key=$http_x_client rate=1r/h capacity=40 sync; }
	location /log     { limit_window zone=log key=$http_x_client limit=40 window=1h sync; }
	location /loose   { limit_window zone=loose key=$http_x_client limit=40 window=1h sync=100ms; }
	location /login   { limit_window zone=login key=$http_x_client limit=5 window=1h count=401 ban=2h sync; }
	location /conn    { limit_conn conn 4; }
	location /queue   { limit_conn conn 2 queue=50; }
	location /several {
		limit_window zone=all key=site limit=30 window=1h sync;
		limit_req zone=each key=$http_x_client rate=1r/h capacity=3 sync;
		limit_req zone=own rate=1r/h capacity=30;
	}
	reverse_proxy {$BACKEND}`

// patientStore keeps a busy machine from being taken for an outage.
const patientStore = "timeout 10s"

func sharedCaddyfile(urls, options, site string) string {
	store := block("store "+urls, options) + "\nlimit_conn_zone $http_x_client zone=conn:1m sync"
	return testrig.Caddyfile(block("limits", store), strings.NewReplacer("{ ", "{\n", "; }", "\n}").Replace(site))
}

// fleet is Caddy nodes with one store and one backend.
type fleet struct {
	*testing.T
	nodes   []*testrig.Caddy
	backend *testrig.Backend
}

func startFleet(t *testing.T, size int, urls, options string, env ...string) *fleet {
	f := &fleet{T: t, backend: testrig.StartBackend(t)}
	for range size {
		f.nodes = append(f.nodes, testrig.StartCaddy(t, testrig.Config{
			Text: sharedCaddyfile(urls, options, sharedSite),
			Vars: map[string]string{"BACKEND": f.backend.Addr}, Env: env,
		}))
	}
	return f
}

func asClient(name, target string) testrig.Request {
	return testrig.Request{Target: target, Header: []string{"X-Client: " + name}}
}

// together sends every node so many copies of each request, all at once.
func (f *fleet) together(copies int, requests ...testrig.Request) []testrig.Response {
	responses := make([][]testrig.Response, len(f.nodes)*len(requests))
	var all sync.WaitGroup
	for i := range responses {
		all.Go(func() { responses[i] = f.nodes[i%len(f.nodes)].Together(copies, requests[i/len(f.nodes)]) })
	}
	all.Wait()
	return slices.Concat(responses...)
}

func (f *fleet) expectTally(what string, responses []testrig.Response, want map[int]int) {
	f.Helper()
	if got := testrig.Tally(responses); fmt.Sprint(got) != fmt.Sprint(want) {
		f.Errorf("%s: got %v, want %v", what, got, want)
	}
}

// expectRetryAfter checks that every node refuses a request until a time after since.
func (f *fleet) expectRetryAfter(request testrig.Request, status int, since time.Time, wait time.Duration) {
	f.Helper()
	for i, node := range f.nodes {
		seconds, _ := strconv.Atoi(node.Expect(request, status).Header.Get("Retry-After"))
		if got := time.Duration(seconds) * time.Second; got > wait+time.Second || got < wait-time.Since(since) {
			f.Errorf("%s on node %d: Retry-After is %s, %s into %s", request.Target, i, got, time.Since(since), wait)
		}
	}
}

func (f *fleet) awaitStore() {
	for _, node := range f.nodes {
		testrig.Eventually(f, "the store to answer", func() bool { return node.Admin.SumMetric("caddy_limits_store_up") == 1 })
	}
}

func (f *fleet) checkExactness() {
	for target, status := range map[string]int{"/req": 503, "/log": 429} {
		began, request := time.Now(), asClient("a-secret-token", target)
		f.expectTally(target, f.together(40, request), map[int]int{200: 40, status: 80})
		f.expectRetryAfter(request, status, began, time.Hour)
	}

	// Ten clients' limits add up to the site's, so a refusal that charged anything would show.
	var clients []testrig.Request
	for i := range 10 {
		clients = append(clients, asClient(fmt.Sprint(i), "/several"))
	}
	if tally := testrig.Tally(f.together(4, clients...)); tally[200] != 30 || tally[429]+tally[503] != 90 {
		f.Errorf("several zones: got %v, want 30 admitted and 90 refused", tally)
	}

	f.expectTally("good passwords", f.together(10, asClient("good", "/login?hold=10")), map[int]int{200: 30})
	began, guess := time.Now(), asClient("bad", "/login?status=401&hold=50")
	f.expectTally("wrong passwords", f.together(40, guess), map[int]int{401: 5, 429: 115})
	f.expectRetryAfter(guess, 429, began, 2*time.Hour)

	f.expectTally("a queue", f.together(8, asClient("queuer", "/queue?hold=5")), map[int]int{200: 24})
	for _, node := range f.nodes {
		if fallbacks := node.Admin.SumMetric("caddy_limits_store_fallbacks_total"); fallbacks > 0 {
			f.Errorf("on_error made %.0f decisions", fallbacks)
		}
	}
}

func TestThreeNodesShareOneLimit(t *testing.T) {
	t.Parallel()
	const password = "c0rrect/horse#"
	redis := testrig.StartRedis(t, testrig.Config{Text: `requirepass "` + password + `"`})
	f := startFleet(t, 3, redis.URL()+"/2", patientStore+"\npassword {env.STORE_PASSWORD}\nprefix shop", "STORE_PASSWORD="+password)
	f.checkExactness()

	keys := redis.Command("--no-auth-warning", "-a", password, "-n", "2", "KEYS", "*")
	if !strings.Contains(keys, "shop:v1:") || strings.Contains(keys, "secret") || strings.Contains(keys, fmt.Sprintf("%x", "secret")) {
		t.Errorf("the store's keys are:\n%s", keys)
	}
	node := f.nodes[0]
	if shown := node.Log() + node.Admin.Get("/config/").Body + node.Admin.Get("/limits/status").Body; strings.Contains(shown, password) {
		t.Error("the password is in the log, the config or the status")
	}
}

func TestThreeNodesShareOneLimitOnACluster(t *testing.T) {
	t.Parallel()
	masters := testrig.StartRedisCluster(t)
	startFleet(t, 3, masters[0].URL()+" "+masters[1].Addr, patientStore).checkExactness()
	for _, master := range masters {
		if !strings.Contains(master.Command("KEYS", "*"), ":req:") {
			t.Errorf("the master at %s holds no client's key", master.Addr)
		}
	}
}

// The bound on overshoot is tested in internal/store, on a clock that the test controls.
func TestReconcilingNodesLearnOfEachOther(t *testing.T) {
	t.Parallel()
	f, request := startFleet(t, 3, testrig.StartRedis(t, testrig.Config{}).URL(), patientStore), asClient("a", "/loose")
	began := time.Now()
	f.expectTally("on one node", f.nodes[0].Together(50, request), map[int]int{200: 40, 429: 10})
	for i, node := range f.nodes[1:] {
		for admitted := 1; node.Do(request).Status == 200; admitted++ {
			if admitted == 40 {
				t.Fatalf("node %d admitted the whole limit again, over 80 intervals", i+1)
			}
			time.Sleep(200 * time.Millisecond)
		}
	}
	f.expectRetryAfter(request, 429, began, time.Hour)
}

func TestSlotsOutliveAReloadButNotTheirNode(t *testing.T) {
	t.Parallel()
	f := startFleet(t, 3, testrig.StartRedis(t, testrig.Config{}).URL(), patientStore)
	killed, reloaded, other := f.nodes[0], f.nodes[1], f.nodes[2]
	long, short := asClient("a", "/conn?gate=long"), asClient("a", "/conn")
	var requests sync.WaitGroup
	requests.Go(func() { killed.Together(1, long) })
	requests.Go(func() { f.expectTally("long requests", reloaded.Together(3, long), map[int]int{200: 3}) })
	testrig.Eventually(t, "four requests in progress", func() bool { return f.backend.Active() == 4 })
	other.Expect(short, 503)

	must(t, reloaded.Reload("", "--force"))
	killed.Kill()
	testrig.Eventually(t, "the killed node's slot", func() bool { return other.Do(short).Status == 200 })
	time.Sleep(2 * time.Second)
	requests.Go(func() { other.Expect(long, 200) })
	testrig.Eventually(t, "four requests in progress again", func() bool { return f.backend.Active() == 4 })
	other.Expect(short, 503)

	f.backend.Open("long")
	requests.Wait()
	f.nodes = f.nodes[1:]
	f.expectTally("afterwards", f.together(2, asClient("a", "/conn?hold=100")), map[int]int{200: 4})
}

func TestLimitingGoesOnThroughAFailover(t *testing.T) {
	t.Parallel()
	sentinel, master, replica := testrig.StartRedisSentinel(t)
	f := startFleet(t, 3, sentinel.URL(), "timeout 2s\nsentinel "+testrig.SentinelMaster)
	f.awaitStore()
	spent := asClient("spent", "/log")
	f.expectTally("before", f.together(20, spent), map[int]int{200: 40, 429: 20})
	f.expectTally("once every node has seen it spent", f.together(1, spent), map[int]int{429: 3})
	written := master.Info("replication", "master_repl_offset:") // WAIT would cover only its own connection's writes
	testrig.Eventually(t, "replication", func() bool { return replica.Info("replication", "slave_repl_offset:") >= written })

	master.Kill()
	testrig.Eventually(t, "every node to find the new master", func() bool {
		f.expectTally("meanwhile", f.together(1, spent), map[int]int{429: 3})
		return !slices.ContainsFunc(f.nodes, func(node *testrig.Caddy) bool { return !strings.Contains(node.Log(), "store is back") })
	})
	f.expectTally("afterwards", f.together(20, asClient("new", "/log")), map[int]int{200: 40, 429: 20})
}

func TestCaddyStartsWithoutItsStore(t *testing.T) {
	t.Parallel()
	redis := testrig.StartRedis(t, testrig.Config{})
	redis.Kill()
	f := startFleet(t, 2, redis.URL(), "timeout 2s")
	f.expectTally("each node by itself", f.together(50, asClient("early", "/log")), map[int]int{200: 80, 429: 20})
	node := f.nodes[0]
	node.WaitLog("store is down")
	must(t, node.Reload("", "--force"))

	redis.Start()
	f.awaitStore()
	f.expectTally("shared", f.together(30, asClient("late", "/log")), map[int]int{200: 40, 429: 20})
	node.WaitLog("store is back")
	if times := strings.Count(node.Log(), "store is down"); times != 1 {
		t.Errorf("the outage was logged %d times", times)
	}

	// A node goes on from what it last saw, and one may have had all its answers before the key was spent.
	f.expectTally("once every node has seen it spent", f.together(1, asClient("late", "/log")), map[int]int{429: 2})
	redis.Freeze()
	f.expectTally("frozen", f.together(30, asClient("late", "/log")), map[int]int{429: 60})
	f.expectTally("frozen, with room", f.together(10, asClient("last", "/req")), map[int]int{200: 20})
}

func TestNodesInARollingChangeKeepWorking(t *testing.T) {
	t.Parallel()
	redis := testrig.StartRedis(t, testrig.Config{})
	version := func(shape string) string {
		return sharedCaddyfile(redis.URL(), patientStore, "limit_window zone=api "+shape+" sync\nrespond ok")
	}
	old := testrig.StartCaddy(t, testrig.Config{Text: version("limit=3 window=1h")})
	changed := testrig.StartCaddy(t, testrig.Config{Text: version("limit=3 window=1h")})
	old.Expect(testrig.Request{}, 200, 200)
	changed.Expect(testrig.Request{}, 200, 429)
	must(t, changed.Reload(version("limit=5 window=2h precision=1m")))
	changed.Expect(testrig.Request{}, 200, 200, 429)
	old.Expect(testrig.Request{}, 429)
}

func TestValidateLeavesTheStoreAlone(t *testing.T) {
	t.Parallel()
	redis := testrig.StartRedis(t, testrig.Config{})
	connections := func() float64 { return redis.Info("stats", "total_connections_received:") }
	text := sharedCaddyfile(redis.URL(), "password {env.STORE_PASSWORD}", "limit_conn conn 1")
	before := connections()
	must(t, testrig.NewCaddy(t, testrig.Config{Text: text, Env: []string{"STORE_PASSWORD=word"}}).Run("validate").Err)
	if made := connections() - before - 1; made != 0 {
		t.Errorf("caddy validate made %.0f connections", made)
	}
	if output := testrig.NewCaddy(t, testrig.Config{Text: text}).Run("validate"); !strings.Contains(output.Stderr, "{env.STORE_PASSWORD} is empty") {
		t.Errorf("without the variable, caddy validate said:\n%s", output.Stderr)
	}
}

func quotaCaddyfile(url, sync string) string {
	global := ""
	if url != "" {
		global = block("limits", block("store "+url, patientStore))
	}
	return testrig.Caddyfile(global, "limit_window zone=quota key=$http_x_client limit=20 window=month ban=2h "+sync+"\nrespond ok")
}

func admittedOf(node *testrig.Caddy, requests int, client string) int {
	return testrig.Tally(node.Together(requests, asClient(client, "/")))[200]
}

// usedIn returns what a node says that a key has used, or -1 if it cannot say.
func usedIn(node *testrig.Caddy, zone, key string) int {
	answer := node.Admin.Do(testrig.Request{
		Method: "POST", Target: "/limits/show", Header: []string{"Content-Type: application/json"},
		Body: fmt.Sprintf(`{"zone": %q, "key": %q}`, zone, key),
	})
	var shown struct{ Used float64 }
	if answer.Status != 200 || json.Unmarshal([]byte(answer.Body), &shown) != nil {
		return -1
	}
	return int(shown.Used)
}

func TestCountsAndBansFollowSyncBothWays(t *testing.T) {
	t.Parallel()
	reload := func(t *testing.T, node *testrig.Caddy, text string) { must(t, node.Reload(text)) }
	restart := func(t *testing.T, node *testrig.Caddy, text string) {
		node.Stop()
		node.Write("Caddyfile", text)
		must(t, node.Start())
	}
	for name, change := range map[string]func(*testing.T, *testrig.Caddy, string){"reload": reload, "restart": restart} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			url := testrig.StartRedis(t, testrig.Config{}).URL()
			one := testrig.StartCaddy(t, testrig.Config{Text: quotaCaddyfile("", "")})
			two := testrig.StartCaddy(t, testrig.Config{Text: quotaCaddyfile("", "")})
			expectAdmitted := func(what string, got, want int) {
				t.Helper()
				if got != want {
					t.Errorf("%s: admitted %d, want %d", what, got, want)
				}
			}
			for _, client := range []string{"a", "b"} {
				expectAdmitted("apart", admittedOf(one, 3, client)+admittedOf(two, 5, client), 8)
			}
			expectAdmitted("the abuser", admittedOf(one, 21, "abuser"), 20)

			// The second round must carry nothing again.
			for _, text := range []string{quotaCaddyfile(url, "sync"), quotaCaddyfile(url, "sync size=200m")} {
				for _, node := range []*testrig.Caddy{one, two} {
					change(t, node, text)
					expectAdmitted("shared", admittedOf(node, 1, "a")+admittedOf(node, 1, "b")+admittedOf(node, 1, "abuser"), 2)
				}
			}
			expectAdmitted("the rest of the shared quota", admittedOf(one, 20, "a"), 8)
			expectAdmitted("a client of one node", admittedOf(one, 15, "c"), 15)

			// A reload may drop the store with sync. After a restart, a node without one has only what it saw.
			if name == "reload" {
				url = ""
			}
			change(t, two, quotaCaddyfile(url, ""))
			testrig.Eventually(t, "the copy of the store's counts", func() bool {
				return usedIn(two, "quota", "c") == 15
			})
			expectAdmitted("the rest, without sync", admittedOf(two, 20, "b"), 8)
			expectAdmitted("the other node's client", admittedOf(two, 20, "c"), 5)
			expectAdmitted("the abuser", admittedOf(two, 1, "abuser"), 0)
		})
	}
}

func TestASlowStoreLiftsNoQuota(t *testing.T) {
	t.Parallel()
	redis := testrig.StartRedis(t, testrig.Config{})
	proxy := testrig.StartRedisProxy(t, redis)
	text := func(url, timeout string) string {
		return sharedCaddyfile(url, "timeout "+timeout, "limit_window zone=quota key=$http_x_client limit=100 window=month sync\nrespond ok")
	}
	node := testrig.StartCaddy(t, testrig.Config{Text: text(proxy.URL, "50ms")})
	admitted := 0
	for round := range 12 {
		proxy.Set(testrig.Fault{Delay: time.Duration(round%3) * 40 * time.Millisecond})
		admitted += admittedOf(node, 30, "a")
		time.Sleep(50 * time.Millisecond)
	}
	proxy.Set(testrig.Fault{})
	if admitted > 100 {
		t.Fatalf("one node admitted %d of 100", admitted)
	}
	other := testrig.StartCaddy(t, testrig.Config{Text: text(redis.URL(), "10s")})
	testrig.Eventually(t, "the store to have what the node admitted", func() bool {
		return usedIn(other, "quota", "a") == admitted
	})
}

func TestThreeNodesShareOneLimitOnShardsBehindOneAddress(t *testing.T) {
	t.Parallel()
	startFleet(t, 3, testrig.StartShardedRedis(t).URL(), patientStore).checkExactness()
}
