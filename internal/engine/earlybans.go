package engine

import (
	"slices"

	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/table"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// A client can make regex locations slow, by its choice of path. If it is banned in a zone that
// every location uses, it will be refused wherever the path leads, so the search is spared.

// linesInEveryLocation returns a scope for each of the block's rate lines whose zone would refuse a
// banned key in the same way in all of its locations.
func linesInEveryLocation(block *Scope, specs []locationSpec) (scopes []*Scope) {
	for _, l := range block.Rates {
		if l.Match == nil && inEveryLocation(l.Zone, &block.Settings, specs) {
			scopes = append(scopes, &Scope{At: block.At, Rates: []*Line{l}, Settings: block.Settings, NeedsAnswer: block.NeedsAnswer})
		}
	}
	return scopes
}

func inEveryLocation(z *Zone, settings *Settings, specs []locationSpec) bool {
	for _, spec := range specs {
		own := &spec.Value.Settings
		if own.Kinds[z.Kind] != settings.Kinds[z.Kind] || own.headers != settings.headers ||
			!slices.ContainsFunc(spec.Value.Rates, func(l *Line) bool { return l.Zone == z && l.Match == nil }) ||
			!inEveryLocation(z, settings, spec.Nested) {
			return false
		}
	}
	return true
}

// banningScope returns one of those scopes in whose zone this node knows the request to be banned, or nil.
func (b *Block) banningScope(s *RequestState) *Scope {
	for _, scope := range b.everywhere {
		l := scope.Rates[0]
		if l.Zone.LastBanEnd() == 0 {
			continue
		}
		now := s.engine.Now()
		if now >= l.Zone.LastBanEnd() || s.settingsFor(b, scope, true).Kinds[l.Zone.Kind].DryRun() {
			continue
		}
		if s.isBanned(l, now) {
			return scope
		}
	}
	return nil
}

func (s *RequestState) isBanned(l *Line, now clock.Time) bool {
	var key table.Key
	hasKey := l.Zone.Key.Of(&s.Request, &key)
	if s.Err != nil || !hasKey {
		s.Err = nil // the line meets the same fault again, and reports it
		return false
	}
	usage, _ := zone.Local{}.Inspect(now, &l.Zone.Zone, key) // only a store can fail
	return usage.BanLeft > 0
}
