package store

import (
	"context"
	"fmt"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/rueidis"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/testrig"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// plainScript is about the least that a rate limit in Lua can do.
const plainScript = `
local clock = redis.call('TIME')
local now, step = clock[1] * 1e6 + clock[2], tonumber(ARGV[1])
local drained = math.max(now, tonumber(redis.call('GET', KEYS[1])) or 0) + step
if drained - now > step * ARGV[2] then
	return 0
end
redis.call('SET', KEYS[1], string.format('%d', drained), 'PX', string.format('%d', (drained - now) / 1000 + 1000))
return 1`

// admit takes one request of a numbered client through a zone that has room for it.
func admit(b *testing.B, n *node, z *zone.Zone, client int) {
	claims := [1]zone.Claim{{Zone: z, Key: keyOf(strconv.Itoa(client)), Rate: perSecond(10), Limit: 1e8, DelayAbove: 1e8, Cost: 1, Charge: 1}}
	if z.Kind == zone.Conn {
		n.Acquire(clock.Now(), &claims[0])
		n.Release(clock.Now(), &claims[0])
	} else {
		n.Decide(clock.Now(), claims[:])
	}
	if claims[0].Outcome != zone.Admitted {
		b.Error("a request was refused")
	}
}

// race has 64 goroutines make requests for a quarter of a second, and returns how many they made.
func race(request func(i int)) float64 {
	var count atomic.Int64
	var over atomic.Bool
	var all sync.WaitGroup
	time.AfterFunc(time.Second/4, func() { over.Store(true) })
	for range 64 {
		all.Go(func() {
			for !over.Load() {
				request(int(count.Add(1)))
			}
		})
	}
	all.Wait()
	return float64(count.Load())
}

// BenchmarkExact compares exact mode with one unpipelined call of plainScript for each request.
// The two take turns, so whatever disturbs one disturbs both.
func BenchmarkExact(b *testing.B) {
	for _, clients := range []int{1, 10_000} {
		b.Run(fmt.Sprint("clients=", clients), func(b *testing.B) {
			redis := startRedis(b)
			n := connect(b, at(redis))
			z := n.zone(bucket())
			plain, err := rueidis.NewClient(rueidis.ClientOption{
				InitAddress: []string{redis.Addr}, DisableCache: true, DisableAutoPipelining: true,
				ReadBufferEachConn: 4096, WriteBufferEachConn: 4096,
			})
			must(b, err)
			defer plain.Close()
			script := rueidis.NewLuaScript(plainScript)

			var ours, theirs, seconds, ourCPU, theirCPU float64
			for ; b.Loop(); seconds += 0.25 {
				before := storeCPU(redis)
				ours += race(func(i int) { admit(b, n, z, i%clients) })
				between := storeCPU(redis)
				theirs += race(func(i int) {
					if ok, err := script.Exec(context.Background(), plain, []string{strconv.Itoa(i % clients)}, []string{"100000", "100000000"}).AsBool(); !ok {
						b.Error("the plain script refused: ", err)
					}
				})
				ourCPU, theirCPU = ourCPU+between-before, theirCPU+storeCPU(redis)-between
			}
			expect(b, "decisions that the store did not make", n.Stats().Fallbacks, 0)
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(ours/seconds, "decisions/s")
			b.ReportMetric(theirs/seconds, "unpipelined/s")
			b.ReportMetric(1e6*ourCPU/ours, "store-µs/decision")
			b.ReportMetric(1e6*theirCPU/theirs, "store-µs/unpipelined")
			b.ReportMetric(ours/theirs, "ratio")
			b.ReportMetric(float64(n.Stats().Commands)/ours, "calls/decision")
		})
	}
}

// BenchmarkStoreLoad reports what 10,000 requests cost the store, at 10,000 a second from 10,000 clients.
// They come in groups that arrive together: a lone request has a call to itself.
func BenchmarkStoreLoad(b *testing.B) {
	const perSecond, clients = 10_000, 10_000
	for _, load := range []struct {
		name           string
		zone           *spec
		group, clients int
	}{
		{"req/alone", bucket(), 1, clients},
		{"req/in-tens", bucket(), 10, clients},
		{"log/alone", window(algo.ModeLog, minute), 1, clients},
		{"log/in-tens", window(algo.ModeLog, minute), 10, clients},
		{"fixed/in-tens", window(algo.ModeFixed, hour), 10, clients},
		{"conn/alone", slots(), 1, clients},
		{"conn/in-tens", slots(), 10, clients},
		{"100ms/10-clients", bucket().syncing(100 * milli), 10, 10},
		{"100ms/10000-clients", bucket().syncing(100 * milli), 10, clients},
	} {
		b.Run(load.name, func(b *testing.B) {
			redis := startRedis(b)
			n := connect(b, at(redis))
			z, before, began, requests := n.zone(load.zone), storeCosts(redis), time.Now(), 0
			for b.Loop() {
				for range perSecond / load.group {
					time.Sleep(time.Until(began.Add(time.Duration(requests) * time.Second / perSecond)))
					var all sync.WaitGroup
					for range load.group {
						client := requests % load.clients
						all.Go(func() { admit(b, n, z, client) })
						requests++
					}
					all.Wait()
				}
			}
			reconcile(n)
			b.ReportMetric(0, "ns/op")
			for unit, after := range storeCosts(redis) {
				b.ReportMetric((after-before[unit])/float64(b.N), unit)
			}
		})
	}
}

// BenchmarkStoreMemory reports what a key takes in the store, once it has made so many requests.
func BenchmarkStoreMemory(b *testing.B) {
	for _, test := range []struct {
		name           string
		zone           *spec
		keys, requests int
	}{
		{"req", bucket(), 5000, 1}, {"fixed", window(algo.ModeFixed, hour), 5000, 1}, {"log/1", window(algo.ModeLog, hour), 5000, 1},
		{"log/31", window(algo.ModeLog, hour), 500, 31}, {"log/100", window(algo.ModeLog, hour), 500, 100},
	} {
		b.Run(test.name, func(b *testing.B) {
			redis := startRedis(b)
			n := connect(b, at(redis))
			for b.Loop() {
				z := test.zone.with(func(z *spec) { z.id += fmt.Sprint("-", specs.Add(1)) })
				before := redis.Info("memory", "used_memory:")
				crowd([]*node{n}, test.keys*test.requests, func(i int) []line {
					return []line{{zone: z, key: strconv.Itoa(i % test.keys), rate: 1, limit: 1000}}
				})
				b.ReportMetric((redis.Info("memory", "used_memory:")-before)/float64(test.keys), "bytes/key")
			}
			b.ReportMetric(0, "ns/op")
		})
	}
}

func storeCPU(redis *testrig.Redis) float64 {
	return redis.Info("cpu", "used_cpu_sys:") + redis.Info("cpu", "used_cpu_user:")
}

func storeCosts(redis *testrig.Redis) map[string]float64 {
	return map[string]float64{
		"CPU-ms":   1000 * storeCPU(redis),
		"calls":    redis.Info("commandstats", "cmdstat_evalsha:calls="),
		"commands": redis.Info("stats", "total_commands_processed:"),
		"kB":       (redis.Info("stats", "total_net_input_bytes:") + redis.Info("stats", "total_net_output_bytes:")) / 1000,
	}
}

// BenchmarkWithoutTheStore times the decisions that need no call.
func BenchmarkWithoutTheStore(b *testing.B) {
	for _, test := range []struct {
		name    string
		zone    *spec
		limit   algo.Cost
		clients int64
	}{
		{"local", bucket().unshared(), 1e8, 10},
		{"sync=100ms", bucket().syncing(100 * milli), 1e8, 10},
		{"local/refused", bucket().unshared(), 1, 10},
		{"sync/refused", bucket(), 1, 10},
	} {
		b.Run(test.name, func(b *testing.B) {
			n := connect(b, at(startRedis(b)))
			claim := zone.Claim{Zone: n.zone(test.zone), Rate: perHour(1), Limit: test.limit, DelayAbove: test.limit, Cost: 1, Charge: 1}
			claims := make([]zone.Claim, 1)
			b.ReportAllocs()
			for i := int64(0); b.Loop(); i++ {
				claims[0], claim.Key[15] = claim, byte(i%test.clients)
				n.Decide(clock.Now(), claims)
			}
		})
	}
}
