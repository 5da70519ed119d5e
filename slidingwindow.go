package limits

import (
	"net/http"
	"slices"

	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/engine"
	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// LimitWindow is a limit_window line, which allows each key so many requests in a window of time.
//
//	limit_window_zone KEY zone=NAME:SIZE limit=N window=DURATION|day|week|month
//	                  [mode=log|counter|fixed] [precision=DURATION] [tz=ZONE] [sync[=PERIOD]]
//	limit_window [MATCHER] zone=NAME [cost=N] [count=STATUS,... [hold=on|off]] [ban=DURATION]
//	             [settle=VARIABLE] [refund=STATUS,...] [block=DURATION,...]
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
	if len(window.Count) > 0 {
		line.CountedStatuses = window.Count
		line.HoldsUntilAuthenticated = window.Hold == "" && slices.ContainsFunc(window.Count, mayAnswerAGuess)
		line.Claim.Tentative = window.Hold == "on" || line.HoldsUntilAuthenticated
	}
	return line, nil
}

// mayAnswerAGuess reports whether a backend might give the status to a wrong password. Requests
// that may get one hold their places in the limit, so that parallel guesses get no further than serial ones.
func mayAnswerAGuess(status int) bool {
	return status != http.StatusNotFound && status != http.StatusGone && status < http.StatusInternalServerError
}
