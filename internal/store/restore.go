package store

import (
	"cmp"
	"slices"

	"go.uber.org/zap"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/table"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// reason is why a node sends the store what it knows of a zone. lua/6-restore.lua has the same list,
// and works out from it how much of that is missing.
type reason uint8

const (
	// ownCounts were made before the zone had sync. They are added to the store's.
	ownCounts reason = iota
	// copiedCounts are the store's, from when the zone lost sync, and the node's own since.
	copiedCounts
	// savedMirror is what the node knew before it started, or from another link.
	savedMirror
	// lostData is a mirror of counts that the store has lost, or has never been told.
	lostData
)

// endOfTime is later than any other.
const endOfTime = clock.Time(1 << 60)

// restore is the sending of a zone's keys. Each goes once, in the background or ahead of the first
// job for it, so the store never judges a key without what this node knows of it.
type restore struct {
	zone   *zone.Zone
	reason reason
	// heardAt is the store's time when it last answered, and keptUntil that up to which it has lost nothing.
	heardAt, keptUntil clock.Time
}

// restore has every pipeline send its share of a zone.
func (l *Link) restore(r *restore) {
	pipelines := l.pipelines[:]
	if l.width.Load() == 1 {
		pipelines = pipelines[:1]
	}
	for i := range pipelines {
		p := &pipelines[i]
		p.update(func() { p.newRestores = append(p.newRestores, r) })
	}
}

// beginRestores lists the keys to be sent. A key that is listed already keeps its first reason.
func (p *pipeline) beginRestores(restores []*restore) {
	if len(p.unrestored) == 0 && p.overflowed.Swap(false) {
		restores = append(restores, p.link.zones.restores(endOfTime, 0)...)
	}
	for _, r := range restores {
		for _, key := range r.zone.Keys() {
			if id := (stateKey{r.zone.State, key}); p.link.pipeline(&key) == p && p.unrestored[id] == nil {
				p.markUnrestored(id, r)
			}
		}
	}
}

func (p *pipeline) markUnrestored(id stateKey, r *restore) {
	if p.unrestored == nil {
		p.unrestored = map[stateKey]*restore{}
	}
	p.unrestored[id] = r
}

// restoreAfterLoss returns the jobs to send in place of those that the store has refused to run,
// since it has lost the calls after one at keptUntil.
func (p *pipeline) restoreAfterLoss(jobs []*job, keptUntil clock.Time) []*job {
	p.failures.Add(1)
	p.acknowledged, p.undecided = 0, nil
	p.logLoss(jobs)
	p.link.probeAll()
	jobs = slices.DeleteFunc(jobs, func(j *job) bool {
		if j.restore != nil {
			p.markUnrestored(stateKey{j.restore.zone.State, j.ops[0].key}, j.restore)
		}
		return j.restore != nil
	})
	p.mu.Lock()
	restores := p.newRestores
	p.newRestores = nil
	p.mu.Unlock()
	p.beginRestores(append(restores, p.link.zones.restores(p.answered.Load(), keptUntil)...))
	return p.withRestores(jobs)
}

// dropLostRefunds keeps the refund of a charge that the store may have lost from coming out of
// other requests' charges. The count that this node restored was without it.
func (p *pipeline) dropLostRefunds(jobs []*job) {
	for _, j := range jobs {
		for i := range j.ops {
			if o := &j.ops[i]; o.verb == refund && o.at < p.lossFound {
				o.verb = read
			}
		}
	}
}

// logLoss also says how many requests were in a call whose answer never came. If the store ran that
// call and another node saw the result, they are restored and then charged again.
func (p *pipeline) logLoss(jobs []*job) {
	var unanswered algo.Cost
	for _, j := range jobs {
		for i := range j.ops {
			if o := &j.ops[i]; o.verb == add && !p.reachable.Load() {
				unanswered += o.charge + (o.level + algo.Request - 1).Requests()
				for _, stamp := range o.stamps {
					unanswered += stamp.Count()
				}
			}
		}
	}
	// The pipelines of a sharded store all find the same loss.
	if now := p.link.now(); unanswered > 0 || now.Sub(p.link.lossLogged.Load()) > 5*clock.Second {
		p.link.lossLogged.Store(now)
		p.link.logger.Load().Warn("store has lost data; restoring what this node knows", zap.Int64("unanswered_requests", int64(unanswered)))
	}
}

// withRestores puts before the jobs those that restore their keys, and a share of the other keys.
func (p *pipeline) withRestores(jobs []*job) []*job {
	if len(p.unrestored) == 0 {
		p.unrestored = nil // a map never shrinks
		return jobs
	}
	queued := p.queuedCharges(jobs)
	var restores []*job
	send := func(id stateKey, r *restore) {
		delete(p.unrestored, id)
		if j := p.restoreJob(r, id.key, queued[id]); j != nil && !p.forward(j) {
			restores = append(restores, j)
		}
	}
	for _, j := range jobs {
		for i := range j.ops {
			id := stateKey{j.ops[i].zone.State, j.ops[i].key}
			if r := p.unrestored[id]; r != nil {
				send(id, r)
			}
		}
	}
	for id, r := range p.unrestored {
		if len(restores) >= mostInBatch/2 {
			break
		}
		send(id, r)
	}
	return append(restores, jobs...)
}

// charges is what a node has counted for a key and the store has yet to be told.
type charges struct {
	level  algo.Level
	stamps []algo.Stamp // on the store's clock
}

func (p *pipeline) queuedCharges(jobs []*job) map[stateKey]charges {
	queued := map[stateKey]charges{}
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, j := range slices.Concat(jobs, p.urgent) {
		for i := range j.ops {
			if o := &j.ops[i]; o.verb == add {
				id := stateKey{o.zone.State, o.key}
				sum := queued[id]
				sum.level += o.level + o.charge.Level()
				sum.stamps = append(append(sum.stamps, o.stamps...), algo.NewStamp(cmp.Or(o.at, endOfTime), o.charge))
				queued[id] = sum
			}
		}
	}
	return queued
}

// restoreJob returns the job that sends a key, or nil if there is nothing to send. It leaves out
// the charges that are on their way to the store by themselves.
func (p *pipeline) restoreJob(r *restore, key table.Key, unsent charges) *job {
	z, now, stripe := r.zone, p.link.now(), p.link.tallies.stripe(&key)
	stripe.Lock()
	known := z.KeyState(now, key)
	if t := *stripe.find(z, &key); t != nil {
		unsent.level += t.sum
		unsent.stamps = append(unsent.stamps, p.storeStamps(t.charges)...)
	}
	stripe.Unlock()

	known.Level, known.Stamps = max(0, known.Level-unsent.level), p.storeStamps(known.Stamps)
	if z.Kind == zone.Window {
		known.Level = 0
		cutoff := p.storeTime(z.Window.Cutoff(now))
		for _, stamp := range unsent.stamps {
			if stamp.At() < cutoff {
				known.Previous -= stamp.Count()
			} else {
				known.Stamps = withoutNewest(known.Stamps, stamp.Count())
			}
		}
	}
	chargedAt := p.storeTime(known.ChargedAt)
	if chargedAt.Add(clock.FromStd(p.link.callTimeout())) < r.keptUntil || z.Kind == zone.Conn {
		known.Level, known.Stamps, known.Previous = 0, nil, 0
	}
	if known.Level == 0 && len(known.Stamps) == 0 && known.Previous <= 0 && known.BannedUntil <= now && known.Granted == 0 {
		return nil
	}

	data := appendNumbers([]byte{byte(r.reason)}, r.heardAt, chargedAt, p.storeTime(known.BannedUntil))
	data = appendNumbers(appendNumbers(data, known.Previous, known.Granted), p.storeTime(known.GrantEnds))
	ops := []op{{verb: restoreKey, zone: z, key: key, limit: known.Limit, level: known.Level, data: data, stamps: known.Stamps}}
	if known.Name != "" {
		ops = append(ops, nameOp(z, key, known.Name))
	}
	return &job{ops: ops, restore: r}
}

// storeStamps returns a copy of stamps, on the store's clock.
func (p *pipeline) storeStamps(stamps []algo.Stamp) []algo.Stamp {
	return shifted(stamps, clock.Duration(p.offset.Load()))
}

func shifted(stamps []algo.Stamp, by clock.Duration) []algo.Stamp {
	moved := make([]algo.Stamp, len(stamps))
	for i, stamp := range stamps {
		moved[i] = algo.NewStamp(stamp.At().Add(by), stamp.Count())
	}
	return moved
}

func withoutNewest(stamps []algo.Stamp, count algo.Cost) []algo.Stamp {
	for len(stamps) > 0 {
		last := &stamps[len(stamps)-1]
		if last.Count() > count {
			*last = algo.NewStamp(last.At(), last.Count()-count)
			break
		}
		stamps, count = stamps[:len(stamps)-1], count-last.Count()
	}
	return stamps
}
