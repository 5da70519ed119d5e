package verify

import (
	"fmt"
	"slices"

	"github.com/caddylimits/caddy-limits/internal/verify/sandbox"
)

// unmeasured lists the limits that are too large to measure and that only one configuration has.
// Two such limits answer every request alike, so they would otherwise be reported as equal.
func (c *comparison) unmeasured() (list []sandbox.Omission) {
	check := func(aspect, format string, bound int, nginx, caddy []int) {
		if slices.ContainsFunc(c.found, func(f finding) bool { return f.aspect == aspect }) {
			return // they may be what was measured
		}
		add := func(file string, sizes []int) {
			for _, size := range sizes {
				if size > bound {
					what := fmt.Sprintf(format+", which the other config lacks, and which is too large to measure", size)
					list = append(list, sandbox.Omission{Where: file, What: what})
				}
			}
		}
		add(c.NginxConf, without(nginx, caddy))
		add(c.Caddy.Name, without(caddy, nginx))
	}
	check(aspectLimitConn, "limit_conn %d", maxConnections, c.nginxSizes.Connections, c.caddyCopy.Sizes.Connections)
	check(aspectLimitReq, "burst=%d", maxDelayed-1, c.nginxSizes.Bursts, c.caddyCopy.Sizes.Bursts)
	return list
}

// without returns the distinct numbers of a list that are not among the others, in order.
func without(list, others []int) []int {
	distinct := slices.Compact(slices.Sorted(slices.Values(list)))
	return slices.DeleteFunc(distinct, func(n int) bool { return slices.Contains(others, n) })
}
