package integration

import (
	"math/rand/v2"
	"net/http"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/caddylimits/caddy-limits/internal/testrig"
)

// BenchmarkBlockReachesAnotherNode times a block from just before the request that begins it on one
// node until another node refuses the client. The delay depends on how far apart the two nodes' calls
// to the store are, which is settled when they start, so blocks go between random pairs of several nodes.
func BenchmarkBlockReachesAnotherNode(b *testing.B) {
	const nodeCount, pollEvery, patience = 5, 2 * time.Millisecond, 30 * time.Second
	redis := testrig.StartRedis(b, testrig.Config{})
	var nodes []*testrig.Caddy
	for range nodeCount {
		nodes = append(nodes, startSite(b, block("servers", strictProxy)+sharedStore(redis), trapSite))
	}
	var delays []time.Duration
	for client := netip.MustParseAddr("198.18.0.1"); b.Loop(); client = client.Next() {
		order := rand.Perm(nodeCount)
		first, second := nodes[order[0]], nodes[order[1]]
		visit := forwardedFor(client.String(), "/")
		second.Expect(visit, http.StatusOK)
		// Without a pause, each block would begin just after a node's call to the store.
		time.Sleep(rand.N(time.Second / 2))

		began := time.Now()
		first.Expect(forwardedFor(client.String(), "/trap"), http.StatusForbidden)
		for second.Do(visit).Status != http.StatusForbidden {
			if time.Since(began) > patience {
				b.Fatalf("the block of %s has not reached the other node in %s", client, patience)
			}
			time.Sleep(pollEvery)
		}
		delays = append(delays, time.Since(began))
	}
	slices.Sort(delays)
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(float64(delays[len(delays)/2].Milliseconds()), "median-ms")
	b.ReportMetric(float64(delays[len(delays)-1].Milliseconds()), "worst-ms")
}
