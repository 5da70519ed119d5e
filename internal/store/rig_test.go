package store

import (
	"cmp"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/storeconfig"
	"github.com/caddylimits/caddy-limits/internal/table"
	"github.com/caddylimits/caddy-limits/internal/testrig"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

const (
	milli  = clock.Second / 1000
	second = clock.Second
	minute = 60 * second
	hour   = 60 * minute
)

// noon is where test clocks start: Saturday, 27 March 2027, the day before Europe's clocks change.
var noon = clock.Time(time.Date(2027, time.March, 27, 12, 0, 0, 0, time.UTC).UnixMicro())

// node is one Caddy's use of a store. Its zones are its own copies of the specs that it is shown.
type node struct {
	*Ledger
	logs    *observer.ObservedLogs
	zones   sync.Map // *spec to *zone.Zone
	opening sync.Mutex
	// states lets specs of one ID share what they remember, as after a reload.
	states sync.Map
	// inMemory nodes share nothing.
	inMemory bool
}

func settingsOf(t testing.TB, config storeconfig.Config) *storeconfig.Settings {
	t.Helper()
	config.Timeout = cmp.Or(config.Timeout, "10s") // a busy machine is no outage
	settings, err := config.Resolve(nil)
	if err != nil {
		t.Fatal(err)
	}
	return settings
}

// startNode starts a node without waiting for the store.
func startNode(t testing.TB, config storeconfig.Config, adjust ...func(*Link)) *node {
	t.Helper()
	settings := settingsOf(t, config)
	link := NewLink(settings)
	for _, change := range adjust {
		change(link)
	}
	core, logs := observer.New(zap.InfoLevel)
	n := &node{Ledger: NewLedger(link, settings), logs: logs}
	n.Start(zap.New(core))
	t.Cleanup(link.stop)
	return n
}

// connect starts a node and waits until the store answers it.
func connect(t testing.TB, config storeconfig.Config, adjust ...func(*Link)) *node {
	t.Helper()
	n := startNode(t, config, adjust...)
	n.awaitUp(t)
	return n
}

func (n *node) awaitUp(t testing.TB) {
	t.Helper()
	testrig.Eventually(t, "the store to answer", func() bool { return n.Stats().Up })
}

func at(servers ...*testrig.Redis) storeconfig.Config {
	var config storeconfig.Config
	for _, server := range servers {
		config.URLs = append(config.URLs, server.URL())
	}
	return config
}

func startRedis(t testing.TB) *testrig.Redis { return testrig.StartRedis(t, testrig.Config{}) }

// eachTopology runs a test against a single server and against a Cluster.
func eachTopology(t *testing.T, test func(*testing.T, storeconfig.Config)) {
	t.Run("single", func(t *testing.T) { test(t, at(startRedis(t))) })
	t.Run("cluster", func(t *testing.T) { test(t, at(testrig.StartRedisCluster(t)...)) })
}

// testClock is the time of both the nodes and the store.
type testClock struct{ clock.AtomicTime }

func newClock() *testClock {
	c := new(testClock)
	c.Store(noon)
	return c
}

// drive makes a link go by the clock, and its script too. Records then outlast the test.
func (c *testClock) drive(link *Link) {
	source := link.script.source
	for real, fake := range map[string]string{
		"clock[1] * 1e6 + clock[2]": "(select(2, unpack('<ddd', ARGV[1])) + select(3, unpack('<ddd', ARGV[1]))) / 2",
		"GRACE = 1e6":               "GRACE = 3600e6",
	} {
		if strings.Count(source, real) != 1 {
			panic("the script has no " + real)
		}
		source = strings.Replace(source, real, fake, 1)
	}
	link.script, link.now = newScript(source), c.Load
}

// rest waits until the store has heard all that the node has to tell.
func (n *node) rest() {
	n.link.catchUp(time.Now().Add(time.Minute))
}

// spec is a zone as every node declares it.
type spec struct {
	id            string
	kind          zone.Kind
	window        algo.Window
	local         bool
	every         clock.Duration
	size          int64
	rate          algo.Rate
	tiered, named bool
}

var specs atomic.Int64

func newSpec(kind zone.Kind, window algo.Window) *spec {
	return &spec{id: fmt.Sprint(kind, ":", specs.Add(1)), kind: kind, window: window, size: 64 << 20}
}

func bucket() *spec { return newSpec(zone.Req, algo.Window{}) }
func slots() *spec  { return newSpec(zone.Conn, algo.Window{}) }

func window(mode algo.Mode, length clock.Duration) *spec {
	return newSpec(zone.Window, algo.Window{Mode: mode, Length: length})
}

func quota(unit algo.Unit, place string) *spec {
	location, err := time.LoadLocation(place)
	if err != nil {
		panic(err)
	}
	length := [...]clock.Duration{algo.Day: 1, algo.Week: 7, algo.Month: 31}[unit] * 24 * hour
	return newSpec(zone.Window, algo.Window{Mode: algo.ModeFixed, Length: length, Calendar: &algo.Calendar{Unit: unit, Location: location}})
}

func (s *spec) with(change func(*spec)) *spec {
	changed := *s
	change(&changed)
	return &changed
}

func (s *spec) unshared() *spec        { return s.with(func(s *spec) { s.local = true }) }
func (s *spec) sized(size int64) *spec { return s.with(func(s *spec) { s.size = size }) }
func (s *spec) syncing(interval clock.Duration) *spec {
	return s.with(func(s *spec) { s.every = interval })
}

func (n *node) zone(s *spec) *zone.Zone {
	if known, ok := n.zones.Load(s); ok {
		return known.(*zone.Zone)
	}
	n.opening.Lock()
	defer n.opening.Unlock()
	if known, ok := n.zones.Load(s); ok {
		return known.(*zone.Zone)
	}
	state, _ := n.states.LoadOrStore(s.id, zone.NewState(s.kind, s.size))
	z := &zone.Zone{
		State: state.(*zone.State), Name: s.id, ID: s.id, Size: s.size, Window: s.window, NearPercent: 80,
		Shared: !s.local && !n.inMemory, SyncEvery: s.every, Rate: s.rate, Tiered: s.tiered, Named: s.named,
	}
	z.Open(n.link.now())
	n.zones.Store(s, z)
	return z
}

// inMemory returns a node that has no store.
func inMemory(t testing.TB, fake *testClock) *node {
	settings := settingsOf(t, storeconfig.Config{URLs: []string{"redis://127.0.0.1"}}) // never started
	link := NewLink(settings)
	link.now = fake.Load
	return &node{Ledger: NewLedger(link, settings), inMemory: true}
}

// line is a limit as it applies to one request.
type line struct {
	zone                    *spec
	key                     string
	rate                    algo.Rate
	limit, delayAbove       algo.Cost
	cost                    algo.Cost
	ban                     clock.Duration
	tentative, dryRun, free bool
}

func keyOf(text string) table.Key { return table.TextKey([]byte(cmp.Or(text, "client")), false) }

func perSecond(n int64) algo.Rate { return algo.PerPeriod(n, 1) }
func perHour(n int64) algo.Rate   { return algo.PerPeriod(n, 3600) }

func (l line) with(change func(*line)) line {
	change(&l)
	return l
}

func (l line) by(key string) line { return l.with(func(l *line) { l.key = key }) }

// request is the claims that one request has made, as the handler keeps them.
type request struct {
	node    *node
	claims  []zone.Claim
	latest  []zone.Claim
	outcome zone.Outcome
}

// ask makes a new request of the lines.
func (n *node) ask(lines ...line) *request { return (&request{node: n}).ask(lines...) }

// ask takes the request through one more block's lines.
func (r *request) ask(lines ...line) *request {
	from, now := len(r.claims), r.node.link.now()
	for _, l := range lines {
		c := zone.Claim{
			Zone: r.node.zone(l.zone), Key: keyOf(l.key), Rate: l.rate, Limit: l.limit, DelayAbove: cmp.Or(l.delayAbove, l.limit),
			Cost: cmp.Or(l.cost, 1), Ban: l.ban, Tentative: l.tentative, DryRun: l.dryRun, WantsReset: true,
		}
		if l.free {
			c.Cost = 0
		}
		c.Follow(r.claims[:from], r.claims[from:], now)
		r.claims = append(r.claims, c)
	}
	switch r.latest = r.claims[from:]; {
	case lines[0].zone.kind != zone.Conn:
		r.outcome = r.node.Decide(now, r.latest)
	case !r.latest[0].Covered:
		r.outcome = r.node.Acquire(now, &r.latest[0])
	}
	return r
}

func (r *request) admitted() bool { return r.outcome == zone.Admitted }

// wait is the request's delay or its Retry-After.
func (r *request) wait() (wait clock.Duration) {
	for i := range r.latest {
		if c := &r.latest[i]; c.Outcome == r.outcome {
			wait = max(wait, c.Wait)
		}
	}
	return wait
}

func (r *request) release() {
	for i := range r.claims {
		r.node.Release(r.node.link.now(), &r.claims[i])
	}
}

func (r *request) confirm() {
	for i := range r.claims {
		if r.claims[i].Tentative {
			r.node.Confirm(r.node.link.now(), &r.claims[i])
		}
	}
}

// admits returns how many of so many requests, made one after another, are admitted.
func (n *node) admits(requests int, lines ...line) (admitted int) {
	for range requests {
		if n.ask(lines...).admitted() {
			admitted++
		}
	}
	return admitted
}

// used returns what the store has for a line's key.
func (n *node) used(t testing.TB, l line) float64 {
	t.Helper()
	return n.usage(t, l).Used
}

func (n *node) usage(t testing.TB, l line) zone.Usage {
	t.Helper()
	usage, err := n.Inspect(n.link.now(), n.zone(l.zone), keyOf(l.key))
	must(t, err)
	return usage
}

func expect[V comparable](t testing.TB, what string, got, want V) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// apart returns a key that lies in another Cluster slot than the default one.
func apart(t testing.TB) string {
	one, other := keyOf(""), keyOf("other")
	if partitionOf(&one) == partitionOf(&other) {
		t.Fatal("choose another key")
	}
	return "other"
}
