package caddycompat

import (
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

// PathBounds is what the routes before a handler make of every path that reaches it.
type PathBounds struct {
	// Stripped has the prefixes that have been taken off, outermost first.
	Stripped []string
	// Patterns are those of the path matcher around it, in lower case, if no rewrite stands between.
	Patterns []string
}

// PathBounds works out the bounds. The handler must still be in its Provision.
func (p *RoutePosition) PathBounds() *PathBounds {
	bounds := new(PathBounds)
	for i, routes := range p.way {
		if i < len(p.way)-1 {
			bounds.follow(routes, "subroute")
		} else {
			bounds.follow(routes, "limits")
		}
	}
	return bounds
}

// follow takes in one list of routes, whose last is the route that is being provisioned. holder
// names the handler in that route which leads to ours.
func (b *PathBounds) follow(routes caddyhttp.RouteList, holder string) {
	for i, route := range routes {
		isLast := i == len(routes)-1
		if route.Terminal && !isLast {
			continue // a request that took it would not come here
		}
		handlers := handlersOf(route)
		if isLast {
			if patterns := pathPatterns(route.MatcherSets); patterns != nil {
				b.Patterns = patterns
			}
			inward := slices.IndexFunc(handlers, func(h outline) bool { return h.Name == holder })
			handlers = handlers[:max(inward, 0)]
		}
		for _, handler := range handlers {
			switch {
			case handler.StripPathPrefix != "" && (isLast || takesEverything(route)):
				*b = PathBounds{Stripped: append(b.Stripped, "/"+strings.Trim(handler.StripPathPrefix, "/"))}
			case handler.URI != "":
				*b = PathBounds{}
			case handler.Name == "rewrite", handler.Name == "invoke", handler.Name == "subroute" && route.Group == "":
				b.Patterns = nil
			}
		}
	}
}

func pathPatterns(sets caddyhttp.MatcherSets) []string {
	if len(sets) == 1 {
		for _, matcher := range sets[0] {
			if patterns, ok := matcher.(*caddyhttp.MatchPath); ok {
				return *patterns
			}
		}
	}
	return nil
}

// StrippedFrom returns the stripped prefix that a path starts with, or "".
func (b *PathBounds) StrippedFrom(path string) string {
	for from := range b.Stripped {
		for to := len(b.Stripped); to > from; to-- {
			prefix := strings.Join(b.Stripped[from:to], "")
			if rest, ok := strings.CutPrefix(strings.ToLower(path), strings.ToLower(prefix)); ok && (rest == "" || rest[0] == '/') {
				return prefix
			}
		}
	}
	return ""
}

// Excludes reports whether the matcher surely takes no path that starts with prefix.
func (b *PathBounds) Excludes(prefix string) bool {
	prefix = strings.ToLower(prefix)
	return len(b.Patterns) > 0 && !slices.ContainsFunc(b.Patterns, func(pattern string) bool {
		special := strings.IndexAny(pattern, `*?[\{%`)
		if special < 0 {
			return strings.HasPrefix(pattern, prefix)
		}
		return strings.HasPrefix(pattern[:special], prefix) || strings.HasPrefix(prefix, pattern[:special])
	})
}
