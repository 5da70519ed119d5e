package status

import (
	"cmp"
	"fmt"
	"math"
	"strconv"
	"strings"

	"github.com/dustin/go-humanize"
)

// Number writes a count in full, with commas.
func Number[N int | int64 | uint64](n N) string { return humanize.Comma(int64(n)) }

// Bytes writes a size, such as "1.5 MiB".
func Bytes(n int64) string { return humanize.IBytes(uint64(n)) }

// Span writes a time in its two largest units, such as "2h 5m", rounding up to a second.
func Span(seconds float64) string {
	left := int64(math.Ceil(seconds))
	var parts []string
	for i, unit := range []int64{86400, 3600, 60, 1} {
		if left >= unit || len(parts) > 0 {
			parts = append(parts, strconv.FormatInt(left/unit, 10)+"dhms"[i:i+1])
			left %= unit
		}
	}
	switch {
	case len(parts) == 0:
		return "0s"
	case len(parts) == 1 || parts[1][0] == '0':
		return parts[0]
	}
	return strings.Join(parts[:2], " ")
}

// Usage writes what the key has used, and of how much if that is known.
func (k Key) Usage() string {
	used := humanize.Commaf(math.Ceil(k.Used*10) / 10)
	if k.Limit == 0 {
		return used
	}
	return used + " of " + Number(k.Limit)
}

// State writes what stands out about the key, or "".
func (k Key) State() string {
	switch {
	case k.BanSeconds > 0:
		return "banned for " + Span(k.BanSeconds)
	case k.Over:
		return "over its limit"
	case k.Near:
		return "near its limit"
	}
	return ""
}

// allowance writes what the key has left and when it gets more, or "".
func (k Key) allowance() string {
	var parts []string
	if k.Remaining != nil {
		parts = append(parts, "Remaining: "+Number(*k.Remaining))
	}
	if k.Granted > 0 {
		parts = append(parts, "Granted for this window: "+Number(k.Granted))
	}
	if k.ResetSeconds > 0 {
		parts = append(parts, "Resets in: "+Span(k.ResetSeconds))
	}
	if k.Previous > 0 {
		parts = append(parts, "Used in the previous window: "+Number(k.Previous))
	}
	return strings.Join(parts, "\n")
}

// Latency writes the mean latency.
func (s Store) Latency() string { return fmt.Sprintf("%.2f ms", s.LatencySeconds*1000) }

// Paused writes how many keys wait and for how long, or "".
func (u Upstream) Paused() string {
	if u.Pauses == 0 {
		return ""
	}
	return Number(u.Pauses) + " paused, for up to " + Span(u.LongestPauseSeconds)
}

// Trouble says in a sentence why the list is not up to date, or returns "".
func (l List) Trouble() string {
	switch {
	case l.NotDownloaded:
		return "It has never been downloaded, so its line matches no client: " + cmp.Or(l.Error, "the first download is under way") + "."
	case l.Error != "":
		return "The last refresh failed, so the list from " + Span(l.AgeSeconds) + " ago is in force: " + l.Error + "."
	}
	return ""
}
