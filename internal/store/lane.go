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

// lane carries the work of a single server, or of one Cluster slot. It has one call in flight,
// and all that arrives meanwhile goes in the next: the busier the node, the less a request costs
// the store. Jobs are sent once and never again.
//
// Once a call fails the lane is down. Requests then pass it by, and it probes until the store is back.
type lane struct {
	link *Link
	// probe is a key of this lane.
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
	err          error // why the lane is down; nil until it has been tried

	batch batch
}

// await runs a job and waits for it until the deadline. After an error the job is not the caller's.
func (ln *lane) await(j *job, deadline time.Time) error {
	ln.submit(j)
	return ln.wait(j, deadline)
}

// submit and wait are the two halves of await.
func (ln *lane) submit(j *job) {
	j.state.Store(awaited)
	ln.post(&ln.urgent, j)
}

func (ln *lane) wait(j *job, deadline time.Time) error {
	j.timer.Reset(time.Until(deadline))
	select {
	case <-j.done:
		j.timer.Stop()
	case <-j.timer.C:
		if j.state.CompareAndSwap(awaited, abandoned) {
			err := ln.link.errTimeout()
			ln.fail(err)
			return err
		}
		<-j.done
	}
	return j.err
}

// tell runs ops in their turn among requests' jobs, and waits for nothing.
func (ln *lane) tell(ops ...op) { ln.post(&ln.urgent, &job{ops: ops}) }

// post queues jobs, of which all or none are awaited.
func (ln *lane) post(queue *[]*job, jobs ...*job) {
	now := ln.link.now()
	for _, j := range jobs {
		j.queued = now
	}
	ln.mu.Lock()
	accepted := len(*queue) < longestQueue && (ln.up.Load() || (jobs[0].done == nil && ln.link.running()))
	if accepted {
		*queue = append(*queue, jobs...)
	}
	ln.mu.Unlock()
	if !accepted {
		for _, j := range jobs {
			ln.drop(j)
		}
	}
	ln.nudge()
}

func (ln *lane) nudge() {
	select {
	case ln.wake <- struct{}{}:
	default:
	}
}

// drop fails a job that was not sent.
func (ln *lane) drop(j *job) {
	j.err = errDown
	ln.finish(j)
}

func (ln *lane) run() {
	var jobs []*job
	for ln.link.running() {
		if !ln.up.Load() {
			ln.recover()
			continue
		}
		// Requests that the last call set free are about to bring more, and should share this one.
		runtime.Gosched()
		if jobs = ln.take(jobs[:0]); len(jobs) > 0 {
			ln.send(jobs)
			clear(jobs)
			continue
		}
		select {
		case <-ln.wake:
		case <-ln.link.stopped:
		}
	}
	ln.up.Store(false)
	ln.dropQueued(func(*job) bool { return true })
}

func (ln *lane) take(jobs []*job) []*job {
	ln.mu.Lock()
	defer ln.mu.Unlock()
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
	shift(&ln.urgent, mostUrgentInBatch)
	shift(&ln.bulk, mostBulkInBatch)
	ln.busy = len(jobs) > 0
	return jobs
}

func (ln *lane) idle() bool {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	return !ln.busy && len(ln.urgent)+len(ln.bulk) == 0
}

func (ln *lane) send(jobs []*job) {
	_, err := ln.call(jobs)
	if err != nil {
		ln.fail(err)
	}
	for _, j := range jobs {
		j.err = err
		ln.finish(j)
	}
}

// finish hands a job back. If its request has stopped waiting, the decision is undone.
func (ln *lane) finish(j *job) {
	admitted := j.err == nil && j.decides() && j.outcome() == zone.Admitted
	for i := range j.ops {
		o := &j.ops[i]
		if o.lets > 0 {
			ln.link.leases.add(o.zone, &o.key, -o.lets)
		}
		switch {
		case admitted && o.verb == hold:
			ln.link.leases.granted(o.zone, &o.key, o.charge, j.sent)
		case j.err == nil && o.zone.Kind == zone.Conn && o.zone.SyncEvery > 0:
			ln.link.leases.learn(o.zone, &o.key, o.answer.others, j.sent)
		}
	}
	switch {
	case j.tally != nil:
		ln.link.tallies.adopt(j.tally)
	case j.state.CompareAndSwap(awaited, finished):
		j.done <- struct{}{}
	case admitted:
		for i := range j.ops {
			if undo, needed := j.ops[i].undo(j.storeNow); needed {
				ln.tell(undo)
			}
		}
	}
}

// call has the store run the jobs, and returns how long that took.
func (ln *lane) call(jobs []*job) (time.Duration, error) {
	link, client := ln.link, *ln.link.client.Load()
	patience := link.patience()
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	ln.batch.fill(jobs)
	keys := ln.batch.keys(link.prefix)

	// Only a call that the store says it has not run is made again.
	command, text := "EVALSHA", link.script.sha
	for range 4 {
		sent, began := link.now(), time.Now()
		argument := ln.batch.argument(link, sent.Add(clock.Duration(ln.offset.Load())), clock.FromStd(patience))
		link.meter.commands.Add(1)
		// The first key alone routes the call: the client would panic at keys of several slots.
		reply, err := client.Do(ctx, client.B().Arbitrary(command).Args(text, strconv.Itoa(len(keys))).
			Keys(keys[0]).Args(keys[1:]...).Args(argument).Build()).AsBytes()
		if refusal, ok := rueidis.IsRedisErr(err); ok && refusal.IsNoScript() {
			command, text = "EVAL", link.script.source
			continue
		} else if err != nil {
			ln.batch = batch{} // the client may still be reading it
			if errors.Is(err, context.DeadlineExceeded) || errors.Is(err, os.ErrDeadlineExceeded) {
				err = link.errTimeout()
			}
			return 0, err
		}
		took := time.Since(began)
		link.meter.observe(took)
		storeNow, ran, err := readAnswers(reply, jobs)
		if err != nil {
			return 0, err
		}
		// A slow answer says little about the clock.
		if !ran || took <= link.timeout() {
			ln.offset.Store(int64(storeNow.Sub(sent)))
		}
		if ran {
			ln.answered.Store(storeNow)
			for _, j := range jobs {
				j.sent, j.storeNow = sent, storeNow
			}
			return took, nil
		}
	}
	return 0, errBadClock
}

// fail takes the lane down, and frees the requests that wait in its queue.
func (ln *lane) fail(err error) {
	ln.mu.Lock()
	wasUp := ln.up.Swap(false)
	if wasUp {
		ln.err = err
	}
	ln.mu.Unlock()
	if wasUp {
		ln.link.meter.errors.Add(1)
		ln.dropQueued(func(j *job) bool { return j.done != nil })
		ln.nudge()
		ln.link.changed()
	}
}

func (ln *lane) dropQueued(unwanted func(*job) bool) {
	var dropped []*job
	ln.mu.Lock()
	for _, queue := range []*[]*job{&ln.urgent, &ln.bulk} {
		*queue = slices.DeleteFunc(*queue, func(j *job) bool {
			if unwanted(j) {
				dropped = append(dropped, j)
				return true
			}
			return false
		})
	}
	ln.mu.Unlock()
	for _, j := range dropped {
		ln.drop(j)
	}
}

// probeZone's records are written only to see that the store takes writes: a full one, or a
// master turned replica, still answers reads.
var probeZone = &zone.Zone{State: &zone.State{Kind: zone.Conn}, ID: "probe"}

func (ln *lane) probeOp() op {
	return op{verb: ban, zone: probeZone, key: ln.probe, ban: clock.Second}
}

// recover probes the store, and then brings the lane up or waits a while.
func (ln *lane) recover() {
	probe := []*job{{ops: []op{ln.probeOp()}}}
	took, err := ln.call(probe)
	if err == nil && took > ln.link.timeout() { // it may have had to connect first
		if took, err = ln.call(probe); err == nil && took > ln.link.timeout() {
			err = ln.link.errTimeout()
		}
	}
	now := ln.link.now()
	ln.dropQueued(func(j *job) bool { return now.Sub(j.queued) > queuedLife && !j.keeps() })
	ln.mu.Lock()
	ln.err, ln.busy = err, false
	ln.up.Store(err == nil)
	ln.mu.Unlock()
	if ln.link.changed(); err != nil {
		ln.link.meter.errors.Add(1)
		select {
		case <-time.After(probeEvery):
		case <-ln.link.stopped:
		}
	}
}

// status returns why the lane is down, and whether it has been tried at all.
func (ln *lane) status() (tried bool, err error) {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	return ln.up.Load() || ln.err != nil, ln.err
}

func (l *Link) errTimeout() error { return fmt.Errorf("no answer within %s", l.timeout()) }

// check takes the lane down unless the store answers it in time.
func (ln *lane) check() {
	j := awaitedJob()
	j.ops = append(j.ops, ln.probeOp())
	if ln.await(j, time.Now().Add(ln.link.timeout())) == nil {
		j.recycle()
	}
}
