package integration

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddylimits/caddy-limits/internal/testrig"
)

const openDashboard = "limits_dashboard /limits {\nallow all\n}\nrespond ok\n"

// dashboardTab is a browser that shows a dashboard.
type dashboardTab struct {
	*testrig.Browser
	t *testing.T
}

func newDashboardTab(t *testing.T) dashboardTab { return dashboardTab{testrig.StartBrowser(t), t} }

func (tab dashboardTab) open(caddy *testrig.Caddy, query string) {
	tab.Open("http://"+caddy.Addr+"/limits"+query, testrig.Screen{Width: 375})
}

// text returns the texts of the elements that a selector finds, with "|" between them.
func (tab dashboardTab) text(selector string) string {
	return tab.Eval(fmt.Sprintf(`[...document.querySelectorAll(%q)].map(e => e.textContent.trim().replace(/\s+/g, " ")).join("|")`, selector)).(string)
}

// expect refreshes the page until the selector's text matches all of the regular expression.
func (tab dashboardTab) expect(selector, pattern string) {
	tab.t.Helper()
	want, deadline := regexp.MustCompile("^(?:"+pattern+")$"), time.Now().Add(45*time.Second) // a page may be reused for 30
	for got := tab.text(selector); !want.MatchString(got); got = tab.text(selector) {
		if time.Now().After(deadline) {
			tab.t.Fatalf("%s is %q, want %q", selector, got, pattern)
		}
		tab.Eval("refresh().then(() => new Promise(done => setTimeout(done, 50)))")
	}
}

func (tab dashboardTab) lookUp(client string) {
	tab.Eval(fmt.Sprintf(`document.querySelector("input").value = %q, document.querySelector("form button").click()`, client))
}

func (tab dashboardTab) holds(what, expression string) {
	tab.t.Helper()
	if got := tab.Eval(expression); got != true {
		tab.t.Errorf("%s: %s is %v", what, expression, got)
	}
}

// picture saves a screenshot, if DASHBOARD_SCREENSHOTS names a folder.
func (tab dashboardTab) picture(name string) {
	if folder := os.Getenv("DASHBOARD_SCREENSHOTS"); folder != "" {
		tab.Screenshot(filepath.Join(folder, name+".png"))
	}
}

func tileOf(title string) string { return fmt.Sprintf(".tiles [data-id=%q] .value", title) }

func inZone(name, selector string) string { return fmt.Sprintf(".zone[data-id=%q] %s", name, selector) }

func repeat(caddy *testrig.Caddy, times int, r testrig.Request) {
	for range times {
		caddy.Do(r)
	}
}

func TestDashboardTellsADryRunFromTheRealThing(t *testing.T) {
	t.Parallel()
	config := func(dryRun string) string {
		return testrig.Caddyfile(block("limits", "limit_req_zone $binary_remote_addr zone=site:1m rate=1r/d"), `
			limit_req_dry_run `+dryRun+`
			limit_req zone=site
			handle /inner {
				limit_req zone=inner rate=1r/d
				respond ok
			}
			`+openDashboard)
	}
	tab, caddy := newDashboardTab(t), testrig.StartCaddy(t, testrig.Config{Text: config("on")})
	tab.open(caddy, "")
	tab.expect(".mode", `dry run\|dry run`)
	caddy.Expect(testrig.Request{Target: "/inner"}, 200, 200)
	must(t, caddy.Run("limits", "ban", "inner", stranger, "1h").Err)
	tab.expect(inZone("inner", ".banned h3"), "Would be banned dry run")
	tab.expect(".tiles .value", `2\|0\|0\|0\|0\|0\|0\|0`)
	tab.expect("#attention", "Nothing needs attention right now.")

	must(t, caddy.Reload(config("off")))
	repeat(caddy, 20, plainGet)
	tab.expect(inZone("site", ".limited li.rejected:not(.dry) :is(b, em)"), `20 rejected\|1 would be rejected`)
	tab.expect(".mode", "")
	tab.expect(tileOf("Bans"), "1")
}

func TestDashboardCountsEachRequestOnceAndRemembers(t *testing.T) {
	t.Parallel()
	tab := newDashboardTab(t)
	caddy := startSite(t, block("servers", strictProxy), `
		limit_req zone=site rate=1000r/s burst=1000 nodelay
		limit_window /api zone=api key=$http_x_api_key limit=15 window=10m
		deny `+stranger+"\n"+openDashboard)
	repeat(caddy, 13, visit(viewer, "/"))
	repeat(caddy, 19, visit(viewer, "/api", "X-Api-Key: sk_live_secret"))
	repeat(caddy, 3, visit(stranger, "/"))
	const counts = `28\|0\|4\|3\|0\|0\|0\|0`
	tab.open(caddy, "?period=day")
	tab.expect(".tiles .value", counts)
	tab.expect("#coverage", `Counts cover only [\dms ]+ of the last day, since [^,]*\.`)

	caddy.Stop()
	files, _ := filepath.Glob(caddy.Path("data/caddy/limits/history-*.json"))
	if len(files) != 1 {
		t.Fatalf("the history is in %q", files)
	}
	if saved, err := os.ReadFile(files[0]); err != nil || strings.Contains(string(saved), "sk_live") || strings.Contains(string(saved), `"text"`) {
		t.Errorf("the file has a key's text: %v, %s", err, saved)
	}
	must(t, caddy.Start())
	tab.expect("#coverage", `.*, with 1 gap\.`)
	tab.expect(".tiles .value", counts)
	tab.expect(inZone("api", ".limited b"), "4 rejected")

	caddy.Stop()
	must(t, os.WriteFile(files[0], []byte(`{"version":1,"histories":{"requests":{"spa`), 0o600))
	must(t, caddy.Start())
	caddy.WaitLog("the saved history cannot be used")
	tab.expect(inZone("api", ".limited .empty"), "Nobody was limited in the time covered")
}

func TestDashboardQuotas(t *testing.T) {
	t.Parallel()
	config := func(gold int) string {
		return testrig.Caddyfile(block("limits", block("map $http_x_api_key $quota", fmt.Sprintf("default 5\nsk_gold %d", gold))), `
			limit_window /api zone=month key=$http_x_api_key limit=$quota window=month
			limit_window /fast zone=minutes key=$arg_key limit=1 window=30m
			`+openDashboard)
	}
	tab, caddy := newDashboardTab(t), testrig.StartCaddy(t, testrig.Config{Text: config(25)})
	repeat(caddy, 23, testrig.Request{Target: "/api", Header: []string{"X-Api-Key: sk_gold"}})
	for i := range 59 {
		repeat(caddy, 4, testrig.Request{Target: "/api", Header: []string{fmt.Sprint("X-Api-Key: sk_", i)}})
		caddy.Get(fmt.Sprint("/fast?key=", i))
	}
	for range 2 {
		tab.open(caddy, "")
		tab.expect(tileOf("Near their quota"), "60")
		tab.expect("#quotas :is(b, .more)", `23 of 25(\|4 of 5){5}\|6 of 60\. Show all`)
		caddy.Stop()
		files, _ := filepath.Glob(caddy.Path("data/caddy/limits/history-*.json"))
		must(t, os.Remove(files[0])) // the quotas' own file must be enough
		must(t, caddy.Start())
	}
	must(t, caddy.Reload(config(1000)))
	tab.expect(inZone("month", ".used li:first-child b"), "23 of 1,000")
	tab.open(caddy, tab.Eval(`document.querySelector("#quotas .more a").search`).(string))
	tab.expect("#quotas :is(b, .more)", `4 of 5(\|4 of 5){58}`)
}

func TestDashboardKeepsTheReadersPlace(t *testing.T) {
	t.Parallel()
	var lines strings.Builder
	for i := range 40 {
		fmt.Fprintf(&lines, "limit_req /%d zone=z%02d rate=1r/d\n", i, i)
	}
	tab, caddy := newDashboardTab(t), startSite(t, block("servers", strictProxy), lines.String()+openDashboard)
	repeat(caddy, 3, visit(stranger, "/39"))
	tab.open(caddy, "")
	tab.picture("forty-zones")
	tab.expect("#attention :is(b, code)", `z39 rejected 2 requests in the last 5 minutes\.\|198.51.100.1\|caddy limits show z39 198.51.100.1`)
	tab.holds("trouble comes first", `document.querySelector(".command").getBoundingClientRect().bottom < 400 && document.querySelector(".zone").dataset.id == "z39"`)
	tab.holds("quiet zones take one row", `[...document.querySelectorAll(".zone")].filter(zone => zone.offsetHeight < 50).length == 39`)

	tab.Eval(`key = document.querySelector(".limited code"), getSelection().selectAllChildren(key)`)
	repeat(caddy, 9, visit(viewer, "/39"))
	repeat(caddy, 20, visit(viewer, "/38"))
	tab.expect(".zone[open] :is(h2, .limited b)", `z38\|19 rejected\|z39\|8 rejected\|2 rejected`)
	tab.holds("the selection stays", `key.isConnected && getSelection().toString() == "198.51.100.1"`)

	tab.Eval(`row = document.querySelector("[data-id=z20] summary"), row.click(), row.focus(), row.scrollIntoView(), place = row.getBoundingClientRect().top`)
	repeat(caddy, 30, visit(viewer, "/37"))
	tab.expect(".zone[open] h2", `z37\|z38\|z39\|z20`)
	tab.expect("#attention li:first-child .command code", "caddy limits ban z37 192.0.2.1 1h")
	tab.holds("focus and place stay", `document.activeElement == row && Math.abs(row.getBoundingClientRect().top - place) < 2`)

	const warns = `(box => box.height > 0 && box.top >= 0 && box.bottom <= innerHeight)(document.getElementById("stale").getBoundingClientRect())`
	tab.holds("a fresh page does not warn", "!"+warns)
	caddy.Stop()
	tab.Eval(`getSelection().selectAllChildren(key), document.dispatchEvent(new Event("visibilitychange"))`)
	testrig.Eventually(t, "a stale page to warn where the reader is", func() bool { return tab.Eval(warns) == true })
	must(t, caddy.Start())
	tab.Eval("refresh()")
	tab.holds("the warning goes", "!"+warns)
}

func TestDashboardLooksUpAClient(t *testing.T) {
	t.Parallel()
	const secret = "sk_live_1"
	tab := newDashboardTab(t)
	caddy := startSite(t, block("servers", strictProxy)+"\n"+block("limits", block("map $http_x_api_key $account", "default guest\n"+secret+" acme")), `log
		log_skip /api
		limit_req /login zone=login rate=1r/d burst=1 nodelay ban=2h
		limit_window /api zone=month key=$account limit=2 window=month
		limit_window /api zone=keys key=$http_x_api_key limit=100 window=1h count=200,4xx
		limit_window /all zone=everyone key=all limit=1 window=1h
		limit_req_status 429
		location /admin {
			deny 198.51.100.0/24
			limit_conn slots 2 key=$binary_remote_addr queue=5 timeout=3s
		}
		`+openDashboard)
	caddy.Expect(visit(stranger, "/login"), 200, 200, 429)
	repeat(caddy, 30, visit(stranger, "/all"))
	caddy.Expect(visit(viewer, "/api", "X-Api-Key: "+secret), 200, 200, 429)
	caddy.Expect(visit(viewer, "/api", "X-Api-Key: other"), 200)
	tab.open(caddy, "")
	tab.expect(inZone("slots", ".rules"), `limit_conn 2 queue=5 timeout=3s refuses with 503 in \S+ /admin Caddyfile:\d+`)
	tab.expect(inZone("keys", ".rules code:first-child"), "limit_window /api count=200,4xx")
	tab.expect("#attention .command code", `caddy limits block 198.51.100.1 1h\|caddy limits show month acme`)

	tab.lookUp(stranger)
	tab.expect("#found h3", `deny denied\|login banned 198.51.100.1\|everyone refused under another key`)
	tab.expect(`#found [data-id="zone login"]`, `.*The ban ends in (2h|1h 5\dm), at .*limit_req /login burst=1 nodelay ban=2h refuses with 429 in \S+ Caddyfile:\d+ caddy limits unban login 198.51.100.1Copy`)
	tab.picture("lookup")
	must(t, caddy.Run("limits", "block", stranger, "1d").Err)
	tab.expect(`#found [data-id=block]`, `Every site blocked 198.51.100.1 By an operator. The block ends in .*`)
	tab.expect("#blocks code", stranger)

	tab.lookUp(secret)
	tab.expect("#found h3", `month at its limit acme\|keys within its limit sha256:\w+`)
	tab.expect(`#found [data-id="zone month"] > p:first-of-type`, `.*Used: 2 of 2\. It gets more room in .* In the last hour: 1 rejected\.`)
	if seen := tab.Eval("document.documentElement.outerHTML + location.href").(string) + strings.Join(tab.Requests(), " ") + caddy.Log(); strings.Contains(seen, secret) {
		t.Error("the secret is in the page, a URL or the log")
	}
	tab.lookUp("sk_unknown")
	tab.expect("#found .empty", "No zone has a record of this key.")
	if complaints := tab.Complaints(); len(complaints) > 0 {
		t.Errorf("the browser complains: %q", complaints)
	}
}

func TestDashboardOfTwoNodes(t *testing.T) {
	t.Parallel()
	tab, redis := newDashboardTab(t), testrig.StartRedis(t, testrig.Config{})
	start := func() *testrig.Caddy {
		return startSite(t, sharedStore(redis), "limit_window /api zone=month key=$http_x_api_key limit=10 window=month sync ban=1h\n"+openDashboard)
	}
	one, two := start(), start()
	call := func(key string) testrig.Request {
		return testrig.Request{Target: "/api", Header: []string{"X-Api-Key: " + key}}
	}
	repeat(one, 5, call("sk_a"))
	repeat(two, 4, call("sk_a"))
	repeat(two, 12, call("sk_b"))
	for node, tiles := range map[*testrig.Caddy]string{one: `5\|0\|0\|0\|0\|2\|1\|0`, two: `14\|0\|2\|0\|0\|2\|1\|0`} {
		tab.open(node, "")
		tab.expect(".tiles .value", tiles)
		tab.expect("#quotas b", `10 of 10\|9 of 10`)
		tab.lookUp("sk_b")
		tab.expect("#found .chip", "banned")
	}
	redis.Stop()
	tab.expect("#attention [data-id=store] b", `The store does not answer\.`)
	tab.expect("#quotas .more", `The list is not complete\.`)
	tab.expect("#found .chip", "not known")
}

func TestDashboardAtTheTurnOfAnHourADayAndAMonth(t *testing.T) {
	t.Parallel()
	if runtime.GOOS != "linux" || runtime.GOARCH != "amd64" {
		t.Skip("the test binary's clock cannot be set here")
	}
	tab := newDashboardTab(t)
	caddy := startSite(t, "", `
		limit_window /api zone=day limit=5 window=day
		limit_window /api zone=month limit=6 window=month
		`+openDashboard)
	// Setting the clock moves what was counted along with it, so a window has to turn by itself.
	goTo := func(day int, timeOfDay time.Duration, query string) {
		at := time.Date(time.Now().Year()+2, time.January, day, 0, 0, 0, 0, time.UTC).Add(timeOfDay)
		setWallClock(t, running{caddy: caddy}, time.Until(at))
		tab.open(caddy, query)
		tab.expect("time", at.Add(time.Minute).Format(`15:\d\d:\d\d UTC`))
	}
	const midnight = 24*time.Hour - 4*time.Second
	const quotas = "#quotas :is(small, b)"
	goTo(30, 21*time.Hour+10*time.Minute, "")
	caddy.Expect(testrig.Request{Target: "/api"}, 200, 200, 200, 200, 200, 429)
	tab.expect(tileOf("Rejected"), "1")
	tab.expect(quotas, `day\|5 of 5\|month\|5 of 6`)

	goTo(30, 22*time.Hour+5*time.Minute, "")
	tab.expect(tileOf("Rejected"), "1")
	tab.expect("#attention", "Nothing needs attention right now.")
	goTo(30, 23*time.Hour, "")
	tab.expect(tileOf("Rejected"), "0")

	goTo(30, midnight, "?period=day")
	tab.expect(tileOf("Rejected"), "1")
	tab.expect(quotas, `month\|5 of 6`)

	goTo(31, midnight, "?period=day")
	tab.expect(".tiles .value", `0(\|0){7}`)
}

func TestDashboardWarnsOfListsProxiesAndConnections(t *testing.T) {
	t.Parallel()
	var broken atomic.Bool
	lists := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if broken.Load() || r.URL.Path == "/never" {
			w.WriteHeader(http.StatusBadGateway)
		}
		fmt.Fprintln(w, "203.0.113.0/24")
	}))
	defer lists.Close()
	tab := newDashboardTab(t)
	caddy := startSite(t, block("servers", block("listener_wrappers", "limit_connections per_address=20")),
		fmt.Sprintf("deny url=%s/good refresh=1s\ndeny url=%[1]s/never?token=hidden\n", lists.URL)+openDashboard)
	caddy.Expect(visit(viewer, "/"), 200)
	tab.open(caddy, "")
	const never = `The list \S+/never is not up to date\. It has never been downloaded, so its line matches no client: .*status 502\.`
	tab.expect("#attention li", `A proxy hides its clients\. 127.0.0.1 forwards .*\|`+never)
	broken.Store(true)
	tab.expect(`#attention [data-id$="/good"]`, `.*The last refresh failed, so the list from .* ago is in force: .*status 502\.`)
	if got := caddy.Run("limits", "status").Stdout; !strings.Contains(got, "The last refresh failed") || !strings.Contains(got, "never been downloaded") || strings.Contains(got, "hidden") {
		t.Errorf("status says:\n%s", got)
	}
	broken.Store(false)
	tab.expect(`#attention [data-id$="/good"]`, "")

	testrig.NeedLoopbackRange(t)
	for range 23 {
		conn, err := caddy.Dial("127.0.0.9")
		must(t, err)
		t.Cleanup(func() { conn.Close() })
	}
	tab.expect(tileOf("Connections closed"), "3")
}
