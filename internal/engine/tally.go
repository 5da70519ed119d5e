package engine

import (
	"math/rand/v2"
	"slices"
	"sync/atomic"

	"github.com/caddylimits/caddy-limits/internal/zone"
)

// Tally counts each request once, by the most severe thing that any line did to it. Those that an
// access rule or a block shut out are left out. The zero value is empty.
type Tally struct{ stripes [tallyStripes]tallyStripe }

// A core keeps using the same few pooled states, and each state has one stripe, so cores seldom share one.
const tallyStripes = 256

type tallyStripe struct {
	results [zone.ResultCount]atomic.Uint64
	_       [128 - 8*zone.ResultCount]byte
}

func randomStripe() uint8 { return uint8(rand.N(tallyStripes)) } //nolint:gosec // it only spreads the load

// Results adds up the counts.
func (t *Tally) Results() (results [zone.ResultCount]uint64) {
	for i := range t.stripes {
		for result := range results {
			results[result] += t.stripes[i].results[result].Load()
		}
	}
	return results
}

// tally counts the request, unless that has been done. refused is its refusal, or nil.
func (s *RequestState) tally(refused *Refusal) {
	if s.engine.Tally != nil && !s.tallied {
		s.tallied = true
		s.engine.Tally.add(s, refused)
	}
}

func (t *Tally) add(s *RequestState, refused *Refusal) {
	result := zone.Passed
	switch worst := max(s.severities[0], s.severities[1], s.severities[2]); {
	case refused == forbidden || refused == blockedClient:
		return
	case refused == ClientLeft:
		result = zone.Delayed
	case refused != nil:
		result = zone.Rejected
	case worst > Severity(zone.Passed):
		result = zone.Result(slices.Index(severities[:], worst))
	}
	t.stripes[s.stripe].results[result].Add(1)
}
