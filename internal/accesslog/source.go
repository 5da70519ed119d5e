package accesslog

import (
	"bufio"
	"cmp"
	"compress/bzip2"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/klauspost/compress/zstd"

	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/textfile"
)

var errTooLong = fmt.Errorf("longer than %d MiB", MaxLine>>20)

// source is a log, and its next entries.
type source struct {
	name    string
	closer  io.Closer
	lines   *bufio.Reader
	reader  *lineReader
	summary *Summary
	number  int
	units   unitEvidence

	// ahead is the part of buffer that has not been taken, and lineSize the mean size of its lines.
	ahead, buffer []Entry
	lineSize      int
}

func open(log Log, options Options, summary *Summary) (*source, error) {
	plain, err := decompress(bufio.NewReaderSize(log, 64<<10))
	if err != nil {
		return nil, fmt.Errorf("%s: %w", log.Name, err)
	}
	return &source{
		name: log.Name, closer: plain, lines: bufio.NewReaderSize(textfile.NewReader(plain), 64<<10),
		reader: newLineReader(options), summary: summary,
	}, nil
}

func decompress(file *bufio.Reader) (io.ReadCloser, error) {
	start, _ := file.Peek(8) // a shorter file is text, and a fault comes again with the next read
	switch magic := string(start); {
	case strings.HasPrefix(magic, "\x1f\x8b"):
		return gzip.NewReader(file)
	case strings.HasPrefix(magic, "\x28\xb5\x2f\xfd"), strings.HasPrefix(magic, "\x50\x2a\x4d\x18"): // the second is pzstd's
		decoder, err := zstd.NewReader(file, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(128<<20))
		if err != nil {
			return nil, err
		}
		return decoder.IOReadCloser(), nil
	case strings.HasPrefix(magic, "BZh"):
		return io.NopCloser(bzip2.NewReader(file)), nil
	case strings.HasPrefix(magic, "\xfd7zXZ"):
		return nil, errors.New("is packed with xz; pipe it through xzcat, and name - as the log")
	case strings.HasPrefix(magic, "PK\x03\x04"):
		return nil, errors.New("is a zip archive; unpack it first")
	case magic == "LPKSHHRH":
		return nil, errors.New("is a binary journal; pipe it through journalctl --all --file, and name - as the log")
	}
	return io.NopCloser(file), nil
}

// line returns the next line, cut off just past MaxLine.
func (s *source) line() (string, error) {
	var long []byte
	for {
		piece, err := s.lines.ReadSlice('\n')
		full := errors.Is(err, bufio.ErrBufferFull)
		if !full && long == nil {
			return string(piece), err
		}
		if len(long) <= MaxLine {
			long = append(long, piece...)
		}
		if !full {
			return string(long), err
		}
	}
}

// readAhead fills ahead, which stays empty at the end of the log. It reads many entries at a time
// because one duration alone does not show its unit.
func (s *source) readAhead() error {
	const maxEntries = 256
	entries, size := s.buffer[:0], 0
	for len(entries) < maxEntries && size < MaxLine {
		line, err := s.line()
		if err != nil && !errors.Is(err, io.EOF) {
			return fmt.Errorf("%s:%d: %w", s.name, s.number+1, err)
		}
		if line == "" {
			if s.reader.partial != nil {
				s.countUnreadable(string(s.reader.partial), errPartial)
				s.reader.partial = nil
			}
			break
		}
		s.number++
		s.reader.joined = 0
		entries = append(entries, Entry{})
		e := &entries[len(entries)-1]
		if s.readLine(line, e) {
			size += len(line) + s.reader.joined
			s.units.add(e.timing)
		} else {
			entries = entries[:len(entries)-1]
		}
	}
	for i := range entries {
		s.finish(&entries[i])
	}
	s.ahead, s.buffer, s.lineSize = entries, entries, size/max(len(entries), 1)
	return nil
}

// readLine reports whether the line gave an entry, and counts it if not.
func (s *source) readLine(line string, e *Entry) bool {
	tooLong := len(line) > MaxLine
	// A file that was truncated while it was being written starts with NUL bytes.
	line = strings.TrimLeft(strings.TrimRight(line, "\r\n"), "\x00")
	var err error
	switch {
	case tooLong:
		err = errTooLong
	case strings.TrimSpace(line) == "":
		return false
	case strings.IndexByte(line, '\r') >= 0:
		err = errors.New("holds a carriage return; end lines with LF or CR LF")
	default:
		err = s.reader.read(line, e)
	}
	switch {
	case err == nil:
		return true
	case errors.Is(err, errNoRequest):
		s.summary.NoRequest++
	case !errors.Is(err, errPartial):
		s.countUnreadable(line, err)
	}
	return false
}

func (s *source) countUnreadable(line string, cause error) {
	s.summary.Unreadable++
	if s.summary.FirstUnreadable == "" {
		s.summary.FirstUnreadable = fmt.Sprintf("%s:%d: %v: %s", s.name, s.number, cause, nginx.Excerpt(line))
	}
}

// finish sets an entry's times, and notes in the summary what they lack.
func (s *source) finish(e *Entry) {
	unit := cmp.Or(e.timing.unit, s.units.unit())
	if e.timing.unit == 0 && unit != time.Second {
		s.summary.AssumedUnit = unit
	}
	e.setTimes(unit)
	s.summary.WholeSeconds = s.summary.WholeSeconds || e.timing.ended.wholeSeconds
	s.summary.NoDurations = s.summary.NoDurations || !e.timing.logged
}
