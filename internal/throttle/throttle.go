// Package throttle paces a response body, as nginx's limit_rate does.
//
// The first "after" bytes are free. Beyond them, a response may be one second
// ahead of its rate and no more. So as in nginx, a short response goes out at
// once, and a stream that was idle does not catch up.
package throttle

import (
	"context"
	"errors"
	"io"
	"math"
	"net/http"
	"time"
)

// stepsPerSecond is how often a paced response wakes up to send more.
const stepsPerSecond = 10

// Writer paces what is written to a response. A hijacked connection, such as a
// WebSocket, is not paced.
type Writer struct {
	http.ResponseWriter
	ctx context.Context

	bytesPerSecond, after int64
	sent                  int64

	ahead   float64 // of the rate, in bytes
	aheadAt time.Time
}

// Wrap returns w, paced to bytesPerSecond once after bytes have been sent.
// A rate of 0 is unlimited. A wait fails when ctx ends.
func Wrap(w http.ResponseWriter, ctx context.Context, bytesPerSecond, after int64) *Writer { //nolint:revive // the writer is the subject
	return &Writer{ResponseWriter: w, ctx: ctx, bytesPerSecond: bytesPerSecond, after: after}
}

// SetRate replaces the values given to Wrap. Call it before the body starts.
func (w *Writer) SetRate(bytesPerSecond, after int64) {
	w.bytesPerSecond, w.after = bytesPerSecond, after
}

// After returns how many bytes are free.
func (w *Writer) After() int64 { return w.after }

// Write sends p as fast as the rate allows.
func (w *Writer) Write(p []byte) (written int, err error) {
	if w.bytesPerSecond <= 0 || len(p) == 0 {
		return w.ResponseWriter.Write(p)
	}
	for written < len(p) && err == nil {
		var n int
		if n, err = w.await(len(p) - written); err == nil {
			n, err = w.ResponseWriter.Write(p[written : written+n])
			written += n
			w.ahead += float64(max(int64(n)-w.freeBytes(), 0))
			w.sent += int64(n)
		}
	}
	return written, err
}

func (w *Writer) freeBytes() int64 { return max(w.after-w.sent, 0) }

// await returns how many of the wanted bytes may be sent, after waiting until
// that is all of them or a step's worth.
func (w *Writer) await(wanted int) (int, error) {
	rate := float64(w.bytesPerSecond) // as floats, huge rates cannot overflow
	step := min(float64(wanted), math.Ceil(rate/stepsPerSecond))
	now := time.Now()
	w.ahead, w.aheadAt = max(w.ahead-rate*now.Sub(w.aheadAt).Seconds(), 0), now
	allowed := float64(w.freeBytes()) + rate - w.ahead
	if allowed >= step {
		return int(min(allowed, float64(wanted))), nil
	}

	timer := time.NewTimer(time.Duration(math.Ceil((step - allowed) / rate * float64(time.Second))))
	defer timer.Stop()
	// Otherwise a slow response would sit in the server's buffer for minutes.
	if err := w.FlushError(); err != nil && !errors.Is(err, http.ErrNotSupported) {
		return 0, err
	}
	select {
	case <-timer.C:
		return int(step), nil
	case <-w.ctx.Done():
		return 0, w.ctx.Err()
	}
}

// ReadFrom sends a file through Write, or by sendfile if there is no limit.
func (w *Writer) ReadFrom(r io.Reader) (int64, error) {
	if direct, ok := w.ResponseWriter.(io.ReaderFrom); ok && w.bytesPerSecond <= 0 {
		return direct.ReadFrom(r)
	}
	return io.Copy(struct{ io.Writer }{w}, r)
}

// FlushError sends what has been written to the client.
func (w *Writer) FlushError() error { return http.NewResponseController(w.ResponseWriter).Flush() }

// Flush is FlushError for callers that look for http.Flusher.
func (w *Writer) Flush() {
	_ = w.FlushError() // the next Write fails too
}

// Unwrap lets http.ResponseController reach the connection.
func (w *Writer) Unwrap() http.ResponseWriter { return w.ResponseWriter }

var (
	_ io.ReaderFrom = (*Writer)(nil)
	_ http.Flusher  = (*Writer)(nil)
)
