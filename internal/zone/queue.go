package zone

import (
	"context"
	"time"

	"github.com/caddylimits/caddy-limits/internal/fairqueue"
	"github.com/caddylimits/caddy-limits/internal/table"
)

// QueueOptions say how a request waits for room.
type QueueOptions struct {
	// Length is the most requests that may wait on the key.
	Length int
	// Requests of a higher Priority go first. Among equals, each Group takes its turn.
	Priority int64
	Group    table.Key
}

// queue is the requests that wait on one key, under its shard's lock. Only the next of them tries
// for room. Each has a channel that tells it to look again.
type queue struct {
	fairqueue.Queue[table.Key, chan struct{}]
}

type waiter = fairqueue.Item[table.Key, chan struct{}]

// pollInterval bounds a wait for room that nothing announces: room freed on another node, by a
// raised limit, or by a window that moves on.
const pollInterval = 25 * time.Millisecond

// Queued reports whether requests wait on the key. A newcomer must then join them.
func (s *State) Queued(key *table.Key) bool { return s.QueueLength(key) > 0 }

// QueueLength returns how many requests wait on the key.
func (s *State) QueueLength(key *table.Key) int {
	if s.waiting.Load() == 0 {
		return 0
	}
	sh := s.lock(key).shard
	defer sh.Unlock()
	if q := sh.queues[*key]; q != nil {
		return q.Len()
	}
	return 0
}

// Queue waits its turn on the key until try succeeds. It reports false if ctx ends first, or if
// the queue is full and this is the request that gives way.
func (s *State) Queue(ctx context.Context, key table.Key, options QueueOptions, try func() bool) (served bool) {
	w := s.join(key, options)
	defer func() { s.leave(key, w, served) }()
	for {
		isNext, dropped := s.standing(key, w)
		if dropped || ctx.Err() != nil {
			return false
		}
		var poll <-chan time.Time
		if isNext {
			if try() {
				return true
			}
			poll = time.After(pollInterval)
		}
		select {
		case <-w.Value:
		case <-poll:
		case <-ctx.Done():
		}
	}
}

// Wake tells the next request that waits on the key to try again.
func (s *State) Wake(key *table.Key) {
	if s.waiting.Load() > 0 {
		sh := s.lock(key).shard
		sh.wake(key)
		sh.Unlock()
	}
}

func (sh *shard) wake(key *table.Key) {
	if q := sh.queues[*key]; q != nil {
		notify(q.Next())
	}
}

func notify(w *waiter) {
	select {
	case w.Value <- struct{}{}:
	default:
	}
}

func (s *State) join(key table.Key, options QueueOptions) *waiter {
	sh := s.lock(&key).shard
	defer sh.Unlock()
	q := sh.queues[key]
	if q == nil {
		q = new(queue)
		sh.addQueue(key, q)
	}
	w := q.Add(options.Priority, options.Group, make(chan struct{}, 1))
	s.waiting.Add(1)
	if q.Len() > options.Length {
		victim := q.Victim()
		s.remove(sh, key, victim, false)
		notify(victim)
	}
	return w
}

func (s *State) standing(key table.Key, w *waiter) (isNext, dropped bool) {
	sh := s.lock(&key).shard
	defer sh.Unlock()
	if w.Removed() {
		return false, true
	}
	return sh.queues[key].Next() == w, false
}

func (s *State) leave(key table.Key, w *waiter, served bool) {
	sh := s.lock(&key).shard
	defer sh.Unlock()
	if !w.Removed() {
		s.remove(sh, key, w, served)
	}
}

func (s *State) remove(sh *shard, key table.Key, w *waiter, served bool) {
	q := sh.queues[key]
	wasNext := q.Next()
	q.Remove(w, served)
	s.waiting.Add(-1)
	if q.Len() == 0 {
		delete(sh.queues, key)
	} else if served || q.Next() != wasNext {
		notify(q.Next())
	}
}

func (sh *shard) addQueue(key table.Key, q *queue) {
	if sh.queues == nil {
		sh.queues = map[table.Key]*queue{}
	}
	sh.queues[key] = q
}
