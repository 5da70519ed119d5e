package store

import (
	"context"
	"net/netip"
	"testing"

	"github.com/redis/rueidis"

	"github.com/caddylimits/caddy-limits/internal/blocklist"
	"github.com/caddylimits/caddy-limits/internal/clock"
)

func TestAnOperatorsChangesPassThroughAFullStore(t *testing.T) {
	const capacity = 20
	redis := startRedis(t)
	n := connect(t, at(redis))
	var here, there blocklist.List
	exchanges := []*blockExchange{n.link.newBlockExchange(&here), n.link.newBlockExchange(&there)}
	exchange := func() {
		for _, e := range exchanges {
			e.capacity = capacity
			must(t, n.link.do(t.Context(), func(ctx context.Context, client rueidis.Client) error {
				_, err := e.exchange(ctx, client)
				return err
			}))
		}
	}
	offender := netip.MustParseAddr("198.51.100.0")
	flood := func() {
		for range 2 * capacity {
			offender = offender.Next()
			here.Punish(clock.Now(), offender, []clock.Duration{2 * hour}, "Caddyfile:1")
		}
	}
	client := netip.MustParseAddr("192.0.2.1")

	flood()
	_, err := here.Add(clock.Now(), blocklist.NetworkOf(client), hour)
	must(t, err)
	exchange()
	_, blocked := there.Find(clock.Now(), client)
	expect(t, "blocked on the other node", blocked, true)

	flood()
	there.Lift(clock.Now().Add(second), blocklist.NetworkOf(client)) // later by more than any error in the store's time
	exchange()
	exchange()
	_, blocked = here.Find(clock.Now().Add(minute), client)
	expect(t, "blocked once the other node has lifted it", blocked, false)
	expect(t, "the rules' blocks in the store", redis.Command("ZCARD", exchanges[0].keys[2]), "20")
}
