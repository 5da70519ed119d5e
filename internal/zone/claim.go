package zone

import (
	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/table"
)

// Claim is what one line asks of its zone for one request, and the answer.
type Claim struct {
	Zone *Zone
	Key  table.Key
	// Rate drains a limit_req zone.
	Rate algo.Rate
	// Limit is the most requests that the key may have used, this one included: burst + 1,
	// a window's limit, or limit_conn's number.
	Limit algo.Cost
	// DelayAbove is the most that it may have used for the request not to be delayed.
	DelayAbove algo.Cost
	Cost       algo.Cost
	// Credit is what the request has already put on this key, in an outer block.
	Credit algo.Cost
	// Charge is what admission adds: the cost, less what other lines charge this key. Follow sets it.
	Charge algo.Cost
	// Ban is how long going over the limit bans the key.
	Ban clock.Duration
	// Tentative claims hold their cost as pending until Settle says whether they count.
	Tentative bool
	DryRun    bool
	// WantsReset asks for Verdict.Reset.
	WantsReset bool
	// Covered claims were answered by Follow, and a ledger passes over them.
	Covered bool
	// Held is set while the ledger holds a charge, a pending cost or a slot for the claim.
	Held bool
	// Ticket is the ledger's own, to find again what it holds.
	Ticket uint64

	Verdict
	position position
	entry    *table.Entry
}

// Verdict is a ledger's answer to a claim.
type Verdict struct {
	Outcome Outcome
	// Onset says what began with this request.
	Onset Onset
	// At is when the claim was judged.
	At clock.Time
	// Level is the key's use with this request, in millionths of a request.
	Level algo.Level
	// Wait is an admitted request's delay, or how long a refused one should stay away,
	// which may be clock.Never.
	Wait clock.Duration
	// Reset is how long it takes until the key may make one more request than it may now.
	Reset clock.Duration
}

// Outcome is what becomes of a claim, or of several: the greatest of theirs.
type Outcome uint8

// The outcomes, mildest first.
const (
	Admitted Outcome = iota
	// Undecided claims fit only if pending requests turn out not to count.
	Undecided
	Refused
)

// Onset is a set of things that are reported once an episode, not once a request.
type Onset uint8

// The onsets.
const (
	NearLimit Onset = 1 << iota
	OverLimit
	Banned
	// Full means that the zone dropped live keys, coarsened logs or refused for want of room.
	Full
)

// Result is nginx's word for what a limit did to a request.
type Result uint8

// The results.
const (
	Passed Result = iota
	Delayed
	Rejected
	DelayedDryRun
	RejectedDryRun
	ResultCount
)

func (r Result) String() string {
	return [...]string{"PASSED", "DELAYED", "REJECTED", "DELAYED_DRY_RUN", "REJECTED_DRY_RUN"}[r]
}

// Result returns what the claim, by itself, does to the request.
func (c *Claim) Result() Result {
	result := Passed
	if c.Outcome != Admitted {
		result = Rejected
	} else if c.Wait > 0 {
		result = Delayed
	}
	if c.DryRun && result != Passed {
		result += DelayedDryRun - Delayed
	}
	return result
}

// Remaining returns how many more requests the key may make at once.
func (c *Claim) Remaining() algo.Cost {
	if c.Outcome != Admitted {
		return 0
	}
	return max(0, c.Limit.Level()-c.Level).Requests()
}

// Follow makes a zone charge a request once, though each line's own limit is checked. judged are
// the request's claims from outer blocks, and beside are those before c in its own decision.
func (c *Claim) Follow(judged, beside []Claim, now clock.Time) {
	c.Charge = c.Cost
	var paid algo.Cost
	for i := range judged {
		if prior := &judged[i]; c.SameKey(prior) && prior.Held {
			c.Credit += prior.Charge
			if c.Tentative || !prior.Tentative {
				paid += prior.Charge
			}
			// What others have used since then stands behind this request, not before it.
			if c.Covered = c.Cost <= paid && prior.Level <= c.Limit.Level(); c.Covered {
				c.Verdict = Verdict{At: now, Level: prior.Level, Reset: prior.Reset, Wait: max(0, c.delay(prior.Level)-(now.Sub(prior.At)))}
			}
		}
	}
	for i := range beside {
		if other := &beside[i]; c.SameKey(other) && (c.Tentative || !other.Tentative) {
			paid += other.Charge
		}
	}
	c.Charge = max(0, c.Cost-paid)
}

// SameKey reports whether two claims are on one key of one zone.
func (c *Claim) SameKey(other *Claim) bool { return c.Zone == other.Zone && c.Key == other.Key }

// delay returns how long a request waits that brings the key to level.
func (c *Claim) delay(level algo.Level) clock.Duration {
	if over := level - c.DelayAbove.Level(); over > 0 && c.Zone.Kind == Req {
		return c.Rate.Wait(over)
	}
	return 0
}

// Ledger keeps the zones' books. Local keeps them in this process; a store shares them.
type Ledger interface {
	// Decide judges limit_req and limit_window claims together and fills in their verdicts.
	// Unless all are admitted, none is charged.
	Decide(now clock.Time, claims []Claim) Outcome
	// Acquire judges a limit_conn claim, and takes a slot if it is admitted.
	Acquire(now clock.Time, claim *Claim) Outcome
	// Release gives back what is held for a claim: a charge, a pending cost or a slot.
	Release(now clock.Time, claim *Claim)
	// Confirm turns a tentative claim's pending cost into a charge.
	Confirm(now clock.Time, claim *Claim)

	// Inspect returns what the zone knows of a key.
	Inspect(now clock.Time, zone *Zone, key table.Key) (Usage, error)
	// Reset forgets what a key has used, and lifts its ban. Slots in use stay taken.
	Reset(now clock.Time, zone *Zone, key table.Key) error
	// Ban refuses a key for the duration; 0 lifts its ban.
	Ban(now clock.Time, zone *Zone, key table.Key, duration clock.Duration) error
}

// Local is the ledger of one process.
type Local struct{}

var _ Ledger = Local{}
