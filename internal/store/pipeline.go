package store

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/rueidis"

	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/table"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

const (
	// So many ops keep one call to a millisecond or two of the store's time.
	mostUrgentInBatch, mostBulkInBatch = 256, 256
	// Work that no request waits for is kept through a short outage, within these bounds.
	longestQueue, queuedLife = 1 << 17, 5 * clock.Second

	probeEvery = 200 * time.Millisecond
)

var (
	errDown     = errors.New("the store does not answer")
	errBadClock = errors.New("the store ran no call in time, or its clock jumps")
)

// pipeline carries the work of a single server, or of one Cluster slot. It has one call in flight,
// and all that arrives meanwhile goes in the next: the busier the node, the less a request costs
// the store. Jobs are sent once and never again.
//
// Once a call fails the pipeline is down. Requests then pass it by, and it probes until the store is back.
type pipeline struct {
	link *Link
	// probe is a key of this pipeline.
	probe table.Key
	wake  chan struct{}
	up    atomic.Bool
	// offset is the store's clock less this node's, too large by at most a round trip.
	offset atomic.Int64
	// answered is the store's time at its latest answer.
	answered clock.AtomicTime

	mu sync.Mutex
	// Requests' jobs are urgent, and keep their order. Bulk jobs never make them wait long.
	urgent, bulk []*job
	busy         bool
	err          error // why the pipeline is down; nil until it has been tried

	batch batch
}

// await runs a job and waits for it until the deadline. After an error the job is not the caller's.
func (p *pipeline) await(j *job, deadline time.Time) error {
	p.submit(j)
	return p.wait(j, deadline)
}

// submit and wait are the two halves of await.
func (p *pipeline) submit(j *job) {
	j.state.Store(awaited)
	p.post(&p.urgent, j)
}

func (p *pipeline) wait(j *job, deadline time.Time) error {
	j.timer.Reset(time.Until(deadline))
	select {
	case <-j.done:
		j.timer.Stop()
	case <-j.timer.C:
		if j.state.CompareAndSwap(awaited, abandoned) {
			err := p.link.errTimeout()
			p.fail(err)
			return err
		}
		<-j.done
	}
	return j.err
}

// enqueue runs ops in their turn among requests' jobs, and waits for nothing.
func (p *pipeline) enqueue(ops ...op) { p.post(&p.urgent, &job{ops: ops}) }

// post queues jobs, of which all or none are awaited.
func (p *pipeline) post(queue *[]*job, jobs ...*job) {
	now := p.link.now()
	for _, j := range jobs {
		j.queued = now
	}
	p.mu.Lock()
	accepted := len(*queue) < longestQueue && (p.up.Load() || (jobs[0].done == nil && p.link.running()))
	if accepted {
		*queue = append(*queue, jobs...)
	}
	p.mu.Unlock()
	if !accepted {
		for _, j := range jobs {
			p.drop(j)
		}
	}
	p.wakeUp()
}

func (p *pipeline) wakeUp() {
	select {
	case p.wake <- struct{}{}:
	default:
	}
}

// drop fails a job that was not sent.
func (p *pipeline) drop(j *job) {
	j.err = errDown
	p.finish(j)
}

func (p *pipeline) run() {
	var jobs []*job
	for p.link.running() {
		if !p.up.Load() {
			p.recover()
			continue
		}
		// Requests that the last call set free are about to bring more, and should share this one.
		runtime.Gosched()
		if jobs = p.take(jobs[:0]); len(jobs) > 0 {
			p.send(jobs)
			clear(jobs)
			continue
		}
		select {
		case <-p.wake:
		case <-p.link.stopped:
		}
	}
	p.up.Store(false)
	p.dropQueued(func(*job) bool { return true })
}

func (p *pipeline) take(jobs []*job) []*job {
	p.mu.Lock()
	defer p.mu.Unlock()
	shift := func(queue *[]*job, most int) {
		n := 0
		for ops := 0; n < len(*queue) && ops < most; n++ {
			ops += len((*queue)[n].ops)
		}
		jobs = append(jobs, (*queue)[:n]...)
		if clear((*queue)[:n]); n == len(*queue) && cap(*queue) <= 4*most {
			*queue = (*queue)[:0]
		} else {
			*queue = (*queue)[n:]
		}
	}
	shift(&p.urgent, mostUrgentInBatch)
	shift(&p.bulk, mostBulkInBatch)
	p.busy = len(jobs) > 0
	return jobs
}

func (p *pipeline) idle() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return !p.busy && len(p.urgent)+len(p.bulk) == 0
}

func (p *pipeline) send(jobs []*job) {
	_, err := p.call(jobs)
	if err != nil {
		p.fail(err)
	}
	for _, j := range jobs {
		j.err = err
		p.finish(j)
	}
}

// finish hands a job back. If its request has stopped waiting, the decision is undone.
func (p *pipeline) finish(j *job) {
	admitted := j.err == nil && j.decides() && j.outcome() == zone.Admitted
	for i := range j.ops {
		o := &j.ops[i]
		if o.release > 0 {
			p.link.leases.add(o.zone, &o.key, -o.release)
		}
		switch {
		case admitted && o.verb == hold:
			p.link.leases.granted(o.zone, &o.key, o.charge, j.sent)
		case j.err == nil && o.zone.Kind == zone.Conn && o.zone.SyncEvery > 0:
			p.link.leases.learn(o.zone, &o.key, o.answer.others, j.sent)
		}
	}
	switch {
	case j.tally != nil:
		p.link.tallies.adopt(j.tally)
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

// call has the store run the jobs, and returns how long that took.
func (p *pipeline) call(jobs []*job) (time.Duration, error) {
	link, client := p.link, *p.link.client.Load()
	callTimeout := link.callTimeout()
	ctx, cancel := context.WithTimeout(context.Background(), callTimeout)
	defer cancel()
	p.batch.fill(jobs)
	keys := p.batch.keys(link.prefix)

	// Only a call that the store says it has not run is made again.
	command, text := "EVALSHA", link.script.sha
	for range 4 {
		sent, began := link.now(), time.Now()
		argument := p.batch.argument(link, sent.Add(clock.Duration(p.offset.Load())), clock.FromStd(callTimeout))
		link.counters.commands.Add(1)
		// The first key alone routes the call: the client would panic at keys of several slots.
		reply, err := client.Do(ctx, client.B().Arbitrary(command).Args(text, strconv.Itoa(len(keys))).
			Keys(keys[0]).Args(keys[1:]...).Args(argument).Build()).AsBytes()
		if refusal, ok := rueidis.IsRedisErr(err); ok && refusal.IsNoScript() {
			command, text = "EVAL", link.script.source
			continue
		} else if err != nil {
			p.batch = batch{} // the client may still be reading it
			if errors.Is(err, context.DeadlineExceeded) || errors.Is(err, os.ErrDeadlineExceeded) {
				err = link.errTimeout()
			}
			return 0, err
		}
		took := time.Since(began)
		link.counters.observe(took)
		storeNow, ran, err := readAnswers(reply, jobs)
		if err != nil {
			return 0, err
		}
		// A slow answer says little about the clock.
		if !ran || took <= link.timeout() {
			p.offset.Store(int64(storeNow.Sub(sent)))
		}
		if ran {
			p.answered.Store(storeNow)
			for _, j := range jobs {
				j.sent, j.storeNow = sent, storeNow
			}
			return took, nil
		}
	}
	return 0, errBadClock
}

// fail takes the pipeline down, and frees the requests that wait in its queue.
func (p *pipeline) fail(err error) {
	p.mu.Lock()
	wasUp := p.up.Swap(false)
	if wasUp {
		p.err = err
	}
	p.mu.Unlock()
	if wasUp {
		p.link.counters.errors.Add(1)
		p.dropQueued(func(j *job) bool { return j.done != nil })
		p.wakeUp()
		p.link.changed()
	}
}

func (p *pipeline) dropQueued(unwanted func(*job) bool) {
	var dropped []*job
	p.mu.Lock()
	for _, queue := range []*[]*job{&p.urgent, &p.bulk} {
		*queue = slices.DeleteFunc(*queue, func(j *job) bool {
			if unwanted(j) {
				dropped = append(dropped, j)
				return true
			}
			return false
		})
	}
	p.mu.Unlock()
	for _, j := range dropped {
		p.drop(j)
	}
}

// probeZone's records are written only to see that the store takes writes: a full one, or a
// master turned replica, still answers reads.
var probeZone = &zone.Zone{State: &zone.State{Kind: zone.Conn}, ID: "probe"}

func (p *pipeline) probeOp() op {
	return op{verb: ban, zone: probeZone, key: p.probe, ban: clock.Second}
}

// recover probes the store, and then brings the pipeline up or waits a while.
func (p *pipeline) recover() {
	probe := []*job{{ops: []op{p.probeOp()}}}
	took, err := p.call(probe)
	if err == nil && took > p.link.timeout() { // it may have had to connect first
		if took, err = p.call(probe); err == nil && took > p.link.timeout() {
			err = p.link.errTimeout()
		}
	}
	now := p.link.now()
	p.dropQueued(func(j *job) bool { return now.Sub(j.queued) > queuedLife && !j.keeps() })
	p.mu.Lock()
	p.err, p.busy = err, false
	p.up.Store(err == nil)
	p.mu.Unlock()
	if p.link.changed(); err != nil {
		p.link.counters.errors.Add(1)
		select {
		case <-time.After(probeEvery):
		case <-p.link.stopped:
		}
	}
}

// status returns why the pipeline is down, and whether it has been tried at all.
func (p *pipeline) status() (tried bool, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.up.Load() || p.err != nil, p.err
}

func (l *Link) errTimeout() error { return fmt.Errorf("no answer within %s", l.timeout()) }

// check takes the pipeline down unless the store answers it in time.
func (p *pipeline) check() {
	j := awaitedJob()
	j.ops = append(j.ops, p.probeOp())
	if p.await(j, time.Now().Add(p.link.timeout())) == nil {
		j.recycle()
	}
}
