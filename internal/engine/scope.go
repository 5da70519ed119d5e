package engine

import (
	"slices"

	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/variables"
)

// Scope is the rules in force in one block or location, with those that it inherits.
type Scope struct {
	// Location is as written, or "" outside any location.
	Location string
	At       nginx.Position

	// Rates are the limit_req and limit_window lines, in written order.
	Rates    []*Line
	Conns    []*Line
	Access   *AccessList
	Except   *MethodException
	Settings Settings

	// NeedsAnswer is set if a line acts on the response's status, as count= and adaptive= do.
	NeedsAnswer bool
}

// Acts reports whether the scope does anything to a request.
func (s *Scope) Acts() bool {
	return len(s.Rates)+len(s.Conns) > 0 || s.Access != nil || s.Settings.rate != nil
}

// Lines returns the rate lines and then the limit_conn lines.
func (s *Scope) Lines() []*Line { return slices.Concat(s.Rates, s.Conns) }

// inherit takes from outer each kind of rule that the scope does not replace. A line with a
// matcher replaces nothing, or it would lift the outer rules from all the requests that it leaves out.
func (s *Scope) inherit(outer *Scope) {
	s.Rates, s.Conns = inheritLines(s.Rates, outer.Rates), inheritLines(s.Conns, outer.Conns)
	if s.Access == nil {
		s.Access = outer.Access
	} else if outer.Access != nil && !slices.ContainsFunc(s.Access.parts, func(p accessPart) bool { return p.match == nil }) {
		s.Access.parts = append(s.Access.parts, outer.Access.parts...)
	}
	s.Settings = s.Settings.over(&outer.Settings)
	s.NeedsAnswer = slices.ContainsFunc(s.Lines(), func(l *Line) bool { return l.CountedStatuses != nil || l.Adapts() || l.corrects() })
}

func inheritLines(own, outer []*Line) []*Line {
	replaced := func(l *Line) bool {
		return slices.ContainsFunc(own, func(mine *Line) bool { return mine.Zone.Kind == l.Zone.Kind && mine.Match == nil })
	}
	return append(slices.DeleteFunc(slices.Clone(outer), replaced), own...)
}

// clientAddressUse returns where a rule in force uses the client address, or nil.
func (s *Scope) clientAddressUse() *nginx.Position {
	for _, l := range slices.Backward(s.Lines()) {
		if l.needs&variables.NeedsClient != 0 {
			return &l.At
		}
	}
	if s.Access != nil {
		return &s.Access.at
	}
	if flood := s.Settings.Flood; flood.IsOn() {
		return &flood.At
	}
	return nil
}
