// Package gateway speaks FastCGI, uwsgi and SCGI to a backend, one request on a connection. It sends
// exactly the parameters that it is given.
package gateway

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"net/http"
	"net/textproto"
	"strconv"
	"strings"
	"time"
)

// Param is a CGI variable.
type Param struct{ Name, Value string }

// A Protocol frames a request, and finds the response in what comes back.
type Protocol interface {
	send(w io.Writer, params []Param, body io.Reader, length int64) error
	receive(r *bufio.Reader, logStderr func(string)) io.Reader
}

// Call is one request to a backend.
type Call struct {
	Protocol Protocol
	Params   []Param
	// The time-outs bound each write and each read.
	SendTimeout, ReadTimeout time.Duration
	// LogStderr gets what a FastCGI program writes to its standard error.
	LogStderr func(message string)
}

// maxHeaderSize bounds a response's header, far above the buffers that nginx is given for it.
const maxHeaderSize = 1 << 20

// Do sends r's body, whose length must be known, and returns the response. conn is closed with the
// response's body, when r's context ends, or on an error.
func (c Call) Do(conn net.Conn, r *http.Request) (*http.Response, error) {
	stop := context.AfterFunc(r.Context(), func() { conn.Close() })
	closer := closerFunc(func() error {
		stop()
		return conn.Close()
	})
	timed := timedConn{conn, c}
	out := bufio.NewWriter(timed)
	// A backend may answer and hang up before it has read the body, so a failed write is not the end.
	sendErr := c.Protocol.send(out, c.Params, cmp.Or[io.Reader](r.Body, http.NoBody), r.ContentLength)
	if sendErr == nil {
		sendErr = out.Flush()
	}
	if _, isNetwork := sendErr.(*net.OpError); sendErr != nil && !isNetwork { //nolint:errorlint // the connection's own error, not one in the body's
		closer.Close()
		return nil, sendErr
	}
	response, err := readResponse(c.Protocol.receive(bufio.NewReader(timed), c.LogStderr), r, closer)
	if err != nil {
		closer.Close()
		return nil, cmp.Or(r.Context().Err(), sendErr, err)
	}
	return response, nil
}

type closerFunc func() error

func (f closerFunc) Close() error { return f() }

type timedConn struct {
	conn net.Conn
	call Call
}

func (c timedConn) Read(p []byte) (int, error) {
	_ = c.conn.SetReadDeadline(time.Now().Add(c.call.ReadTimeout)) // the read fails too
	return c.conn.Read(p)
}

func (c timedConn) Write(p []byte) (int, error) {
	_ = c.conn.SetWriteDeadline(time.Now().Add(c.call.SendTimeout)) // the write fails too
	return c.conn.Write(p)
}

// readResponse reads a CGI response, which may start with an HTTP status line.
func readResponse(from io.Reader, r *http.Request, closer io.Closer) (*http.Response, error) {
	limited := &io.LimitedReader{R: from, N: maxHeaderSize}
	reader := textproto.NewReader(bufio.NewReader(limited))
	var status string
	start, err := reader.R.Peek(len("HTTP/"))
	if err != nil && len(start) == 0 {
		return nil, err
	}
	if string(start) == "HTTP/" {
		line, _ := reader.ReadLine() // an error comes again below
		_, status, _ = strings.Cut(line, " ")
	}
	fields, err := reader.ReadMIMEHeader()
	if err != nil {
		return nil, err
	}
	limited.N = math.MaxInt64
	header := http.Header(fields)
	if status = cmp.Or(status, header.Get("Status")); status == "" && header.Get("Location") != "" {
		status = "302"
	}
	header.Del("Status")
	digits, _, _ := strings.Cut(cmp.Or(status, "200"), " ")
	code, err := strconv.Atoi(digits)
	if err != nil || code < 200 || code > 999 {
		return nil, fmt.Errorf("the backend sent the status %q", status)
	}
	body, length := io.Reader(reader.R), int64(-1)
	if stated, err := strconv.ParseInt(header.Get("Content-Length"), 10, 64); err == nil && stated >= 0 {
		body, length = &sizedBody{io.LimitedReader{R: reader.R, N: stated}}, stated
		if header.Get("X-Accel-Redirect") != "" { // the length may be that of the file that it names
			body = io.LimitReader(reader.R, stated)
		}
	}
	if r.Method == http.MethodHead || code == http.StatusNoContent || code == http.StatusNotModified {
		body = http.NoBody
	}
	return &http.Response{
		Status: status, StatusCode: code, Proto: "HTTP/1.1", ProtoMajor: 1, ProtoMinor: 1, Header: header, ContentLength: length, Request: r,
		Body: struct {
			io.Reader
			io.Closer
		}{body, closer},
	}, nil
}

// sizedBody fails if it ends before its stated length. Compression drops that header, so the
// client could not tell.
type sizedBody struct{ io.LimitedReader }

func (b *sizedBody) Read(p []byte) (int, error) {
	n, err := b.LimitedReader.Read(p)
	if errors.Is(err, io.EOF) && b.N > 0 {
		err = io.ErrUnexpectedEOF
	}
	return n, err
}
