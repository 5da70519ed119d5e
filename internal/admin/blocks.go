package admin

import (
	"cmp"
	"fmt"
	"net/http"
	"net/netip"
	"slices"
	"strconv"

	"go.uber.org/zap"

	"github.com/caddylimits/caddy-limits/internal/addrlist"
	"github.com/caddylimits/caddy-limits/internal/app"
	"github.com/caddylimits/caddy-limits/internal/blocklist"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/status"
)

// DefaultBlocks is how many blocks are listed unless more are asked for.
const DefaultBlocks = 100

var (
	metricBlocks             = newMetric("blocks", "Addresses and ranges that are blocked.")
	metricBlocksBegun        = newMetric("blocks_total", "Blocks that began on this node.")
	metricBlockedConnections = newMetric("blocked_connections_total", "Connections of blocked clients that were turned away or ended.")
	metricBlockedRequests    = newMetric("blocked_requests_total", "Requests of blocked clients that came through a proxy or on an open connection.")
)

func (s scrape) blocks(counts status.BlockCounts) {
	s.put(metricBlocks, float64(counts.InForce))
	s.put(metricBlocksBegun, float64(counts.Begun))
	s.put(metricBlockedConnections, float64(counts.Connections))
	s.put(metricBlockedRequests, float64(counts.Requests))
}

func blockCounts(process *app.Process) status.BlockCounts {
	list, gate := &process.Blocks.List, process.Blocks.Gate
	counts := status.BlockCounts{
		Begun: list.Begun.Load(), Connections: gate.Refused.Load() + gate.Ended.Load(), Held: gate.Held(),
		Requests: process.Records.BlockedRequests.Load(),
	}
	list.InForce(clock.Now(), func(blocklist.Block) { counts.InForce++ })
	return counts
}

// listBlocks returns up to most of the blocks in force.
func listBlocks(runtime *app.Runtime, most int) status.Blocks {
	var all []blocklist.Block
	now := clock.Now()
	runtime.Engine.Blocks.InForce(now, func(b blocklist.Block) { all = append(all, b) })
	slices.SortFunc(all, func(a, b blocklist.Block) int {
		// Operators' blocks, which have no offences, come first, and then the newest.
		return cmp.Or(cmp.Compare(min(a.Offences, 1), min(b.Offences, 1)), cmp.Compare(b.Changed, a.Changed), a.Network.Addr().Compare(b.Network.Addr()))
	})
	listed := status.Blocks{Total: len(all), Blocks: []status.Block{}}
	for _, b := range all[:min(len(all), most)] {
		listed.Blocks = append(listed.Blocks, blockStatus(b, now))
	}
	return listed
}

func blockStatus(b blocklist.Block, now clock.Time) status.Block {
	return status.Block{Address: blocklist.Spell(b.Network), SecondsLeft: b.Until.Sub(now).Seconds(), Manual: b.Manual(), Offences: int(b.Offences), Rule: b.Rule}
}

func serveBlocks(runtime *app.Runtime, r *http.Request) (any, error) {
	count, err := strconv.Atoi(cmp.Or(r.URL.Query().Get("count"), strconv.Itoa(DefaultBlocks)))
	if err != nil || count < 1 {
		return nil, apiError(http.StatusBadRequest, "the count must be 1 or more")
	}
	return listBlocks(runtime, count), nil
}

// blockRoute serves an order to block or unblock.
func blockRoute(change func(*app.Runtime, status.BlockOrder) (any, error)) func(*app.Runtime, *http.Request) (any, error) {
	return func(runtime *app.Runtime, r *http.Request) (any, error) {
		var order status.BlockOrder
		if err := readJSON(r, &order, `{"address": "192.0.2.7"}, with "duration": "15m" for a block`); err != nil {
			return nil, err
		}
		return change(runtime, order)
	}
}

func orderedNetwork(order status.BlockOrder) (netip.Prefix, error) {
	network, hostBits, err := addrlist.ParseRange(order.Address)
	if hostBits {
		err = fmt.Errorf("%s has bits set after its prefix; write %s, or the address alone", order.Address, network)
	}
	if err != nil {
		return network, apiError(http.StatusBadRequest, "%w", err)
	}
	return network, nil
}

func block(runtime *app.Runtime, order status.BlockOrder) (any, error) {
	const widestIPv4, widestIPv6 = 8, 16
	network, err := orderedNetwork(order)
	if err != nil {
		return nil, err
	}
	duration, err := config.Duration(order.Duration)
	switch {
	case err != nil:
		return nil, apiError(http.StatusBadRequest, "a block needs a duration from 1ms to ten years, such as 30s, 15m, 1h or 7d")
	case network.Bits() < widestIPv4 || network.Addr().Is6() && network.Bits() < widestIPv6:
		return nil, apiError(http.StatusBadRequest, "%s is too wide to block; the widest range is a /%d, or a /%d in IPv6", network, widestIPv4, widestIPv6)
	}
	if why := runtime.Engine.NeverBlocked.Why(network.Addr()); why != "" && network.IsSingleIP() {
		return nil, apiError(http.StatusConflict, "%s cannot be blocked: %s", network.Addr(), why)
	}
	now := clock.Now()
	b, err := runtime.Engine.Blocks.Add(now, network, clock.FromStd(duration))
	if err != nil {
		return nil, apiError(http.StatusConflict, "%w", err)
	}
	runtime.Logger.Info("blocked by an operator", zap.String("address", blocklist.Spell(b.Network)), zap.Duration("block", duration))
	runtime.Observer.AnnounceBlock(b)
	return status.Blocks{Total: 1, Blocks: []status.Block{blockStatus(b, now)}}, nil
}

func unblock(runtime *app.Runtime, order status.BlockOrder) (any, error) {
	network, err := orderedNetwork(order)
	if err != nil {
		return nil, err
	}
	now, address := clock.Now(), blocklist.Spell(blocklist.Widen(network))
	lifted := runtime.Engine.Blocks.Lift(now, network)
	if len(lifted) > 0 {
		runtime.Logger.Info("unblocked by an operator", zap.String("address", address), zap.Int("blocks", len(lifted)))
	}
	if wider, blocked := runtime.Engine.Blocks.Find(now, network.Addr()); blocked {
		return nil, apiError(http.StatusConflict, "%s is still shut out by the block of %s; unblock that range", address, wider.Network)
	}
	return status.Unblocked{Address: address, Lifted: len(lifted)}, nil
}
