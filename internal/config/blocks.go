package config

import (
	"cmp"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddylimits/caddy-limits/internal/nginx"
)

// Durations are how long a client is blocked: the first time, the second time, and so on. The last
// holds from then on.
type Durations []caddy.Duration

const maxDurations = 16

func (d *Durations) read(value string) error {
	for word := range strings.SplitSeq(value, ",") {
		if word == "" {
			return errors.New("write durations with commas and no spaces between them, such as 10m,1h,1d")
		}
		duration, err := Duration(word)
		if err != nil {
			return err
		}
		*d = append(*d, caddy.Duration(duration))
	}
	return nil
}

func (d Durations) check() error {
	if len(d) > maxDurations {
		return fmt.Errorf("block takes at most %d durations", maxDurations)
	}
	for _, duration := range d {
		if err := CheckDuration("block", cmp.Or(duration, -1)); err != nil { // here 0 is no default
			return err
		}
	}
	return nil
}

// Flood is a limit_flood line.
type Flood struct {
	// How many refusals make a flood. Default: 200.
	Refusals int64 `json:"refusals,omitempty"`
	// The time in which they must come. Default: 10s.
	Within caddy.Duration `json:"within,omitempty"`
	// How long the client is blocked the first time, the second time, and so on. Default: 1m, 10m, 1h.
	Block Durations `json:"block,omitempty"`
	// Block nobody for a flood here, whatever an outer limit_flood says.
	Off bool `json:"off,omitempty"`
}

// WithDefaults returns the line with all that it leaves out filled in.
func (f Flood) WithDefaults() Flood {
	f.Refusals, f.Within = cmp.Or(f.Refusals, 200), cmp.Or(f.Within, caddy.Duration(10*time.Second))
	if len(f.Block) == 0 {
		f.Block = Durations{caddy.Duration(time.Minute), caddy.Duration(10 * time.Minute), caddy.Duration(time.Hour)}
	}
	return f
}

func readFlood(_ *Reader, s nginx.Statement, rule *Rule) error {
	flood := &Flood{}
	rule.Flood = flood
	return Params{"refusals=": flood.readRefusals, "block=": flood.Block.read, "off": flagParam(&flood.Off)}.Read(s.Args)
}

func (f *Flood) readRefusals(value string) error {
	count, within, found := strings.Cut(value, "/")
	if !found || within == "" || within[0] < '0' || within[0] > '9' {
		return fmt.Errorf("%q is not a number and a duration, such as 200/10s", value)
	}
	return cmp.Or(PositiveParam(&f.Refusals)(count), DurationParam(&f.Within)(within))
}

func (f *Flood) check() error {
	const maxRefusals = 1_000_000
	if f.Off && (f.Refusals != 0 || f.Within != 0 || len(f.Block) > 0) {
		return errors.New("off takes no other parameter")
	}
	return cmp.Or(CheckRange("refusals", f.Refusals, 0, maxRefusals), CheckDuration("within", f.Within), f.Block.check())
}

// checkBlock checks the rule's block=.
func (r *Rule) checkBlock() error {
	if len(r.Block) > 0 && r.Req == nil && r.Window == nil && r.Deny == "" {
		return errors.New("block= goes on a limit_req, limit_window or deny line")
	}
	return r.Block.check()
}
