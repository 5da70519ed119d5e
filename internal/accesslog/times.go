package accesslog

import (
	"math"
	"strconv"
	"strings"
	"time"
)

const (
	year2000 = 946684800e6
	year2100 = 4102444800e6
	aTime    = "a time of this century in a known format"
	// longestRequest keeps a damaged duration from moving a request far into the past.
	longestRequest = 366 * 24 * time.Hour
)

// timeLayouts has nginx's and Caddy's named formats. Each also reads a fraction of a second.
var timeLayouts = []string{
	"02/Jan/2006:15:04:05 -0700", time.RFC3339, "2006/01/02 15:04:05", "2006-01-02T15:04:05Z0700",
	time.DateTime, "2006-01-02T15:04:05",
}

// loggedTime is a time in microseconds.
type loggedTime struct {
	at           int64
	wholeSeconds bool
}

// timeReader remembers the last time and its layout, which the next line usually shares.
type timeReader struct {
	custom, layout, text string
	last                 loggedTime
}

func (r *timeReader) read(text string) (loggedTime, bool) {
	if text != r.text || text == "" {
		parsed := r.parse(text)
		if parsed.at < year2000 || parsed.at > year2100 {
			return parsed, false
		}
		r.text, r.last = text, parsed
	}
	return r.last, true
}

// parse returns the zero value for text that is no time.
func (r *timeReader) parse(text string) loggedTime {
	if r.layout != "" {
		if parsed, ok := parseLayout(r.layout, text); ok {
			return parsed
		}
	}
	if parsed, ok := r.tryLayout(r.custom, text); ok {
		return parsed
	}
	if n, err := strconv.ParseFloat(text, 64); err == nil {
		// In this century, seconds, milliseconds, microseconds and nanoseconds do not overlap.
		for _, micros := range [...]float64{n * 1e6, n * 1e3, n, n / 1e3} {
			if micros >= year2000 && micros <= year2100 {
				return loggedTime{at: int64(math.Round(micros))}
			}
		}
	}
	for _, layout := range timeLayouts {
		if parsed, ok := r.tryLayout(layout, text); ok {
			return parsed
		}
	}
	return loggedTime{}
}

func (r *timeReader) tryLayout(layout, text string) (loggedTime, bool) {
	if layout == "" {
		return loggedTime{}, false
	}
	parsed, ok := parseLayout(layout, text)
	if ok {
		r.layout = layout
	}
	return parsed, ok
}

func parseLayout(layout, text string) (loggedTime, bool) {
	parsed, err := time.Parse(layout, text)
	return loggedTime{parsed.UnixMicro(), parsed.Nanosecond() == 0 && !strings.Contains(text, ".0")}, err == nil
}

// timing is what a line says of when its request ran.
type timing struct {
	ended loggedTime
	// count is how many units the request took. Caddy does not say the unit of a whole number,
	// and then the unit is 0.
	count  float64
	unit   time.Duration
	logged bool
}

// parseCount reads the number in a duration.
func parseCount(text string) (float64, bool) {
	n, err := strconv.ParseFloat(text, 64)
	return n, err == nil && n >= 0 && n <= float64(longestRequest)
}

// setTimes works out At and Duration.
func (e *Entry) setTimes(unit time.Duration) {
	took := time.Duration(math.Round(min(e.timing.count*float64(unit), float64(longestRequest))))
	if e.timing.ended.wholeSeconds {
		// Otherwise all the short requests of one second would seem to overlap.
		took = took.Truncate(time.Second)
	}
	e.At, e.Duration = e.timing.ended.at-took.Microseconds(), took.Microseconds()
}

// unitEvidence counts a log's durations, to tell the unit of those that are whole numbers.
type unitEvidence struct{ fractional, whole, small int64 }

func (u *unitEvidence) add(t timing) {
	// Hardly a request is answered in under 2,000 nanoseconds, and most are in under 2,000 milliseconds.
	const small = 2000
	switch {
	case !t.logged:
	case t.unit != 0:
		u.fractional++
	case t.count < small:
		u.small++
		u.whole++
	default:
		u.whole++
	}
}

func (u *unitEvidence) unit() time.Duration {
	switch {
	case u.small*10 <= u.whole:
		return time.Nanosecond
	case u.fractional > 0 && u.fractional*2 >= u.whole:
		return time.Second
	}
	return time.Millisecond
}
