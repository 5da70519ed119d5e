package gateway

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"strings"
)

// The protocols.
var (
	FastCGI Protocol = fastCGI{}
	UWSGI   Protocol = uwsgi{}
	SCGI    Protocol = scgi{}
)

type fastCGI struct{}

// FastCGI's record types.
const (
	beginRequest = 1
	endRequest   = 3
	paramsRecord = 4
	stdinRecord  = 5
	stdoutRecord = 6
	stderrRecord = 7
)

func writeRecord(w io.Writer, kind byte, content []byte) error {
	const version, requestID = 1, 1
	if _, err := w.Write([]byte{version, kind, 0, requestID, byte(len(content) >> 8), byte(len(content)), 0, 0}); err != nil {
		return err
	}
	_, err := w.Write(content)
	return err
}

func appendLength(dst []byte, length int) []byte {
	if length < 128 {
		return append(dst, byte(length))
	}
	return binary.BigEndian.AppendUint32(dst, uint32(length)|1<<31)
}

var errTooManyParams = errors.New("the parameters are larger than the 64 KiB that the protocol takes")

func (fastCGI) send(w io.Writer, params []Param, body io.Reader, length int64) error {
	const responder = 1
	var pairs []byte
	for _, p := range params {
		pairs = append(append(appendLength(appendLength(pairs, len(p.Name)), len(p.Value)), p.Name...), p.Value...)
	}
	if len(pairs) > math.MaxUint16 { // PHP reads no pair that spans two records
		return errTooManyParams
	}
	err := writeRecord(w, beginRequest, []byte{0, responder, 0, 0, 0, 0, 0, 0})
	if err == nil && len(pairs) > 0 {
		err = writeRecord(w, paramsRecord, pairs)
	}
	if err == nil {
		err = writeRecord(w, paramsRecord, nil)
	}
	for piece := make([]byte, min(length, 32<<10)); err == nil && length > 0; length -= int64(len(piece)) {
		piece = piece[:min(length, int64(len(piece)))]
		if _, err = io.ReadFull(body, piece); err != nil {
			return fmt.Errorf("reading the request's body: %w", err)
		}
		err = writeRecord(w, stdinRecord, piece)
	}
	if err != nil {
		return err
	}
	return writeRecord(w, stdinRecord, nil)
}

func (fastCGI) receive(r *bufio.Reader, logStderr func(string)) io.Reader {
	return &stdoutReader{from: r, logStderr: logStderr}
}

// stdoutReader reads a program's output from among its records.
type stdoutReader struct {
	from          *bufio.Reader
	logStderr     func(string)
	left, padding int // of the present record
	ended         bool
}

func (r *stdoutReader) Read(p []byte) (n int, err error) {
	for r.left == 0 && err == nil {
		if r.ended {
			return 0, io.EOF
		}
		err = r.nextRecord()
	}
	if err == nil {
		n, err = r.from.Read(p[:min(len(p), r.left)])
		r.left -= n
	}
	if errors.Is(err, io.EOF) { // the program died, so its output must not pass for whole
		err = io.ErrUnexpectedEOF
	}
	return n, err
}

func (r *stdoutReader) nextRecord() error {
	var head [8]byte
	if _, err := r.from.Discard(r.padding); err != nil {
		return err
	}
	if _, err := io.ReadFull(r.from, head[:]); err != nil {
		return err
	}
	length := int(binary.BigEndian.Uint16(head[4:]))
	switch r.padding = int(head[6]); head[1] {
	case stdoutRecord:
		r.left = length
	case endRequest:
		r.ended = true
	case stderrRecord:
		message := make([]byte, length)
		if _, err := io.ReadFull(r.from, message); err != nil {
			return err
		}
		if length > 0 {
			r.logStderr(strings.TrimSpace(string(message)))
		}
	default:
		return fmt.Errorf("the backend sent a FastCGI record of type %d", head[1])
	}
	return nil
}

// unframed is a protocol whose body and response have no framing.
type unframed struct{}

func (unframed) receive(r *bufio.Reader, _ func(string)) io.Reader { return r }

func sendUnframed(w io.Writer, head []byte, body io.Reader, length int64) error {
	if _, err := w.Write(head); err != nil {
		return err
	}
	_, err := io.CopyN(w, body, length)
	return err
}

type uwsgi struct{ unframed }

func (uwsgi) send(w io.Writer, params []Param, body io.Reader, length int64) error {
	const headSize = 4
	packet := make([]byte, headSize)
	for _, p := range params {
		for _, text := range []string{p.Name, p.Value} {
			packet = append(binary.LittleEndian.AppendUint16(packet, uint16(len(text))), text...)
		}
	}
	if len(packet)-headSize > math.MaxUint16 {
		return errTooManyParams
	}
	binary.LittleEndian.PutUint16(packet[1:], uint16(len(packet)-headSize))
	return sendUnframed(w, packet, body, length)
}

type scgi struct{ unframed }

func (scgi) send(w io.Writer, params []Param, body io.Reader, length int64) error {
	pairs := fmt.Appendf(nil, "CONTENT_LENGTH\x00%d\x00", length)
	for _, p := range params {
		if strings.Contains(p.Name+p.Value, "\x00") { // it would start a parameter of the client's choosing
			return fmt.Errorf("the parameter %s holds a NUL byte", p.Name)
		}
		pairs = append(pairs, p.Name+"\x00"+p.Value+"\x00"...)
	}
	return sendUnframed(w, fmt.Appendf(nil, "%d:%s,", len(pairs), pairs), body, length)
}
