package model

import (
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/migrate/pathregex"
	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/pattern"
)

// A Scope is one of nginx's configuration levels: http, a server, a location, or the inside
// of an if or limit_except block.
type Scope struct {
	nginx.Statement
	Context Context
	Parent  *Scope

	Own map[string][]nginx.Statement // by directive; allow, deny and their includes are under Access
	// Settings names those of Own that are lines of the nginx block, in written order.
	Settings []string
	Script   []Step
	Left     []nginx.Statement // not carried, and shown as comments
	// ObstacleOf holds, by directive, what is not carried and may refuse requests.
	ObstacleOf map[string]Obstacle
	Handler    *nginx.Statement // the directive that answers requests, unless files do

	Locations         []*Scope
	LimitExcept       *Scope
	Modifier, Pattern string
	regex             *pattern.Pattern
	Start             string // what every path that the regex matches starts with
}

// A Step is a directive of nginx's rewrite module. For an if, Then is its inside.
type Step struct {
	nginx.Statement
	Then *Scope
}

// An Obstacle is a protection that cannot be carried.
type Obstacle struct {
	nginx.Statement
	Why string // empty where the directive is turned off
}

// The keys of Scope.Own that hold more than one directive.
const (
	Access      = "access"
	MoreHeaders = "more_set_headers"
)

func (sc *Scope) child(s nginx.Statement, context Context) *Scope {
	return &Scope{Statement: s, Context: context, Parent: sc, Own: map[string][]nginx.Statement{}, ObstacleOf: map[string]Obstacle{}}
}

// addOwn records a statement that sc passes on to the scopes inside it.
func (sc *Scope) addOwn(s nginx.Statement) {
	name := s.Name
	if name == "more_clear_headers" {
		name = MoreHeaders
	}
	if len(sc.Own[name]) == 0 && isSetting(name) {
		sc.Settings = append(sc.Settings, name)
	}
	sc.Own[name] = append(sc.Own[name], s)
}

// Owner returns the nearest scope, from sc outward, that has any of the directives.
func (sc *Scope) Owner(directives ...string) *Scope {
	for ; sc != nil; sc = sc.Parent {
		if slices.ContainsFunc(directives, func(name string) bool { return len(sc.Own[name]) > 0 }) {
			return sc
		}
	}
	return nil
}

// All returns the statements of a directive that are in force: as in nginx, those of the
// nearest scope that has any.
func (sc *Scope) All(directive string) []nginx.Statement {
	if owner := sc.Owner(directive); owner != nil {
		return owner.Own[directive]
	}
	return nil
}

// Last returns the statement in force of a directive that takes one value.
func (sc *Scope) Last(directive string) (nginx.Statement, bool) {
	if list := sc.All(directive); len(list) > 0 {
		return list[len(list)-1], true
	}
	return nginx.Statement{}, false
}

// Value returns the first argument of the directive in force.
func (sc *Scope) Value(directive, otherwise string) string {
	if s, ok := sc.Last(directive); ok {
		return s.Args[0]
	}
	return otherwise
}

// IsOn reports whether a directive that is off by default is on.
func (sc *Scope) IsOn(directive string) bool {
	return strings.EqualFold(sc.Value(directive, "off"), "on")
}

// IsRegex reports whether it is matched by a regex.
func (sc *Scope) IsRegex() bool { return strings.HasPrefix(sc.Modifier, "~") }

// IsExact reports whether the location is one whole path.
func (sc *Scope) IsExact() bool { return sc.Modifier == "=" }

// IsNamed reports whether the location's name starts with "@".
func (sc *Scope) IsNamed() bool { return sc.Modifier == "@" }

// Location returns the location that sc is, or is a part of.
func (sc *Scope) Location() *Scope {
	if sc.Context&(InLocationIf|inLimitExcept) != 0 {
		return sc.Parent
	}
	return sc
}

// Walk returns sc and every scope inside it.
func (sc *Scope) Walk() []*Scope {
	list := []*Scope{sc}
	for _, st := range sc.Script {
		if st.Then != nil {
			list = append(list, st.Then)
		}
	}
	if sc.LimitExcept != nil {
		list = append(list, sc.LimitExcept)
	}
	for _, loc := range sc.Locations {
		list = append(list, loc.Walk()...)
	}
	return list
}

// Steps returns the script, with the steps of each if after it.
func (sc *Scope) Steps() []Step {
	var list []Step
	for _, st := range sc.Script {
		list = append(list, st)
		if st.Then != nil {
			list = append(list, st.Then.Script...)
		}
	}
	return list
}

// AlwaysLeaves reports whether the script answers or sends on every request, so that none
// meets the scope's limits or content.
func (sc *Scope) AlwaysLeaves() (Step, bool) {
	for _, st := range sc.Steps() {
		own := slices.ContainsFunc(sc.Script, func(top Step) bool { return top.At == st.At && top.Name == st.Name })
		switch {
		case st.Name == "break" || st.Name == "rewrite" && RewriteFlag(st) == "break":
			return Step{}, false
		case own && (st.Name == "return" || st.Name == "rewrite" && pathregex.MatchesAll(st.Args[0])):
			return st, sc.Context == InLocation || st.Name == "return" || IsRedirect(st)
		}
	}
	return Step{}, false
}
