package accesslog

import (
	"errors"
	"fmt"
	"net/netip"
	"strconv"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/nginx"
)

// readText reads a line in the given format, or else in one of nginx's usual ones.
func (p *lineReader) readText(line string, e *Entry) error {
	if p.Format != nil {
		p.record.reset()
		if _, ok := p.matcher.match(p.Format, line); !ok {
			return errOtherFormat
		}
		return p.fromRecord(e)
	}
	for _, start := range builtInStarts {
		if start.parts[0].list && !startsWithAddressList(line) {
			continue // a wrapper's prefix must not pass for part of the list
		}
		p.record.reset()
		if rest, ok := p.matcher.match(start, line); ok {
			return p.readLaterFields(rest, e)
		}
	}
	return errOtherFormat
}

// readLaterFields reads what follows the status in a built-in format.
func (p *lineReader) readLaterFields(rest string, e *Entry) error {
	r := &p.record
	rest, _ = p.matcher.match(builtInSize, rest)
	rest, hasAgent := p.matcher.match(builtInAgent, rest)
	if hasAgent && rest != "" {
		// Other formats have other things in this place, such as the upstream's address and port.
		known := len(r.headers)
		if after, ok := p.matcher.match(builtInForwarded, rest); ok && len(r.headers) > known && isAddress(lastInList(r.headers[known].Value)) {
			rest = after
		} else {
			r.headers = r.headers[:known]
		}
	}
	if strings.Count(rest, `"`)%2 == 1 && !strings.Contains(rest, `\"`) {
		return errors.New("is cut short inside a quoted field")
	}
	r.unknown = append(r.unknown, rest, r.values[userField], r.values[hostField])
	return p.fromRecord(e)
}

func isAddress(text string) bool {
	_, err := netip.ParseAddr(text)
	return err == nil
}

func startsWithAddressList(line string) bool {
	word, _, _ := strings.Cut(line, " ")
	first, _, several := strings.Cut(word, ",")
	return several && isAddress(first)
}

// matcher fits lines to formats, and puts the values in its record.
type matcher struct {
	record  *record
	format  *Format
	closest mismatch
	// tries bounds the work on one line, in which a client may have put any number of separators.
	tries int
}

// match returns what follows the format in the text, or all of the text if it does not fit.
func (m *matcher) match(f *Format, text string) (rest string, ok bool) {
	m.format, m.tries = f, 200+len(f.parts)
	values, ok := strings.CutPrefix(text, f.start)
	if !ok {
		m.fail(mismatch{left: len(f.parts) + 1, text: f.start})
		return text, false
	}
	if rest, ok = m.matchParts(f.parts, values); !ok {
		return text, false
	}
	return rest, true
}

// matchParts gives the first variable the shortest value with which the others fit too.
func (m *matcher) matchParts(parts []part, text string) (rest string, ok bool) {
	if len(parts) == 0 {
		if text != "" && !m.format.open {
			m.fail(mismatch{text: text})
			return "", false
		}
		return text, true
	}
	part, headers := &parts[0], len(m.record.headers)
	longest := m.longestValue(part, text)
	for from := shortestValue(part, text); from <= longest && m.tries > 0; m.tries-- {
		length := longest
		if part.end != "" {
			found := strings.Index(text[from:min(longest+len(part.end), len(text))], part.end)
			if found < 0 {
				break
			}
			length = from + found
		}
		from = length + 1
		if continues(part, text, length) {
			continue
		}
		if !m.set(part, text[:length]) {
			m.fail(mismatch{left: len(parts), part: part, text: text[:length], badValue: true})
		} else if rest, ok = m.matchParts(parts[1:], text[length+len(part.after):]); ok {
			return rest, true
		}
		m.record.headers = m.record.headers[:headers]
	}
	m.fail(mismatch{left: len(parts), part: part})
	return "", false
}

const localTimeLength = len("02/Jan/2006:15:04:05 -0700")

// shortestValue passes over the space in $time_local.
func shortestValue(part *part, text string) int {
	if part.field == timeField && len(text) >= localTimeLength && text[2] == '/' && text[localTimeLength-6] == ' ' {
		return localTimeLength
	}
	return 0
}

// longestValue returns how much of the text can belong to the variable.
func (m *matcher) longestValue(part *part, text string) int {
	if part.word || (part.end == "" && m.format.open) {
		if space := strings.IndexByte(text, ' '); space >= 0 {
			text = text[:space]
		}
	}
	if m.format.unescaped {
		return len(text)
	}
	// A quote in a value is escaped, so a bare one is the format's.
	for from := 0; ; {
		quote := strings.IndexByte(text[from:], '"')
		if quote < 0 {
			return len(text)
		}
		quote += from
		if backslashes := quote - len(strings.TrimRight(text[:quote], `\`)); backslashes%2 == 0 {
			return quote
		}
		from = quote + 1
	}
}

// continues reports whether the space after a value of this length is really inside it.
func continues(part *part, text string, length int) bool {
	if part.end != " " {
		return false
	}
	value := text[:length]
	if part.field == requestField {
		return value != "-" && value != "" && !strings.Contains(value, " HTTP/")
	}
	return part.list && (strings.HasSuffix(value, ",") || strings.HasSuffix(value, " :") || strings.HasPrefix(text[length:], " : "))
}

func (m *matcher) set(part *part, value string) bool {
	// Docker's timestamp must not pass for $time_local. The built-in formats take any time there.
	if !m.format.open && part.name == "time_local" && startsWithTimestamp(value) {
		return false
	}
	return m.record.set(&part.variable, m.unescape(value))
}

// unescape undoes both of nginx's kinds of escape, \x22 and JSON's.
func (m *matcher) unescape(value string) string {
	if !m.format.unescaped && strings.IndexByte(value, '\\') >= 0 {
		if plain, err := strconv.Unquote(`"` + value + `"`); err == nil {
			return plain
		}
	}
	return value
}

// mismatch is where a line stops fitting a format. The closest to the format's end is taken for the cause.
type mismatch struct {
	found bool
	// left is how many of the format's variables were not read.
	left     int
	part     *part
	text     string
	badValue bool
}

func (m *matcher) fail(at mismatch) {
	if !m.closest.found || at.left < m.closest.left || (at.left == m.closest.left && at.badValue && !m.closest.badValue) {
		m.closest, m.closest.found = at, true
	}
}

// resemblesCommon reports whether the line got past the start of a built-in format, or failed on a value there.
func (m mismatch) resemblesCommon() bool {
	return m.part != nil && (m.left < len(builtInStarts[0].parts)-1 || (m.badValue && m.part.field == addressField))
}

func (m mismatch) String() string {
	switch {
	case m.badValue:
		return valueError("$"+m.part.name, m.text, checkedFields[m.part.field]).Error()
	case m.part != nil:
		return fmt.Sprintf("$%s is not followed by %#q", m.part.name, m.part.end)
	case m.left > 0:
		return fmt.Sprintf("the line does not start with %#q", m.text)
	}
	return fmt.Sprintf(`"%s" follows the format's end`, nginx.Excerpt(m.text))
}
