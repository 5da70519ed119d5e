// Package readahead reads the body of a waiting request into memory, and gives it back unchanged.
package readahead

import (
	"bytes"
	"context"
	"io"
	"sync"
	"sync/atomic"
)

const (
	// maxPerBody is above what nginx accepts by default.
	maxPerBody = 2 << 20
	// Each body may take smallBody bytes. All that they take beyond that is bounded by maxTotal.
	smallBody = 8 << 10
	maxTotal  = 128 << 20
)

// Budget bounds the memory of the bodies that it starts. The zero value is ready for use.
type Budget struct{ taken atomic.Int64 }

// Start begins to read source in the background, and returns the body that takes its place.
// The memory counts against the budget until ctx ends.
func (b *Budget) Start(ctx context.Context, source io.ReadCloser) io.ReadCloser {
	if _, started := source.(*body); started {
		return source
	}
	r := &body{source: source}
	r.arrived.L = &r.mu
	go func() {
		if taken := r.fill(b); taken > 0 {
			context.AfterFunc(ctx, func() { b.taken.Add(-taken) })
		}
	}()
	return r
}

// Stop returns once nothing is reading the body in the background. It may be any body.
func Stop(started io.ReadCloser) {
	if r, ok := started.(*body); ok {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.wanted = true
		for !r.ended {
			r.arrived.Wait()
		}
	}
}

type body struct {
	source io.ReadCloser

	mu      sync.Mutex
	arrived sync.Cond
	buffer  bytes.Buffer
	// wanted is set once the body is in use, and ended once fill has stopped reading.
	wanted, ended bool
	err           error
}

// fill reads until the body ends, is wanted, or has had its share. It returns what it took of the budget.
func (r *body) fill(budget *Budget) (taken int64) {
	chunk := make([]byte, 4<<10)
	for more := true; more; {
		n, err := r.source.Read(chunk)
		r.mu.Lock()
		r.buffer.Write(chunk[:n])
		more = err == nil && !r.wanted && r.buffer.Len() < maxPerBody
		if more && r.buffer.Len() > smallBody {
			taken += int64(n)
			more = budget.taken.Add(int64(n)) < maxTotal
		}
		r.err, r.ended = err, !more
		r.mu.Unlock()
		r.arrived.Broadcast()
	}
	return taken
}

func (r *body) Read(p []byte) (int, error) {
	if n, done, err := r.readBuffered(p); done {
		return n, err
	}
	return r.source.Read(p)
}

// readBuffered reports false once the rest of the body is the source's to give.
func (r *body) readBuffered(p []byte) (n int, done bool, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.wanted = true
	for r.buffer.Len() == 0 && !r.ended {
		r.arrived.Wait()
	}
	if r.buffer.Len() == 0 {
		return 0, r.err != nil, r.err
	}
	n, err = r.buffer.Read(p)
	return n, true, err
}

func (r *body) Close() error {
	r.mu.Lock()
	r.wanted = true
	r.mu.Unlock()
	return r.source.Close()
}
