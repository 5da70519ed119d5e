package caddycompat

import (
	"net/http"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/rewrite"
)

// Way is the loaded routes that lead to a handler.
type Way struct {
	// Aside is set in a handle_errors or a handle_response.
	Aside bool
	steps []step // outermost first
}

// step is one of a list of routes.
type step struct {
	routes caddyhttp.RouteList
	index  int
}

func (s step) route() *caddyhttp.Route { return &s.routes[s.index] }

// EachWay calls visit with each of a loaded server's handlers, in order. A handler in a named route
// is visited once for each place that invokes it.
func EachWay(server *caddyhttp.Server, visit func(caddyhttp.MiddlewareHandler, Way)) {
	var walk func(routes caddyhttp.RouteList, outer []step, aside bool, invoked []string)
	walk = func(routes caddyhttp.RouteList, outer []step, aside bool, invoked []string) {
		for i, route := range routes {
			steps := append(slices.Clip(outer), step{routes, i})
			for _, handler := range route.Handlers {
				visit(handler, Way{aside, steps})
				for _, response := range responseHandlersOf(handler) {
					walk(response.Routes, steps, true, invoked)
				}
				switch handler := handler.(type) {
				case *caddyhttp.Subroute:
					walk(handler.Routes, steps, aside, invoked)
					if handler.Errors != nil {
						walk(handler.Errors.Routes, steps, true, invoked)
					}
				case *caddyhttp.Invoke:
					if named := server.NamedRoutes[handler.Name]; named != nil && !slices.Contains(invoked, handler.Name) {
						walk(caddyhttp.RouteList{*named}, steps, aside, append(slices.Clip(invoked), handler.Name))
					}
				}
			}
		}
	}
	walk(server.Routes, nil, false, nil)
	if server.Errors != nil {
		walk(server.Errors.Routes, nil, true, nil)
	}
}

// Hosts returns the host names that the innermost route with any asks for.
func (w Way) Hosts() []string {
	for _, s := range slices.Backward(w.steps) {
		if hosts := HostsOf(*s.route()); len(hosts) > 0 {
			return hosts
		}
	}
	return nil
}

// Paths returns the path patterns that the routes ask for, outermost first.
func (w Way) Paths() (paths []string) {
	for _, s := range w.steps {
		for _, set := range s.route().MatcherSets {
			paths = append(paths, PathsOf(set)...)
		}
	}
	return paths
}

// PathsOf returns the patterns and regular expressions with which a set matches paths.
func PathsOf(set caddyhttp.MatcherSet) (paths []string) {
	for _, matcher := range set {
		switch matcher := matcher.(type) {
		case *caddyhttp.MatchPath:
			paths = append(paths, *matcher...)
		case *caddyhttp.MatchPathRE:
			paths = append(paths, "~ "+matcher.Pattern)
		}
	}
	return paths
}

// Encloses reports whether inner is in the same list of routes as the way's own handler, or within it.
func (w Way) Encloses(inner Way) bool {
	last := len(w.steps) - 1
	return len(inner.steps) > last && &inner.steps[last].routes[0] == &w.steps[last].routes[0]
}

// RequestTest looks at a request and changes nothing that decides its route.
type RequestTest func(*http.Request) bool

// HeadingTest returns a quick test, for the handler at w, of whether a request seems to be on its way to
// goal. The test is only a hint. It is nil if no request goes from the one to the other.
func (w Way) HeadingTest(goal Way) RequestTest {
	shared := 0
	for shared < min(len(w.steps), len(goal.steps)) && w.steps[shared].route() == goal.steps[shared].route() {
		shared++
	}
	if w.Aside || goal.Aside {
		return nil
	}
	if shared < min(len(w.steps), len(goal.steps)) {
		here, there := w.steps[shared], goal.steps[shared]
		if there.index < here.index || here.route().Terminal || sameGroup(here.route(), there.route()) {
			return nil
		}
	}
	return headingTestFor(goal.steps[shared:])
}

func sameGroup(a, b *caddyhttp.Route) bool { return a.Group != "" && a.Group == b.Group }

// earlierRewrite is a rewrite that a request may meet on its way.
type earlierRewrite struct {
	uri     string
	applies RequestTest
}

func headingTestFor(steps []step) RequestTest {
	var needed, notTaken []RequestTest
	var rewrites []earlierRewrite
	stripped := false
	for _, s := range steps {
		for _, earlier := range s.routes[:s.index] {
			if sameGroup(&earlier, s.route()) || slices.ContainsFunc(handlersOf(earlier), outline.answersAll) {
				notTaken = append(notTaken, func(r *http.Request) bool {
					taken, err := earlier.MatcherSets.AnyMatchWithError(r)
					return !taken && err == nil
				})
			}
			for _, handler := range earlier.Handlers {
				if change, ok := unhooked(handler).(*rewrite.Rewrite); ok {
					rewrites = append(rewrites, earlierRewrite{change.URI, testOf(earlier.MatcherSets, stripped)})
					stripped = stripped || change.StripPathPrefix != ""
				}
			}
		}
		if takesAll(s.route().MatcherSets) {
			continue
		}
		alternatives := []RequestTest{testOf(s.route().MatcherSets, stripped)}
		for _, change := range rewrites {
			if leadsTo(change.uri, s.route()) {
				alternatives = append(alternatives, change.applies)
			}
		}
		needed = append(needed, AnyOf(alternatives))
	}
	if len(needed) == 0 { // the goal gets what other routes leave
		needed = notTaken
	}
	return allOf(needed)
}

func takesAll(sets caddyhttp.MatcherSets) bool {
	return len(sets) == 0 || slices.ContainsFunc(sets, func(set caddyhttp.MatcherSet) bool { return len(set) == 0 })
}

// leadsTo reports whether a rewrite to uri gives a path that the route asks for.
func leadsTo(uri string, route *caddyhttp.Route) bool {
	path, _, _ := strings.Cut(uri, "?")
	return slices.ContainsFunc(route.MatcherSets, func(set caddyhttp.MatcherSet) bool {
		return slices.ContainsFunc(PathsOf(set), func(pattern string) bool { return pathTest(pattern, false)(path) })
	})
}

func testOf(sets caddyhttp.MatcherSets, stripped bool) RequestTest {
	if len(sets) == 0 {
		return allOf(nil)
	}
	var alternatives []RequestTest
	for _, set := range sets {
		var needed []RequestTest
		others := caddyhttp.MatcherSet{}
		for _, matcher := range set {
			// Caddy's own test of a path takes longer than all of a limit.
			if patterns, ok := matcher.(*caddyhttp.MatchPath); ok {
				needed = append(needed, pathsTest(*patterns, stripped))
			} else {
				others = append(others, matcher)
			}
		}
		if len(others) > 0 {
			needed = append(needed, func(r *http.Request) bool {
				matches, err := others.MatchWithError(r)
				return matches && err == nil
			})
		}
		alternatives = append(alternatives, allOf(needed))
	}
	return AnyOf(alternatives)
}

func pathsTest(patterns []string, stripped bool) RequestTest {
	var alternatives []RequestTest
	for _, pattern := range patterns {
		test := pathTest(pattern, stripped)
		alternatives = append(alternatives, func(r *http.Request) bool { return test(r.URL.Path) })
	}
	return AnyOf(alternatives)
}

// pathTest looks for a pattern's plain text in a path. If a prefix is stripped first, the text may be anywhere.
func pathTest(pattern string, stripped bool) func(path string) bool {
	anywhere := stripped || strings.HasPrefix(pattern, "*")
	text := strings.TrimLeft(pattern, "*")
	end := strings.IndexAny(text, `*?[\{%`)
	if end >= 0 {
		text = text[:end]
	}
	startsWithText := func(path string) bool { return len(path) >= len(text) && strings.EqualFold(path[:len(text)], text) }
	switch {
	case anywhere:
		return func(path string) bool {
			for i := range len(path) {
				if startsWithText(path[i:]) {
					return true
				}
			}
			return false
		}
	case end < 0:
		return func(path string) bool { return len(path) == len(text) && startsWithText(path) }
	}
	return startsWithText
}

// AnyOf returns a test that passes if one of the tests does.
func AnyOf(tests []RequestTest) RequestTest {
	if len(tests) == 1 {
		return tests[0]
	}
	return func(r *http.Request) bool {
		return slices.ContainsFunc(tests, func(test RequestTest) bool { return test(r) })
	}
}

func allOf(tests []RequestTest) RequestTest {
	if len(tests) == 1 {
		return tests[0]
	}
	return func(r *http.Request) bool {
		return !slices.ContainsFunc(tests, func(test RequestTest) bool { return !test(r) })
	}
}
