package translate

import (
	"slices"
	"strconv"

	"github.com/caddylimits/caddy-limits/internal/migrate/emit"
	"github.com/caddylimits/caddy-limits/internal/migrate/model"
	"github.com/caddylimits/caddy-limits/internal/migrate/report"
)

// locationsPoint is where a rewrite in a location goes back to. Unlike other internal redirects
// it does not run the server's script again.
const locationsPoint = "locations"

// script writes the set, if, rewrite, return and break directives of a server or a location.
type script struct {
	*site
	owner *model.Scope
	// mayHaveRewritten is set once a location's step may have changed the URI without ending the script.
	mayHaveRewritten bool
	// stops counts a server's steps that may have ended the script before its last step.
	stops int
	// recordsIf is set if the if that matched last decides how the request is served.
	recordsIf bool
	// overridingIfs are the ifs that serve a request otherwise than their location does.
	overridingIfs []*model.Scope
}

func (s *site) serverScript(p *routePoint) (lines []*emit.Node, answered bool) {
	sc := &script{site: s, owner: s.server}
	lines, answered = sc.steps(s.server, true, p)
	if sc.stops > 0 {
		lines = append(emit.Nodes(emit.Line("vars", "stopped", "no")), lines...)
	}
	return lines, answered
}

// locationScript writes a location's script and what follows it.
func (s *site) locationScript(loc *model.Scope, p routePoint) []*emit.Node {
	sc := &script{site: s, owner: loc}
	for i, st := range loc.Script {
		sc.recordsIf = sc.recordsIf || st.Then != nil && model.OverridesLocation(st.Then) && i < len(loc.Script)-1
	}
	lines, answered := sc.steps(loc, true, &p)
	if !answered && sc.mayHaveRewritten {
		name := p.names.Matcher("rewritten")
		lines = append(lines, emit.Matcher(name, emit.Line("vars", "rewritten", "yes")), emit.When(name, emit.Nodes(s.chooseAgain(""))))
	}
	if !answered {
		lines = append(lines, sc.finish(loc, p)...)
	}
	if sc.mayHaveRewritten {
		lines = append(emit.Nodes(emit.Line("vars", "rewritten", "no")), lines...)
	}
	if sc.recordsIf { // a request may come here twice
		lines = append(emit.Nodes(emit.Line("vars", "matched_if", "none")), lines...)
		if slices.ContainsFunc(sc.overridingIfs, mayLoseUpstream) {
			lines = append(emit.Nodes(emit.Line("vars", "if_proxied", "no")), lines...)
		}
	}
	return lines
}

// finish serves a request whose script has ended in sc.
func (sc *script) finish(at *model.Scope, p routePoint) []*emit.Node {
	var proxied, others []*emit.Node
	for i := 0; at == sc.owner && i < len(sc.overridingIfs); i++ {
		name := p.names.Matcher("after if")
		lines := emit.Nodes(emit.Matcher(name, emit.Line("vars", "matched_if", strconv.Itoa(i+1))), emit.When(name, sc.serve(sc.overridingIfs[i], p)))
		if sc.overridingIfs[i].Handler != nil {
			proxied = append(proxied, lines...)
		} else {
			others = append(others, lines...)
		}
	}
	if at.Handler == nil && slices.ContainsFunc(sc.overridingIfs, mayLoseUpstream) {
		name := p.names.Matcher("upstream lost")
		proxied = append(proxied, emit.Comment("In nginx, a later if that is true takes away the upstream of an earlier one."),
			emit.Matcher(name, emit.Line("vars", "if_proxied", "yes")), emit.Line("respond", name, "500"))
	}
	return slices.Concat(proxied, others, sc.serve(at, p))
}

// mayLoseUpstream reports whether an if names the only upstream of its location, and is followed
// by one that names none. If both are true, nginx fails, and does not fall back on files.
func mayLoseUpstream(then *model.Scope) bool {
	script := then.Parent.Script
	own := slices.IndexFunc(script, func(st model.Step) bool { return st.Then == then })
	return then.Handler != nil && then.Parent.Handler == nil && slices.ContainsFunc(script[own+1:], func(st model.Step) bool {
		if st.Then == nil || st.Then.Handler != nil {
			return false
		}
		_, leaves := st.Then.AlwaysLeaves()
		return !leaves
	})
}

// steps writes the script of at, which is the owner or one of its ifs. final says that no step
// follows these. ended says that no request gets past the lines.
func (sc *script) steps(at *model.Scope, final bool, p *routePoint) (lines []*emit.Node, ended bool) {
	stopsBefore := sc.stops // an if is passed over as a whole after those
	for i, st := range at.Script {
		guarded := sc.stops > stopsBefore
		var written []*emit.Node
		p := p
		if guarded { // what the step sets up is not there for a request that skips it
			p = new(*p)
		}
		last := final && i == len(at.Script)-1
		forget := sc.forgetGroups(at, st, at.Script[i+1:])
		var root []*emit.Node
		if sc.Variables.ReadsRoot(st.Args...) {
			root = sc.useRoot(sc.owner, p)
		}
		switch st.Name {
		case "set":
			written = sc.set(st)
		case "return":
			written, ended = sc.answer(at, st, *p), true
		case "if":
			written = sc.branch(st, last, forget != nil, p)
		case "rewrite":
			written, ended = sc.rewrite(at, st, last, final && forget == nil && onlyStops(at, at.Script[i:]), p)
		case "break":
			if sc.owner == sc.server {
				return append(lines, sc.stop(final)...), false
			}
			return append(lines, sc.finish(at, *p)...), true
		}
		if written = emit.FirstFrom(slices.Concat(root, forget, written), st.At); guarded && len(written) > 0 {
			name := p.names.Matcher("not stopped")
			written, ended = emit.Nodes(emit.Matcher(name, emit.Not(emit.Line("vars", "stopped", "yes"))), emit.Block(written, "route", name)), false
		}
		lines = append(lines, keepApart(lines, written)...)
		if ended {
			break
		}
	}
	return lines, ended
}

// keepApart keeps Caddy from joining a step to the one before it. It does so when their matchers
// are equal, and then does not test again although the first step may have changed the answer.
func keepApart(before, next []*emit.Node) []*emit.Node {
	testOf := func(pair []*emit.Node) string {
		if !pair[0].DefinesMatcher() {
			return ""
		}
		return emit.Text(emit.Nodes(emit.Block(pair[0].Children, append([]string{"@"}, pair[0].Words[1:]...)...)))
	}
	before = slices.DeleteFunc(slices.Clone(before[max(0, len(before)-8):]), func(n *emit.Node) bool { return n.Comment != "" })
	switch {
	case len(before) < 2 || len(next) < 2 || testOf(next) == "" || testOf(next) != testOf(before[len(before)-2:]):
		return next
	case emit.HasDirective(next, "rewrite") && emit.HasDirective(before[len(before)-1:], "rewrite"):
		return nil // the first has ended the script
	}
	return emit.Nodes(emit.Block(next, "route"))
}

// onlyStops reports whether the steps are all rewrites that end the script and keep the location.
// Caddy runs only the first matching rewrite of a block, which is just that.
func onlyStops(at *model.Scope, steps []model.Step) bool {
	if h := at.Location().Handler; model.IsUpstream(h) && model.SplitUpstream(h.Args[0]).URI != "" {
		return false // after a rewrite, proxy_pass leaves its own path out
	}
	return !slices.ContainsFunc(steps, func(st model.Step) bool {
		return !model.IsInternalRewrite(st) || hasVariableQuery(st) || model.RewriteFlag(st) != "break" && (model.RewriteFlag(st) != "last" || at.Context&(model.InServer|model.InServerIf) == 0)
	})
}

// stop ends a server's script.
func (sc *script) stop(final bool) []*emit.Node {
	if final {
		return nil
	}
	sc.stops++
	return emit.Nodes(emit.Line("vars", "stopped", "yes"))
}

func (sc *script) set(st model.Step) []*emit.Node {
	name := model.VariableName(st.Args[0])
	switch why := sc.Variables.Fault(st.Args...); {
	case why != "" && name == "args":
		return sc.refuse(st.Statement, why)
	case why != "":
		// What reads the variable is closed or reported in its turn.
		sc.Report.Add(report.Left, st.Statement, "%s", why)
		return emit.Nodes(notCarried(st.Statement))
	case name == "args":
		return emit.Nodes(emit.Line("nginx_rewrite", "*", "?"+sc.expand(st.Args[1], asValue)))
	}
	value := sc.expand(st.Args[1], asValue)
	n := emit.Line("vars", model.VarName(name), value)
	n.Sets = model.VarName(name)
	if number, err := strconv.Atoi(value); err != nil || strconv.Itoa(number) != value {
		n.Quoted = isScalar(value)
	}
	return emit.Nodes(n)
}

// isScalar reports whether vars would read a bare word as a number or a truth value.
func isScalar(word string) bool {
	_, notNumber := strconv.ParseFloat(word, 64)
	_, notTruth := strconv.ParseBool(word)
	return notNumber == nil || notTruth == nil
}

// branch writes an if. forGroups says that its regex must be tried even if the inside does nothing.
func (sc *script) branch(st model.Step, last, forGroups bool, p *routePoint) []*emit.Node {
	c, then := st.Condition(), st.Then
	lines, test, why := sc.test(c)
	if why != "" {
		if then.Handler != nil || then.Owner("limit_rate", "root") == then || len(then.OwnObstacles()) > 0 ||
			slices.ContainsFunc(then.Script, func(inner model.Step) bool { return inner.Name != "set" }) {
			return sc.refuse(st.Statement, why)
		}
		sc.Report.Add(report.Left, st.Statement, "%s", why)
		return emit.Nodes(notCarried(st.Statement))
	}
	name := p.names.Matcher(conditionHint(c))
	inner := *p
	sc.rawGroups = c.IsRegex() && test.Words[0] == "limit_var"
	var settings []*emit.Node
	if _, leaves := then.AlwaysLeaves(); leaves && sc.owner != sc.server && len(then.Settings) > 0 {
		settings = sc.useSettings(then, &inner)
	}
	body, ended := sc.steps(then, last, &inner)
	body = append(settings, body...)
	sc.rawGroups = false
	switch {
	case sc.owner == sc.server:
		for _, o := range then.OwnObstacles() {
			body = append(sc.refuse(o.Statement, o.Why), body...)
		}
	case ended:
	case sc.recordsIf || sc.mayHaveRewritten && model.OverridesLocation(then):
		body = append(sc.recordIf(st), body...)
	case model.OverridesLocation(then):
		body = append(body, sc.serve(then, inner)...)
	}
	if len(emit.DirectivesIn(body)) == 0 && forGroups {
		body = append(body, emit.Line("vars", "limit_matched", "yes"))
	} else if len(emit.DirectivesIn(body)) == 0 {
		return slices.Concat(leftComments(then), body)
	}
	return append(lines, emit.Matcher(name, test), emit.When(name, slices.Concat(leftComments(then), body)))
}

// recordIf writes the lines that note which if matched last, for finish.
func (sc *script) recordIf(st model.Step) []*emit.Node {
	number := "none"
	if model.OverridesLocation(st.Then) {
		sc.overridingIfs, sc.recordsIf = append(sc.overridingIfs, st.Then), true
		number = strconv.Itoa(len(sc.overridingIfs))
	}
	lines := emit.Nodes(emit.Line("vars", "matched_if", number))
	if mayLoseUpstream(st.Then) {
		sc.Report.Add(report.Trap, st.Statement, "if a later if is true as well, nginx forgets this upstream and answers 500")
		lines = append(lines, emit.Line("vars", "if_proxied", "yes"))
	}
	return lines
}

// forgetGroups empties, before a step of at tries its regex, the groups that are read after it.
func (sc *script) forgetGroups(at *model.Scope, st model.Step, later []model.Step) []*emit.Node {
	if _, tries := model.RegexOf(st); !tries || st.Then != nil && len(model.NumberedGroups(st.Args...)) > 0 {
		return nil // an if that tests a group still needs it
	}
	read := model.GroupsRead(at, later)
	if st.Then != nil {
		read = append(read, slices.DeleteFunc(model.GroupsRead(st.Then, st.Then.Script), func(number string) bool { return model.SetsGroup(st, number) })...)
	}
	slices.Sort(read)
	var lines []*emit.Node
	for _, number := range slices.Compact(read) {
		if sc.owner.IsRegex() {
			sc.Report.Add(report.Trap, st.Statement, "its regex empties the location's $%s, even if it does not match; use a named group", number)
		}
		lines = append(lines, emit.Line("vars", "limit_"+number, ""))
	}
	return lines
}
