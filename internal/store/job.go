package store

import (
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// job is a list of ops that the store does as one. All their keys belong to one pipeline.
type job struct {
	ops []op
	// tally or restore is set if the job was made from one.
	tally   *tally
	restore *restore

	// The store did the job at storeNow, in a call made at sent.
	sent, storeNow clock.Time

	// A job that somebody waits for belongs to the pipeline until its state is finished, and for
	// good once it is abandoned. Whoever changes the state for the waiter signals done.
	done  chan struct{}
	timer *time.Timer
	state atomic.Int32
}

const (
	awaited = iota + 1
	finished
	abandoned
)

var awaitedJobs = sync.Pool{New: func() any {
	return &job{done: make(chan struct{}, 1), timer: time.NewTimer(time.Hour)}
}}

// awaitedJob returns a job for pipeline.await.
func awaitedJob(ops ...op) *job {
	j := awaitedJobs.Get().(*job)
	j.ops = append(j.ops, ops...)
	return j
}

func (j *job) recycle() {
	clear(j.ops)
	j.ops = j.ops[:0]
	awaitedJobs.Put(j)
}

// abandon tells the job's waiter, if it still has one, that the store has failed.
func (j *job) abandon() {
	if j.state.CompareAndSwap(awaited, abandoned) {
		j.done <- struct{}{}
	}
}

func (j *job) decides() bool { return j.ops[0].verb <= charge }

// mustRun reports whether the job is kept through an outage. Any other is only of use to its waiter.
func (j *job) mustRun() bool {
	first := &j.ops[0]
	return j.done == nil || first.verb == add || first.verb == refund || first.release > 0
}

// outcome is that of a decision that the store has made.
func (j *job) outcome() (outcome zone.Outcome) {
	for i := range j.ops {
		outcome = max(outcome, j.ops[i].answer.verdict())
	}
	return outcome
}

// undo returns the op that takes back what an admitted op did at storeNow, if it did anything.
func (o *op) undo(storeNow clock.Time) (op, bool) {
	undo := op{verb: read, zone: o.zone, key: o.key, rate: o.rate, release: o.charge}
	if o.verb == charge {
		undo.verb, undo.release, undo.charge, undo.undoes = refund, 0, o.charge, true
		undo.at, undo.level = storeNow, algo.Level(o.answer.used)+o.charge.Level()
	}
	return undo, o.verb != check && o.charge > 0
}

// timeoutTicks is how many parts a timeout is counted in. It is more than the number of times that
// a job and its answer pass from one goroutine to another.
const timeoutTicks = 16

// budget is what is left of a timeout. It measures the store's delay and not our own: however long
// this process is paused, or its goroutines wait for a core, that counts as one tick.
type budget struct {
	tick time.Duration
	left int
}

func newBudget(timeout time.Duration) budget { return budget{timeout / timeoutTicks, timeoutTicks} }

// wait reports whether done is signalled before the budget is spent.
func (b *budget) wait(done <-chan struct{}, timer *time.Timer) bool {
	defer timer.Stop()
	for ; b.left > 0; b.left-- {
		timer.Reset(b.tick)
		select {
		case <-done:
			return true
		case <-timer.C:
			// A timer's goroutine runs at once, while one that the network has woken queues for a core.
			runtime.Gosched()
		}
	}
	return false
}
