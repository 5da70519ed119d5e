package sandbox

import (
	"strconv"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/verify/nginxconf"
)

// Rate is a limit_req zone's rate in one spelling, so that 60r/m and 1r/s are equal.
type Rate string

// ParseRate returns the text unchanged unless it is a whole number of requests a second or a minute.
func ParseRate(text string) Rate {
	count, unit, _ := strings.Cut(text, "r/")
	n, err := strconv.Atoi(count)
	switch {
	case err == nil && (unit == "s" || unit == ""):
		return Rate(strconv.Itoa(n) + "r/s")
	case err == nil && unit == "m" && n%60 == 0:
		return Rate(strconv.Itoa(n/60) + "r/s")
	}
	return Rate(text)
}

// Limits says which limits are in force in one run of the copies. A limit that drains while it is
// measured has no exact size, so rates are compared one at a time: the zones of that rate drain at
// SlowestRate, and all other limit_req lines admit everything. The zero value lifts every limit.
type Limits struct {
	Rate Rate
	// NoBurst takes the burst from the lines of that rate, so that a second request finds them.
	NoBurst bool
	// Connections leaves limit_conn in force.
	Connections bool
}

// What the copies have in place of the configured values.
const (
	SlowestRate       = "1r/m"
	LiftedBurst       = 500_000
	LiftedConnections = 65535
)

// Sizes are the limits of a configuration, which tell how far to probe.
type Sizes struct {
	LargestBurst map[Rate]int
	// Bursts and Connections hold the size of each limit_req and limit_conn line.
	Bursts, Connections []int
	// Speed and FreeBytes are the largest limit_rate and limit_rate_after.
	Speed, FreeBytes int64
}

// AddBurst notes a limit_req line.
func (s *Sizes) AddBurst(rate Rate, burst int) {
	if s.LargestBurst == nil {
		s.LargestBurst = map[Rate]int{}
	}
	s.LargestBurst[rate] = max(s.LargestBurst[rate], burst)
	s.Bursts = append(s.Bursts, burst)
}

// AddSpeed notes a limit_rate. One from a variable is taken to be 1 MB a second at most.
func (s *Sizes) AddSpeed(text string) {
	if strings.ContainsAny(text, "${") {
		text = "1m"
	}
	s.Speed = max(s.Speed, nginxconf.ParseSize(text))
}

// AddFreeBytes notes a limit_rate_after.
func (s *Sizes) AddFreeBytes(text string) { s.FreeBytes = max(s.FreeBytes, nginxconf.ParseSize(text)) }

// Omission is a part of a configuration that a copy does not run, though it may change an answer.
type Omission struct {
	Where string `json:"where"`
	What  string `json:"what"`
}
