package store

import (
	"fmt"
	"slices"
	"time"
)

// fail takes the pipeline down, and frees the requests that wait in its queues.
func (p *pipeline) fail(err error) {
	if !p.up.Load() {
		return
	}
	p.update(func() {
		p.failures.Add(1)
		p.up.Store(false)
		p.err = err
		for _, queue := range []*[]*job{&p.urgent, &p.bulk} {
			*queue = slices.DeleteFunc(*queue, func(j *job) bool {
				j.abandon()
				return !j.mustRun()
			})
		}
	})
	p.link.counters.errors.Add(1)
	p.link.signalHealthChange()
}

// sendProbe is send for a call that no request times. If the store is late, the pipeline goes down.
func (p *pipeline) sendProbe(jobs []*job) (inTime bool, err error) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		err = p.send(jobs)
	}()
	b := newBudget(p.link.timeout())
	inTime = b.wait(done, time.NewTimer(time.Hour))
	if !inTime {
		p.fail(p.link.errTimeout())
		<-done
	}
	return inTime, err
}

// retry makes one call while the pipeline is down, and then brings the pipeline up or waits a while.
func (p *pipeline) retry() {
	wasReachable := p.reachable.Load()
	var jobs []*job
	if wasReachable {
		jobs, _ = p.take()
	} else {
		jobs = slices.DeleteFunc(p.unanswered, p.forward)
	}
	inTime, err := p.sendProbe(jobs)
	if err == nil && !inTime {
		if !wasReachable { // it may have had to connect first
			return
		}
		err = p.link.errTimeout()
	}

	// With every stripe locked, no request is being judged in the belief that the store is down.
	p.link.tallies.lock(allStripes)
	p.mu.Lock()
	p.err = err
	p.up.Store(err == nil)
	p.mu.Unlock()
	p.link.tallies.unlock(allStripes)
	p.link.signalHealthChange()
	if err == nil {
		return
	}
	p.link.counters.errors.Add(1)
	if len(jobs) == 0 || !p.reachable.Load() {
		select {
		case <-time.After(probeEvery):
		case <-p.link.stopped:
		}
	}
}

// status returns whether the pipeline has been tried at all, and why it is down.
func (p *pipeline) status() (tried bool, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.up.Load() || p.err != nil, p.err
}

func (l *Link) errTimeout() error { return fmt.Errorf("no answer within %s", l.timeout()) }
