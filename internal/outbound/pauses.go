package outbound

import (
	"sync"

	"github.com/caddylimits/caddy-limits/internal/bounded"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/table"
)

// Target is the requests that a pause holds. Both parts are digests.
type Target struct {
	// Tenant stands for the upstream and for whatever tells its clients apart.
	Tenant table.Key
	// Endpoint is zero for all of the tenant's endpoints.
	Endpoint table.Key
}

func (t Target) allEndpoints() Target { return Target{Tenant: t.Tenant} }

// Pauses holds the waits that upstreams have asked for. It is safe for concurrent use.
type Pauses struct {
	byTarget *bounded.Map[Target, pause]
	latest   clock.AtomicTime // no pause lasts longer, so most requests need not look for one
}

type pause struct {
	address string

	mu           sync.Mutex
	since, until clock.Time
	// last is the latest answer from one of the tenant's endpoints. Only the pause for all of them has it.
	last answer
}

// answer is an endpoint's request for a wait.
type answer struct {
	endpoint table.Key
	wait     clock.Duration
	until    clock.Time
}

// sameAs reports whether two answers seem to come from one limit: they name the same wait, or the
// same end. Upstreams round both to whole seconds.
func (a answer) sameAs(b answer) bool {
	near := func(d clock.Duration) bool { return max(d, -d) <= 2*clock.Second }
	return near(a.wait-b.wait) || near(a.until.Sub(b.until))
}

// end returns when the pause ends under a cap, which a reload may have lowered since it began.
func (p *pause) end(most clock.Duration) clock.Time {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.since.Add(min(p.until.Sub(p.since), most))
}

// NewPauses returns a table of at most that many pauses. When it is full, those that end soonest go first.
func NewPauses(most int) *Pauses {
	return &Pauses{byTarget: bounded.New[Target](most, func(p *pause) int64 { return int64(p.end(1 << 62)) })}
}

// Any reports whether some request may be paused.
func (all *Pauses) Any(now clock.Time) bool { return now < all.latest.Load() }

// Left returns how long a target must still wait, if no pause may last longer than most.
func (all *Pauses) Left(target Target, now clock.Time, most clock.Duration) (left clock.Duration) {
	for _, each := range [...]Target{target, target.allEndpoints()} {
		if p := all.byTarget.Find(each); p != nil {
			left = max(left, p.end(most).Sub(now))
		}
	}
	return left
}

// Add pauses a target, but shortens no pause. If another endpoint of the tenant is paused by the
// same answer, the limit is the tenant's own, and all of its endpoints are paused. Add reports
// whether a pause began.
func (all *Pauses) Add(target Target, address string, now clock.Time, wait, most clock.Duration) (began bool) {
	began = all.extend(all.obtain(target, address), now, wait, most)
	if target == target.allEndpoints() {
		return began
	}
	tenant, given := all.obtain(target.allEndpoints(), address), answer{target.Endpoint, wait, now.Add(wait)}
	tenant.mu.Lock()
	earlier := tenant.last
	tenant.last = given
	tenant.mu.Unlock()
	if earlier.until > now && earlier.endpoint != given.endpoint && earlier.sameAs(given) {
		began = all.extend(tenant, now, min(earlier.until, given.until).Sub(now), most) || began
	}
	return began
}

func (all *Pauses) obtain(target Target, address string) *pause {
	return all.byTarget.Obtain(target, func() *pause { return &pause{address: address} })
}

func (all *Pauses) extend(p *pause, now clock.Time, wait, most clock.Duration) (began bool) {
	until := now.Add(min(wait, most))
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
	Count   int
	Longest clock.Duration
}

// ByAddress sums up the pauses in force.
func (all *Pauses) ByAddress(now clock.Time, most clock.Duration) map[string]Paused {
	sums := map[string]Paused{}
	if !all.Any(now) {
		return sums
	}
	for _, p := range all.byTarget.Snapshot() {
		if left := p.end(most).Sub(now); left > 0 {
			sum := sums[p.address]
			sums[p.address] = Paused{sum.Count + 1, max(sum.Longest, left)}
		}
	}
	return sums
}
