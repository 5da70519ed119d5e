package store

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// job is ops on one pipeline that the store does as one.
type job struct {
	ops    []op
	queued clock.Time
	// tally, if set, is what the job reconciles.
	tally *tally

	// err is nil if the store did the job, at storeNow. The call was made at sent.
	err            error
	sent, storeNow clock.Time

	// A job that a request waits for belongs to the pipeline until it says so on done, and for good if
	// the request gives up first.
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
	timer := time.NewTimer(time.Hour)
	timer.Stop()
	return &job{done: make(chan struct{}, 1), timer: timer}
}}

// awaitedJob returns an empty job for pipeline.await.
func awaitedJob() *job { return awaitedJobs.Get().(*job) }

func (j *job) recycle() {
	clear(j.ops)
	j.ops = j.ops[:0]
	awaitedJobs.Put(j)
}

func (j *job) decides() bool { return j.ops[0].verb <= charge }

// keeps reports whether the job is as good after a long outage. A tally's charges carry their
// times, where a ban would begin anew.
func (j *job) keeps() bool { return j.tally != nil && j.ops[0].verb != banOnce }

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
		undo.verb, undo.release, undo.charge, undo.at, undo.level = refund, 0, o.charge, storeNow, algo.Level(o.answer.used)+o.charge.Level()
	}
	return undo, o.verb != check && o.charge > 0
}
