package engine

import (
	"cmp"

	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// Forecast is what a request can expect from some limits. The zero value is to go at once.
type Forecast struct {
	Refused bool
	Wait    clock.Duration
}

// Compare orders forecasts, the best first.
func (f Forecast) Compare(other Forecast) int {
	switch {
	case f.Refused == other.Refused:
		return cmp.Compare(f.Wait, other.Wait)
	case f.Refused:
		return 1
	}
	return -1
}

// Forecast returns the worst that a scope's lines would do to the request. It charges nothing.
func (s *RequestState) Forecast(scope *Scope, now clock.Time) (worst Forecast) {
	s.now, s.lastKey = now, nil
	for _, lines := range [...][]*Line{scope.Rates, scope.Conns} {
		for _, l := range lines {
			if f := s.forecastLine(l, &scope.Settings); f.Compare(worst) > 0 {
				worst = f
			}
		}
	}
	return worst
}

func (s *RequestState) forecastLine(l *Line, settings *Settings) Forecast {
	if settings.Kinds[l.Zone.Kind].DryRun() {
		return Forecast{}
	}
	c, refused := s.addClaim(l, settings, len(s.claims))
	if refused != nil {
		return Forecast{Refused: true, Wait: clock.Never}
	} else if c == nil {
		return Forecast{}
	}
	c.Limit = s.capOf(l, c, c.Limit)
	_ = c.Peek(s.engine.Ledger, s.now) // without the store, this node's picture is the best guess
	if l.Zone.Kind != zone.Conn || (c.Outcome == zone.Admitted && !c.Zone.Queued(&c.Key)) {
		return Forecast{Refused: c.Outcome == zone.Refused, Wait: c.Wait}
	}
	// Nobody knows when a slot comes free, so each place in the queue counts as a short wait.
	const turn = clock.Second / 10
	ahead := c.Zone.QueueLength(&c.Key)
	return Forecast{Refused: ahead >= l.Queue.Length || c.Limit == 0, Wait: clock.Duration(ahead+1) * turn}
}
