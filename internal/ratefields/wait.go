package ratefields

import (
	"net/http"
	"strconv"
	"strings"
	"time"
)

// families are the fields that say what is left, each with those that may say when there is more,
// the most exact first.
var families = [...]struct {
	remaining string
	resets    []string
}{
	{xRemaining, []string{"X-Ratelimit-Reset-After", xReset}},
	{"X-Rate-Limit-Remaining", []string{"X-Rate-Limit-Reset"}},
	{"Ratelimit-Remaining", []string{"Ratelimit-Reset"}},
	// OpenAI's.
	{"X-Ratelimit-Remaining-Requests", []string{"X-Ratelimit-Reset-Requests"}},
	{"X-Ratelimit-Remaining-Tokens", []string{"X-Ratelimit-Reset-Tokens"}},
	// Anthropic's.
	{"Anthropic-Ratelimit-Requests-Remaining", []string{"Anthropic-Ratelimit-Requests-Reset"}},
	{"Anthropic-Ratelimit-Tokens-Remaining", []string{"Anthropic-Ratelimit-Tokens-Reset"}},
	{"Anthropic-Ratelimit-Input-Tokens-Remaining", []string{"Anthropic-Ratelimit-Input-Tokens-Reset"}},
	{"Anthropic-Ratelimit-Output-Tokens-Remaining", []string{"Anthropic-Ratelimit-Output-Tokens-Reset"}},
}

const (
	// unknownWait stands in where nothing is left and the response does not say until when.
	unknownWait = time.Second
	longestWait = 10 * 365 * 24 * time.Hour
)

// Wait returns how long a response tells its client to send nothing more: by Retry-After in a
// 403, 429 or 503, or else by a field which says that nothing is left.
func Wait(status int, header http.Header, now func() time.Time) time.Duration {
	if ages := header["Age"]; len(ages) > 0 && strings.Trim(ages[0], " 0") != "" {
		return 0 // a cached answer tells of another time, and perhaps of another client
	}
	if status == http.StatusForbidden || status == http.StatusTooManyRequests || status == http.StatusServiceUnavailable {
		if wait, ok := RetryAfter(header, now()); ok {
			return wait
		}
	}
	var longest time.Duration
	if state, found := ReadDraft(header); found && state.Remaining == 0 {
		longest = unknownWait
		if state.Reset >= 0 {
			longest = duration(float64(state.Reset))
		}
	}
	for i := range families {
		if values := header[families[i].remaining]; len(values) > 0 {
			if remaining, ok := number(values[0]); ok && remaining == 0 {
				longest = max(longest, untilReset(header, families[i].resets, now()))
			}
		}
	}
	return longest
}

// RetryAfter reads Retry-After, which is in seconds or a date.
func RetryAfter(header http.Header, now time.Time) (time.Duration, bool) {
	text := header.Get("Retry-After")
	if seconds, ok := decimal(text); ok {
		return duration(seconds), true
	}
	return untilDate(text, header, now)
}

// untilReset reads the first usable field. Servers do not agree on its unit, but no wait is as
// long as the time since 1970.
func untilReset(header http.Header, fields []string, now time.Time) time.Duration {
	const epochSeconds, epochMillis = 1e9, 1e12
	for _, field := range fields {
		text := header.Get(field)
		if n, ok := decimal(text); ok {
			if n >= epochMillis {
				n /= 1000
			}
			if n >= epochSeconds {
				n -= float64(senderTime(header, now).UnixMicro()) / 1e6
			}
			return duration(n)
		}
		if wait, err := time.ParseDuration(text); err == nil { // such as 6m0s
			return duration(wait.Seconds())
		}
		if wait, ok := untilDate(text, header, now); ok {
			return wait
		}
	}
	return unknownWait
}

func untilDate(text string, header http.Header, now time.Time) (time.Duration, bool) {
	date, err := http.ParseTime(text)
	if err != nil {
		if date, err = time.Parse(time.RFC3339, text); err != nil {
			return 0, false
		}
	}
	return min(max(date.Sub(senderTime(header, now)), 0), longestWait), true
}

// senderTime returns now, unless the Date field shows that the sender's clock differs from ours.
func senderTime(header http.Header, now time.Time) time.Time {
	if date, err := http.ParseTime(header.Get("Date")); err == nil && !date.Equal(now.Truncate(time.Second)) {
		return date
	}
	return now
}

// decimal reads digits with or without a fraction.
func decimal(text string) (float64, bool) {
	text = strings.TrimSpace(text)
	if strings.Trim(text, "0123456789.") != "" {
		return 0, false
	}
	n, err := strconv.ParseFloat(text, 64)
	return n, err == nil || n > 0 // too many digits give infinity
}

func duration(seconds float64) time.Duration {
	return time.Duration(min(max(seconds, 0), longestWait.Seconds()) * float64(time.Second)).Round(time.Microsecond)
}
