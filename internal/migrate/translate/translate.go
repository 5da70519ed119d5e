// Package translate writes a configuration as a Caddyfile. sites.go makes a site of each server,
// placement.go decides where its limits stand, site.go lays out its routes in the order of nginx's
// phases, and serve.go writes one location.
package translate

import (
	"maps"
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/migrate/emit"
	"github.com/caddylimits/caddy-limits/internal/migrate/model"
	"github.com/caddylimits/caddy-limits/internal/migrate/report"
	"github.com/caddylimits/caddy-limits/internal/nginx"
)

// writer holds what all of a Caddyfile's sites share.
type writer struct {
	*model.Config
	logs []*accessLog
	// routeCount counts the routes written for the current location. tooComplex is one that had too many.
	routeCount int
	tooComplex *model.Scope
}

// Caddyfile returns a whole Caddyfile, or with limitsOnly the global block and a snippet for each server.
func Caddyfile(config *model.Config, limitsOnly bool) ([]*emit.Node, error) {
	w := &writer{Config: config}
	translate := w.wholeCaddyfile
	if limitsOnly {
		translate = w.limitsOnly
	}
	options, rest := translate()
	if w.tooComplex != nil {
		return nil, w.tooComplex.Errorf("with its fallbacks this needs too many routes, more than %d; simplify it", mostRoutes)
	}
	if len(options)+len(rest) == 0 {
		w.Report.Add(report.Action, w.Source.Statements[0], "nothing here makes a site or a limit, so the Caddyfile is empty; migrate the whole nginx.conf, or the output of nginx -T")
		rest = emit.Nodes(emit.Comment("The nginx configuration makes no site and no limit.")) // Caddy refuses a file of no bytes
	}
	if len(options) > 0 {
		options = emit.Nodes(emit.Block(options).From(w.HTTP.At))
	}
	return slices.Concat(w.notesAbove(), options, rest), nil
}

const limitsSuffix = "_limits"

// TrialSites returns a site for each snippet of a Caddyfile that has no sites, so that it can be loaded.
func TrialSites(lines []*emit.Node) (sites string) {
	for _, n := range lines {
		if len(n.Words) == 0 {
			continue
		}
		name, isSnippet := strings.CutPrefix(strings.TrimSuffix(n.Words[0], ")"), "(")
		if !isSnippet {
			return ""
		}
		sites += emit.Text(emit.Nodes(emit.Block(emit.Nodes(emit.Line("import", name)), "http://"+name+".invalid")))
	}
	return sites
}

// mostRoutes stops named locations that fall back on each other many times over.
const mostRoutes = 1000

// hasTooManyRoutes counts one more route for sc, and reports whether that is too many.
func (w *writer) hasTooManyRoutes(sc *model.Scope) bool {
	w.routeCount++
	if w.routeCount > mostRoutes {
		w.tooComplex = sc
	}
	return w.routeCount > mostRoutes
}

// notesAbove lists, at the head of the file, what the http level held and the Caddyfile does not.
func (w *writer) notesAbove() []*emit.Node {
	notes := leftComments(w.HTTP)
	if len(w.Servers) > 0 {
		return notes
	}
	for _, directive := range slices.Sorted(maps.Keys(w.HTTP.Own)) {
		for _, s := range w.HTTP.Own[directive] {
			if !model.IsLimitDirective(s.Name) && !slices.Contains(realIPDirectives, s.Name) {
				w.Report.Add(report.Left, s, "there is no server here for it to apply to")
				notes = append(notes, notCarried(s))
			}
		}
	}
	for _, o := range w.HTTP.Obstacles() {
		w.Report.Add(report.Action, o.Statement, "%s", o.Why)
		notes = append(notes, emit.Comment(todoFor(o, "delete this comment")))
	}
	return notes
}

func leftComments(sc *model.Scope) []*emit.Node {
	var list []*emit.Node
	for _, s := range sc.Left {
		list = append(list, notCarried(s))
	}
	return list
}

func notCarried(s nginx.Statement) *emit.Node {
	return emit.Comment("not carried: " + s.String()).From(s.At)
}

const todo = "TODO "

func todoFor(o model.Obstacle, then string) string {
	return todo + o.At.String() + ": " + strings.ReplaceAll(nginx.Excerpt(o.String()), `\"`, `"`) + ": " + o.Why + ". Then " + then + "."
}

// refuse closes a route until its owner deletes the line.
func (w *writer) refuse(st nginx.Statement, why string) []*emit.Node {
	w.Report.Add(report.Action, st, "%s. Until then its routes answer 503: see TODO in the Caddyfile", why)
	return emit.Nodes(
		emit.Comment(todoFor(model.Obstacle{Statement: st, Why: why}, "delete the next line")).From(st.At),
		emit.Line("respond", unfinished, "Closed until the migration is finished", "503"))
}

// The matchers that are defined once, at the top of a site that uses them.
const (
	// With no matcher on a refusal, the plugin would not load the limits behind it, taking them for a mistake.
	unfinished  = "@unfinished"
	fromOutside = "@from_outside"
	firstLimit  = "@first_" // and the directive
)

var sharedMatchers = []struct {
	name, why string
	test      *emit.Node
}{
	{unfinished, "", emit.Line("expression", "true")},
	{fromOutside, "", emit.Not(emit.Line("vars", "rerouted", "yes"))},
	{firstLimit + "limit_req", "As in nginx, a request that has met a limit_req meets no other when it is sent on.", emit.Line("vars", "limit_req_status", "")},
	{firstLimit + "limit_conn", "As in nginx, a request that has met a limit_conn meets no other when it is sent on.", emit.Line("vars", "limit_conn_status", "")},
}

// sharedNames returns the names that a site's other matchers must keep clear of.
func sharedNames() emit.Names {
	taken := emit.Names{}
	for _, m := range sharedMatchers {
		taken.Matcher(m.name)
	}
	return taken
}

// defineShared returns the definitions of the shared matchers that the lines use.
func defineShared(lines []*emit.Node) (definitions []*emit.Node) {
	written := emit.Text(lines)
	for _, m := range sharedMatchers {
		if !strings.Contains(written, " "+m.name+" ") && !strings.Contains(written, " "+m.name+"\n") {
			continue
		}
		if m.why != "" {
			definitions = append(definitions, emit.Comment(m.why))
		}
		definitions = append(definitions, emit.Matcher(m.name, m.test))
	}
	return definitions
}
