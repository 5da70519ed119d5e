package model

import (
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/migrate/pathregex"
	"github.com/caddylimits/caddy-limits/internal/pattern"
)

// A Choice says which paths go to a location. nginx searches a tree of locations; Caddy takes
// the first route that matches. So the tree becomes a list of choices, each tried in turn.
type Choice struct {
	Location *Scope
	// AddsSlash marks the redirect from /api to a proxied location /api/.
	AddsSlash bool

	Path    string // the whole path if exact, and otherwise a prefix
	Exact   bool
	Regexes []*Scope
	Unless  []Exclusion
}

// An Exclusion takes out the paths under Prefix, other than those under a longer one in But.
type Exclusion struct {
	Prefix string
	But    []string
}

// Choices returns a server's locations in the order in which to try them.
func Choices(locations []*Scope) []Choice {
	final, rest := choicesAt(locations, Choice{}, false)
	return append(final, rest...)
}

// choicesAt lists one level of locations, for the paths that within describes. final holds the
// choices that end nginx's search. rest holds prefixes, which lose to a regex of an outer level;
// outerRegex says that there is such a regex.
func choicesAt(level []*Scope, within Choice, outerRegex bool) (final, rest []Choice) {
	var prefixes, regexes []*Scope
	for _, loc := range level {
		switch {
		case loc.IsRegex():
			regexes = append(regexes, loc)
		case loc.IsNamed() || len(within.Regexes) > 0: // nginx never looks for a prefix inside a regex
		case loc.IsExact():
			final = append(final, within.only(loc.Pattern, loc, false)...)
		default:
			prefixes = append(prefixes, loc)
		}
	}
	final = append(final, slashRedirects(level, within)...)
	slices.SortStableFunc(prefixes, func(a, b *Scope) int { return len(b.Pattern) - len(a.Pattern) })

	var waiting []string // prefixes whose paths are still to be caught
	var shielded []Exclusion
	for _, loc := range prefixes {
		whole := within
		whole.Path, whole.Location = loc.Pattern, loc
		own, longer := whole, under(loc.Pattern, waiting)
		for _, prefix := range longer {
			own.Unless = append(slices.Clip(own.Unless), Exclusion{Prefix: prefix})
		}
		waits := outerRegex || len(regexes) > 0 && loc.Modifier != "^~"
		innerFinal, innerRest := choicesAt(loc.Locations, own, waits)
		final = append(final, innerFinal...)
		if !waits {
			final = append(append(final, innerRest...), own)
			continue
		}
		rest = append(append(rest, innerRest...), whole)
		waiting = append(waiting, loc.Pattern)
		if loc.Modifier == "^~" {
			shielded = append(shielded, Exclusion{loc.Pattern, longer})
		}
	}
	for _, loc := range regexes {
		own := within
		own.Location, own.Regexes, own.Unless = loc, append(slices.Clip(within.Regexes), loc), slices.Concat(within.Unless, shielded)
		inner, _ := choicesAt(loc.Locations, own, false)
		final = append(append(final, inner...), own)
	}
	return final, rest
}

func under(prefix string, list []string) []string {
	return slices.DeleteFunc(slices.Clone(list), func(other string) bool { return !strings.HasPrefix(other, prefix) })
}

// only narrows c to one path, if c has it.
func (c Choice) only(path string, loc *Scope, addsSlash bool) []Choice {
	if !c.Matches(path) {
		return nil
	}
	return []Choice{{Location: loc, Path: path, Exact: true, AddsSlash: addsSlash}}
}

func slashRedirects(level []*Scope, within Choice) []Choice {
	var list []Choice
	for _, loc := range level {
		bare, slashed := strings.CutSuffix(loc.Pattern, "/")
		taken := func(other *Scope) bool { return other.Pattern == bare && !other.IsRegex() }
		if slashed && bare != "" && !loc.IsRegex() && len(within.Regexes) == 0 && IsUpstream(loc.Handler) &&
			!slices.ContainsFunc(level, taken) {
			// Of an exact location and a prefix that are spelled alike, nginx takes the exact one.
			if twin := slices.IndexFunc(level, func(other *Scope) bool { return other.IsExact() && other.Pattern == loc.Pattern }); twin >= 0 {
				loc = level[twin]
			}
			if slices.ContainsFunc(list, func(c Choice) bool { return c.Path == bare }) {
				continue
			}
			list = append(list, within.only(bare, loc, true)...)
		}
	}
	return list
}

// Matches reports whether the path is one of c's.
func (c Choice) Matches(path string) bool {
	if c.Exact {
		return path == c.Path
	}
	excludes := func(e Exclusion) bool {
		return strings.HasPrefix(path, e.Prefix) && !slices.ContainsFunc(e.But, func(but string) bool { return strings.HasPrefix(path, but) })
	}
	misses := func(loc *Scope) bool { return !MayMatch(loc.regex, path) }
	return strings.HasPrefix(path, c.Path) && !slices.ContainsFunc(c.Unless, excludes) && !slices.ContainsFunc(c.Regexes, misses)
}

// MayMatch takes a regex that runs out of time for one that matches.
func MayMatch(regex *pattern.Pattern, text string) bool {
	matched, err := regex.Match(text)
	return matched || err != nil
}

// start returns text that all of c's paths start with, in some letter case.
func (c Choice) start() string {
	longest := c.Path
	for _, loc := range c.Regexes {
		if len(loc.Start) > len(longest) {
			longest = loc.Start
		}
	}
	return longest
}

// Overlaps reports whether some path may match both choices.
func (c Choice) Overlaps(other Choice) bool {
	switch {
	case c.Exact:
		return other.Matches(c.Path)
	case other.Exact:
		return c.Matches(other.Path)
	}
	a, b := pattern.Lower(c.start()), pattern.Lower(other.start())
	return strings.HasPrefix(a, b) || strings.HasPrefix(b, a)
}

// Covers reports whether c is sure to match all of the other's paths.
func (c Choice) Covers(other Choice) bool {
	if other.Exact {
		return c.Matches(other.Path)
	}
	return !c.Exact && len(c.Regexes) == 0 && len(c.Unless) == 0 && (len(c.Path) <= 1 && c.takesAll() || strings.HasPrefix(other.Path, c.Path))
}

// takesAll reports whether c is a prefix that every path has.
func (c Choice) takesAll() bool {
	return !c.Exact && len(c.Regexes) == 0 && (c.Path == "" || c.Path == "/") && !slices.ContainsFunc(c.Unless, func(e Exclusion) bool { return c.MayReach(e.Prefix) })
}

// MayNoticeFile reports whether c may match only one of a folder and the named file in it.
func (c Choice) MayNoticeFile(name string) bool {
	last := c.Path[strings.LastIndexByte(c.Path, '/')+1:]
	if c.Exact {
		return last == name
	}
	return last != "" && strings.HasPrefix(name, last) ||
		slices.ContainsFunc(c.Regexes, func(loc *Scope) bool { return pathregex.MayNoticeFile(loc.Pattern, loc.Modifier == "~*", name) })
}

// MayReach reports whether some of c's paths may start with prefix.
func (c Choice) MayReach(prefix string) bool { return c.Overlaps(Choice{Path: prefix}) }
