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
	// Cost is 0 for a free request, which only a ban refuses.
	Cost algo.Cost
	// Credit is what the request has already put on this key, in an outer block.
	Credit algo.Cost
	// Charge is what admission adds: the cost, less what other lines charge this key. Follow sets it.
	Charge algo.Cost
	// Ban is how long going over the limit bans the key.
	Ban clock.Duration
	// Tentative claims hold their cost as pending until Confirm or Release.
	Tentative bool
	DryRun    bool
	// WantsReset asks for Verdict.Reset.
	WantsReset bool
	// Covered claims were answered by Follow, and a ledger passes over them.
	Covered bool
	// Held is set while the ledger holds a charge, a pending cost or a slot for the claim.
	Held bool
	// Ticket is for the ledger to find again what it holds.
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
	// WantsName asks for a call of Ledger.Name.
	WantsName bool
	// Granted is what an operator has added to the key's limit.
	Granted algo.Cost
	// At is when the claim was judged.
	At clock.Time
	// Level is the key's use with this request.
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

// Onset is a set of states that a key or zone has just entered. They are reported then, and not for each request.
type Onset uint8

// The onsets.
const (
	NearLimit Onset = 1 << iota
	OverLimit
	Banned
	// Full means that the zone dropped live keys, coarsened logs or refused for lack of room.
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

// Allowance returns the key's limit with its grant.
func (c *Claim) Allowance() algo.Cost { return c.Limit + c.Granted }

// Remaining returns how many more requests the key may make at once.
func (c *Claim) Remaining() algo.Cost {
	if c.Outcome != Admitted {
		return 0
	}
	return max(0, c.Allowance().Level()-c.Level).Requests()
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
			// The request is judged by the level that it met, so later requests do not count against it.
			c.Covered = c.Cost <= paid && prior.Level <= (c.Limit+prior.Granted).Level()
			if c.Covered {
				c.Verdict = Verdict{At: now, Granted: prior.Granted, Level: prior.Level, Reset: prior.Reset, Wait: max(0, c.delay(prior.Level)-(now.Sub(prior.At)))}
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
	if over := level - c.DelayAbove.Level(); over > 0 && c.Zone.Kind == Req && c.Cost > 0 {
		return c.Rate.Wait(over)
	}
	return 0
}
