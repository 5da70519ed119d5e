package store

import (
	"strconv"
	"testing"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/config"
)

func TestTwoMillionInventedKeysFitInTheDefaultQuotaZone(t *testing.T) {
	t.Parallel()
	// A part of the keys in the same part of the size, in the mode that has least room for keys.
	const part = 1024
	const keys = 2_000_000 / part
	n, daily := connect(t, at(startRedis(t))), window(algo.ModeLog, 24*hour)
	l := line{zone: daily.sized(quotaSize / part), limit: 2, ban: hour}
	l.zone.id += "-part"
	n.admits(1, l.by("customer"))
	for range 3 {
		crowd([]*node{n}, keys, func(i int) []line { return []line{l.by(strconv.Itoa(i))} })
	}
	expect(t, "keys dropped", n.Evicted(n.zone(l.zone)), 0)
	expect(t, "the customer's count", n.used(t, l.by("customer")), 1)
}

func TestOnlyAQuotaWithNoWrittenSizeGetsMoreRoom(t *testing.T) {
	n := inMemory(t, newClock())
	for size, want := range map[int64]int64{32 << 10: 1 << 20, 10 << 20: 10 << 20, 320 << 20: 320 << 20, 4 << 30: 4 << 30} {
		expect(t, "a quota's size in the store", storeSize(n.zone(quota(algo.Month, "UTC").sized(size))), want)
	}
	long, short := n.zone(quota(algo.Month, "UTC").sized(config.DefaultQuotaSize)), n.zone(window(algo.ModeLog, minute).sized(config.DefaultZoneSize))
	long.SizeIsDefault, short.SizeIsDefault = true, true
	expect(t, "a quota's default size in the store", storeSize(long), 3<<30)
	expect(t, "a short window's default size in the store", storeSize(short), 10<<20)
}

func TestAnEndedWindowLeavesTheIndexInSteps(t *testing.T) {
	t.Parallel()
	fake, redis := newClock(), startRedis(t)
	n := connect(t, at(redis), fake.drive)
	l := line{zone: window(algo.ModeFixed, hour).sized(2100 * 700), limit: 1}
	crowd([]*node{n}, 2100, func(i int) []line { return []line{l.by(strconv.Itoa(i))} })
	fake.Add(3 * hour)
	n.awaitUp(t)
	for i, members := range []string{"1101", "102", "3"} {
		n.admits(1, l.by("next "+strconv.Itoa(i)))
		expect(t, "members of the index", redis.Command("ZCARD", n.link.keyName(0, "index/1", l.zone.id)), members)
	}
	expect(t, "keys dropped", n.Evicted(n.zone(l.zone)), 0)
}
