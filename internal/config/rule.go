package config

import (
	"errors"
	"fmt"
	"maps"
	"slices"
)

// names lists the directives that the rule's fields stand for.
func (r *Rule) names() []string {
	var names []string
	for _, field := range [...]struct {
		name string
		set  bool
	}{
		{"limit_req", r.Req != nil}, {"limit_window", r.Window != nil}, {"limit_conn", r.Conn != nil},
		{"allow", r.Allow != ""}, {"deny", r.Deny != ""}, {"include", r.Include != nil},
		{"location", r.Location != nil}, {"limit_except", r.Except != nil}, {"limit_flood", r.Flood != nil}, {"valid_referers", len(r.ValidReferers) > 0},
	} {
		if field.set {
			names = append(names, field.name)
		}
	}
	if len(r.Settings) > 0 {
		names = append(names, slices.Sorted(maps.Keys(r.Settings))...)
	}
	return names
}

// Errorf returns an error that starts with the rule's position and directive.
func (r *Rule) Errorf(format string, args ...any) error {
	return r.At.Errorf("%s: %w", append(r.names(), "rule")[0], fmt.Errorf(format, args...))
}

// Check reports the first fault in a rule that stands in the given context. The rules nested in
// it are not checked, nor an allow or deny's argument, which ParseClients reads.
func (r *Rule) Check(context Context) error {
	names := r.names()
	if len(names) == 0 || (len(names) > 1 && len(names) > len(r.Settings)) {
		return r.Errorf("a rule is one limit, allow, deny, include, location or limit_except, or settings; this one has %q", names)
	}
	for _, name := range names {
		if err := checkContext(name, context); err != nil {
			return r.At.Errorf("%s: %w", name, err)
		}
	}
	err := r.check()
	switch {
	case r.Match != nil && (!directives[names[0]].matcher || context != Site):
		err = errors.New("takes no matcher here")
	case r.Include != nil && context == Outbound:
		err = errors.New("allow and deny lines cannot stand here")
	}
	if err != nil {
		return r.Errorf("%w", err)
	}
	return nil
}

func (r *Rule) check() error {
	if err := r.checkBlock(); err != nil {
		return err
	}
	switch {
	case r.Req != nil:
		return r.Req.check()
	case r.Window != nil:
		return r.Window.check()
	case r.Conn != nil:
		return r.Conn.check()
	case r.Flood != nil:
		return r.Flood.check()
	case r.Location != nil:
		return r.Location.check()
	case r.Except != nil:
		return r.Except.check()
	}
	return checkSettings(r.Settings)
}
