package store

import (
	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/table"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// verb is what an op does. The script has the same list.
type verb uint8

const (
	// A job of these three is one decision.
	check  verb = iota // judge only
	hold               // judge, and add the charge to this node's lease
	charge             // judge and charge

	add    // charge without judging: charge as of at, or else level, or else stamps
	refund // give back a charge that was made at at and led to level
	read
	describe // read, with a window's limit, previous count and name
	export   // read, with a window's stamps
	copyKey  // describe and export, for a zone that is no longer shared
	ban
	banUntil // ban until at, unless the key is banned for longer
	reset
	grant
	setName
	restoreKey
	markRefused // among keys of equal use, a full zone keeps those that were refused
)

// op is one thing to do to one record. Times are on the store's clock.
type op struct {
	verb verb
	zone *zone.Zone
	key  table.Key

	rate                        algo.Rate
	limit, cost, credit, charge algo.Cost
	ban, span                   clock.Duration
	at                          clock.Time
	level                       algo.Level
	// release is how much of its lease on the record this node gives up with the op.
	release algo.Cost

	// undoes is set on the refund of a decision that came too late. The mirror may have seen the charge.
	undoes bool
	// data and stamps are what some verbs need besides.
	data   []byte
	stamps []algo.Stamp

	answer answer
	// superseded is set if a later op of the same call was for the same record.
	superseded bool
}
