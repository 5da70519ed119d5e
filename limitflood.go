package limits

import (
	"time"

	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/engine"
	"github.com/caddylimits/caddy-limits/internal/nginx"
)

// LimitFlood is a limit_flood line, which shuts a client out of every site once limits and deny
// lines have refused it too often.
//
//	limit_flood [refusals=200/10s] [block=1m,10m,1h]
//	limit_flood off
//
// A repeat offender gets the next duration. Refusals by a zone that clients share are not counted.
type LimitFlood = config.Flood

func compileLimitFlood(c *engine.Compiler, written *LimitFlood, at nginx.Position) *engine.Flood {
	if written.Off {
		return &engine.Flood{At: at}
	}
	flood := written.WithDefaults()
	return c.NewFlood(flood.Refusals, time.Duration(flood.Within), c.Penalty(flood.Block, at), at)
}
