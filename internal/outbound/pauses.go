package outbound

import (
	"sync"

	"github.com/caddylimits/caddy-limits/internal/bounded"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/table"
)

// Pauses holds the waits that upstreams have asked for. A tenant is a digest of the upstream's
// address and of whatever tells its clients apart. It is safe for concurrent use.
type Pauses struct {
	tenants *bounded.Map[table.Key, pause]
	latest  clock.AtomicTime // no pause lasts longer, so most requests need not look for one
}

type pause struct {
	address string

	mu           sync.Mutex
	since, until clock.Time
}

// end returns when the pause ends under a cap, which a reload may have lowered since it began.
func (p *pause) end(most clock.Duration) clock.Time {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.since.Add(min(p.until.Sub(p.since), most))
}

// NewPauses returns room for so many. When it is full, those that end soonest go first.
func NewPauses(most int) *Pauses {
	return &Pauses{tenants: bounded.New[table.Key](most, func(p *pause) int64 { return int64(p.end(1 << 62)) })}
}

// Any reports whether some tenant may be paused.
func (all *Pauses) Any(now clock.Time) bool { return now < all.latest.Load() }

// Left returns how long a tenant's pause still lasts, if none may last longer than most.
func (all *Pauses) Left(tenant table.Key, now clock.Time, most clock.Duration) clock.Duration {
	if p := all.tenants.Find(tenant); p != nil {
		return max(0, p.end(most).Sub(now))
	}
	return 0
}

// Add pauses a tenant, but shortens no pause. It reports whether the tenant was free until now.
func (all *Pauses) Add(tenant table.Key, address string, now clock.Time, wait, most clock.Duration) (began bool) {
	until := now.Add(min(wait, most))
	p := all.tenants.Obtain(tenant, func() *pause { return &pause{address: address} })
	p.mu.Lock()
	defer p.mu.Unlock()
	end := min(p.until, p.since.Add(most))
	if until > end {
		p.since, p.until = now, until
	}
	all.latest.Raise(until)
	return end <= now
}

// Paused sums up one upstream's pauses.
type Paused struct {
	Tenants int
	Longest clock.Duration
}

// ByAddress sums up the pauses in force.
func (all *Pauses) ByAddress(now clock.Time, most clock.Duration) map[string]Paused {
	sums := map[string]Paused{}
	if !all.Any(now) {
		return sums
	}
	for _, p := range all.tenants.Snapshot() {
		if left := p.end(most).Sub(now); left > 0 {
			sum := sums[p.address]
			sums[p.address] = Paused{sum.Tenants + 1, max(sum.Longest, left)}
		}
	}
	return sums
}
