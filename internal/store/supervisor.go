package store

import (
	"time"

	"go.uber.org/zap"
)

const (
	tick = 250 * time.Millisecond
	// The store is said to be back only after this long, so that one which comes and goes is logged once.
	steadyAfter = time.Second
	// A link that no config uses lasts this long after its last work, for requests in flight.
	linger = time.Minute
)

// supervise reports the store's health, renews leases and looks after the zones.
func (l *Link) supervise() {
	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	var report healthReport
	lastNeeded := time.Now()
	for ticks := 0; ; l.reportHealth(&report) {
		select {
		case <-l.stopped:
			return
		case <-l.healthChanged:
			continue
		case <-ticker.C:
			ticks++
		}
		holding := l.renewLeases()
		if !l.unused.Load() || (l.anyReachable() && (holding || l.copies.Load() > 0)) {
			lastNeeded = time.Now()
		} else if time.Since(lastNeeded) > linger {
			l.stop()
		}
		const perSecond = int(time.Second / tick)
		if ticks%perSecond == 0 {
			l.refusals.sweep(l.now())
			// A node without requests must also know when the store is down. The stride visits a
			// Cluster's masters in turn.
			const stride = 11
			l.pipelines[ticks/perSecond*stride%max(1, int(l.width.Load()))].probe()
		}
		if ticks%perSecond == 1 {
			l.reviewZones()
		}
	}
}

// everySecond repeats a task that waits for the store, until the link stops.
func (l *Link) everySecond(task func()) {
	for {
		select {
		case <-l.stopped:
			return
		case <-time.After(time.Second):
			task()
		}
	}
}

// renewLeases reports whether this node holds any. It skips a pipeline that is far behind.
func (l *Link) renewLeases() (holding bool) {
	const longestQueue = 1 << 17
	renewals, holding := l.leases.due(l.now())
	for i := range renewals {
		p := l.pipeline(&renewals[i].key)
		p.update(func() {
			if p.reachable.Load() && len(p.bulk) < longestQueue {
				p.bulk = append(p.bulk, &job{ops: renewals[i : i+1]})
			}
		})
	}
	return holding
}

// probeAll follows trouble in one pipeline. Its server may carry others, whose requests should not
// each have to find out.
func (l *Link) probeAll() {
	for i := range l.width.Load() {
		l.pipelines[i].probe()
	}
}

// healthReport is what has been said of the store.
type healthReport struct {
	down, unbounded bool
	errors          uint64
	steady          time.Time // since when there has been no error
}

func (l *Link) reportHealth(report *healthReport) {
	tried, err := l.status()
	if tried {
		l.markTried()
	}
	failures, logger := l.counters.errors.Load(), l.logger.Load()
	if err != nil || failures != report.errors {
		report.errors, report.steady = failures, time.Now()
	}
	switch addresses := zap.Strings("addresses", l.options.InitAddress); {
	case l.unused.Load():
	case err != nil && !report.down:
		report.down, err = true, l.withoutSecrets(err)
		logger.Error("store is down; on_error applies until it is back", addresses, zap.Error(err))
		l.probeAll()
		l.watchers.notify(false, err)
	case tried && report.down && time.Since(report.steady) >= steadyAfter:
		report.down = false
		logger.Info("store is back; limits are shared again", addresses)
		l.watchers.notify(true, nil)
	case l.unbounded.Load() && !report.unbounded:
		report.unbounded = true
		logger.Error("zones are not kept to their size in the store; that takes Redis 6.2 or later, "+
			"and a user with "+indexRights, addresses)
	}
}

const indexRights = "+zadd +zrem +zcard +zrange +zrandmember"
