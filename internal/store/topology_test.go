package store

import (
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/storeconfig"
	"github.com/caddylimits/caddy-limits/internal/testrig"
)

func TestSentinelOverTLS(t *testing.T) {
	const tls = `
		# This line writes the files: {$TLS}
		tls-port {$PORT_TLS}
		tls-cert-file cert.pem
		tls-key-file key.pem
		tls-ca-cert-file cert.pem
		tls-replication yes
	`
	master := testrig.StartRedis(t, testrig.Config{Text: tls})
	sentinel := testrig.StartRedis(t, testrig.Config{Text: tls + master.Expand("sentinel monitor main 127.0.0.1 {$PORT_TLS} 1")}, "--sentinel")
	config := storeconfig.Config{
		URLs: []string{sentinel.Expand("rediss://127.0.0.1:{$PORT_TLS}")}, Sentinel: "main",
		TLSCA: "cert.pem", TLSCert: "cert.pem", TLSKey: "key.pem",
	}
	config.Anchor(master.Dir)
	l := line{zone: window(algo.ModeLog, hour), limit: 4}
	expect(t, "admitted by two nodes", connect(t, config).admits(3, l)+connect(t, config).admits(3, l), 4)
}

func TestCountsMoveWithTheirSlot(t *testing.T) {
	t.Parallel()
	masters := testrig.StartRedisCluster(t)
	nodes := []*node{connect(t, at(masters...)), connect(t, at(masters...))}
	l := line{zone: window(algo.ModeLog, hour), limit: 100_000}
	var admitted atomic.Int64
	admitted.Add(int64(nodes[0].admits(100, l)))
	record := recordID{l.zone.id, keyOf("")}
	name := string(record.appendName(nil, "caddy-limits"))
	slot := masters[0].Command("CLUSTER", "KEYSLOT", name)
	from, to := masters[0], masters[1]
	for i, master := range masters {
		if master.Command("CLUSTER", "COUNTKEYSINSLOT", slot) != "0" {
			from, to = master, masters[(i+1)%len(masters)]
		}
	}

	var moved atomic.Bool
	var clients sync.WaitGroup
	for _, n := range nodes {
		clients.Go(func() {
			for i := 0; !moved.Load() && i < 1500; i++ {
				admitted.Add(int64(n.admits(1, l)))
				time.Sleep(2 * time.Millisecond)
			}
		})
	}
	setConfig(t, to, "CLUSTER", "SETSLOT", slot, "IMPORTING", from.Command("CLUSTER", "MYID"))
	setConfig(t, from, "CLUSTER", "SETSLOT", slot, "MIGRATING", to.Command("CLUSTER", "MYID"))
	testrig.Eventually(t, "the slot to be empty", func() bool {
		keys := strings.Fields(from.Command("CLUSTER", "GETKEYSINSLOT", slot, "1"))
		for _, key := range keys {
			from.Command("MIGRATE", "127.0.0.1", to.Expand("{$PORT}"), key, "0", "5000")
		}
		return len(keys) == 0
	})
	for _, master := range []*testrig.Redis{to, from} {
		setConfig(t, master, "CLUSTER", "SETSLOT", slot, "NODE", to.Command("CLUSTER", "MYID"))
	}
	moved.Store(true)
	clients.Wait()

	for _, n := range nodes {
		n.awaitUp(t)
		reconcile(n)
	}
	expect(t, "in the store", int64(nodes[0].used(t, l)), admitted.Load())
	expect(t, "copies at the new master", to.Command("EXISTS", name), "1")
}
