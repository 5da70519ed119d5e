package nginxroute

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"os"
	"strings"
)

var maxBodySize = defineValue("client_max_body_size", 1<<20, (*compiler).size)

// requestBody is what has become of the client's body.
type requestBody struct {
	// stored holds all of it once it has been read, so that an error page's backend can have it too.
	stored io.ReaderAt
	// reader is the present backend's place in it.
	reader *io.SectionReader
	size   int64
	// dropped is set once no backend is to get it.
	dropped bool
}

var errBodyTooLarge = errors.New("the body is larger than client_max_body_size")

// checkBodySize refuses a body whose stated length is over the limit in force.
func (req *request) checkBodySize() error {
	if limit := maxBodySize.of(req); limit > 0 && req.http.ContentLength > limit && !req.body.dropped && req.failed == nil {
		return req.refuseBody()
	}
	return nil
}

func (req *request) refuseBody() error {
	req.body.dropped = true
	return refusal(http.StatusRequestEntityTooLarge, errBodyTooLarge)
}

// bodyForBackend returns the body to pass on, and its length or -1. If it is buffered, the backend
// gets no part of a body that turns out too large, and need not wait for a slow client.
func (req *request) bodyForBackend(buffered bool) (io.ReadCloser, int64, error) {
	r := req.http
	switch err := req.checkBodySize(); {
	case err != nil:
		return nil, 0, err
	case req.body.dropped || r.ContentLength == 0 || r.Body == nil:
		return http.NoBody, 0, nil
	case req.body.stored != nil:
		req.body.reader = io.NewSectionReader(req.body.stored, 0, req.body.size)
		return io.NopCloser(req.body.reader), req.body.size, nil
	}
	body := r.Body
	if limit := maxBodySize.of(req); limit > 0 && (r.ContentLength < 0 || req.failed != nil) {
		body = http.MaxBytesReader(nil, body, limit)
	}
	if !buffered {
		return body, r.ContentLength, nil
	}
	switch err := req.body.store(r.Context(), body); {
	case err == nil:
		return req.bodyForBackend(true)
	case errors.As(err, new(*http.MaxBytesError)):
		return nil, 0, req.refuseBody()
	case errors.As(err, new(*os.PathError)):
		return nil, 0, err
	case errors.Is(err, os.ErrDeadlineExceeded):
		req.body.dropped = true
		return nil, 0, refusal(http.StatusRequestTimeout, err)
	default:
		req.body.dropped = true
		return nil, 0, refusal(http.StatusBadRequest, err)
	}
}

// rewind lets the next server have a body that one has read and not answered.
func (b *requestBody) rewind() {
	if b.reader != nil {
		_, _ = b.reader.Seek(0, io.SeekStart) // the start is always there
	}
}

// store reads a body into memory or, if it is large, into a file that lasts until ctx ends.
func (b *requestBody) store(ctx context.Context, body io.Reader) error {
	const inMemory = 64 << 10
	start, err := io.ReadAll(io.LimitReader(body, inMemory))
	if err != nil {
		return err
	}
	if len(start) < inMemory {
		b.stored, b.size = bytes.NewReader(start), int64(len(start))
		return nil
	}
	file, err := os.CreateTemp("", "caddy-body-")
	if err != nil {
		return err
	}
	stillNamed := os.Remove(file.Name()) != nil // Windows removes only a closed file
	context.AfterFunc(ctx, func() {
		file.Close()
		if stillNamed {
			os.Remove(file.Name())
		}
	})
	if b.size, err = io.Copy(file, io.MultiReader(bytes.NewReader(start), body)); err == nil {
		b.stored = file
	}
	return err
}

func bodyOf(content string) (io.ReadCloser, int64) {
	return io.NopCloser(strings.NewReader(content)), int64(len(content))
}
