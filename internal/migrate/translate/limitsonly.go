package translate

import (
	"cmp"
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/migrate/emit"
	"github.com/caddylimits/caddy-limits/internal/migrate/model"
	"github.com/caddylimits/caddy-limits/internal/migrate/report"
	"github.com/caddylimits/caddy-limits/internal/nginx"
)

// limitsOnly returns the global options and a snippet for each server, to import at the top of
// a site that its owner has written.
func (w *writer) limitsOnly() (options, snippets []*emit.Node) {
	sites := w.sites()
	listeners := w.listeners(sites)
	w.Report.LeaveOut(func(name string) bool {
		return !model.IsLimitDirective(name) && !model.IsDeclaration(name) && !slices.Contains([]string{
			"server", "location", "limit_except", "satisfy", "set_real_ip_from", "real_ip_header", "real_ip_recursive"}, name)
	})
	options = w.serverOptions(listeners, true)
	for _, s := range sites {
		snippets = append(snippets,
			emit.Comment("For the server at "+s.server.At.String()+". Put this first in its site: import "+s.name+limitsSuffix),
			emit.Block(newSnippet(s).lines(), "("+s.name+limitsSuffix+")"))
	}
	// The user's other sites would have to inherit rules in the global block too.
	return append(options, w.limitsBlock(len(sites) == 0)...), snippets
}

// snippet writes one server's limits, to stand beside routes that it knows nothing of.
type snippet struct {
	*site
	point routePoint
	// unwritten holds the steps of each script that may refuse and could not be written.
	unwritten map[*model.Scope][]model.Obstacle
}

func newSnippet(s *site) *snippet {
	return &snippet{site: s, point: routePoint{names: sharedNames(), inError: true, inOwnSite: true}, unwritten: map[*model.Scope][]model.Obstacle{}}
}

func (s *snippet) lines() []*emit.Node {
	lines := s.script(s.server, nil)
	for i, c := range s.choices {
		if !c.AddsSlash {
			s.reportContent(c.Location)
			lines = append(lines, s.script(c.Location, func() []*emit.Node { return s.onlyTests(i) })...)
		}
	}
	blocks := blockWriter{
		writer:  s.writer,
		skipped: func(sc *model.Scope) bool { return sc.Context == model.InLocation && !model.FitsBlock(sc) },
		extra:   s.todos,
		rulesOf: func(sc *model.Scope, k model.Kind) []nginx.Statement {
			denyAll := []nginx.Statement{{Name: "deny", Args: []string{"all"}}}
			switch obstacles, rules := s.obstaclesAt(sc), sc.All(k.Name); {
			case k.Name != model.Access || len(obstacles) == 0 && !refusesOutsiders(sc):
				return rules
			case len(obstacles) > 1 || refusesOutsiders(sc) || !sc.SatisfiesAny() || len(rules) == 0:
				return denyAll
			case rules[len(rules)-1].Args[0] == "all":
				return rules
			default: // those whom the rules allow need no password
				return slices.Concat(rules, denyAll)
			}
		},
	}.server(s.server, false)
	return slices.Concat(defineShared(lines), s.settings(slices.Concat(lines, blocks)), lines, blocks)
}

// settings writes an nginx block if the snippet's lines need one: for the client's address, or for
// the values of variables.
func (s *snippet) settings(lines []*emit.Node) []*emit.Node {
	var body []*emit.Node
	for _, name := range slices.Concat(realIPDirectives, []string{"underscores_in_headers", "valid_referers"}) {
		if s.server.Owner(name) != nil && s.isUseful(name) {
			body = append(body, s.settingLines(s.server, name)...)
		}
	}
	written := emit.Text(lines)
	if s.Variables.Reads(append(s.allKeys(), written)...)["server_name"] {
		body = append(emit.Nodes(emit.Line("server_name", model.ServerNames(s.server)[0])), body...)
	}
	if body == nil && !strings.Contains(written, "{limits.") && !strings.Contains(written, "nginx_file") && !strings.Contains(written, "{nginx.") {
		return nil
	}
	return emit.Nodes(emit.Block(append(body, emit.Line("absolute_redirect", "off")), "nginx"))
}

func (s *snippet) allKeys() (texts []string) {
	for _, sc := range s.scopes {
		texts = append(texts, s.Keys(sc)...)
	}
	return texts
}

// withoutRoot puts a root's text in the place of the variables that read it, since the user's site
// has a root of its own.
func (s *snippet) withoutRoot(sc *model.Scope, text string) (spelled, why string) {
	root := model.RootOf(sc)
	spelled = model.VariableUse.ReplaceAllStringFunc(text, func(use string) string {
		switch name := model.VariableName(use); {
		case name == "document_root" || name == "realpath_root":
			return model.WithBraces(root.Folder)
		case name == "request_filename" && root.Prefix == "":
			return model.WithBraces(root.Folder) + "${uri}"
		}
		return model.WithBraces(use)
	})
	if s.Variables.ReadsRoot(spelled) || s.Variables.Reads(spelled)["invalid_referer"] && sc.Owner("valid_referers") != s.server.Owner("valid_referers") {
		why = "the snippet cannot work this out, since it depends on the location's settings"
	}
	return spelled, why
}

func (s *snippet) obstaclesAt(sc *model.Scope) []model.Obstacle {
	if sc == s.HTTP {
		return nil
	}
	list := slices.Concat(sc.Obstacles(), s.BrokenAt(sc), s.refusals, s.unwritten[s.server], s.unwritten[sc.Location()])
	if refusesOutsiders(sc) {
		return list
	}
	for _, name := range realIPDirectives {
		if st, _ := sc.Last(name); s.differsFromServer(sc, name) && (sc.HasRules() || s.judgesAddress(sc)) {
			list = append(list, model.Obstacle{Statement: st, Why: "the snippet finds the client's address as the server does; give this location's route an nginx block with its own lines"})
		}
	}
	if st, _ := sc.Last("auth_request"); sc.AsksService() && !sc.DeniesAll() {
		list = append(list, model.Obstacle{Statement: st, Why: "authentication is not in the snippet; give your site forward_auth for these paths"})
	}
	if st, _ := sc.Last("auth_basic"); sc.AsksPassword() && !sc.DeniesAll() {
		list = append(list, model.Obstacle{Statement: st, Why: "passwords are not in the snippet; give your site basic_auth for these paths, under satisfy any with the access_list matcher"})
	}
	return append(list, s.fallbacksAt(sc)...)
}

// todos explains a deny all that stands in for an obstacle.
func (s *snippet) todos(sc *model.Scope) []*emit.Node {
	var comments []*emit.Node
	said := s.obstaclesAt(sc.Parent)
	for _, o := range s.obstaclesAt(sc) {
		if !slices.ContainsFunc(said, func(other model.Obstacle) bool { return other.At == o.At && other.Why == o.Why }) {
			s.Report.Add(report.Action, o.Statement, "%s. Until then the snippet denies its paths", o.Why)
			comments, said = append(comments, emit.Comment(todoFor(o, "lift the deny all"))), append(said, o)
		}
	}
	return comments
}

// refusesOutsiders reports whether a location refuses every request from outside.
func refusesOutsiders(sc *model.Scope) bool {
	return sc.Context == model.InLocation && (sc.Owner("internal") != nil || len(sc.Script) > 0 && model.IsRefusal(sc.Script[0]))
}

// onlyTests returns the matchers for the paths of a choice that no earlier one takes.
func (s *snippet) onlyTests(i int) []*emit.Node {
	tests := pathTests(s.choices[i])
	for _, before := range s.choices[:i] {
		if before.Overlaps(s.choices[i]) {
			tests = append(tests, emit.Not(pathTests(before)...))
		}
	}
	return tests
}

// script writes the set lines that keys may need, and the returns that refuse. Those become handle
// blocks, because Caddy would run a bare respond after the owner's own handles.
func (s *snippet) script(sc *model.Scope, within func() []*emit.Node) []*emit.Node {
	if refusesOutsiders(sc) {
		return nil
	}
	lines := s.closedRewrites(sc, within)
	for _, st := range sc.Script {
		steps := []model.Step{st}
		if st.Then != nil {
			steps = slices.Clone(st.Then.Script)
		}
		steps = slices.DeleteFunc(steps, func(st model.Step) bool { return !model.IsRefusal(st) && !s.isNeededSet(st) })
		if len(steps) == 0 {
			continue
		}
		var tests []*emit.Node
		if within != nil {
			tests = within()
		}
		hint := st.Name
		if st.Then != nil {
			c := st.Condition()
			test, why := s.ownTest(sc, c)
			if why != "" {
				s.unwritten[sc] = append(s.unwritten[sc], model.Obstacle{Statement: st.Statement, Why: why})
				continue
			}
			s.Report.Carry(st.Statement)
			tests, hint = append(tests, test), conditionHint(c)
		}
		for i, set := range steps {
			if set.Name != "set" {
				continue
			}
			value, why := s.withoutRoot(sc, set.Args[1])
			steps[i].Args = []string{set.Args[0], value}
			if why != "" {
				s.unwritten[sc] = append(s.unwritten[sc], model.Obstacle{Statement: set.Statement, Why: why})
			}
		}
		name := "*"
		if len(tests) > 0 {
			name = s.point.names.Matcher("nginx " + hint)
			lines = append(lines, emit.Matcher(name, tests...))
		}
		for _, st := range steps {
			s.Report.Carry(st.Statement)
			if st.Name == "return" {
				lines = append(lines, emit.Block(s.answer(sc, st, s.point), "handle", name))
			} else {
				lines = append(lines, emit.Line("vars", name, model.VarName(model.VariableName(st.Args[0])), s.expand(st.Args[1], asValue)))
			}
		}
	}
	return lines
}

func (s *snippet) ownTest(sc *model.Scope, c model.Condition) (test *emit.Node, why string) {
	var whyNot string
	c.Subject, why = s.withoutRoot(sc, c.Subject)
	if !c.IsRegex() {
		c.Operand, whyNot = s.withoutRoot(sc, c.Operand)
	}
	before, test, fault := s.test(c)
	if len(before) > 0 {
		fault = "the snippet cannot make this test"
	}
	return test, cmp.Or(why, whyNot, fault)
}

// isNeededSet reports whether a step sets a variable that a key or an if reads.
func (s *snippet) isNeededSet(st model.Step) bool {
	if st.Name != "set" || st.Args[0] == "$args" || s.Variables.Fault(st.Args...) != "" {
		return false
	}
	var texts []string
	for _, sc := range s.scopes {
		texts = append(texts, s.Keys(sc)...)
		if sc.Name == "if" {
			texts = append(texts, sc.Args...)
		}
	}
	return s.Variables.Reads(texts...)[model.VariableName(st.Args[0])]
}

// reportContent says what the owner's own routes must do for a location.
func (s *snippet) reportContent(loc *model.Scope) {
	if refusesOutsiders(loc) {
		s.Report.Add(report.Differs, loc.Statement, "carried as deny all, which answers 403")
		return
	}
	for _, st := range slices.Concat(s.server.Steps(), loc.Steps()) {
		if st.Name == "return" && loc.HasRules() {
			s.Report.Add(report.Differs, st.Statement, "the snippet's limits also apply to what this answers")
		}
	}
}
