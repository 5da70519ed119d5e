// Package adaptive moves a cap on requests in progress with a backend's health. Times and
// durations are microseconds, and the time is always a parameter.
//
// It uses the gradient method of Netflix's concurrency-limits and Envoy's adaptive concurrency
// filter. Answers are gathered in rounds, and after each
//
//	cap = cap × tolerated latency / measured latency + 1
//
// where the tolerated latency is one and a half times the baseline, that of the unloaded backend.
// Beyond a backend's capacity, latency grows in step with the requests in progress, so the cap
// settles at about one and a half times that capacity: always busy, with a short queue.
//
// The cap starts at its least, where the first baseline is measured. A backend may since have
// become slower for good, so while latency is high the cap is now and then halved for one round,
// a probe, which empties the queue and gives a new baseline. Probes go by the clock, so that all
// the proxies before a backend empty its queue together.
package adaptive

import (
	"math"
	"math/bits"
	"sync"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
)

const (
	tolerance = 1.5
	// jitter is a rise in latency that is always tolerated: schedulers alone cause as much.
	jitter = 2_000
	// toleratedFailures is the share of a round's answers that may fail without lowering the cap.
	toleratedFailures = 0.1

	// A round has at least so many answers and lasts at least so long. Until it has lasted
	// longRound, it also goes on while its mean is less precise than this share of itself.
	minAnswers    = 8
	shortestRound = 50_000
	longRound     = 1_000_000
	precision     = 0.05

	// While latency is this far above the baseline, each period starts with a probe. A period is
	// at least so long, and so many times the baseline.
	probeThreshold     = 1.2
	shortestPeriod     = 2_000_000
	latenciesInAPeriod = 48
	probesInAPeriod    = 16 // a probe lasts a period divided by this
)

// Outcome is how a request ended.
type Outcome uint8

// The outcomes.
const (
	Answered Outcome = iota
	Failed
	// Abandoned requests would have taken longer than they did, by an unknown time.
	Abandoned
)

// Cap is the cap of one key. The zero value is ready, and it is safe for concurrent use.
type Cap struct {
	mu          sync.Mutex
	used        clock.Time
	least, most float64
	value       float64
	baseline    float64    // 0 until the first round ends
	variance    float64    // of the latencies in recent rounds
	nextProbe   clock.Time // 0 while latency is low
	round       round
}

type round struct {
	// probeEnds is 0 unless the round is a probe.
	probeEnds clock.Time
	// stale counts down the answers to requests that an earlier cap admitted.
	stale             algo.Cost
	began             clock.Time
	peak              algo.Cost // of the requests in progress
	answers, failures float64
	sum, sumOfSquares float64 // of the answers' latencies
}

// Limit returns the cap, which lies between least and most. If they conflict, most holds.
func (c *Cap) Limit(now clock.Time, least, most algo.Cost) algo.Cost {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.used, c.least, c.most = now, float64(least), float64(most)
	c.value = c.clamp(c.value)
	return c.limit()
}

// LastUsed returns the time of the last call to Limit.
func (c *Cap) LastUsed() clock.Time {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.used
}

func (c *Cap) clamp(value float64) float64 { return min(max(value, c.least), c.most) }

func (c *Cap) limit() algo.Cost {
	if c.round.probeEnds != 0 {
		return algo.Cost(c.clamp(c.value / 2))
	}
	return algo.Cost(c.value)
}

func (c *Cap) tolerated() float64 { return max(c.baseline*tolerance, c.baseline+jitter) }

// Observe records a request that was admitted as one of inProgress. It returns the cap, and
// whether that has just changed.
func (c *Cap) Observe(now clock.Time, latency clock.Duration, inProgress algo.Cost, outcome Outcome) (limit algo.Cost, changed bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	before, r, took := c.limit(), &c.round, float64(latency)
	switch {
	case c.nextProbe != 0 && now >= c.nextProbe:
		c.round, c.nextProbe = round{probeEnds: c.nextProbe.Add(c.period() / probesInAPeriod), stale: max(r.peak, inProgress) - 1}, 0
		return c.limit(), c.limit() != before
	case r.stale > 0:
		r.stale--
		return before, false
	case outcome == Abandoned && (c.baseline == 0 || took <= c.tolerated()):
		return before, false
	case r.answers+r.failures == 0:
		r.began = now
	}
	r.peak = max(r.peak, inProgress)
	if outcome == Failed {
		r.failures++ // its latency is left out, since failing is often quick
	} else {
		r.answers, r.sum, r.sumOfSquares = r.answers+1, r.sum+took, r.sumOfSquares+took*took
	}
	if !r.complete(now) {
		return before, false
	}
	c.adjust(now)
	peak := r.peak
	c.round = round{}
	if changed = c.limit() != before; changed {
		c.round.stale = peak
	}
	return c.limit(), changed
}

// latency returns the mean and the variance of the round's latencies.
func (r *round) latency() (mean, variance float64) {
	if r.answers < 2 {
		return r.sum, 0
	}
	mean = r.sum / r.answers
	return mean, max(0, r.sumOfSquares-mean*r.sum) / (r.answers - 1)
}

// standardError returns that of the round's mean latency.
func (r *round) standardError(variance float64) float64 {
	return math.Sqrt(variance / max(1, r.answers))
}

func (r *round) complete(now clock.Time) bool {
	if r.probeEnds != 0 {
		return now >= r.probeEnds && r.answers+r.failures >= minAnswers/2
	}
	if algo.Cost(r.answers+r.failures) < max(minAnswers, r.peak) || now.Sub(r.began) < shortestRound {
		return false
	}
	mean, variance := r.latency()
	return r.standardError(variance) <= precision*mean || now.Sub(r.began) >= longRound
}

// adjust ends a round. The standard error is taken off the mean, so that a mix of quick and slow
// requests does not pass for overload.
func (c *Cap) adjust(now clock.Time) {
	r, probed := &c.round, c.round.probeEnds != 0
	if failed := r.failures / (r.answers + r.failures); failed > toleratedFailures {
		c.value = c.clamp(c.value * (1 - failed/2))
		return
	}
	mean, variance := r.latency()
	c.variance += (variance - c.variance) / 8
	measured := max(1, mean-r.standardError(variance))
	// A probe that is only somewhat slow may be queued behind other proxies' requests. If it set the
	// baseline, they would all raise each other's baselines without end.
	if c.baseline == 0 || (probed && measured > c.tolerated()) {
		c.baseline = max(1, mean+2*r.standardError(variance))
	}
	// A round of nothing but quick requests shows no variance of its own.
	c.baseline = min(c.baseline, max(1, mean+3*r.standardError(max(variance, c.variance))))
	if probed {
		return
	}

	before := c.value
	value := before*min(max(c.tolerated()/measured, 0.5), 2) + 1
	if measured > c.tolerated() {
		value = min(value, before)
	}
	// Good latency says nothing about a load far above the one that was tried.
	c.value = c.clamp(min(value, max(before, 2*float64(r.peak)+1)))

	c.nextProbe = 0
	if measured >= max(c.baseline*probeThreshold, c.baseline+jitter) {
		c.nextProbe = now.Truncate(c.period()).Add(c.period())
	}
}

// period is a power of two, so that proxies whose baselines differ a little agree on it.
func (c *Cap) period() clock.Duration {
	return 1 << bits.Len64(uint64(max(shortestPeriod, latenciesInAPeriod*c.baseline)))
}
