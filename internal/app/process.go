package app

import (
	"sync"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/connlimit"
	"github.com/caddylimits/caddy-limits/internal/dashboard"
	"github.com/caddylimits/caddy-limits/internal/engine"
	"github.com/caddylimits/caddy-limits/internal/observe"
	"github.com/caddylimits/caddy-limits/internal/outbound"
)

// Process is all the state that outlives a reload.
type Process struct {
	Records     *observe.Records
	Waiting     engine.WaitingRoom
	Connections connlimit.Counts
	Logins      dashboard.Logins
	Blocks      *Blocks
	// Upstreams has the breakers and retry budgets, and Pauses the waits that upstreams asked for.
	Upstreams outbound.Upstreams
	Pauses    *outbound.Pauses

	caps       engine.AdaptiveCaps
	zoneStates *caddy.UsagePool // a *zone.State for each zone's ID
	storeLinks *caddy.UsagePool // a *store.Link for each store's identity
	// keepers has a *saved.Keeper for each path. One is never dropped, so that it can finish a write that failed.
	keepers sync.Map
}

// Clients can choose the keys of these tables, so each has a bound.
const (
	mostUpstreams    = 10_000
	mostPauses       = 50_000
	mostAdaptiveCaps = 20_000
)

// ThisProcess is the state that configs take up when they are provisioned. A test may replace it.
var ThisProcess = NewProcess()

// NewProcess returns the state of a process that has run no config.
func NewProcess() *Process {
	return &Process{
		Records:    observe.NewRecords(),
		Blocks:     newBlocks(),
		Waiting:    engine.WaitingRoom{Capacity: config.MaxWaiting},
		Upstreams:  outbound.NewUpstreams(mostUpstreams),
		Pauses:     outbound.NewPauses(mostPauses),
		caps:       engine.NewAdaptiveCaps(mostAdaptiveCaps),
		zoneStates: caddy.NewUsagePool(),
		storeLinks: caddy.NewUsagePool(),
	}
}
