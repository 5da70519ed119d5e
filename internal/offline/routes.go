package offline

import (
	"net/http"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddylimits/caddy-limits/internal/caddycompat"
)

var emptyHandler = caddyhttp.HandlerFunc(func(http.ResponseWriter, *http.Request) error { return nil })

// chain links routes as RouteList.Compile does, but once. Caddy links a route's handlers anew
// for each request, which would be most of a replay's time.
func chain(routes caddyhttp.RouteList, next caddyhttp.Handler) caddyhttp.Handler {
	for _, route := range slices.Backward(routes) {
		next = linkRoute(route, next)
	}
	return next
}

func linkRoute(route caddyhttp.Route, next caddyhttp.Handler) caddyhttp.Handler {
	handlers := next
	if route.Terminal {
		handlers = emptyHandler
	}
	for _, handler := range slices.Backward(route.Handlers) {
		rest := handlers
		if block, ok := handler.(*caddyhttp.Subroute); ok {
			handlers = chain(block.Routes, rest)
		} else {
			handlers = caddyhttp.HandlerFunc(func(w http.ResponseWriter, r *http.Request) error { return handler.ServeHTTP(w, r, rest) })
		}
	}
	match := cachedMatcher(route.MatcherSets)
	return caddyhttp.HandlerFunc(func(w http.ResponseWriter, r *http.Request) error {
		var groups map[string]struct{}
		if route.Group != "" {
			groups = r.Context().Value(caddycompat.RouteGroupsKey).(map[string]struct{})
			if _, used := groups[route.Group]; used {
				return next.ServeHTTP(w, r)
			}
		}
		if matches, err := match(r); err != nil {
			return err
		} else if !matches {
			return next.ServeHTTP(w, r)
		}
		if groups != nil {
			groups[route.Group] = struct{}{}
		}
		return handlers.ServeHTTP(w, r)
	})
}

// cachedMatcher remembers a site's answer for the last host, which the next request often has too.
func cachedMatcher(sets caddyhttp.MatcherSets) func(*http.Request) (bool, error) {
	if len(sets) != 1 || len(sets[0]) != 1 {
		return sets.AnyMatchWithError
	}
	hosts, ok := sets[0][0].(*caddyhttp.MatchHost)
	hasPlaceholder := func(host string) bool { return strings.Contains(host, "{") }
	if !ok || slices.ContainsFunc(*hosts, hasPlaceholder) {
		return sets.AnyMatchWithError
	}
	var last string
	var matches bool
	return func(r *http.Request) (_ bool, err error) {
		if r.Host != last {
			last = r.Host
			matches, err = hosts.MatchWithError(r)
		}
		return matches, err
	}
}
