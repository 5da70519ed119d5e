package store

import (
	"cmp"
	"context"
	"errors"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/redis/rueidis"

	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

var errBadClock = errors.New("the store ran no call in time, or its clock jumps")

// calls is what a pipeline needs to have each job run exactly once.
//
// Calls are numbered, and the store keeps a receipt of a node's last one. A call whose answer does
// not come is made again under the same number, without its decisions, which on_error has made by
// then. If the first try ran after all, the store answers with the receipt, and the decisions that it
// admitted are undone. A receipt that is older than an answered call means that the store has lost data.
type calls struct {
	sequence, acknowledged int64
	// unanswered and undecided are the jobs of a failed call that are sent again, and its decisions.
	unanswered, undecided []*job
	batch                 batch
	// lossFound is the store's time when it was last found to have lost data.
	lossFound clock.Time
	// outOfMemory is when the store last said so.
	outOfMemory time.Time
}

// send has the store run the jobs. If that fails, it takes the pipeline down.
func (p *pipeline) send(jobs []*job) error {
	if p.reachable.Load() || p.sequence == 0 {
		p.sequence++
	}
	p.unanswered = nil
	for range 4 {
		r, err := p.call(jobs)
		switch {
		case err != nil && strings.Contains(err.Error(), "OOM") && time.Since(p.outOfMemory) > time.Minute:
			p.outOfMemory = time.Now()
			continue
		case err != nil:
			return p.callFailed(jobs, err)
		case r.status == callsLost:
			p.lossFound = r.now
			jobs = p.restoreAfterLoss(jobs, r.lastCall)
			continue
		case r.status == badClock:
			continue
		case r.status == repeated:
			p.keepForRetry(jobs)
			p.finishUnanswered(&r)
		default:
			p.answered.Store(r.now)
			for _, j := range jobs {
				j.sent, j.storeNow = r.sent, r.now
				p.finish(j, true)
			}
		}
		p.acknowledged, p.undecided = p.sequence, nil
		p.reachable.Store(true)
		return nil
	}
	return p.callFailed(jobs, errBadClock)
}

func (p *pipeline) callFailed(jobs []*job, err error) error {
	p.reachable.Store(false)
	p.fail(err)
	p.keepForRetry(jobs)
	return err
}

// keepForRetry keeps the jobs of a call that may or may not have run, and frees their waiters.
func (p *pipeline) keepForRetry(jobs []*job) {
	for _, j := range jobs {
		j.abandon()
		if j.decides() {
			p.undecided = append(p.undecided, j)
		} else if j.mustRun() {
			p.unanswered = append(p.unanswered, j)
		}
	}
}

// finishUnanswered ends the jobs of a call that the store has turned out to have run.
func (p *pipeline) finishUnanswered(r *reply) {
	for _, j := range p.unanswered {
		p.finish(j, false)
	}
	p.unanswered = nil
	if len(r.outcomes) != len(p.undecided) { // it was a later try that ran
		return
	}
	for n, j := range p.undecided {
		j.sent, j.storeNow = r.sent, r.lastCall
		for i := range j.ops {
			j.ops[i].answer = answer{outcome: r.outcomes[n]}
		}
		p.finish(j, false)
	}
}

// finish ends a job that the store has run. A decision whose request has stopped waiting is undone.
func (p *pipeline) finish(j *job, answered bool) {
	link := p.link
	admitted := j.decides() && j.outcome() == zone.Admitted
	for i := range j.ops {
		o := &j.ops[i]
		if o.release > 0 {
			link.leases.add(o.zone, &o.key, -o.release)
		}
		switch {
		case admitted && o.verb == hold:
			link.leases.granted(o.zone, &o.key, o.charge, j.sent)
		case o.verb == add && j.tally == nil:
			link.tallies.stripe(&o.key).queuedCharges.Add(-1)
		case o.undoes:
			link.refresh(o.zone, o.key)
		case o.verb == ban || o.verb == reset || o.verb == grant:
			link.changes.publish(o.zone, &o.key)
		case answered && o.zone.Kind == zone.Conn && o.zone.SyncEvery > 0:
			link.leases.learn(o.zone, &o.key, o.answer.others, j.sent)
		}
	}
	switch {
	case j.tally != nil:
		link.tallies.finish(j.tally, answered)
	case j.state.CompareAndSwap(awaited, finished):
		j.done <- struct{}{}
	case admitted:
		for i := range j.ops {
			if undo, needed := j.ops[i].undo(j.storeNow); needed {
				p.enqueue(undo)
			}
		}
	}
}

// shrinkable returns the zones that the script may drop keys from, if the store has lately been out of memory.
func (p *pipeline) shrinkable() []*zone.Zone {
	if time.Since(p.outOfMemory) > time.Minute {
		return nil
	}
	const most = 64
	zones := slices.SortedFunc(p.link.zones.mirrors, func(a, b *zone.Zone) int { return cmp.Compare(b.Size, a.Size) })
	return zones[:min(len(zones), most)]
}

// call runs the script once.
func (p *pipeline) call(jobs []*job) (reply, error) {
	link, client, limit := p.link, p.link.clients.Load().decisions, p.link.callTimeout()
	ctx, cancel := context.WithTimeout(context.Background(), limit)
	defer cancel()
	p.dropLostRefunds(jobs)
	p.batch.fill(jobs, p.shrinkable())
	keys, sent := p.batch.keys(p), link.now()
	argument := p.batch.argument(p, p.storeTime(sent), clock.FromStd(limit))
	run := func(command, script string) ([]byte, error) {
		link.counters.commands.Add(1)
		// The first key alone routes the call: the client would panic at keys of several slots.
		return client.Do(ctx, client.B().Arbitrary(command).Args(script, strconv.Itoa(len(keys))).
			Keys(keys[0]).Args(keys[1:]...).Args(argument).Build()).AsBytes()
	}

	began := clock.Now()
	text, err := run("EVALSHA", link.script.sha)
	if refusal, ok := rueidis.IsRedisErr(err); ok && refusal.IsNoScript() {
		text, err = run("EVAL", link.script.source)
	}
	if err != nil {
		p.batch = batch{} // the client may still be reading it
		if errors.Is(err, context.DeadlineExceeded) || errors.Is(err, os.ErrDeadlineExceeded) {
			err = link.errTimeout()
		}
		return reply{}, err
	}
	took := clock.Now().Sub(began).Std()
	link.counters.observe(took)
	r, err := readReply(text, jobs, len(p.batch.zones))
	if err != nil {
		return r, err
	}
	r.sent = sent
	// A slow answer says little about the clock.
	if r.status == badClock || took <= link.timeout() || p.answered.Load() == 0 {
		p.offset.Store(int64(r.now.Sub(sent)))
	}
	for i, evicted := range r.evicted {
		if evicted > 0 {
			link.zones.noteEvictions(p.batch.zones[i], uint64(evicted))
		} else if evicted < 0 {
			link.unbounded.Store(true)
		}
	}
	return r, nil
}

// storeTime converts a time on this node's clock.
func (p *pipeline) storeTime(at clock.Time) clock.Time {
	return at.Add(clock.Duration(p.offset.Load()))
}
