package store

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/storeconfig"
	"github.com/caddylimits/caddy-limits/internal/table"
	"github.com/caddylimits/caddy-limits/internal/testrig"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

func connectThree(t *testing.T, config storeconfig.Config, adjust ...func(*Link)) []*node {
	return []*node{connect(t, config, adjust...), connect(t, config, adjust...), connect(t, config, adjust...)}
}

// decided asks until the answer is yes or no, as the handler does.
func (n *node) decided(lines ...line) *request {
	for {
		if r := n.ask(lines...); r.outcome != zone.Undecided {
			return r
		}
		time.Sleep(time.Millisecond)
	}
}

// crowd makes requests from 48 goroutines over the nodes, and returns how many were admitted.
func crowd(nodes []*node, requests int, lines func(i int) []line) int {
	var next, admitted atomic.Int64
	var all sync.WaitGroup
	for worker := range 48 {
		all.Go(func() {
			for i := int(next.Add(1)); i <= requests; i = int(next.Add(1)) {
				if r := nodes[worker%len(nodes)].decided(lines(i)...); r.admitted() {
					r.confirm()
					admitted.Add(1)
				}
			}
		})
	}
	all.Wait()
	return int(admitted.Load())
}

// aeon is a window that no test sees the end of.
const aeon = 100 * 365 * 24 * hour

func TestConcurrentNodesAdmitExactlyTheLimit(t *testing.T) {
	eachTopology(t, func(t *testing.T, config storeconfig.Config) {
		nodes := connectThree(t, config)
		for name, z := range map[string]*spec{
			"bucket": bucket(), "log": window(algo.ModeLog, hour), "slots": slots(),
			"counter": window(algo.ModeCounter, aeon), "fixed": window(algo.ModeFixed, aeon),
		} {
			expect(t, name, crowd(nodes, 1500, func(int) []line { return []line{{zone: z, rate: 1, limit: 500}} }), 500)
		}
	})
}

// The site's limit is just what its clients' limits add up to, so one request refused for a charge
// that was later given back would show.
func TestHalfMadeDecisionsRefuseNobody(t *testing.T) {
	eachTopology(t, func(t *testing.T, config storeconfig.Config) {
		nodes := connectThree(t, config)
		for _, perClient := range []*spec{bucket(), bucket().unshared()} {
			const clients = 150
			site := line{zone: window(algo.ModeLog, hour), key: "site", limit: clients}
			if perClient.local {
				nodes = nodes[:1]
			}
			admitted := crowd(nodes, clients*10, func(i int) []line {
				return []line{site, {zone: perClient, key: fmt.Sprint((i - 1) / 10), rate: 1, limit: 1}}
			})
			expect(t, "admitted", admitted, clients)
			for _, n := range nodes {
				n.rest()
			}
			expect(t, "the site's count", nodes[0].used(t, site), clients)
		}
	})
}

func TestNodesClocksDoNotMatter(t *testing.T) {
	config := at(startRedis(t))
	var nodes []*node
	for _, skew := range []clock.Duration{-40 * 24 * hour, 0, 400 * 24 * hour} {
		nodes = append(nodes, connect(t, config, func(l *Link) { l.now = func() clock.Time { return clock.Now().Add(skew) } }))
	}
	for _, z := range []*spec{bucket(), window(algo.ModeLog, hour), quota(algo.Month, "Asia/Kolkata")} {
		l := line{zone: z, rate: perHour(1), limit: 3}
		began := clock.Now()
		for _, n := range nodes {
			expect(t, "admitted", n.admits(1, l), 1)
		}
		free := began.Add(hour)
		if z.window.Calendar != nil {
			_, free = z.window.Calendar.Bounds(began)
		}
		for _, n := range nodes {
			if r := n.ask(l); r.admitted() || r.wait() < free.Sub(clock.Now())-second || r.wait() > free.Sub(began)+second {
				t.Errorf("%s: got outcome %d and wait %d, want a refusal for about %d", z.id, r.outcome, r.wait(), free.Sub(began))
			}
		}
	}
}

func TestAFloodDoesNotReachTheStore(t *testing.T) {
	fake := newClock()
	n := connect(t, at(startRedis(t)), fake.drive)
	wide := line{zone: window(algo.ModeLog, hour), limit: 1000}
	for name, tight := range map[string]line{
		"shared": {zone: bucket(), rate: 1, limit: 1}, "local": {zone: bucket().unshared(), rate: 1, limit: 1},
	} {
		expect(t, name, n.admits(2, tight, wide), 1)
		n.rest()
		before, began := n.Stats().Commands, time.Now()
		for i := range 3000 {
			fake.Add(milli)
			expect(t, name, n.admits(1, tight, wide.by(fmt.Sprint(i))), 0)
		}
		probes := uint64(time.Since(began)/time.Second) + 1
		if calls := n.Stats().Commands - before; calls < 3 || calls > 3+probes {
			t.Errorf("three seconds of a flood against a %s zone made %d calls, want 3", name, calls)
		}
	}
}

func TestAKilledNodesSlotsComeBackAndALiveOnesStay(t *testing.T) {
	t.Parallel()
	nodes := connectThree(t, at(startRedis(t)))
	killed, live, other := nodes[0], nodes[1], nodes[2]
	l := line{zone: slots(), limit: 3}
	long := live.ask(l)
	expect(t, "the doomed node's", killed.admits(3, l), 2)
	killed.link.stop()
	must(t, live.link.Destruct()) // a reload has dropped the store, and the request goes on

	testrig.Eventually(t, "the slots to come back", func() bool { return other.used(t, l) < 3 })
	time.Sleep(time.Second)
	expect(t, "slots left to others", other.admits(3, l), 2)
	long.release()
	expect(t, "slots in use", other.used(t, l), 2)
}

func TestALongLogIsBoundedAndNeverAdmitsMore(t *testing.T) {
	fake, redis := newClock(), startRedis(t)
	n := connect(t, at(redis), fake.drive)
	l := line{zone: window(algo.ModeLog, hour), limit: 6000}
	for range l.limit {
		fake.Add(milli)
		expect(t, "admitted", n.admits(1, l), 1)
	}
	expect(t, "the wait", n.ask(l).wait(), hour-5999*milli)
	id := recordID{l.zone.id, keyOf("")}
	fields := func() string { return redis.Command("HLEN", string(id.appendName(nil, "caddy-limits"))) }
	expect(t, "fields: two, and one for each 32 stamps", fields(), "130")

	fake.Store(noon.Add(hour).Add(4000 * milli))
	expect(t, "used", n.used(t, l), 2000)
	expect(t, "fields once most have expired", fields(), "5")
	fake.Add(2 * second)
	expect(t, "used", n.used(t, l), 0)
	expect(t, "fields at the end", fields(), "0")
}

func TestKeysExpireAndHoldNoSecret(t *testing.T) {
	redis := startRedis(t)
	config := at(redis)
	config.Prefix = "shop"
	n := connect(t, config)
	const secret = "hunter2"
	key := table.TextKey([]byte(secret), true)
	lives := map[string]clock.Duration{}
	for z, life := range map[*spec]clock.Duration{
		bucket(): hour, window(algo.ModeLog, 2*hour): 2 * hour, window(algo.ModeFixed, aeon): 10 * 365 * 24 * hour, slots(): 5 * second,
	} {
		claims := []zone.Claim{{Zone: n.zone(z), Key: key, Rate: perHour(1), Limit: 1, Cost: 1, Charge: 1}}
		expect(t, "the outcome", n.Decide(clock.Now(), claims), zone.Admitted)
		lives[z.id] = life
	}
	banned := bucket()
	must(t, n.Ban(clock.Now(), n.zone(banned), key, 3*hour))
	lives[banned.id] = 3 * hour

	bookkeeping := regexp.MustCompile(`^shop:v1:\{6u\}:(receipt|index/1|lifetime|changes):`)
	form := regexp.MustCompile(`^shop:v1:\{\w\w\}:(.+):[0-9a-f]{32}$`)
	for name := range strings.FieldsSeq(redis.Command("KEYS", "*")) {
		match := form.FindStringSubmatch(name)
		if bookkeeping.MatchString(name) {
			expect(t, name+" expires", redis.Command("PTTL", name) != "-1", true)
			continue
		}
		if text := name + redis.Command("HGETALL", name) + redis.Command("GET", name); match == nil || strings.Contains(text, secret) || strings.Contains(text, fmt.Sprintf("%x", secret)) {
			t.Fatalf("the store holds %q", text)
		}
		life := int64(lives[match[1]] / milli)
		if left, _ := strconv.ParseInt(redis.Command("PTTL", name), 10, 64); left == -1 || left < life-60_000 || left > life+1001 {
			t.Errorf("%s expires in %d ms, want about %d", name, left, life)
		}
		delete(lives, match[1])
	}
	expect(t, "zones without a key", len(lives), 0)
}

func TestALengthenedWindowKeepsItsKeysLonger(t *testing.T) {
	redis := startRedis(t)
	n := connect(t, at(redis))
	l := line{zone: window(algo.ModeLog, 2*minute), limit: 1}
	expect(t, "admitted", n.admits(1, l), 1)
	l.zone = l.zone.with(func(z *spec) { z.window.Length = hour })
	expect(t, "admitted after the change", n.admits(1, l), 0)
	id := recordID{l.zone.id, keyOf("")}
	if left, _ := strconv.Atoi(redis.Command("TTL", string(id.appendName(nil, "caddy-limits")))); left < 3000 {
		t.Errorf("the key expires in %d s, want about an hour", left)
	}
}

func TestAForeignValueUnderOneKeyHarmsNoOther(t *testing.T) {
	redis := startRedis(t)
	n := connect(t, at(redis))
	for _, z := range []*spec{bucket(), window(algo.ModeLog, hour)} {
		id := recordID{z.id, keyOf("")}
		expect(t, "LPUSH", redis.Command("LPUSH", string(id.appendName(nil, "caddy-limits")), "text"), "1")
		expect(t, "admitted", n.admits(3, line{zone: z, rate: 1, limit: 2}), 2)
	}
	expect(t, "errors", n.Stats().Errors, 0)
}

// Nodes of different releases must agree on these, or formatVersion must change.
func TestNamesAndSlotsAreStable(t *testing.T) {
	id := recordID{"req:site:01234567", keyOf("client")}
	expect(t, "the name", string(id.appendName(nil, "p")), "p:v1:{ed}:req:site:01234567:ff06636c69656e740000000000000000")

	redis := testrig.JoinRedisCluster(t, nil)
	var counts [partitions]int
	for i := range 32_000 {
		counts[partitionOf(&table.Key{10: 0xff, 11: 0xff, 12: 10, 14: byte(i >> 8), 15: byte(i)})]++
	}
	for i, tag := range tags {
		slot, _ := strconv.Atoi(redis.Command("CLUSTER", "KEYSLOT", "p:{"+tag+"}"))
		expect(t, tag+"'s share of the slots", slot*partitions/16384, i)
		if counts[i] < 850 || counts[i] > 1150 {
			t.Errorf("%s has %d of 32,000 neighbouring addresses, want about 1,000", tag, counts[i])
		}
	}
}

// A charge and the end of its hold may share a call with other requests, which must see one or the other.
func TestNothingSlipsBetweenAHoldAndItsCharge(t *testing.T) {
	eachTopology(t, func(t *testing.T, config storeconfig.Config) {
		nodes := connectThree(t, config)
		own := line{zone: bucket().unshared(), rate: 1, limit: 1e6}
		for round := range 20 {
			l := line{zone: window(algo.ModeLog, hour), key: fmt.Sprint(round), limit: 25}
			expect(t, "admitted beside a local zone", crowd(nodes, 100, func(int) []line { return []line{l, own} }), 25)
			l.zone, l.tentative = window(algo.ModeLog, hour), true
			expect(t, "failures admitted", crowd(nodes, 100, func(int) []line { return []line{l} }), 25)
		}
	})
}

func TestANodeKnowsWhatWasUsedWhateverOrderItsRequestsEndIn(t *testing.T) {
	redis := startRedis(t)
	n := connect(t, at(redis))
	var lines []line
	for range 20 {
		lines = append(lines, line{zone: bucket(), rate: 1, limit: 40}, line{zone: window(algo.ModeLog, hour), limit: 40})
	}
	for _, l := range lines {
		crowd([]*node{n}, 40, func(int) []line { return []line{l} })
	}
	redis.Kill()
	for _, l := range lines {
		expect(t, "admitted without the store in "+l.zone.id, n.admits(1, l), 0)
	}
}
