package cli

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/blocklist"
	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/engine"
	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/status"
	"github.com/caddylimits/caddy-limits/internal/table"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// explanation is an engine.Observer that writes down what happens to one request.
type explanation struct {
	nopObserver
	lines []string
	// results has the index of the line that is to hold each rule's result.
	results map[*engine.Line]int
	client  string
	// refused is set if a limit or an access rule has refused the request, or may have.
	refused bool
}

func (e *explanation) say(format string, args ...any) {
	e.lines = append(e.lines, fmt.Sprintf(format, args...))
}

func (e *explanation) Entered(entry engine.Entry) {
	state, rules, settings := entry.Request, entry.Scope, entry.Settings
	e.client = " from " + state.Client().String()
	heading := "in no location block"
	if rules.Location != "" {
		heading = fmt.Sprintf("location %s (%s)", rules.Location, rules.At)
	}
	if entry.SecondReading {
		heading += ", which Caddy's reading of the path chooses too"
	}
	subject, whole := "path", rules
	if entry.Whole != nil {
		subject, whole = "file", entry.Whole
	}
	e.say("\n%s, for the %s %s", heading, subject, nginx.Excerpt(state.HTTP.URL.Path))
	for _, l := range whole.Lines() {
		if slices.Contains(rules.Lines(), l) {
			e.describe(state, l, &settings.Kinds[l.Zone.Kind])
		} else {
			e.say("  limit_%s zone=%s (%s)\n    does not apply: the request has been counted already", l.Zone.Kind, l.Zone.Name, l.At)
		}
	}
	e.describeFlood(settings.Flood)
	if rate, after, refused := state.Bandwidth(settings); rate > 0 && refused == nil {
		e.say("  limit_rate: %d bytes a second, after %d", rate, after)
	}
	if whole.AccessFor(state.HTTP.Method) == nil {
		e.say("  access: allowed, as there are no rules")
	} else if rules.AccessFor(state.HTTP.Method) == nil {
		e.say("  access: allowed, by the same rules as above")
	}
}

func (e *explanation) describe(state *engine.RequestState, l *engine.Line, kind *engine.KindSettings) {
	declared := &l.Zone.Declared
	text := "limit_req zone=" + declared.Name
	switch l.Zone.Kind {
	case zone.Req:
		limit := l.Claim.Limit
		if l.Burst != nil { // as it is for this request
			burst, _ := config.Whole(l.Burst.Value(&state.Request))
			limit += algo.Cost(min(burst, algo.MaxCapacity))
		}
		text += fmt.Sprintf(" rate=%s burst=%d", declared.Rate, limit-1)
		if l.Claim.DelayAbove > 1 && l.Claim.DelayAbove >= limit {
			text += " nodelay"
		} else if l.Claim.DelayAbove > 1 {
			text += fmt.Sprintf(" delay=%d", l.Claim.DelayAbove-1)
		}
	case zone.Window:
		text = fmt.Sprintf("limit_window zone=%s limit=%s window=%s", declared.Name, declared.Limit, declared.Window)
	case zone.Conn:
		text = "limit_conn " + declared.Name
		if l.Tier == nil {
			text += fmt.Sprint(" ", l.Claim.Limit)
		}
	}
	e.say("  %s (%s)", text, l.At)
	defer func() { state.Err = nil }() // the handler meets the same fault, and reports it
	if matches, _ := l.Match.MatchWithError(state.HTTP); !matches {
		e.say("    does not apply: its matcher does not match")
		return
	}
	var key table.Key
	switch counted := l.Zone.Key.Of(&state.Request, &key); {
	case !counted:
		e.say("    does not apply: the key %s is empty", declared.Key)
		return
	case l.Zone.Key.IsMissing(&state.Request):
		e.say("    key %s is missing, so the client address counts: %s", declared.Key, l.Zone.Key.Spell(key))
	default:
		e.say("    key %s is %s", declared.Key, l.Zone.Key.Spell(key))
	}
	if l.Tier != nil {
		e.say("    this request's limit is %q", l.Tier.Value(&state.Request))
	}
	if kind.DryRun() {
		e.say("    in dry run, so it refuses nothing")
	} else {
		e.say("    over the limit it answers %d%s", kind.Status, andBlocks(l.Block))
	}
	e.results[l] = len(e.lines) - 1
}

func (e *explanation) Judged(j engine.Judgement) {
	e.refused = e.refused || j.Claim.Result() == zone.Rejected
	if i, ok := e.results[j.Line]; ok {
		e.lines[i] = "    " + j.Claim.Result().String() + "; " + strings.TrimSpace(e.lines[i]) + describeCharge(j.Line, j.Claim)
	}
}

func (e *explanation) Faulted(f engine.Fault) {
	e.refused = true
	e.say("  cannot apply the rule at %s: %v", f.At, f.Err)
}

func (e *explanation) AccessChecked(check engine.AccessCheck) {
	switch {
	case !check.Matched:
		e.say("  access: allowed, as no rule matches")
	case check.Rule.Allow:
		e.say("  access: allowed by the allow at %s", check.Rule.At)
	default:
		e.refused = true
		e.say("  access: denied by the deny at %s", check.Rule.At)
	}
}

// describePenalty writes the durations of a block=.
func describePenalty(p *engine.Penalty) string {
	var words []string
	for _, duration := range p.Durations {
		words = append(words, status.Span(duration.Seconds()))
	}
	return strings.Join(words, ", then ")
}

// andBlocks ends a sentence about a line with its block=, if it has one.
func andBlocks(p *engine.Penalty) string {
	if p == nil {
		return ""
	}
	return " and blocks the client for " + describePenalty(p)
}

func (e *explanation) describeFlood(flood *engine.Flood) {
	if flood.IsOn() {
		e.say("  limit_flood (%s): %d refusals in %s block the client for %s", flood.At, flood.Refusals, flood.Within, describePenalty(flood.Block))
	}
}

func (e *explanation) BlockBegan(_ *engine.RequestState, b blocklist.Block) {
	e.say("  this request blocks %s from every site for %s", blocklist.Spell(b.Network), status.Span(b.Until.Sub(b.Changed).Seconds()))
}

// describeCharge says what a request costs, unless that is simply 1.
func describeCharge(l *engine.Line, c *zone.Claim) (text string) {
	switch {
	case c.Cost == 0:
		return "; this request is free"
	case l.Settle != nil:
		text = fmt.Sprintf("; it reserves %d, and the response settles the cost", c.Cost)
	case c.Cost > 1:
		text = fmt.Sprintf("; it costs %d", c.Cost)
	}
	var refunded []string
	for code := 100; code < 600; code++ {
		if wholeClass(l.Refunded, code) {
			refunded = append(refunded, fmt.Sprint(code/100, "xx"))
			code += 99
		} else if l.Refunded[code] {
			refunded = append(refunded, strconv.Itoa(code))
		}
	}
	if len(refunded) > 0 {
		text += "; it is refunded on " + strings.Join(refunded, ", ")
	}
	return text
}

// wholeClass reports whether first begins a hundred statuses that are all in the set.
func wholeClass(set map[int]bool, first int) bool {
	for code := first; code < first+100; code++ {
		if !set[code] {
			return false
		}
	}
	return first%100 == 0
}
