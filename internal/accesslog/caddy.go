package accesslog

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/tidwall/gjson"
)

func isAccessLogger(name string) bool { return strings.HasPrefix(name, "http.log.access") }

// levels has Caddy's levels, and those of nginx's error log, which a container mixes with its access log.
var levels = []string{
	"debug", "info", "warn", "error", "panic", "fatal",
	"[debug]", "[info]", "[notice]", "[warn]", "[error]", "[crit]", "[alert]", "[emerg]",
}

// readConsole reads Caddy's console format: a time, a level, a logger, a message, and fields in JSON.
func (p *lineReader) readConsole(line string, e *Entry) error {
	head, fields := line, ""
	if brace := strings.IndexByte(line, '{'); brace >= 0 {
		head, fields = line[:brace], line[brace:]
	}
	head, _, _ = strings.Cut(head, `"`) // what is quoted may be a client's text
	// journalctl turns tabs into spaces, and rsyslog writes control characters in octal.
	if strings.Contains(head, "#0") {
		head = strings.NewReplacer("#011", "\t", "#033", "\x1b").Replace(head)
	}
	head = strings.TrimSpace(withoutColors(head))
	for rest := head; rest != ""; {
		word, after := cutWord(rest)
		if !slices.ContainsFunc(levels, func(level string) bool { return len(level) == len(word) && strings.EqualFold(level, word) }) {
			rest = after
			continue
		}
		logger, _ := cutWord(after)
		timeText := strings.TrimSpace(head[:len(head)-len(rest)])
		if isAccessLogger(logger) {
			members, err := p.parseObject(fields)
			if err != nil {
				return err
			}
			return p.readCaddy(logger, timeText, members, e)
		}
		if _, ok := p.times.read(timeText); ok {
			return errNoRequest
		}
		break
	}
	return errOtherFormat
}

func cutWord(text string) (word, rest string) {
	for i := range len(text) {
		if text[i] == ' ' || text[i] == '\t' {
			return text[:i], strings.TrimSpace(text[i:])
		}
	}
	return text, ""
}

// readCaddy reads the fields of a line of Caddy's, in either format.
func (p *lineReader) readCaddy(logger, timeText string, fields object, e *Entry) error {
	if logger != "" && !isAccessLogger(logger) {
		return errNoRequest
	}
	p.requestMembers = membersOf(fields.get("request"), p.requestMembers)
	request := p.requestMembers
	*e = Entry{
		Status: int(fields.get("status").Int()), User: fields.get("user_id").Str, Plain: !request.get("tls").IsObject(),
		Method: request.get("method").Str, Target: request.get("uri").Str, Proto: request.get("proto").Str, Host: request.get("host").Str,
	}
	if !request.get("uri").Exists() {
		return errors.New(`has no "uri" in its "request"`)
	}
	if err := p.readCaddyTiming(timeText, fields.get("duration", "latency"), &e.timing); err != nil {
		return err
	}
	if err := readCaddyAddresses(request, e); err != nil {
		return err
	}
	headers := p.record.headers[:0]
	request.get("headers").ForEach(func(name, values gjson.Result) bool {
		values.ForEach(func(_, value gjson.Result) bool {
			// Caddy hides credentials. As keys they would make all clients one.
			if value.Str != "REDACTED" {
				headers = append(headers, Header{http.CanonicalHeaderKey(name.Str), value.Str})
			}
			return true
		})
		return true
	})
	p.record.headers, e.Headers = headers, p.keepHeaders(headers)
	return nil
}

func (p *lineReader) readCaddyTiming(timeText string, duration gjson.Result, t *timing) error {
	var ok bool
	if timeText == "" {
		return errors.New("has no time")
	}
	if t.ended, ok = p.times.read(timeText); !ok {
		return fmt.Errorf("%w; give its layout with --time-format", valueError("the time", timeText, aTime))
	}
	t.unit, t.logged = time.Second, duration.Exists()
	switch duration.Type {
	case gjson.Null:
	case gjson.Number:
		t.count, ok = parseCount(duration.Raw)
		if !strings.ContainsAny(duration.Raw, ".eE") {
			t.unit = p.DurationUnit
		}
	default:
		took, err := time.ParseDuration(duration.Str)
		t.count, ok = took.Seconds(), err == nil && took >= 0
	}
	if !ok {
		return valueError(`"duration"`, duration.String(), "a duration")
	}
	return nil
}

// readCaddyAddresses also reads remote_addr, which older versions have in place of the other two.
func readCaddyAddresses(request object, e *Entry) error {
	peer, client := request.get("remote_ip", "remote_addr"), request.get("client_ip")
	if !peer.Exists() && !client.Exists() {
		return errors.New(`has no "client_ip", "remote_ip" or "remote_addr" in its "request"`)
	}
	address := func(text string) (string, bool) {
		if text == "" || text == "@" {
			return UnixPeer, true
		}
		return bareAddress(text)
	}
	clientText := cmp.Or(client.Str, peer.Str)
	var ok bool
	if e.Peer, ok = address(clientText); !ok {
		return valueError("the client", clientText, "an address")
	}
	if peer.Str != clientText && peer.Exists() {
		if proxy, ok := address(peer.Str); ok && proxy != e.Peer {
			e.Peer, e.Client = proxy, e.Peer
		}
	}
	return nil
}
