package limits

import (
	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/engine"
	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// LimitWindow is a limit_window line, which allows each key so many requests in a window of time.
//
//	limit_window_zone KEY zone=NAME:SIZE limit=N window=DURATION|day|week|month
//	                  [mode=log|counter|fixed] [precision=DURATION] [tz=ZONE] [sync[=PERIOD]]
//	limit_window [MATCHER] zone=NAME [cost=N] [count=STATUS,...] [ban=DURATION]
//
// A window given as a duration slides, and one given as day, week or month follows the calendar.
// No request is delayed. With count=, only requests that get one of those statuses use up the limit.
//
// A line that gives limit= and window=, and perhaps key=, declares its zone in place.
type LimitWindow = config.Window

func compileLimitWindow(c *engine.Compiler, window *LimitWindow, at nginx.Position) (*engine.Line, error) {
	line, err := c.NewLine(window.Use, zone.Window, window.Charge, at)
	if err != nil {
		return nil, err
	}
	// With count=, the cost is held as pending until the answer says whether it counts.
	line.CountedStatuses, line.Claim.Tentative = window.Count, len(window.Count) > 0
	return line, nil
}
