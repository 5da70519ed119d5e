package zone

import (
	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/table"
)

// Ledger judges claims and keeps the counts. Local keeps them in this process; a store shares them.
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
	// Adjust replaces the charge of a held rate claim that is not tentative. What is given back
	// comes out of the window that was charged. What is added counts from now, even past the limit.
	Adjust(now clock.Time, claim *Claim, charge algo.Cost)
	// Name tells a named zone the text that a key is the digest of. It must be no secret.
	Name(now clock.Time, zone *Zone, key table.Key, name string)

	// Inspect returns what the zone knows of a key.
	Inspect(now clock.Time, zone *Zone, key table.Key) (Usage, error)
	// Export calls each with every key of the zone, until it returns false. each may block.
	Export(now clock.Time, zone *Zone, each func(Usage) bool) error
	// Reset forgets what a key has used, and lifts its ban. Slots in use stay taken.
	Reset(now clock.Time, zone *Zone, key table.Key) error
	// Ban refuses a key for the duration; 0 lifts its ban.
	Ban(now clock.Time, zone *Zone, key table.Key, duration clock.Duration) error
	// Grant adds to a key's limit for the present window. A negative amount takes a grant back.
	Grant(now clock.Time, zone *Zone, key table.Key, amount algo.Cost) error
}

// Local is the ledger of one process.
type Local struct{}

var _ Ledger = Local{}
