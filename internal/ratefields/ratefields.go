// Package ratefields reads and writes the HTTP header fields that describe a rate limit: the
// X-RateLimit family, and RateLimit and RateLimit-Policy of the IETF's draft.
package ratefields

import (
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
)

// The fields' names, as http.Header spells them.
const (
	xLimit     = "X-Ratelimit-Limit"
	xRemaining = "X-Ratelimit-Remaining"
	xReset     = "X-Ratelimit-Reset"
	draftState = "Ratelimit"
	draftQuota = "Ratelimit-Policy"
)

// State is where a client stands with one limit.
type State struct {
	Limit, Remaining int64
	// Reset is the field's own number, or -1 if there is none. The draft counts seconds from now.
	// X-RateLimit-Reset is written as epoch seconds, but some servers count from now there too.
	Reset int64
}

// number reads a count that is not negative. Some servers write one with a fraction.
func number(text string) (int64, bool) {
	whole, _, _ := strings.Cut(strings.TrimSpace(text), ".")
	n, err := strconv.ParseUint(whole, 10, 62)
	return int64(n), err == nil
}

// ReadX returns what the X-RateLimit fields say, apart from the limit.
func ReadX(header http.Header) (State, bool) {
	if header[xRemaining] == nil {
		return State{}, false
	}
	remaining, ok := number(header.Get(xRemaining))
	reset, known := number(header.Get(xReset))
	if !known {
		reset = -1
	}
	return State{Remaining: remaining, Reset: reset}, ok
}

// ReadDraft returns what the RateLimit field says of its tightest policy, apart from the limit.
// It reads drafts 11 and 12, and the older form "limit=100, remaining=0, reset=30".
func ReadDraft(header http.Header) (tightest State, found bool) {
	for _, line := range header[draftState] {
		items := splitOutsideQuotes(line, ',')
		if strings.Contains(line, "remaining=") {
			items = []string{strings.ReplaceAll(line, ",", ";")}
		}
		for _, item := range items {
			state := State{Remaining: -1, Reset: -1}
			for _, param := range splitOutsideQuotes(item, ';') {
				name, value, _ := strings.Cut(strings.TrimSpace(param), "=")
				switch n, ok := number(value); {
				case ok && (name == "r" || name == "a" || name == "remaining"):
					state.Remaining = n
				case ok && (name == "t" || name == "w" || name == "reset"):
					state.Reset = n
				}
			}
			if state.Remaining >= 0 && (!found || state.Remaining < tightest.Remaining ||
				(state.Remaining == tightest.Remaining && state.Reset > tightest.Reset)) {
				tightest, found = state, true
			}
		}
	}
	return tightest, found
}

func splitOutsideQuotes(text string, separator byte) (pieces []string) {
	start, quoted := 0, false
	for i := 0; i < len(text); i++ {
		switch c := text[i]; {
		case c == '\\' && quoted:
			i++
		case c == '"':
			quoted = !quoted
		case c == separator && !quoted:
			pieces, start = append(pieces, text[start:i]), i+1
		}
	}
	return append(pieces, text[start:])
}

// tighter reports whether what is in the header already should stay.
func tighter(present State, found bool, ours State) bool {
	return found && (present.Remaining < ours.Remaining || (present.Remaining == ours.Remaining && present.Reset > ours.Reset))
}

// WriteX sets the X-RateLimit fields, unless those in the header are tighter.
func WriteX(header http.Header, state State) {
	if present, found := ReadX(header); tighter(present, found, state) {
		return
	}
	// The values are cut from one string, to allocate it once.
	text := strconv.AppendInt(make([]byte, 0, 64), state.Limit, 10)
	first := len(text)
	text = strconv.AppendInt(text, state.Remaining, 10)
	second, all := len(text), string(strconv.AppendInt(text, state.Reset, 10))
	values := []string{all[:first], all[first:second], all[second:]}
	header[xLimit], header[xRemaining], header[xReset] = values[0:1:1], values[1:2:2], values[2:]
	if state.Reset < 0 {
		delete(header, xReset)
	}
}

// Draft is how one version of the IETF's draft spells the parameters of RateLimit.
type Draft struct{ remaining, reset string }

// The drafts that can be written.
var (
	Draft11 = Draft{";r=", ";t="}
	Draft12 = Draft{";a=", ";w="}
)

// Policy is one limit, and where a client stands with it.
type Policy struct {
	Name string
	// Window is in seconds.
	Window int64
	State
}

// Write sets RateLimit and RateLimit-Policy, unless those in the header are tighter than every policy.
func (d Draft) Write(header http.Header, policies ...Policy) {
	present, found := ReadDraft(header)
	if !slices.ContainsFunc(policies, func(p Policy) bool { return !tighter(present, found, p.State) }) {
		return
	}
	item := func(text []byte, i int) []byte {
		if i > 0 {
			text = append(text, ", "...)
		}
		return append(append(append(text, '"'), url.PathEscape(policies[i].Name)...), '"') // a structured field's string is ASCII
	}
	param := func(text []byte, before string, n int64) []byte {
		return strconv.AppendInt(append(text, before...), n, 10)
	}
	// The two values are cut from one string, to allocate it once.
	text := make([]byte, 0, 256)
	for i, p := range policies {
		text = param(param(item(text, i), ";q=", p.Limit), ";w=", p.Window)
	}
	first := len(text)
	for i, p := range policies {
		text = param(item(text, i), d.remaining, p.Remaining)
		if p.Reset >= 0 {
			text = param(text, d.reset, p.Reset)
		}
	}
	all := string(text)
	values := []string{all[:first], all[first:]}
	header[draftQuota], header[draftState] = values[0:1:1], values[1:]
}
