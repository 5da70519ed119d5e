package dashboard

import (
	"cmp"
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/status"
)

// lookupView is a lookup in the shapes that the template draws.
type lookupView struct {
	Lookup
	// Entries have what refuses the client first.
	Entries []entry
}

// entry is one thing that is known of a client.
type entry struct {
	ID, Title, State, Class, Key string
	Facts                        []string
	Rules                        Rules
	Command                      string
}

func newLookupView(l Lookup) lookupView {
	v := lookupView{Lookup: l}
	if b := l.Block; b != nil {
		v.Entries = append(v.Entries, entry{
			ID: "block", Title: "Every site", State: "blocked", Class: "rejected", Key: b.Address, Command: commandLine("unblock", b.Address),
			Facts: []string{"By " + b.Cause() + ".", "The block ends in " + v.until(b.SecondsLeft)},
		})
	}
	for _, access := range l.Access {
		e := entry{ID: "access " + access.At, Title: "deny", State: "denied", Class: "rejected", Facts: []string{access.At + ", in " + someOf(access.Places) + "."}}
		if access.Allow {
			e.Title, e.State, e.Class = "allow", "allowed", "passed"
		}
		if access.Conditional {
			e.State += " for some requests"
		}
		v.Entries = append(v.Entries, e)
	}
	for _, f := range l.Findings {
		v.Entries = append(v.Entries, v.entryOf(f))
	}
	severity := func(e entry) int {
		return slices.Index([]string{"delayed dry", "rejected dry", "delayed", "rejected"}, e.Class)
	}
	slices.SortStableFunc(v.Entries, func(a, b entry) int { return cmp.Compare(severity(b), severity(a)) })
	return v
}

func (v lookupView) until(seconds float64) string {
	return status.Span(seconds) + ", at " + after(v.At, seconds) + "."
}

func (v lookupView) entryOf(f Finding) entry {
	key := f.Detail.Key
	e := entry{ID: "zone " + f.Zone.Name, Title: f.Zone.Name, Key: key.Label(), Rules: f.Rules}
	e.Facts = append(e.Facts, declaration(f.Zone)+".")
	switch {
	case f.Fault != "":
		e.State, e.Class, e.Facts = "not known", "delayed", append(e.Facts, f.Fault)
		return e
	case f.OtherKey:
		e.State, e.Class = "refused under another key", "delayed"
	default:
		e.State, e.Class = stateOf(key, f.Rules)
		e.Facts = append(e.Facts, "Used: "+key.Usage()+".")
	}
	if key.Granted > 0 {
		e.Facts = append(e.Facts, "That includes a grant of "+status.Number(key.Granted)+".")
	}
	if key.BanSeconds > 0 {
		e.Facts, e.Command = append(e.Facts, "The ban ends in "+v.until(key.BanSeconds)), commandLine("unban", f.Zone.Name, key.Key)
	} else if e.Class == "rejected" && f.Zone.Type != "conn" {
		e.Command = commandLine("reset", f.Zone.Name, key.Key)
	}
	if key.ResetSeconds > 0 {
		e.Facts = append(e.Facts, "It gets more room in "+v.until(key.ResetSeconds))
	}
	if r := limitedRow(status.LimitedKey{Limited: f.Detail.LastHour}); r.Value != "" {
		e.Facts = append(e.Facts, "In the last hour: "+strings.TrimSuffix(r.Value+", "+r.Note, ", ")+".")
	}
	return e
}

// declaration writes what a zone counts, such as "10r/s by $binary_remote_addr".
func declaration(z status.Zone) string {
	return cmp.Or(z.Limit, "Requests in progress") + " by " + z.Key
}
