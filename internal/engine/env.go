package engine

import (
	"context"
	"net/netip"
	"time"

	"github.com/caddylimits/caddy-limits/internal/adaptive"
	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/blocklist"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// Env is what the engine needs from outside. A server has one, and explain and replay have another.
type Env struct {
	Ledger   zone.Ledger
	Now      func() clock.Time
	Observer Observer
	Waiter   Waiter
	Caps     Caps
	Blocks   *blocklist.List
	// Spare keeps the connection of a request that has begun a block open for its answer.
	Spare func(request context.Context, peer netip.AddrPort)
}

// Waiter holds requests back.
type Waiter interface {
	// Sleep delays a request. It fails if the request may not wait that long, or its context ends.
	Sleep(r WaitingRequest, wait clock.Duration) error
	// Queue has a request wait on its claim's key until try succeeds, and reports whether it did.
	Queue(r WaitingRequest, c *zone.Claim, options zone.QueueOptions, timeout time.Duration, try func() bool) bool
}

// Caps keeps the caps of limit_conn lines with adaptive=, one for each zone and key.
type Caps interface {
	// Limit returns the present cap of the claim's key, which is from least to most.
	Limit(now clock.Time, c *zone.Claim, least, most algo.Cost) algo.Cost
	// Learn tells the cap how an admitted claim's request ended.
	Learn(now clock.Time, c *zone.Claim, outcome adaptive.Outcome) (limit algo.Cost, changed bool)
}

// Observer is told what the engine does. It is called on the request's goroutine, and must not
// keep the request or the claim that an event points to.
type Observer interface {
	Entered(Entry)
	Judged(Judgement)
	// Counted is told of a count= line's claim once the answer has made it count.
	Counted(Judgement)
	AccessChecked(AccessCheck)
	Faulted(Fault)
	BlockBegan(*RequestState, blocklist.Block)
	// RefusedForBlock is told of a request from a client that is blocked.
	RefusedForBlock(blocklist.Block)
	// SawUndeclaredProxy is told of a request whose client address seems to be that of a proxy.
	SawUndeclaredProxy(peer netip.Addr)
	CapMoved(z *Zone, c *zone.Claim, limit algo.Cost)
}

// Entry says that a request is about to meet a scope's rules.
type Entry struct {
	Request  *RequestState
	Scope    *Scope
	Settings *Settings
	// SecondReading is set for a location that only Caddy's reading of the path chooses.
	SecondReading bool
	// Whole is set for the location of the file that Caddy has picked. It has all of the location's
	// rules, and Scope only those that the request is still to meet.
	Whole *Scope
}

// Judgement is what one line made of a request.
type Judgement struct {
	Request  *RequestState
	Line     *Line
	Claim    *zone.Claim
	LogLevel LogLevel
	// Uncharged is set if the claim fitted, but another line refused the request.
	Uncharged bool
}

// AccessCheck is what an access list made of a request.
type AccessCheck struct {
	Request *RequestState
	// Rule is the first rule that matched, if Matched is set.
	Rule    AccessRule
	Matched bool
}

// Denied reports whether the request is refused.
func (c AccessCheck) Denied() bool { return c.Matched && !c.Rule.Allow }

// Fault says that a rule could not be worked out for a request.
type Fault struct {
	Request *RequestState
	At      nginx.Position
	Err     error
}
