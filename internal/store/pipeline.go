package store

import (
	"errors"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/table"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

const (
	// So many ops of each sort keep one call to a few milliseconds of the store's time.
	mostInBatch = 256
	probeEvery  = 200 * time.Millisecond
)

var errDown = errors.New("the store does not answer")

// pipeline carries the work of a single server, or of one slot of a sharded store. It has one call
// in flight, and all that arrives meanwhile goes in the next. So the busier the node, the less a
// request costs the store.
//
// When a call fails or is late, the pipeline is down and requests do not wait for it. It goes on
// trying, and still reports charges to a store that is only slow.
type pipeline struct {
	link   *Link
	number int
	wake   chan struct{}
	// up is set while requests may ask the store, and reachable while the last call was answered.
	up, reachable atomic.Bool
	// failures counts outages and losses of data. An answer from before one is out of date.
	failures atomic.Uint64
	// offset is the store's clock less this node's, too large by at most a round trip.
	offset atomic.Int64
	// answered is the store's time at its latest answer.
	answered clock.AtomicTime
	// overflowed is set when a charge has found no room in the tallies.
	overflowed atomic.Bool

	mu sync.Mutex
	// Requests' jobs are urgent, and keep their order. The rest never makes them wait long.
	urgent, bulk []*job
	dueTallies   []*tally
	newRestores  []*restore
	wantsProbe   bool
	// idle is set while there is nothing to send. caughtUp counts the calls that left no tally or restore behind.
	idle     bool
	caughtUp uint64
	err      error // why the pipeline is down; nil until it has been tried

	// The rest belongs to the goroutine that makes the calls.
	calls
	unrestored map[stateKey]*restore
	taken      []*job
	jobs       []*job
}

// stateKey names a key of a zone, whichever config declares the zone.
type stateKey struct {
	state *zone.State
	key   table.Key
}

// await runs a request's job. After an error the job is no longer the caller's.
func (p *pipeline) await(j *job, b *budget) error {
	p.submit(&p.urgent, j)
	return p.wait(j, b)
}

// submit and wait are the two halves of await.
func (p *pipeline) submit(queue *[]*job, j *job) {
	j.state.Store(awaited)
	p.post(queue, j)
}

func (p *pipeline) wait(j *job, b *budget) error {
	if !b.wait(j.done, j.timer) {
		if j.state.CompareAndSwap(awaited, abandoned) {
			err := p.link.errTimeout()
			p.fail(err)
			return err
		}
		<-j.done
	}
	if j.state.Load() != finished {
		return errDown
	}
	return nil
}

// enqueue runs an op in its turn among requests' jobs, and does not wait for it.
func (p *pipeline) enqueue(o op) { p.post(&p.urgent, &job{ops: []op{o}}) }

func (p *pipeline) post(queue *[]*job, j *job) {
	var up bool
	p.update(func() {
		up = p.up.Load()
		if up || j.mustRun() {
			*queue = append(*queue, j)
		}
	})
	if !up {
		j.abandon()
	}
}

// probe has the pipeline make a call even if it has no work, to see whether the store is there.
func (p *pipeline) probe() { p.update(func() { p.wantsProbe = true }) }

// update changes the pipeline's queues and wakes it.
func (p *pipeline) update(change func()) {
	p.mu.Lock()
	change()
	p.idle = false
	p.mu.Unlock()
	select {
	case p.wake <- struct{}{}:
	default:
	}
}

func (p *pipeline) run() {
	for p.link.running() {
		if !p.up.Load() {
			p.retry()
			continue
		}
		// Requests that the last call set free are about to bring more, and should share this one.
		runtime.Gosched()
		jobs, probe := p.take()
		if probe { // either call takes the pipeline down if it fails
			_, _ = p.sendProbe(jobs)
		} else if len(jobs) > 0 {
			_ = p.send(jobs)
		} else {
			select {
			case <-p.wake:
			case <-p.link.stopped:
			}
		}
	}
	p.fail(errDown)
}

// take returns the jobs of the next call, and whether it is a probe. Whatever this node has yet to
// tell the store about a job's key goes before the job.
func (p *pipeline) take() (jobs []*job, probe bool) {
	clear(p.taken)
	clear(p.jobs)
	p.mu.Lock()
	p.taken = shift(&p.bulk, shift(&p.urgent, p.taken[:0]))
	due := p.dueTallies[:min(len(p.dueTallies), mostInBatch)]
	p.dueTallies = p.dueTallies[len(due):]
	restores, probe := p.newRestores, p.wantsProbe
	p.newRestores, p.wantsProbe, p.idle = nil, false, false
	p.mu.Unlock()

	p.beginRestores(restores)
	p.taken = slices.DeleteFunc(p.taken, p.forward)
	// Late decisions are undone first, or a tally's answer would bring their charges into the mirror.
	jobs = p.jobs[:0]
	p.taken = slices.DeleteFunc(p.taken, func(j *job) bool {
		if j.ops[0].undoes {
			jobs = append(jobs, j)
		}
		return j.ops[0].undoes
	})
	jobs = p.link.tallies.takeDue(p, due, jobs)
	clear(due)
	for _, j := range p.taken {
		for i := range j.ops {
			jobs = p.link.tallies.takeEarly(p, &j.ops[i], jobs)
		}
	}
	p.jobs = p.withRestores(append(jobs, p.taken...))
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.dueTallies)+len(p.newRestores)+len(p.unrestored) == 0 {
		p.caughtUp++
		p.idle = len(p.jobs)+len(p.urgent)+len(p.bulk) == 0
	}
	return p.jobs, probe
}

// shift moves a call's share of a queue to jobs.
func shift(queue *[]*job, jobs []*job) []*job {
	n := 0
	for ops := 0; n < len(*queue) && ops < mostInBatch; n++ {
		ops += len((*queue)[n].ops)
	}
	jobs = append(jobs, (*queue)[:n]...)
	clear((*queue)[:n])
	if n == len(*queue) && cap(*queue) <= 4*mostInBatch {
		*queue = (*queue)[:0]
	} else {
		*queue = (*queue)[n:]
	}
	return jobs
}

// forward hands on a job that was queued before the store turned out to be sharded, and reports
// whether it did.
func (p *pipeline) forward(j *job) bool {
	owner := p.link.pipeline(&j.ops[0].key)
	if owner != p {
		owner.post(&owner.urgent, j)
	}
	return owner != p
}

// catchUp waits until the store has all that was due when it was called, or cannot be reached.
// It reports false at the deadline.
func (p *pipeline) catchUp(deadline time.Time) bool {
	progress := func() (idle bool, caughtUp uint64) {
		p.mu.Lock()
		defer p.mu.Unlock()
		return p.idle, p.caughtUp
	}
	// A busy pipeline is never idle. Its next call carries the rest, and is over when another begins.
	idle, before := progress()
	for caughtUp, pause := before, 50*time.Microsecond; !idle && caughtUp < before+3 && p.reachable.Load(); pause = min(2*pause, 5*time.Millisecond) {
		if time.Now().After(deadline) {
			return false
		}
		time.Sleep(pause)
		idle, caughtUp = progress()
	}
	return true
}
