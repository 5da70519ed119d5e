package limits

import (
	"cmp"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/engine"
	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// LimitReq is a limit_req line, which holds each key to its zone's rate.
//
//	limit_req_zone KEY zone=NAME:SIZE rate=RATE [sync[=PERIOD]]
//	limit_req [MATCHER] zone=NAME [burst=N] [nodelay | delay=N] [cost=N] [ban=DURATION]
//	          [settle=VARIABLE] [refund=STATUS,...] [block=DURATION,...]
//
// With burst=5, a client that has been idle can send six requests at once: one, and five more.
// Those five are delayed to keep to the rate, and a seventh is refused. With nodelay they go at
// once, and with delay=2 only the first two of them do.
//
// A line that gives rate=, and perhaps key=, declares its zone in place.
type LimitReq = config.Req

func compileLimitReq(c *engine.Compiler, req *LimitReq, at nginx.Position) (*engine.Line, error) {
	line, err := c.NewLine(req.Use, zone.Req, req.Charge, at)
	if err != nil {
		return nil, err
	}
	line.Claim.Limit, line.Burst, err = c.Number(line, cmp.Or(req.Capacity, req.Burst, "0"))
	// burst= and delay= count the requests after the first. capacity= and a claim count them all.
	if req.Capacity == "" {
		line.Claim.Limit++
	}
	line.Claim.DelayAbove = algo.Cost(req.Delay + 1)
	if req.NoDelay || req.Capacity != "" {
		line.Claim.DelayAbove = line.Claim.Limit
		if line.Burst != nil {
			line.Claim.DelayAbove = algo.MaxCapacity
		}
	}
	return line, err
}
