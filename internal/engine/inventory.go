package engine

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/pattern"
	"github.com/caddylimits/caddy-limits/internal/table"
	"github.com/caddylimits/caddy-limits/internal/variables"
)

// This file tells operators about the compiled rules. No request comes through it.

// Scopes returns the block's own scope and those of its locations. The first is left out if a
// location takes every path.
func (b *Block) Scopes() []*Scope {
	scopes := slices.DeleteFunc(slices.Clone(b.scopes), func(s *Scope) bool { return s.Location == "" })
	if slices.ContainsFunc(scopes, func(s *Scope) bool { return s.Location == "/" || s.Location == "^~ /" }) {
		return scopes
	}
	return slices.Insert(scopes, 0, b.scope)
}

// ScopeAt returns the scope that the block chooses for a path.
func (b *Block) ScopeAt(path string) *Scope {
	if b.locations == nil {
		return b.scope
	}
	chosen, _, _ := b.locations.FindBoth(path, new(pattern.Budget)) // after a fault it has chosen none
	return cmp.Or(chosen, b.scope)
}

// Within returns the settings with the gaps filled from those of the block around theirs.
func (s Settings) Within(outer Settings) Settings { return s.over(&outer) }

// OutboundScopes returns the scopes of all transports.
func (e *Engine) OutboundScopes() []*Scope { return e.outboundScopes }

// FixedLimit returns the limit that all of the zone's lines give every key, or 0 if there is none.
func (z *Zone) FixedLimit() (limit algo.Cost) {
	for _, l := range z.lines {
		varies := l.Burst != nil || l.Adapts() || (l.Tier != nil && z.Declared.Rate == "")
		if varies || (limit != 0 && limit != l.Claim.Limit) {
			return 0
		}
		limit = l.Claim.Limit
	}
	return limit
}

// ListedLimits returns the present limits of a tiered zone's secret keys, as far as a map lists them.
// The zone holds only their digests, from which no limit can be worked out.
func (e *Engine) ListedLimits(z *Zone) map[table.Key]algo.Cost {
	if z.tierOfKey == nil || z.Key.Needs&variables.NeedsSecrecy == 0 {
		return nil
	}
	limits := map[table.Key]algo.Cost{}
	e.Variables.EachListedSource(string(z.Declared.Limit), z.Declared.Key, func(text string) {
		if limit, known := z.LimitOfKey(text); known {
			limits[table.TextKey([]byte(text), true)] = limit
		}
	})
	return limits
}

// AccessMatch is an allow or deny line that names a client.
type AccessMatch struct {
	AccessRule
	// Conditional is set if the line applies to only some requests.
	Conditional bool
}

// AccessMatches returns the scope's lines that may decide about a client, in order.
func (s *Scope) AccessMatches(client netip.Addr) (matches []AccessMatch) {
	if s.Except != nil {
		for _, match := range s.Except.Access.matches(client) {
			matches = append(matches, AccessMatch{match.AccessRule, true})
		}
	}
	return append(matches, s.Access.matches(client)...)
}

func (l *AccessList) matches(client netip.Addr) (matches []AccessMatch) {
	if l == nil {
		return nil
	}
	var request variables.Request
	request.Point(nil, map[string]any{caddyhttp.ClientIPVarKey: client.String()})
	for _, part := range l.parts {
		rule, found := part.fileRule, part.file != nil && part.file.Current().Contains(client)
		if part.file == nil {
			rule, found = part.lines.find(&request)
		}
		if found {
			matches = append(matches, AccessMatch{rule, part.match != nil})
		}
		if found && part.match == nil {
			break
		}
	}
	return matches
}
