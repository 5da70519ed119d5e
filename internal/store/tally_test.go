package store

import (
	"fmt"
	"testing"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/storeconfig"
	"github.com/caddylimits/caddy-limits/internal/testrig"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// interval is long, so that only the tests' own calls of reconcile end it.
const interval = 10 * minute

func reconcile(nodes ...*node) {
	for _, n := range nodes {
		n.link.tallies.flushAll()
		n.rest()
	}
}

// steady sends each node so many requests an interval, evenly, and returns how many were admitted.
// The nodes reconcile at different moments.
func steady(fake *testClock, nodes []*node, intervals, each int, l line) (admitted int) {
	for step := range intervals * each {
		fake.Add(interval / clock.Duration(each))
		for i, n := range nodes {
			admitted += n.admits(1, l)
			if step%each == (i+1)*each/len(nodes)-1 {
				reconcile(n)
			}
		}
	}
	return admitted
}

func TestOvershootStaysWithinTwoIntervalsOfRequests(t *testing.T) {
	eachTopology(t, func(t *testing.T, config storeconfig.Config) {
		fake := newClock()
		nodes := connectThree(t, config, fake.drive)
		const limit, each = 500, 20
		for _, z := range []*spec{bucket(), window(algo.ModeLog, 1000*hour), window(algo.ModeCounter, aeon), window(algo.ModeFixed, aeon), slots()} {
			if z.kind == zone.Conn { // leases would lapse over ten minutes
				fake = newClock()
				nodes = connectThree(t, config, newClock().drive)
			}
			admitted := steady(fake, nodes, 40, each, line{zone: z.syncing(interval), rate: 1, limit: limit})
			if bound := limit + len(nodes)*2*each; admitted < limit || admitted > bound {
				t.Errorf("%s admitted %d, want %d to %d", z.id, admitted, limit, bound)
			}
		}
	})
}

func TestReconciledRatesHoldOverTime(t *testing.T) {
	fake := newClock()
	nodes := connectThree(t, at(startRedis(t)), fake.drive)
	const intervals, allowed = 60, 60 // an interval
	for name, l := range map[string]line{
		"bucket": {zone: bucket().syncing(interval), rate: perHour(int64(allowed * hour / interval)), limit: 5},
		"log":    {zone: window(algo.ModeLog, 10*interval).syncing(interval), limit: 10 * allowed},
		"fixed":  {zone: window(algo.ModeFixed, 10*interval).syncing(interval), limit: 10 * allowed},
	} {
		// Charges arrive in lumps far above the burst, which must not look like bursts.
		expect(t, name+" below its rate", steady(fake, nodes, intervals, 15, l), 3*intervals*15)

		fake.Add(100*interval - fake.Load().Sub(0)%(10*interval))
		admitted, want := steady(fake, nodes, intervals, 50, l), intervals*allowed
		slack := len(nodes) * 2 * 50 // a bucket pays its overshoot back, and each window has its own
		if l.zone.kind == zone.Window {
			slack *= intervals / 10
		}
		if admitted < want-want/10 || admitted > want+allowed+slack {
			t.Errorf("%s admitted %d of a flood, want %d and at most %d more", name, admitted, want, allowed+slack)
		}
	}
}

func TestOneReconcilingNodeIsExact(t *testing.T) {
	n := connect(t, at(startRedis(t)))
	for _, z := range []*spec{bucket(), window(algo.ModeLog, hour), window(algo.ModeFixed, aeon)} {
		l := line{zone: z.syncing(milli), rate: 1, limit: 100_000}
		expect(t, z.id, crowd([]*node{n}, 120_000, func(int) []line { return []line{l} }), 100_000)
		testrig.Eventually(t, "every charge to reach the store", func() bool { return n.used(t, l) > 99_999 })
		if used := n.used(t, l); used > 100_000 {
			t.Errorf("%s: the store counts %f", z.id, used)
		}
	}
}

func TestReconcilingSharesBansRefundsAndResets(t *testing.T) {
	fake := newClock()
	nodes := connectThree(t, at(startRedis(t)), fake.drive)
	one, other := nodes[0], nodes[1]

	for _, z := range []*spec{bucket(), window(algo.ModeLog, 24*hour)} {
		l := line{zone: z.syncing(interval), rate: 1, limit: 3, ban: hour}
		one.ask(l).release()
		late := one.ask(l)
		reconcile(one)
		expect(t, "used after one refund", one.used(t, l) > 0.9 && one.used(t, l) <= 1, true)
		late.release()
		reconcile(one)
		expect(t, "used after both", one.used(t, l), 0)

		expect(t, "admitted before the ban", one.admits(4, l), 3)
		reconcile(one)
		l.limit = 100
		expect(t, "admitted by a node that has yet to hear", other.admits(1, l), 1)
		reconcile(other)
		expect(t, "the ban's length there", other.ask(l).wait(), hour)

		must(t, one.Reset(fake.Load(), one.zone(l.zone), keyOf("")))
		reconcile(other)
		expect(t, "admitted after a reset", other.admits(100, l), 100)
	}

	failures := line{zone: window(algo.ModeLog, hour).syncing(interval), limit: 3, tentative: true}
	one.ask(failures).confirm()
	one.ask(failures).release()
	reconcile(one)
	expect(t, "failures", other.used(t, failures), 1)
}

func TestReconcilingCostsFewCallsAndEndsWithTheLink(t *testing.T) {
	config := at(startRedis(t))
	n, witness := connect(t, config), connect(t, config)
	l := line{zone: window(algo.ModeLog, hour).syncing(interval), limit: 100}
	before := n.Stats().Commands
	for i := range 10_000 {
		n.ask(l.by(fmt.Sprint(i % 1000)))
	}
	must(t, n.link.Destruct())
	expect(t, "what a clean stop leaves", witness.used(t, l.by("999")), 10)
	if calls := n.Stats().Commands - before; calls > 100 {
		t.Errorf("10,000 requests for 1,000 keys made %d calls", calls)
	}
	for i := range n.link.tallies.stripes {
		expect(t, "tallies kept", n.link.tallies.stripes[i].count, 0)
	}
}

func TestAWindowsChargesOutlastAnOutage(t *testing.T) {
	fake, redis := newClock(), startRedis(t)
	redis.Kill()
	n := startNode(t, at(redis), fake.drive)
	for _, when := range []string{"before the first connection", "later"} {
		testrig.Eventually(t, "the store to be missed", func() bool {
			tried, err := n.link.status()
			return tried && err != nil
		})
		l := line{zone: window(algo.ModeFixed, aeon).syncing(interval), limit: 3}
		expect(t, "admitted in an outage "+when, n.admits(5, l), 3)
		reconcile(n)
		fake.Add(minute)
		failures := n.Stats().Errors
		testrig.Eventually(t, "more tries", func() bool { return n.Stats().Errors > failures+1 })

		redis.Start()
		n.awaitUp(t)
		testrig.Eventually(t, "the store to hear of an outage "+when, func() bool { return n.used(t, l) == 3 })
		expect(t, "admitted after an outage "+when, n.admits(1, l), 0)
		redis.Kill()
	}
}

func TestALongOutageLeavesALogNoDebt(t *testing.T) {
	due := tally{zone: &zone.Zone{Window: algo.Window{Mode: algo.ModeLog, Length: minute}, SyncEvery: 100 * milli}}
	for now := noon; now < noon.Add(hour); now = now.Add(second) {
		due.charges = due.stamp(due.charges, now, 1)
	}
	var total algo.Cost
	for _, stamp := range due.charges {
		total += stamp.Count()
	}
	if total < 60 || total > 120 {
		t.Errorf("an hour of 60 requests a minute left %d, want those of one or two minutes", total)
	}
}
