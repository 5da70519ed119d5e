package store

import (
	"context"
	"encoding/json"
	"fmt"
	"math"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/redis/rueidis"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/storeconfig"
	"github.com/caddylimits/caddy-limits/internal/table"
	"github.com/caddylimits/caddy-limits/internal/testrig"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// reload replaces one declaration of a zone with another, and returns the new one.
func (n *node) reload(from *spec, change func(*spec)) *spec {
	to := from.with(change)
	n.zone(to)
	n.zone(from).Close(n.link.now())
	<-n.link.unshareZones()
	return to
}

func withSync(s *spec)    { s.local = false }
func withoutSync(s *spec) { s.local = true }

func TestCountsFollowAZoneIntoTheStoreAndOutAgain(t *testing.T) {
	t.Parallel()
	eachTopology(t, func(t *testing.T, config storeconfig.Config) {
		nodes := connectThree(t, config)
		for _, z := range []*spec{bucket(), window(algo.ModeLog, hour), window(algo.ModeFixed, aeon), window(algo.ModeFixed, aeon).syncing(interval)} {
			z.rate = 1
			l := line{rate: 1, limit: 100}
			on := func(s *spec) line { return l.with(func(l *line) { l.zone = s }) }
			views := []*spec{z.unshared(), z.unshared(), z.unshared()}
			reloadAll := func(change func(*spec)) {
				for i, n := range nodes {
					views[i] = n.reload(views[i], change)
					if z := n.zone(views[i]); z.Shared {
						n.link.share(z)
					}
					reconcile(n)
				}
			}
			for i, n := range nodes {
				n.admits(10*(i+1), on(views[i]))
			}
			must(t, nodes[1].Ban(clock.Now(), nodes[1].zone(views[1]), keyOf("banned"), hour))

			failed := nodes[0].zone(z.with(withSync))
			expect(t, "shared while the old config runs", nodes[0].link.share(failed), false)
			failed.Close(clock.Now())

			for range 2 {
				reloadAll(withSync)
				expect(t, z.id+" with sync", math.Ceil(nodes[0].used(t, on(views[0]))), 60)
			}
			expect(t, "the ban is shared", nodes[2].usage(t, on(views[2]).by("banned")).BanLeft > 0, true)
			nodes[0].admits(4, on(views[0]).by("elsewhere"))

			reloadAll(withoutSync)
			for i, n := range nodes {
				expect(t, z.id+" without sync", math.Ceil(n.used(t, on(views[i]))), 60)
				expect(t, "a key that only one node saw", math.Ceil(n.used(t, on(views[i]).by("elsewhere"))), 4)
				expect(t, "admitted of the banned key", n.admits(1, on(views[i]).by("banned")), 0)
				n.admits(i+1, on(views[i]))
			}
			for i, n := range nodes {
				views[i] = n.reload(views[i], withSync)
				n.used(t, on(views[i]))
			}
			expect(t, z.id+" with sync again", math.Ceil(nodes[0].used(t, on(views[0]))), 66)
		}
	})
}

func TestCarriedRequestsExpireOnTime(t *testing.T) {
	fake := newClock()
	nodes := connectThree(t, at(startRedis(t)), fake.drive)
	l := line{zone: window(algo.ModeLog, hour).unshared(), limit: 1000}
	for i := range 150 {
		nodes[i%3].admits(1, l)
		fake.Add(second)
	}
	for _, n := range nodes {
		shared := l.with(func(l *line) { l.zone = n.reload(l.zone, withSync) })
		n.used(t, shared)
	}
	l.zone = l.zone.with(withSync)
	for _, left := range []float64{149, 100, 33, 0} {
		fake.Store(noon.Add(hour + (149-clock.Duration(left))*second))
		expect(t, "used", nodes[0].used(t, l), left)
	}
}

func TestARestartedNodeAddsNothingThatTheStoreHas(t *testing.T) {
	redis := startRedis(t)
	n, l := connect(t, at(redis)), line{zone: window(algo.ModeFixed, aeon), limit: 100}
	n.admits(30, l)
	restart := func() *node {
		next := connect(t, at(redis))
		next.states.Store(l.zone.id, n.zone(l.zone).State) // as if from the saved file
		n.zone(l.zone).Close(clock.Now())
		n.link.stop()
		return next
	}
	n = restart()
	expect(t, "used", n.used(t, l), 30)
	n = restart()
	setConfig(t, redis, "FLUSHALL")
	expect(t, "used, if the store was emptied meanwhile", n.used(t, l), 30)

	admin := connect(t, at(redis))
	n = restart()
	must(t, admin.Reset(clock.Now(), admin.zone(l.zone), keyOf("")))
	expect(t, "used, if the key was reset meanwhile", n.used(t, l), 0)
}

func TestAFloodStaysWithinItsZonesSize(t *testing.T) {
	t.Parallel()
	for name, start := range map[string]func(testrig.T) *testrig.Redis{
		"single":  func(t testrig.T) *testrig.Redis { return testrig.StartRedis(t, testrig.Config{}) },
		"sharded": testrig.StartShardedRedis,
	} {
		t.Run(name, func(t *testing.T) {
			redis := start(t)
			nodes := connectThree(t, at(redis))
			for _, z := range []*spec{bucket(), window(algo.ModeLog, hour), window(algo.ModeFixed, aeon)} {
				const size, customers = 1 << 20, 60
				l := line{zone: z.sized(size), rate: 1, limit: 5000}
				crowd(nodes, 2*customers, func(i int) []line { return []line{l.by(fmt.Sprint("paid ", i%customers))} })
				must(t, nodes[0].Ban(clock.Now(), nodes[0].zone(l.zone), keyOf("banned"), hour))
				unknown := l.with(func(l *line) { l.limit = 1 })
				nodes[0].admits(2, unknown.by("abuser"))
				crowd(nodes, 5000, func(i int) []line { return []line{unknown.by(fmt.Sprint("once ", i))} })
				expect(t, "a refused key's count, among equals", math.Ceil(nodes[0].used(t, l.by("abuser"))), 1)
				crowd(nodes, 6000, func(i int) []line { return []line{unknown.by(strconv.Itoa(i / 2))} })
				if bytes := storedBytes(t, redis, z); bytes > size || bytes < size/3 {
					t.Errorf("%s takes %d bytes of %d", z.id, bytes, size)
				}
				for i := range customers {
					expect(t, "a customer's count", math.Ceil(nodes[0].used(t, l.by(fmt.Sprint("paid ", i)))), 2)
				}
				expect(t, "admitted of a banned key", nodes[1].admits(1, l.by("banned")), 0)
			}
			nodes[0].awaitSaid(t, "full in the store")
			for _, n := range nodes {
				expect(t, "errors", n.Stats().Errors, 0)
			}
		})
	}
}

func TestAZoneThatIsLargerThanTheStoreEndsNoSharing(t *testing.T) {
	t.Parallel()
	redis := startRedis(t)
	nodes := connectThree(t, at(redis))
	setConfig(t, redis, "CONFIG", "SET", "maxmemory", fmt.Sprint(int(redis.Info("memory", "used_memory:"))+3<<20))
	customer, login := line{zone: window(algo.ModeFixed, aeon), limit: 100}, line{zone: window(algo.ModeLog, hour), limit: 5}
	nodes[0].admits(20, customer)
	crowd(nodes, 15_000, func(i int) []line { return []line{customer.by(strconv.Itoa(i))} })
	for i := range 20 {
		expect(t, "logins admitted", crowd(nodes, 48, func(int) []line { return []line{login.by(strconv.Itoa(i))} }), 5)
	}
	expect(t, "the customer's count", nodes[1].used(t, customer), 20)
	for _, n := range nodes {
		expect(t, "decisions made without the store", n.Stats().Fallbacks, 0)
	}
	testrig.Eventually(t, "the loss to be logged", func() bool {
		return slices.ContainsFunc(nodes, func(n *node) bool { return n.said("counts were lost") > 0 })
	})
}

// storedBytes adds up a zone's records and indexes, and what Redis spends on each one's expiry.
func storedBytes(t *testing.T, redis *testrig.Redis, z *spec) (bytes int) {
	n := connect(t, at(redis))
	must(t, n.link.do(t.Context(), func(ctx context.Context, client rueidis.Client) error {
		var commands rueidis.Commands
		for name := range strings.FieldsSeq(redis.Command("KEYS", "*:"+z.id+"*")) {
			commands = append(commands, client.B().MemoryUsage().Key(name).Samples(0).Build())
		}
		for _, result := range client.DoMulti(ctx, commands...) {
			size, _ := result.AsInt64()
			bytes += int(size) + 40
		}
		return nil
	}))
	return bytes
}

func TestLongLogsAreCoarsenedBeforeAnyIsDropped(t *testing.T) {
	t.Parallel()
	fake, redis := newClock(), startRedis(t)
	n := connect(t, at(redis), fake.drive)
	const size, keys, requests = 1 << 20, 100, 1000
	l := line{zone: window(algo.ModeLog, hour).unshared(), limit: requests}
	for range requests {
		fake.Add(second)
		for key := range keys {
			n.ask(l.by(strconv.Itoa(key)))
		}
	}
	l.zone = n.reload(l.zone, withSync)
	n.zone(l.zone).Size = size // in the store only
	for key := range keys {
		expect(t, "used", n.used(t, l.by(strconv.Itoa(key))), requests)
	}
	if bytes := storedBytes(t, redis, l.zone); bytes > size {
		t.Errorf("the zone takes %d bytes of %d", bytes, size)
	}
}

func TestAUserWithoutTheIndexsRightsStillShares(t *testing.T) {
	redis := startRedis(t)
	setConfig(t, redis, "ACL", "SETUSER", "default", "-@sortedset")
	nodes, l := connectThree(t, at(redis)), line{zone: window(algo.ModeLog, hour), limit: 40}
	nodes[0].admits(1, l.by("first"))
	expect(t, "admitted", crowd(nodes, 100, func(int) []line { return []line{l} }), 40)
	nodes[0].awaitSaid(t, indexRights)
	expect(t, "errors", nodes[0].Stats().Errors, 0)
}

func TestAShortenedWindowShortensIdleKeysLives(t *testing.T) {
	t.Parallel()
	redis := startRedis(t)
	n, l := connect(t, at(redis)), line{zone: window(algo.ModeLog, 24*hour), limit: 1}
	n.admits(1, l)
	testrig.Eventually(t, "the lifetime to be stored", func() bool { return redis.Command("KEYS", "*:lifetime:*") != "" })
	n.reload(l.zone, func(z *spec) { z.window.Length = 10 * minute })
	id := recordID{l.zone.id, keyOf("")}
	testrig.Eventually(t, "the key's new expiry", func() bool {
		left, _ := strconv.Atoi(redis.Command("TTL", string(id.appendName(nil, "caddy-limits"))))
		return left > 0 && left <= 601
	})
}

func TestAShardedStoreBehindOneAddress(t *testing.T) {
	t.Parallel()
	nodes := connectThree(t, at(testrig.StartShardedRedis(t)))
	site, perClient := line{zone: window(algo.ModeLog, hour), key: "site", limit: 1000}, bucket()
	admitted := crowd(nodes, 600, func(i int) []line {
		return []line{site, {zone: perClient, key: fmt.Sprint(i % 100), rate: 1, limit: 2}}
	})
	expect(t, "admitted", admitted, 200)
	for _, n := range nodes {
		expect(t, "errors", n.Stats().Errors, 0)
	}
}

// The file has every key that a Caddy built from commit 8a6a0bf left in Redis, and the time.
func TestKeysOfTheFirstReleaseOpenWhole(t *testing.T) {
	var stored struct {
		Time clock.Time
		Keys map[string]struct {
			Milliseconds int64
			Text         []byte
			Fields       map[string][]byte
		}
	}
	text, err := os.ReadFile("testdata/first-release.json")
	must(t, err)
	must(t, json.Unmarshal(text, &stored))
	fake, redis := newClock(), startRedis(t)
	fake.Store(stored.Time)
	n := connect(t, at(redis), fake.drive)
	ids := map[string]string{}
	must(t, n.link.do(t.Context(), func(ctx context.Context, c rueidis.Client) error {
		for name, value := range stored.Keys {
			parts := strings.Split(name, ":")
			ids[parts[4]] = strings.Join(parts[3:6], ":")
			if value.Text != nil {
				must(t, c.Do(ctx, c.B().Set().Key(name).Value(string(value.Text)).Build()).Error())
			}
			for field, text := range value.Fields {
				must(t, c.Do(ctx, c.B().Hset().Key(name).FieldValue().FieldValue(field, string(text)).Build()).Error())
			}
			must(t, c.Do(ctx, c.B().Pexpire().Key(name).Milliseconds(value.Milliseconds).Build()).Error())
		}
		return nil
	}))

	client, customer := table.AddressKey(netip.MustParseAddr("127.0.0.1")), table.TextKey([]byte("sk_live_1"), true)
	month := quota(algo.Month, "UTC")
	for name, want := range map[string]struct {
		zone *spec
		key  table.Key
		used algo.Cost
	}{
		"req": {bucket(), client, 7}, "log": {window(algo.ModeLog, hour), client, 70},
		"counter": {window(algo.ModeCounter, 24*hour), client, 9}, "month": {month, customer, 42},
		"loose": {quota(algo.Day, "UTC"), client, 11},
	} {
		want.zone.id = ids[name]
		var admitted algo.Cost
		for range 100 {
			claims := []zone.Claim{{Zone: n.zone(want.zone), Key: want.key, Rate: perHour(1), Limit: 100, DelayAbove: 100, Cost: 1, Charge: 1}}
			if n.Decide(fake.Load(), claims) == zone.Admitted {
				admitted++
			}
		}
		expect(t, "admitted in "+name, admitted, 100-want.used)
	}
	login := window(algo.ModeLog, minute).with(func(z *spec) { z.id = ids["login"] })
	usage, err := n.Inspect(fake.Load(), n.zone(login), client)
	must(t, err)
	expect(t, "the count and the ban", fmt.Sprint(usage.Used, usage.BanLeft/minute), "2 119")

	fake.Add(31 * 24 * hour)
	n.awaitUp(t)
	usage, err = n.Inspect(fake.Load(), n.zone(month), customer)
	must(t, err)
	expect(t, "the month's count, a month later", usage.Previous, 100)
}
