package store

import (
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// latencyBounds are the upper bounds of Stats.LatencyBuckets, in seconds.
var latencyBounds = [...]float64{.0001, .00025, .0005, .001, .0025, .005, .01, .025, .05, .1, .25, 1}

// Stats is the state of a store and its counts since this process first used it.
type Stats struct {
	// Up is set while the store, and in a Cluster every master, answers.
	Up bool
	// Commands counts script calls. One call carries all the work that was waiting.
	Commands uint64
	// Errors counts the calls and connection attempts that failed or came too late.
	Errors uint64
	// Fallbacks counts the decisions that on_error made.
	Fallbacks uint64
	// LatencyCount and LatencySum, in seconds, cover the calls that were answered.
	LatencyCount uint64
	LatencySum   float64
	// LatencyBuckets maps each upper bound to the number of calls that took no longer,
	// as Prometheus's constant histograms want it.
	LatencyBuckets map[float64]uint64
}

// counters counts what Stats reports.
type counters struct {
	commands, errors, fallbacks atomic.Uint64
	latencySum                  atomic.Int64
	latencies                   [len(latencyBounds) + 1]atomic.Uint64
}

func (c *counters) observe(latency time.Duration) {
	bucket, _ := slices.BinarySearch(latencyBounds[:], latency.Seconds())
	c.latencies[bucket].Add(1)
	c.latencySum.Add(int64(latency))
}

func (c *counters) stats() Stats {
	stats := Stats{
		Commands: c.commands.Load(), Errors: c.errors.Load(), Fallbacks: c.fallbacks.Load(),
		LatencySum: time.Duration(c.latencySum.Load()).Seconds(), LatencyBuckets: map[float64]uint64{},
	}
	for i := range c.latencies {
		stats.LatencyCount += c.latencies[i].Load()
		if i < len(latencyBounds) {
			stats.LatencyBuckets[latencyBounds[i]] = stats.LatencyCount
		}
	}
	return stats
}

// watchers are those who want to hear when the store goes down or comes back.
type watchers struct {
	mu  sync.Mutex
	all map[*func(bool, error)]struct{}
}

func (w *watchers) add(watch func(up bool, err error)) (cancel func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.all == nil {
		w.all = map[*func(bool, error)]struct{}{}
	}
	w.all[&watch] = struct{}{}
	return func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		delete(w.all, &watch)
	}
}

func (w *watchers) notify(up bool, err error) {
	w.mu.Lock()
	all := slices.Collect(maps.Keys(w.all))
	w.mu.Unlock()
	for _, watch := range all {
		(*watch)(up, err)
	}
}
