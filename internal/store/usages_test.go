package store

import (
	"fmt"
	"testing"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/storeconfig"
	"github.com/caddylimits/caddy-limits/internal/table"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

func TestAnotherNodeListsAZonesKeys(t *testing.T) {
	t.Parallel()
	eachTopology(t, func(t *testing.T, config storeconfig.Config) {
		const keys = 60
		busy, idle := connect(t, config), connect(t, config)
		listed, other := line{zone: window(algo.ModeLog, hour), limit: 5}, line{zone: window(algo.ModeLog, hour), limit: 5}
		for n := range keys {
			busy.admits(1+n%3, listed.by(fmt.Sprint(n)))
		}
		busy.admits(1, other.by("elsewhere"))
		list := func(most int) (map[table.Key]float64, bool) {
			used := map[table.Key]float64{}
			complete, err := idle.Usages(idle.link.now(), idle.zone(listed.zone), most, func(u zone.Usage) { used[u.Key] += u.Used })
			if err != nil {
				t.Fatal(err)
			}
			return used, complete
		}

		used, complete := list(keys)
		expect(t, "all keys", fmt.Sprint(len(used), complete), "60 true")
		for n := range keys {
			expect(t, fmt.Sprint("key ", n), used[keyOf(fmt.Sprint(n))], float64(1+n%3))
		}
		used, complete = list(25)
		expect(t, "a bounded list", fmt.Sprint(len(used), complete), "25 false")
	})
}
