package limits

import (
	"cmp"
	"time"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/engine"
	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// LimitConn is a limit_conn line, which caps how many of a key's requests are in progress.
//
//	limit_conn_zone KEY zone=NAME:SIZE [sync]
//	limit_conn [MATCHER] NAME LIMIT [adaptive=N] [queue=N [timeout=DURATION] [priority=N] [fair=KEY]]
//
// A request holds its slot until its response ends. One that finds no slot is refused, unless
// queue= lets it wait, for at most timeout=. In the queue a higher priority goes first, and the
// groups that fair= makes take turns. With adaptive=, the cap moves between that number and
// LIMIT as the backend slows down and recovers.
//
// A line that gives key= declares its zone in place.
type LimitConn = config.Conn

const defaultQueueTimeout = time.Minute

func compileLimitConn(c *engine.Compiler, conn *LimitConn, at nginx.Position) (*engine.Line, error) {
	line, err := c.NewLine(conn.Use, zone.Conn, config.Charge{}, at)
	if err != nil {
		return nil, err
	}
	line.Queue = engine.QueueRules{Length: int(conn.Queue), Timeout: cmp.Or(time.Duration(conn.Timeout), defaultQueueTimeout)}
	if err := c.QueueOrder(line, conn.Priority, conn.Fair); err != nil {
		return nil, err
	}
	line.AdaptiveLeast = algo.Cost(conn.Adaptive)
	line.Claim.Limit, line.Tier, err = c.Number(line, conn.Limit)
	return line, err
}
