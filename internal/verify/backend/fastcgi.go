package backend

import (
	"bufio"
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
)

// FastCGI's record types. The standard library's server is of no use here, since it turns the
// parameters into a request and refuses those that lack some.
const (
	endRequest = 3
	params     = 4
	stdin      = 5
	stdout     = 6
)

type recordHeader struct {
	Version, Type     uint8
	RequestID, Length uint16
	Padding, _        uint8
}

// serveFastCGI answers one request.
func (s *Set) serveFastCGI(upstream string, conn net.Conn) {
	defer conn.Close()
	var encoded, body bytes.Buffer
	var header recordHeader
	for header.Type != stdin || header.Length > 0 {
		if binary.Read(conn, binary.BigEndian, &header) != nil {
			return
		}
		into := io.Discard
		switch header.Type {
		case params:
			into = &encoded
		case stdin:
			into = &body
		}
		// After a short read, the next header fails.
		_, _ = io.CopyN(into, conn, int64(header.Length))
		_, _ = io.CopyN(io.Discard, conn, int64(header.Padding))
	}
	got := &Received{Upstream: upstream, Protocol: "fastcgi", Header: http.Header{}, Params: map[string]string{}}
	for name, value := range decodeParams(encoded.Bytes()) {
		if field, ok := strings.CutPrefix(name, "HTTP_"); ok {
			got.Header.Set(strings.ReplaceAll(field, "_", "-"), value)
		} else {
			got.Params[name] = value
		}
	}
	reply := s.take(context.Background(), got, &body)

	fields := http.Header{"Status": {fmt.Sprint(reply.Status, " ", http.StatusText(reply.Status))}}
	s.addHeaders(fields, reply, "")
	out := bufio.NewWriter(recordWriter{conn, stdout, header.RequestID})
	_ = fields.Write(out) // a server that hangs up has seen enough
	fmt.Fprint(out, "\r\n")
	writeBody(out, reply)
	out.Flush()
	_, _ = recordWriter{conn, endRequest, header.RequestID}.Write(make([]byte, 8))
}

// decodeParams reads name and value pairs, up to the first that is cut short. As in PHP, the last
// of a name counts.
func decodeParams(data []byte) map[string]string {
	length := func() int64 {
		switch {
		case len(data) >= 1 && data[0] < 0x80:
			n := data[0]
			data = data[1:]
			return int64(n)
		case len(data) >= 4:
			n := binary.BigEndian.Uint32(data) &^ (1 << 31)
			data = data[4:]
			return int64(n)
		}
		return 1 << 32
	}
	pairs := map[string]string{}
	for {
		name, value := length(), length()
		if name+value > int64(len(data)) {
			return pairs
		}
		pairs[string(data[:name])] = string(data[name : name+value])
		data = data[name+value:]
	}
}

type recordWriter struct {
	conn      net.Conn
	kind      uint8
	requestID uint16
}

func (w recordWriter) Write(p []byte) (written int, err error) {
	for written < len(p) && err == nil {
		part := p[written:min(len(p), written+0xffff)]
		record, _ := binary.Append(nil, binary.BigEndian, recordHeader{Version: 1, Type: w.kind, RequestID: w.requestID, Length: uint16(len(part))})
		_, err = w.conn.Write(append(record, part...))
		written += len(part)
	}
	return written, err
}
