// Package accesslog reads the access logs of nginx and Caddy, as one stream in the order in which
// the requests arrived.
package accesslog

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"time"

	"github.com/caddylimits/caddy-limits/internal/nginx"
)

// UnixPeer is the peer of a request that came over a Unix socket.
const UnixPeer = "unix:"

// Entry is one logged request.
type Entry struct {
	// At is when it arrived, as near as the log tells, and Duration how long it took; both in microseconds.
	At, Duration int64
	Status       int
	// Peer is the address that the connection came from, or UnixPeer. Client is set only if the
	// log says that the server took another address for the client's.
	Peer, Client string

	User, Method, Target, Proto, Host string
	// Headers are the request headers that were logged, by their canonical names.
	Headers []Header
	// Plain is set if the log says that the request came without TLS.
	Plain bool

	timing timing
}

// Header is one value of a request header.
type Header struct{ Name, Value string }

// Options says what a log does not say of itself. The zero value reads every built-in format.
type Options struct {
	// Format replaces the built-in formats of nginx.
	Format *Format
	// TimeLayout is a time_format of Caddy's that has no name, as a layout of package time.
	TimeLayout string
	// DurationUnit is what Caddy's whole durations count. By default their sizes decide.
	DurationUnit time.Duration
	// Proxies forward other clients' requests. A line of theirs is unreadable if its client's
	// address seems to be in a field of unknown meaning.
	Proxies []netip.Prefix
}

var (
	// errNoRequest marks a valid line that no limit would have seen: another logger's, or a
	// request so malformed that the server turned it away.
	errNoRequest = errors.New("not a request")
	// errOtherFormat means that the line is not in the format that was tried.
	errOtherFormat = errors.New("not in a built-in format of nginx or Caddy; give its log_format with --log-format")
)

// lineReader reads one file's lines.
type lineReader struct {
	Options
	times   timeReader
	record  record
	matcher matcher
	// partial is the start of a long line that a container runtime has split, and joined the
	// length of the whole once it is put together.
	partial []byte
	joined  int
	// headers backs the entries' Headers, to spare an allocation each.
	headers []Header

	// These are kept from one JSON line to the next for their memory.
	members, requestMembers object
	variables               []variable
	names                   map[string]jsonName
}

func newLineReader(options Options) *lineReader {
	p := &lineReader{Options: options, times: timeReader{custom: options.TimeLayout}, names: map[string]jsonName{}}
	p.record.times, p.matcher.record = &p.times, &p.record
	return p
}

// read fills in the entry from a line, taking off one wrapper after another until a format fits.
func (p *lineReader) read(line string, e *Entry) error {
	const maxWrappers = 8
	line, err := p.unwrapKubernetes(line)
	if err != nil {
		return err
	}
	p.matcher.closest = mismatch{}
	var consoleErr error
	for range maxWrappers {
		err = p.readText(line, e)
		if !errors.Is(err, errOtherFormat) {
			return err
		}
		var inner string
		if strings.HasPrefix(line, "{") {
			inner, err = p.readJSON(line, e)
		} else if err = p.readConsole(line, e); err != nil && !errors.Is(err, errNoRequest) {
			// A wrapper's prefix also reads as a fault in the console format's time.
			if !errors.Is(err, errOtherFormat) {
				consoleErr = err
			}
			inner, err = p.cutPrefix(line)
		}
		if errors.Is(err, errOtherFormat) {
			break
		}
		if inner == "" {
			return err
		}
		line = inner
	}
	switch {
	case consoleErr != nil:
		return consoleErr
	case p.Format != nil:
		return fmt.Errorf("does not fit --log-format: %s", p.matcher.closest)
	case p.matcher.closest.resemblesCommon():
		return fmt.Errorf("does not fit nginx's combined format: %s; for another, give --log-format", p.matcher.closest)
	}
	return errOtherFormat
}

// keepHeaders returns a copy of the headers that an entry may keep.
func (p *lineReader) keepHeaders(headers []Header) []Header {
	if len(headers) == 0 {
		return nil
	}
	if cap(p.headers)-len(p.headers) < len(headers) {
		p.headers = make([]Header, 0, max(len(headers), 1024))
	}
	start := len(p.headers)
	p.headers = append(p.headers, headers...)
	return p.headers[start:len(p.headers):len(p.headers)]
}

// bareAddress returns an address without its port, if it has one, and reports whether it is an address.
func bareAddress(text string) (string, bool) {
	if _, err := netip.ParseAddr(text); err == nil || text == UnixPeer {
		return text, true
	}
	withPort, err := netip.ParseAddrPort(text)
	return withPort.Addr().String(), err == nil
}

// valueError says that a field of the log has a value that it cannot have.
func valueError(name, value, expected string) error {
	return fmt.Errorf(`%s is "%s", which is not %s`, name, nginx.Excerpt(value), expected)
}
