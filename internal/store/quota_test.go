package store

import (
	"fmt"
	"math"
	"strings"
	"testing"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/storeconfig"
	"github.com/caddylimits/caddy-limits/internal/table"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

func (r *request) adjust(charge algo.Cost) {
	for i := range r.claims {
		if c := &r.claims[i]; !c.Tentative && c.Zone.Kind != zone.Conn {
			r.node.Adjust(r.node.link.now(), c, charge)
		}
	}
}

func TestSettledCostsReachEveryNode(t *testing.T) {
	fake := newClock()
	nodes := connectThree(t, at(startRedis(t)), fake.drive)
	for _, z := range []*spec{bucket(), window(algo.ModeLog, hour), quota(algo.Month, "UTC")} {
		for _, z := range []*spec{z, z.syncing(interval).with(func(z *spec) { z.id += "-loose" })} {
			l := line{zone: z, rate: 1, limit: 1000, cost: 100}
			var requests []*request
			for range 40 {
				requests = append(requests, nodes[0].ask(l.with(func(l *line) { l.cost = 10 })))
			}
			reconcile(nodes[0])
			for _, r := range requests {
				r.adjust(3)
			}
			nodes[0].ask(l).adjust(0)
			reconcile(nodes[0])
			expect(t, z.id+" after refunds", math.Ceil(nodes[1].used(t, l)), 120)
			nodes[0].ask(l).adjust(5000)
			reconcile(nodes[0])
			expect(t, z.id+" overdrawn", math.Ceil(nodes[1].used(t, l)), 5120)
			expect(t, "admitted then", nodes[0].admits(1, l), 0)
			expect(t, "admitted for free", nodes[0].admits(1, l.with(func(l *line) { l.free = true })), 1)
		}
	}
}

// A count= line that holds no place judges a request without a charge, and charges it by its answer.
func TestAChargeThatComesOnlyWithTheAnswer(t *testing.T) {
	t.Parallel()
	redis := startRedis(t)
	n, proxy := behindProxy(t, redis, "10s")
	other, l := connect(t, at(redis)), line{zone: window(algo.ModeLog, hour), limit: 3}
	count := func() bool {
		claims := []zone.Claim{{Zone: n.zone(l.zone), Key: keyOf(""), Limit: l.limit, Cost: 1}}
		if n.Decide(n.link.now(), claims) != zone.Admitted {
			return false
		}
		claims[0].Held = true
		n.Adjust(n.link.now(), &claims[0], 1)
		return true
	}
	count()
	expect(t, "used, at once", other.used(t, l), 1)
	heal := n.cut(t, proxy)
	expect(t, "admitted without the store", fmt.Sprint(count(), count(), count()), "true true false")
	heal()
	expect(t, "used afterwards", other.used(t, l), 3)
}

func TestAGrantAddsAllowanceOnEveryNodeUntilTheWindowEnds(t *testing.T) {
	t.Parallel()
	fake, redis := newClock(), startRedis(t)
	n, proxy := behindProxy(t, redis, "10s", fake.drive)
	admin, l := connect(t, at(redis), fake.drive), line{zone: quota(algo.Day, "UTC"), limit: 3}
	expect(t, "admitted", n.admits(4, l), 3)
	must(t, admin.Grant(fake.Load(), admin.zone(l.zone), keyOf(""), 5))
	fake.Add(second)
	expect(t, "admitted with the grant", n.admits(2, l), 2)
	heal := n.cut(t, proxy)
	expect(t, "admitted of the rest, without the store", n.admits(9, l), 3)
	if err := n.Grant(fake.Load(), n.zone(l.zone), keyOf(""), 5); err == nil {
		t.Error("a grant without the store gave no error")
	}
	setConfig(t, redis, "FLUSHALL")
	admin.link.stop()
	heal()
	usage := n.usage(t, l)
	expect(t, "used and granted, after the store lost both", fmt.Sprint(usage.Used, usage.Granted), "8 5")
	fake.Add(12 * hour)
	expect(t, "admitted the next day", n.admits(9, l), 3)
}

func TestACalendarZoneKeepsItsLastWindow(t *testing.T) {
	t.Parallel()
	fake, redis := newClock(), startRedis(t)
	n, proxy := behindProxy(t, redis, "10s", fake.drive)
	l := line{zone: quota(algo.Day, "UTC"), limit: 100}
	counts := func() string {
		usage := n.usage(t, l)
		return fmt.Sprint(usage.Previous, usage.Used)
	}
	n.admits(9, l)
	long := n.ask(l)
	heal := n.cut(t, proxy)
	n.admits(5, l)
	fake.Add(13 * hour)
	n.admits(2, l)
	heal()
	expect(t, "after an outage over midnight", counts(), "15 2")
	long.adjust(0)
	must(t, n.Reset(fake.Load(), n.zone(l.zone), keyOf("")))
	expect(t, "after a late refund and a reset", counts(), "14 0")
	n.admits(4, l)
	setConfig(t, redis, "FLUSHALL")
	expect(t, "after the store lost both", counts(), "14 4")
	fake.Add(24 * hour)
	expect(t, "a day later", counts(), "4 0")
	fake.Add(24 * hour)
	expect(t, "two days later", counts(), "0 0")
}

func TestExportHasEveryAccountOnceWithItsNameAndLimit(t *testing.T) {
	t.Parallel()
	eachTopology(t, func(t *testing.T, config storeconfig.Config) {
		busy, idle := connect(t, config), connect(t, config)
		for _, z := range []*spec{window(algo.ModeFixed, aeon), window(algo.ModeFixed, aeon).syncing(interval)} {
			z.tiered, z.named = true, true
			want := map[table.Key]string{}
			for i := range 700 {
				l := line{zone: z, key: fmt.Sprint("account-", strings.Repeat("x", 8+i), i), limit: algo.Cost(10 + i), cost: algo.Cost(1 + i%7)}
				if c := &busy.ask(l).claims[0]; c.WantsName {
					busy.Name(busy.link.now(), c.Zone, c.Key, l.key)
				}
				want[keyOf(l.key)] = fmt.Sprint(l.key, l.cost, l.limit)
			}
			for _, n := range []*node{busy, idle} {
				seen := map[table.Key]bool{}
				must(t, n.Export(n.link.now(), n.zone(z), func(u zone.Usage) bool {
					expect(t, "a row", fmt.Sprint(u.Name, u.Used, u.Limit), want[u.Key])
					expect(t, "repeated", seen[u.Key], false)
					seen[u.Key] = true
					return !t.Failed()
				}))
				expect(t, "rows", len(seen), len(want))
			}
		}
	})
}

func TestAnExportThatMissesKeysFails(t *testing.T) {
	redis := startRedis(t)
	n, z := connect(t, at(redis)), window(algo.ModeLog, hour)
	crowd([]*node{n}, 1500, func(i int) []line { return []line{{zone: z, key: fmt.Sprint(i), limit: 1}} })
	rows := 0
	err := n.Export(n.link.now(), n.zone(z), func(zone.Usage) bool {
		rows++
		if rows == 1 {
			redis.Kill()
		}
		return true
	})
	if err == nil {
		t.Errorf("the export ended without an error after %d rows", rows)
	}
}
