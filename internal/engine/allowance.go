package engine

import (
	"slices"
	"strconv"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// zonePlaceholder gives {limits.zone.NAME.limit}, .used, .remaining or .reset, for the request's key.
// The value is empty where the request has no key or the zone cannot say.
func (s *RequestState) zonePlaceholder(z *Zone, field string) string {
	c := s.tightestIn(&z.Zone)
	if c == nil || !isJudged(c) {
		c = s.peek(z)
	}
	if c == nil {
		return ""
	}
	var number int64
	switch field {
	case "limit":
		number = int64(c.Allowance())
	case "used":
		number = int64((c.Level + algo.Request - 1).Requests())
	case "remaining":
		number = int64(c.Remaining())
	default:
		if number = s.secondsUntilReset(c); number < 0 {
			return ""
		}
	}
	return strconv.FormatInt(number, 10)
}

// parseZonePlaceholder takes apart what follows "limits." in such a placeholder. It returns nil for any other.
func (e *Engine) parseZonePlaceholder(name string) (z *Zone, field string) {
	name, ofZone := strings.CutPrefix(name, "zone.")
	dot := strings.LastIndexByte(name, '.')
	if !ofZone || dot < 0 || !slices.Contains([]string{"limit", "used", "remaining", "reset"}, name[dot+1:]) {
		return nil, ""
	}
	return e.zones[name[:dot]], name[dot+1:]
}

// peek returns a free claim on a rate zone that the request has not met, by the zone's first line.
// It is kept, so that several placeholders ask a store once and agree with each other.
func (s *RequestState) peek(z *Zone) *zone.Claim {
	for i := range s.peeked {
		if s.peeked[i].Zone == &z.Zone {
			return &s.peeked[i]
		}
	}
	if len(z.lines) == 0 || z.Kind == zone.Conn {
		return nil
	}
	l := z.lines[0]
	c := l.Claim
	hasKey := z.Key.Of(&s.Request, &c.Key)
	if hasKey {
		s.evaluate(l, &c)
	}
	if !hasKey || s.Err != nil {
		return nil
	}
	c.Cost, c.Tentative, c.WantsReset = 0, false, true
	if c.Peek(s.engine.Ledger, s.engine.Now()) != nil {
		return nil
	}
	s.peeked = append(s.peeked, c)
	return &s.peeked[len(s.peeked)-1]
}
