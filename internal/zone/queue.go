package zone

import (
	"context"
	"time"

	"github.com/caddylimits/caddy-limits/internal/table"
)

// queue is the requests that wait on one key. Only the first of them tries for room.
type queue struct {
	length int
	// turn is held by the first. Go serves those who wait on a channel in order.
	turn  chan struct{}
	freed chan struct{}
}

// pollInterval bounds a wait for room that nothing announces: room freed on another node, by a
// raised limit, or by a window that moves on.
const pollInterval = 25 * time.Millisecond

// Queued reports whether requests wait on the key. A newcomer must then join them.
func (s *State) Queued(key *table.Key) bool {
	if s.waiting.Load() == 0 {
		return false
	}
	sh := s.lock(key).shard
	defer sh.Unlock()
	return sh.queues[*key] != nil
}

// Queue waits, first in, first out, until try succeeds. It reports false if longest requests
// wait on the key already, or if ctx ends first.
func (s *State) Queue(ctx context.Context, key table.Key, longest int, try func() bool) bool {
	q := s.join(key, longest)
	if q == nil {
		return false
	}
	s.waiting.Add(1)
	defer func() {
		s.waiting.Add(-1)
		s.leave(key, q)
	}()

	select {
	case q.turn <- struct{}{}:
		defer func() { <-q.turn }()
	case <-ctx.Done():
		return false
	}
	for !try() {
		select {
		case <-q.freed:
		case <-time.After(pollInterval):
		case <-ctx.Done():
			return false
		}
	}
	return true
}

// Wake tells the first request that waits on the key to try again.
func (s *State) Wake(key *table.Key) {
	if s.waiting.Load() > 0 {
		sh := s.lock(key).shard
		sh.wake(key)
		sh.Unlock()
	}
}

func (sh *shard) wake(key *table.Key) {
	if len(sh.queues) == 0 {
		return
	}
	if q := sh.queues[*key]; q != nil {
		select {
		case q.freed <- struct{}{}:
		default:
		}
	}
}

func (s *State) join(key table.Key, longest int) *queue {
	sh := s.lock(&key).shard
	defer sh.Unlock()
	q := sh.queues[key]
	if longest == 0 || (q != nil && q.length >= longest) {
		return nil
	}
	if q == nil {
		q = &queue{turn: make(chan struct{}, 1), freed: make(chan struct{}, 1)}
		sh.addQueue(key, q)
	}
	q.length++
	return q
}

func (s *State) leave(key table.Key, q *queue) {
	sh := s.lock(&key).shard
	defer sh.Unlock()
	q.length--
	if q.length == 0 {
		delete(sh.queues, key)
	}
}

func (sh *shard) addQueue(key table.Key, q *queue) {
	if sh.queues == nil {
		sh.queues = map[table.Key]*queue{}
	}
	sh.queues[key] = q
}
