package cli

import (
	"context"
	"net/netip"
	"time"

	"github.com/caddylimits/caddy-limits/internal/adaptive"
	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/blocklist"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/engine"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// simulation is the engine's environment in explain and replay. Time is what the command says it
// is, no request waits, and nothing is contacted, saved or logged.
type simulation struct {
	now    clock.Time
	ledger zone.Ledger
}

func (s *simulation) env(observer engine.Observer) engine.Env {
	return engine.Env{
		Ledger: s.ledger, Now: func() clock.Time { return s.now }, Observer: observer, Waiter: s, Caps: s,
		Blocks: new(blocklist.List), Spare: func(context.Context, netip.AddrPort) {},
	}
}

// Sleep implements engine.Waiter.
func (*simulation) Sleep(engine.WaitingRequest, clock.Duration) error { return nil }

// Queue implements engine.Waiter. A logged duration includes the wait, so a queue is just more slots.
func (s *simulation) Queue(_ engine.WaitingRequest, c *zone.Claim, options zone.QueueOptions, _ time.Duration, try func() bool) bool {
	if c.Zone.Kind != zone.Conn {
		return try()
	}
	c.Limit += algo.Cost(options.Length)
	return s.ledger.Acquire(s.now, c) == zone.Admitted
}

// Limit implements engine.Caps. With no backend to learn from, a cap stays at its most.
func (*simulation) Limit(_ clock.Time, _ *zone.Claim, _, most algo.Cost) algo.Cost { return most }

// Learn implements engine.Caps.
func (*simulation) Learn(clock.Time, *zone.Claim, adaptive.Outcome) (algo.Cost, bool) {
	return 0, false
}

// nopObserver is an engine.Observer that ignores everything. A command embeds it, and adds the
// methods that it needs.
type nopObserver struct{}

func (nopObserver) Entered(engine.Entry)                             {}
func (nopObserver) Judged(engine.Judgement)                          {}
func (nopObserver) Counted(engine.Judgement)                         {}
func (nopObserver) AccessChecked(engine.AccessCheck)                 {}
func (nopObserver) SawUndeclaredProxy(netip.Addr)                    {}
func (nopObserver) BlockBegan(*engine.RequestState, blocklist.Block) {}
func (nopObserver) RefusedForBlock(blocklist.Block)                  {}
func (nopObserver) Faulted(engine.Fault)                             {}
func (nopObserver) CapMoved(*engine.Zone, *zone.Claim, algo.Cost)    {}
