package integration

import (
	"strconv"
	"testing"

	"github.com/caddylimits/caddy-limits/internal/testrig"
)

func TestEvictionsInTheStoreAreInTheMetrics(t *testing.T) {
	t.Parallel()
	caddy := startSite(t, sharedStore(testrig.StartRedis(t, testrig.Config{})),
		"limit_window zone=small size=1m key=$http_x_client limit=5 window=10m sync=100ms\nrespond ok")
	const keys = 1600 // the node has room for ten times as many, and the store for 1,497
	for i := range keys {
		caddy.Expect(asClient(strconv.Itoa(i), "/"), 200)
	}
	testrig.Eventually(t, "the evictions to be counted", func() bool {
		return caddy.Admin.SumMetric("caddy_limits_zone_evictions_total") >= keys-1497
	})
}
