package store

import (
	"cmp"
	"slices"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/table"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

const (
	// A tally's charges are merged into no more stamps than this, and so are its refunds.
	mostStamps = 64
	// A zone with plain sync reports at this interval what it has admitted without the store.
	fallbackInterval = clock.Second / 10
)

// tally is what has happened to a key that the store has not been told.
type tally struct {
	key   table.Key
	next  *tally // in its chain
	zone  *zone.Zone
	rate  algo.Rate
	limit algo.Cost
	since clock.Time

	// touched is set if a request has come since the tally was last sent, scheduled while it waits
	// to fall due, and sending while its job is under way. With none of them it is dropped.
	touched, scheduled, sending bool
	// delayed is set if some of the charges were made while the store was down.
	// refused is set if a request was refused.
	delayed, refused bool
	// An operator has reset the key, or replaced its ban, before the rest happened.
	reset, banReplaced bool

	// A bucket has a sum, which refunds may make negative. A window has stamps.
	sum              algo.Level
	charges, refunds []algo.Stamp
	bannedUntil      clock.Time

	job job
}

func (t *tally) interval() clock.Duration { return cmp.Or(t.zone.SyncEvery, fallbackInterval) }

// stamp adds to a list of stamps, merging as far as the window allows. A log's take their latest
// time. Others take their first, or the error in the store's time could carry them over a boundary.
func (t *tally) stamp(stamps []algo.Stamp, at clock.Time, count algo.Cost) []algo.Stamp {
	window := &t.zone.Window
	if len(stamps) == mostStamps { // only an outage piles up so many
		stamps = algo.Log{Stamps: stamps}.Since(window.Cutoff(at)).Coarsen(mostStamps / 2).Stamps
	}
	start := at.Truncate(max(1, t.interval()/4))
	if window.Mode != algo.ModeLog {
		start, _ = window.Bounds(at)
	}
	i := len(stamps)
	for i > 0 && stamps[i-1].At() >= start {
		i--
	}
	if i == len(stamps) || (window.Mode != algo.ModeLog && window.Cutoff(stamps[i].At()) != window.Cutoff(at)) {
		return slices.Insert(stamps, i, algo.NewStamp(at, count))
	}
	if window.Mode == algo.ModeLog {
		at = max(at, stamps[i].At())
	} else {
		at = stamps[i].At()
	}
	stamps[i] = algo.NewStamp(at, min(stamps[i].Count()+count, algo.MaxLimit))
	return stamps
}

// unstamp takes back a charge made at a time, and reports whether it was still here.
func (t *tally) unstamp(at clock.Time, count algo.Cost) bool {
	if len(t.charges) == 0 || at < t.since {
		return false
	}
	last, window := &t.charges[len(t.charges)-1], &t.zone.Window
	if last.Count() < count || (window.Mode != algo.ModeLog && window.Cutoff(last.At()) != window.Cutoff(at)) {
		return false
	}
	*last = algo.NewStamp(last.At(), last.Count()-count)
	return true
}

// flush turns the tally into its job. The last op's answer is all that the store knows of the key.
func (t *tally) flush(p *pipeline) *job {
	now, ops := p.link.now(), t.job.ops[:0]
	push := func(v verb) *op {
		ops = append(ops, op{verb: v, zone: t.zone, key: t.key, rate: t.rate, limit: t.limit, span: max(t.interval(), now.Sub(t.since))})
		return &ops[len(ops)-1]
	}
	if t.reset {
		push(reset)
	}
	if t.banReplaced {
		push(ban).ban = max(0, t.bannedUntil.Sub(now))
	} else if t.bannedUntil > now {
		push(banUntil).at = p.storeTime(t.bannedUntil)
	}
	if len(t.charges) > 0 {
		push(add).stamps = p.storeStamps(t.charges)
	}
	for _, stamp := range t.refunds {
		o := push(refund)
		o.at, o.charge = p.storeTime(stamp.At()), stamp.Count()
	}
	if t.refused {
		push(markRefused)
	}
	switch {
	case t.zone.Kind == zone.Window:
		push(export)
	case t.sum == 0:
		push(read)
	case t.delayed || t.zone.SyncEvery == 0:
		// Only what has not drained is owed. An outage's whole traffic would shut the key out.
		o := push(add)
		o.level, o.span = min(t.sum, t.zone.KeyState(now, t.key).Level), 0
	default:
		push(add).level = t.sum
	}
	t.job.ops, t.job.tally, t.since = ops, t, now
	t.touched, t.sending = false, true
	t.delayed, t.refused, t.reset, t.banReplaced = false, false, false, false
	t.sum, t.charges, t.refunds, t.bannedUntil = 0, t.charges[:0], nil, 0
	return &t.job
}

// adopt makes the node's mirror of the key the store's answer, with the charges made since it was
// asked. With mayLower unset, it leaves a higher count as it is.
func (t *tally) adopt(now clock.Time, mayLower bool) {
	z, j := t.zone, &t.job
	a := &j.ops[len(j.ops)-1].answer
	if t.reset {
		return
	}
	found := a.keyState(z, j)
	found.Level, found.Stamps = found.Level+t.sum, append(found.Stamps, t.charges...)
	if z.Kind != zone.Conn && (mayLower || found.Level > z.KeyState(now, t.key).Level) {
		z.SetMirror(now, t.key, found)
	}
	if t.bannedUntil == 0 && !t.banReplaced && (a.banLeft > 0 || now < z.LastBanEnd()) {
		_ = zone.Local{}.Ban(now, z, t.key, a.banLeft) // without room, the key is refused by its use alone
	}
}
