package config

import (
	"fmt"
	"math"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddylimits/caddy-limits/internal/algo"
)

// Limits on what a config may ask for.
const (
	MinZoneSize = 32 << 10 // as in nginx
	MaxZoneSize = min(64<<30, math.MaxInt)
	MaxRate     = 1_000_000_000
	MaxDuration = 10 * 366 * 24 * time.Hour
	// MaxWaiting is how many requests may wait at once in one process, in all delays and queues.
	MaxWaiting = 100_000
)

// Text is what units are read from: a config's words, or a variable's value.
type Text interface{ ~string | ~[]byte }

// Whole reads digits. A number too large to hold gives the largest that can be.
func Whole[T Text](text T) (n int64, ok bool) {
	for i := range len(text) {
		digit := int64(text[i] - '0')
		if digit > 9 {
			return 0, false
		}
		if n > (math.MaxInt64-9)/10 {
			n = math.MaxInt64
		} else {
			n = n*10 + digit
		}
	}
	return n, len(text) > 0
}

// Rate reads a rate such as 10r/s. A bare number is per second, as in nginx.
func Rate[T Text](text T) (rate algo.Rate, ok bool) {
	var seconds int64 = 1
	if n := len(text) - 3; n > 0 && text[n] == 'r' && text[n+1] == '/' {
		unit := strings.IndexByte("smhd", text[n+2])
		if unit < 0 {
			return 0, false
		}
		text, seconds = text[:n], [...]int64{1, 60, 3600, 86400}[unit]
	}
	count, ok := Whole(text)
	if !ok || count == 0 || count > MaxRate {
		return 0, false
	}
	return algo.PerPeriod(count, seconds), true
}

// Size reads a number of bytes, with k, m or g after it for KiB, MiB or GiB.
func Size[T Text](text T) (bytes int64, ok bool) {
	shift := 0
	if last := len(text) - 1; last > 0 {
		if unit := strings.IndexByte("kKmMgG", text[last]); unit >= 0 {
			text, shift = text[:last], 10*(unit/2+1)
		}
	}
	n, ok := Whole(text)
	return min(n, math.MaxInt64>>shift) << shift, ok
}

// Duration reads a duration such as 90s, 1h30m or 7d. A bare number is seconds, as in nginx.
func Duration(text string) (time.Duration, error) {
	spelled := text
	if _, bare := Whole(text); bare {
		spelled += "s"
	}
	d, err := caddy.ParseDuration(spelled)
	if err != nil || d < time.Millisecond || d > MaxDuration {
		return 0, fmt.Errorf("%q is not a duration from 1ms to ten years, such as 30s, 15m, 1h or 7d", text)
	}
	return d, nil
}

// CheckRange checks a number.
func CheckRange(name string, n, least, most int64) error {
	if n < least || n > most {
		return fmt.Errorf("%s must be from %d to %d, not %d", name, least, most, n)
	}
	return nil
}

func checkCount(name string, v Value, most int64) error { return checkNumber(name, v, 1, most) }

// checkNumber checks a number, unless it is a variable.
func checkNumber(name string, v Value, least, most int64) error {
	if v.Varies() {
		return nil
	}
	digits, negative := strings.CutPrefix(string(v), "-")
	n, ok := Whole(digits)
	if negative {
		n = -max(n, 1)
	}
	if !ok {
		return fmt.Errorf("%s must be a whole number or a variable, not %q", name, string(v))
	}
	return CheckRange(name, n, least, most)
}

// CheckDuration checks a duration, which may be 0 for the default.
func CheckDuration(name string, d caddy.Duration) error {
	if d != 0 && (time.Duration(d) < time.Millisecond || time.Duration(d) > MaxDuration) {
		return fmt.Errorf("%s must be from 1ms to ten years, not %s", name, time.Duration(d))
	}
	return nil
}
