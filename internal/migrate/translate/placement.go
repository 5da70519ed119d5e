package translate

import (
	"maps"
	"slices"

	"github.com/caddylimits/caddy-limits/internal/migrate/model"
)

// placeLimits decides where the limits stand. Location blocks read best, but they are met by every
// request, on its first path and before any script.
func (s *site) placeLimits() {
	s.early = map[int]bool{}
	inBlocks := !s.reroutes && !s.pageSets.vary
	var late []*model.Scope
	for i, c := range s.choices {
		loc := c.Location
		inBlocks = inBlocks && model.FitsBlock(loc)
		if !c.AddsSlash && s.meetsLimitsAsSent(loc) {
			late = append(late, loc)
			continue
		}
		// Its requests must not meet the limits that a block would give them.
		wouldMeetOthers := loc.Parent.HasRules() || c.AddsSlash && slices.ContainsFunc(s.choices, func(other model.Choice) bool {
			return !other.AddsSlash && other.Matches(c.Path) && other.Location.HasRules()
		})
		if wouldMeetOthers && s.canGoFirst(i) {
			s.early[i] = true
			continue
		}
		late, inBlocks = append(late, loc), inBlocks && !wouldMeetOthers
	}
	s.inBlocks = inBlocks
	if inBlocks {
		return
	}
	for len(late) > 1 && s.sharedKinds < len(model.Kinds) && !s.pageSets.vary && s.isUniform(model.Kinds[s.sharedKinds], late) {
		s.sharedKinds++
	}
	if !slices.ContainsFunc(model.Kinds[:s.sharedKinds], func(k model.Kind) bool { return len(s.server.Rules(k)) > 0 }) {
		s.sharedKinds, s.early = 0, nil
	}
}

// meetsLimitsAsSent reports whether every request that chooses loc meets its limits as it arrived.
func (s *site) meetsLimitsAsSent(loc *model.Scope) bool {
	keys := s.Keys(loc)
	reads := s.Variables.Reads(keys...)
	if loc.HasRules() && !s.refusesAsServer(loc) || s.Variables.ReadsRoot(keys...) {
		return false
	}
	if loc.Owner("internal") != nil || slices.ContainsFunc(slices.Collect(maps.Keys(reads)), func(name string) bool {
		return model.IsGroupNumber(name) || s.Variables.Groups[name] != ""
	}) {
		return false
	}
	if e := loc.LimitExcept; e != nil && (len(loc.Script) > 0 || !s.refusesAsServer(e) || e.SatisfiesAny() != loc.SatisfiesAny()) {
		return false
	}
	return !slices.ContainsFunc(loc.Script, func(st model.Step) bool {
		switch st.Name {
		case "set":
			return reads[model.VariableName(st.Args[0])] || st.Args[0] == "$args"
		case "rewrite":
			return model.RewriteFlag(st) != "break" || model.IsRedirect(st) || s.Variables.ReadsURI(keys...)
		}
		return st.Name != "break"
	})
}

// canGoFirst reports whether a choice can be tried before all those that are not early.
func (s *site) canGoFirst(i int) bool {
	for j, before := range s.choices[:i] {
		if !s.early[j] && before.Overlaps(s.choices[i]) {
			return false
		}
	}
	return true
}

// isUniform reports whether the server's rules of a kind can stand for those of all the locations.
func (s *site) isUniform(k model.Kind, locations []*model.Scope) bool {
	if s.Variables.Changes(s.Keys(s.server)...) {
		return false
	}
	for i, c := range s.choices {
		if c.AddsSlash && !s.early[i] {
			return false
		}
	}
	return !slices.ContainsFunc(locations, func(loc *model.Scope) bool {
		return !s.meetsLimitsAsSent(loc) || !model.SameKind(k, loc, s.server) || loc.LimitExcept != nil && !model.SameKind(k, loc.LimitExcept, s.server)
	})
}

// inheritsHTTP reports whether the site can take the http level's rules from the global block.
func (s *site) inheritsHTTP() bool {
	return s.inBlocks && len(s.early) == 0 && len(s.refusals) == 0 && len(s.server.Script) == 0 && !s.pageSets.tagged
}

// unwritten returns the kinds of rule that sc's own route must hold.
func (s *site) unwritten(sc *model.Scope, p routePoint) []model.Kind {
	switch {
	case p.sentOn || p.early:
		return model.Kinds
	case s.inBlocks && s.meetsLimitsAsSent(sc.Location()):
		return nil
	}
	return model.Kinds[s.sharedKinds:]
}
