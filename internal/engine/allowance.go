package engine

import (
	"encoding/json"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/suggest"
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

var (
	zoneFields = []string{"limit", "used", "remaining", "reset"}
	// These search JSON, in which a placeholder after a backslash is plain text.
	zonePlaceholders = regexp.MustCompile(`\{limits\.zone\.([^{}"\\]*)\}`)
	zoneNames        = regexp.MustCompile(`"zone"\s*:\s*("(?:[^"\\]|\\.)*")`)
)

// checkZonePlaceholders fails for a mistyped {limits.zone.NAME.FIELD}, which Caddy would pass on as
// text. It reads the HTTP app's JSON, since the zones that sites declare have not been compiled yet.
func (e *Engine) checkZonePlaceholders(httpConfig []byte) error {
	used := zonePlaceholders.FindAllSubmatchIndex(httpConfig, -1)
	if len(used) == 0 {
		return nil
	}
	declared := slices.Sorted(maps.Keys(e.zones))
	for _, found := range zoneNames.FindAllSubmatch(httpConfig, -1) {
		var name string
		if json.Unmarshal(found[1], &name) == nil {
			declared = append(declared, name)
		}
	}
	for _, at := range used {
		whole, name := httpConfig[at[0]:at[1]], string(httpConfig[at[2]:at[3]])
		switch zoneName, field := cutZoneField(name); {
		case httpConfig[at[0]-1] == '\\':
		case field == "":
			return fmt.Errorf("%s: after the zone's name write .limit, .used, .remaining or .reset", whole)
		case !slices.Contains(declared, zoneName):
			return fmt.Errorf("%s: no zone is called %q%s", whole, zoneName, suggest.Hint(zoneName, declared))
		}
	}
	return nil
}

// parseZonePlaceholder takes apart what follows "limits." in such a placeholder. It returns nil for any other.
func (e *Engine) parseZonePlaceholder(name string) (z *Zone, field string) {
	name, ofZone := strings.CutPrefix(name, "zone.")
	name, field = cutZoneField(name)
	if !ofZone || field == "" {
		return nil, ""
	}
	return e.zones[name], field
}

// cutZoneField splits NAME.FIELD. Both results are empty if the text does not end in a field.
func cutZoneField(text string) (name, field string) {
	dot := strings.LastIndexByte(text, '.')
	if dot < 0 || !slices.Contains(zoneFields, text[dot+1:]) {
		return "", ""
	}
	return text[:dot], text[dot+1:]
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
