package store

import (
	"flag"
	"fmt"
	"math"
	"math/rand/v2"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/storeconfig"
	"github.com/caddylimits/caddy-limits/internal/testrig"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

var faultRuns = flag.Int("fault-runs", 2, "how many random histories TestRandomFaults tries with restarts, and how many without")

// behindProxy connects a node through a proxy of its own.
func behindProxy(t *testing.T, redis *testrig.Redis, timeout string, adjust ...func(*Link)) (*node, *testrig.RedisProxy) {
	proxy := testrig.StartRedisProxy(t, redis)
	return connect(t, storeconfig.Config{URLs: []string{proxy.URL}, Timeout: timeout}, adjust...), proxy
}

// cut takes a node off its store until heal is called, which returns once the node has caught up.
func (n *node) cut(t *testing.T, proxy *testrig.RedisProxy) (heal func()) {
	proxy.Set(testrig.Fault{LoseCommands: true})
	n.link.probeAll()
	testrig.Eventually(t, "the store to be missed", func() bool { return !n.Stats().Up })
	return func() {
		proxy.Set(testrig.Fault{})
		n.awaitUp(t)
		reconcile(n)
	}
}

// faultyKey is a key that all nodes ask for, and what each has admitted of it.
type faultyKey struct {
	lines    []line
	admitted [3]atomic.Int64
	banned   atomic.Bool
}

// TestRandomFaults has three nodes ask without pause while their connections are delayed, frozen
// and cut before or after a call has run, and the store restarts, empty or from a snapshot.
func TestRandomFaults(t *testing.T) {
	for run := range 2 * *faultRuns {
		seed, restarts := uint64(run), run%2 == 1
		t.Run(fmt.Sprintf("seed=%d,restarts=%t", seed, restarts), func(t *testing.T) {
			t.Parallel()
			playFaults(t, seed, restarts)
		})
	}
}

func playFaults(t *testing.T, seed uint64, restarts bool) {
	random := rand.New(rand.NewPCG(seed, 0))
	redis := startRedis(t)
	var nodes [3]*node
	var proxies [3]*testrig.RedisProxy
	for i := range nodes {
		nodes[i], proxies[i] = behindProxy(t, redis, "30ms")
	}
	var keys []*faultyKey
	beside := line{zone: bucket().unshared(), rate: 1, limit: 1e8}
	for _, z := range []*spec{
		bucket(), window(algo.ModeLog, hour), window(algo.ModeFixed, aeon),
		bucket().syncing(20 * milli), window(algo.ModeFixed, aeon).syncing(20 * milli),
	} {
		for i, limit := range []algo.Cost{10, 40, 100, 1e6} {
			l := line{zone: z, key: fmt.Sprint(i), rate: 1, limit: limit}
			keys = append(keys, &faultyKey{lines: []line{l}},
				&faultyKey{lines: []line{l.by(l.key + " beside"), beside}},
				&faultyKey{lines: []line{l.with(func(l *line) { l.key, l.ban = l.key+" bans", hour })}})
		}
	}

	const clientsPerNode = 4
	var over atomic.Bool
	var clients sync.WaitGroup
	for client := range clientsPerNode * len(nodes) {
		clients.Go(func() {
			choices := rand.New(rand.NewPCG(seed, uint64(1+client)))
			for i := client % len(nodes); !over.Load(); time.Sleep(time.Millisecond) {
				k := keys[choices.IntN(len(keys))]
				r := nodes[i].ask(k.lines...)
				if r.admitted() {
					k.admitted[i].Add(1)
				} else if r.latest[0].Onset&zone.Banned != 0 {
					k.banned.Store(true)
				}
			}
		})
	}
	faults := []testrig.Fault{
		{}, {}, {}, {Delay: 10 * time.Millisecond}, {Delay: 25 * time.Millisecond}, {Delay: 60 * time.Millisecond},
		{Freeze: true}, {LoseCommands: true}, {LoseAnswers: true}, {LoseAnswers: true},
	}
	for range 40 {
		proxies[random.IntN(len(proxies))].Set(faults[random.IntN(len(faults))])
		switch event := random.IntN(16); {
		case restarts && event == 0:
			redis.Command("SAVE")
		case restarts && event == 1:
			redis.Command("FLUSHALL")
		case restarts && event == 2:
			redis.Kill()
			redis.Start()
		}
		time.Sleep(time.Duration(random.IntN(120)) * time.Millisecond)
	}
	over.Store(true)
	clients.Wait()
	for i, n := range nodes {
		proxies[i].Set(testrig.Fault{})
		n.link.timeLimit.Store(int64(10 * time.Second))
	}
	for _, n := range nodes {
		testrig.Eventually(t, "the node to catch up", func() bool {
			n.link.probeAll()
			reconcile(n, n)
			return n.Stats().Up
		})
		reconcile(n, n)
	}

	witness := connect(t, at(redis))
	// Charges that the store made and then lost, with no answer in between, may count twice.
	var unanswered int64
	for _, n := range nodes {
		for _, entry := range n.logs.FilterMessageSnippet(saidLost).All() {
			unanswered += entry.ContextMap()["unanswered_requests"].(int64)
		}
	}
	for _, k := range keys {
		l := k.lines[0]
		var sum, most int64
		for i := range k.admitted {
			sum, most = sum+k.admitted[i].Load(), max(most, k.admitted[i].Load())
		}
		usage := witness.usage(t, l)
		used, what := int64(math.Round(usage.Used)), fmt.Sprintf("%q in %s every %d", l.key, l.zone.id, l.zone.every)
		if most > int64(l.limit) {
			t.Errorf("%s: one node admitted %d of %d", what, most, l.limit)
		}
		if k.banned.Load() && usage.BanLeft == 0 {
			t.Errorf("%s: the store lacks a node's ban", what)
		}
		// A store that loses data again before every node has restored it can only take the highest
		// count. And a loss can keep a late decision from being undone, which a client has one of at a time.
		unanswered -= max(0, used-sum-clientsPerNode)
		if (!restarts && used != sum) || used < most || unanswered < 0 {
			t.Errorf("%s: the nodes admitted %d, one of them %d, and the store has %d", what, sum, most, used)
		}
	}
}

func TestASlowStoreLiftsNoLimit(t *testing.T) {
	t.Parallel()
	redis := startRedis(t)
	n, proxy := behindProxy(t, redis, "50ms")
	proxy.Set(testrig.Fault{Delay: 30 * time.Millisecond})
	l, admitted := line{zone: window(algo.ModeFixed, aeon), limit: 100}, 0
	for n.Stats().Errors < 3 || admitted < 100 {
		admitted += crowd([]*node{n}, 48, func(int) []line { return []line{l} })
		time.Sleep(20 * time.Millisecond)
		n.link.pipelines[0].fail(errDown)
	}
	expect(t, "admitted", admitted, 100)
	witness := connect(t, at(redis))
	testrig.Eventually(t, "the store to have the count", func() bool { return witness.used(t, l) == 100 })
}

func TestNodesKeepSharingThroughAStoreThatIsTooSlow(t *testing.T) {
	t.Parallel()
	redis := startRedis(t)
	n, proxy := behindProxy(t, redis, "20ms")
	other, l := connect(t, at(redis)), line{zone: window(algo.ModeLog, hour), limit: 10}
	n.link.share(n.zone(l.zone))
	proxy.Set(testrig.Fault{Delay: 60 * time.Millisecond})
	expect(t, "admitted by the other node", other.admits(6, l), 6)
	expect(t, "admitted without waiting", n.admits(1, l), 1)
	testrig.Eventually(t, "each to hear of the other", func() bool {
		return other.used(t, l) == 7 && n.zone(l.zone).KeyState(n.link.now(), keyOf("")).Level == 7*algo.Request
	})
	admitted := 0
	testrig.Eventually(t, "the rest to be admitted", func() bool {
		admitted += n.admits(10, l)
		return admitted >= 3
	})
	expect(t, "admitted of the rest", admitted, 3)
}

func TestALostAnswerIsChargedOnce(t *testing.T) {
	t.Parallel()
	redis := startRedis(t)
	n, proxy := behindProxy(t, redis, "10s")
	exact, loose := line{zone: window(algo.ModeLog, hour), limit: 9}, line{zone: window(algo.ModeLog, hour).syncing(interval), limit: 9}
	expect(t, "admitted before", n.admits(2, exact)+n.admits(2, loose), 4)
	for i, lose := range []func(){func() { n.admits(1, exact) }, func() { reconcile(n) }} {
		n.admits(1, loose)
		proxy.Set(testrig.Fault{LoseAnswers: true})
		lose()
		proxy.Set(testrig.Fault{})
		n.awaitUp(t)
		reconcile(n)
		expect(t, "the counts", fmt.Sprint(n.used(t, exact), n.used(t, loose)), fmt.Sprint(3, 3+i))
	}
}

func TestARefundOfALostChargeTakesNothingFromOthers(t *testing.T) {
	redis := startRedis(t)
	n, proxy := behindProxy(t, redis, "10s")
	l := line{zone: window(algo.ModeLog, hour), limit: 3}
	r := n.ask(l)
	heal := n.cut(t, proxy)
	setConfig(t, redis, "FLUSHALL")
	expect(t, "admitted by another node", connect(t, at(redis)).admits(3, l), 3)
	r.release()
	heal()
	expect(t, "used", n.used(t, l), 3)
	expect(t, "losses logged", n.said(saidLost), 1)
}

func TestAnEmptiedStoreGetsBackWhatTheNodesKnow(t *testing.T) {
	t.Parallel()
	redis := startRedis(t)
	early, earlyProxy := behindProxy(t, redis, "10s")
	late, lateProxy := behindProxy(t, redis, "10s")
	var lines []line
	for _, z := range []*spec{bucket(), window(algo.ModeLog, hour), window(algo.ModeFixed, aeon)} {
		l := line{zone: z, rate: 1, limit: 100}
		lines = append(lines, l)
		expect(t, "admitted before", early.admits(10, l)+late.admits(40, l)+late.admits(3, l.by("idle")), 53)
	}
	banned, pardoned := lines[0].by("banned"), lines[2].by("pardoned")
	must(t, late.Ban(late.link.now(), late.zone(banned.zone), keyOf(banned.key), hour))
	late.admits(100, pardoned)
	must(t, early.Reset(early.link.now(), early.zone(pardoned.zone), keyOf(pardoned.key)))
	testrig.Eventually(t, "the reset to reach the other node", func() bool {
		return late.zone(pardoned.zone).KeyState(late.link.now(), keyOf(pardoned.key)).Level == 0
	})

	healEarly, healLate := early.cut(t, earlyProxy), late.cut(t, lateProxy)
	redis.Kill()
	redis.Start()
	for _, l := range lines {
		expect(t, "admitted in the outage", early.admits(5, l)+late.admits(7, l), 12)
	}
	healEarly()
	for _, l := range lines {
		expect(t, "admitted before the last node is back", early.admits(20, l), 20)
	}
	healLate()
	for _, l := range lines {
		expect(t, "used in "+l.zone.id, math.Ceil(early.used(t, l)), 82)
		expect(t, "used by an idle key", math.Ceil(early.used(t, l.by("idle"))), 3)
	}
	expect(t, "admitted of a banned key", early.admits(1, banned), 0)
	expect(t, "used by a key that was reset", early.used(t, pardoned), 0)
}

func TestBansAndResetsOfAnOutageReachTheStore(t *testing.T) {
	t.Parallel()
	redis := startRedis(t)
	n, proxy := behindProxy(t, redis, "10s")
	other, l := connect(t, at(redis)), line{zone: window(algo.ModeLog, hour), limit: 2, ban: 2 * hour}
	z := n.zone(l.zone)
	expect(t, "admitted before", n.admits(3, l.by("pardoned")), 2)

	heal := n.cut(t, proxy)
	expect(t, "admitted in the outage", n.admits(3, l), 2)
	for _, err := range []error{n.Ban(n.link.now(), z, keyOf("banned"), hour), n.Reset(n.link.now(), z, keyOf("pardoned"))} {
		if err == nil || !strings.Contains(err.Error(), "will follow") {
			t.Errorf("without the store, the operator was told %v", err)
		}
	}
	expect(t, "admitted after the reset", n.admits(1, l.by("pardoned")), 1)
	heal()
	expect(t, "the line's ban is the store's", other.usage(t, l).BanLeft > hour, true)
	expect(t, "admitted of the banned key", other.admits(1, l.by("banned")), 0)
	expect(t, "admitted of the pardoned key", other.admits(2, l.by("pardoned")), 1)
}

func TestAnOutageLosesNoCountHoweverManyKeysCome(t *testing.T) {
	t.Parallel()
	redis := startRedis(t)
	n, proxy := behindProxy(t, redis, "10s")
	flood, customer := line{zone: bucket(), rate: perSecond(1e6), limit: 1}, line{zone: window(algo.ModeFixed, aeon), limit: 100}
	n.admits(1, flood, customer)
	heal := n.cut(t, proxy)
	for i := 0; n.link.tallies.stripe(new(keyOf(""))).count < mostTallies/stripes; i++ {
		if key := keyOf(fmt.Sprint(i)); stripeOf(&key) == stripeOf(new(keyOf(""))) {
			n.ask(flood.by(fmt.Sprint(i)))
		}
	}
	expect(t, "admitted", n.admits(30, customer), 30)
	heal()
	expect(t, "used", n.used(t, customer), 31)
}

func TestOnErrorAllowStillCountsQuotas(t *testing.T) {
	t.Parallel()
	n, proxy := behindProxy(t, startRedis(t), "10s")
	n.onError = storeconfig.AllowAll
	l := line{zone: window(algo.ModeFixed, aeon), limit: 3}
	n.admits(1, l)
	heal := n.cut(t, proxy)
	expect(t, "admitted", n.admits(5, l), 5)
	l.tentative = true
	n.ask(l).confirm()
	n.ask(l).release()
	heal()
	expect(t, "used", n.used(t, l), 7)
}

// Each of the busy goroutines keeps a core for 10 ms at a time, so a request waits far longer
// than the timeout for an answer that came at once.
func TestOurOwnStallsAreNotBlamedOnTheStore(t *testing.T) {
	config := at(startRedis(t))
	config.Timeout = "300ms"
	n, l := connect(t, config), line{zone: window(algo.ModeLog, hour), limit: 20}
	var over atomic.Bool
	defer over.Store(true)
	for range 15 * runtime.GOMAXPROCS(0) {
		go func() {
			for !over.Load() {
			}
		}()
	}
	expect(t, "admitted", crowd([]*node{n}, 96, func(int) []line { return []line{l} }), 20)
	expect(t, "decisions made without the store", n.Stats().Fallbacks, 0)
}
