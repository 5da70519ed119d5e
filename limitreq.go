package limits

import (
	"errors"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

func (c *compiler) limitReq(req *config.Req, at nginx.Position) (*line, error) {
	l, err := c.newLine(req.Use, zone.Req, req.Charge, at)
	if err != nil {
		return nil, err
	}
	// nginx's excess leaves out the request itself, and a claim's level counts it.
	l.claim.Limit, l.claim.DelayAbove = algo.Cost(req.Burst+1), algo.Cost(req.Delay+1)
	if req.NoDelay {
		l.claim.DelayAbove = l.claim.Limit
	}
	return l, nil
}

// delay holds back an admitted request. A client that leaves meanwhile gets no refund.
func (v *visit) delay(wait clock.Duration, by *line, settings *settings) *refusal {
	if v.app.rehearsal != nil {
		return nil
	}
	refused := hold(v.HTTP.Context(), wait)
	if refused != nil && errors.Is(refused.cause, errWaitingRoomFull) {
		v.refund()
		v.setResult(zone.Req, zone.Rejected)
		refused = v.fault(by.at, refused.cause, settings.kinds[zone.Req].status)
		refused.zone, refused.wait = by.zone, wait
	}
	return refused
}
