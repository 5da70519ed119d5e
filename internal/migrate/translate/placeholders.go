package translate

import (
	"regexp"
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/migrate/model"
	"github.com/caddylimits/caddy-limits/internal/nginxroute"
)

// placeholder returns the one spelling of a variable in Caddy. Caddy's own placeholders are used
// only where their value can never differ from nginx's.
func (w *writer) placeholder(name string) string {
	holder, stored := w.Variables.Stored(name)
	switch {
	case w.Variables.IsLookedUp(name):
	case stored:
		return holder
	case name == "scheme":
		return "{scheme}"
	case name == "args" || name == "query_string":
		return "{query}"
	case nginxroute.HasVariable(name):
		return "{nginx." + name + "}"
	}
	return "{limits." + name + "}"
}

var joinsName = regexp.MustCompile(`^[\w-]`)

// forLimits writes text for the plugin, which reads nginx's variables itself. own, if not nil,
// tells the variables to leave as they are.
func (w *writer) forLimits(text string, own func(string) bool) string {
	return model.Substitute(text, model.AsIs, func(name, after string) string {
		if _, stored := w.Variables.Stored(name); (stored || nginxroute.HasVariable(name)) && !w.Variables.IsLookedUp(name) && (own == nil || !own(name)) {
			return w.placeholder(name)
		}
		if joinsName.MatchString(after) && !model.IsGroupNumber(name) && (after[0] != '-' || model.RequestParts.Has(name)) || strings.Contains(name, "-") {
			return "${" + name + "}"
		}
		return "$" + name
	})
}

// forSettings writes text for a line of the nginx block, or one that reads values as those do.
func (w *writer) forSettings(text string) string {
	return model.Substitute(text, func(literal string) string { return escape(literal, asText) }, func(name, after string) string {
		_, stored := w.Variables.Stored(name)
		if stored && !w.Variables.IsLookedUp(name) || strings.Contains(name, "-") || joinsName.MatchString(after) && after[0] != '-' {
			return w.placeholder(name) // Caddy would take ${host} for a shorthand
		}
		return "$" + name
	})
}

// use is where in Caddy a text goes, which decides how it is escaped.
type use int

const (
	asText      use = iota // Caddy leaves unknown placeholders be
	asValue                // Caddy empties them
	asPath                 // a rewrite's path, which Caddy decodes
	asWholePath            // the same, where a "?" in a variable does not start the query
	asQuery                // a rewrite's query
	asURL                  // a redirect's target, or a backend's
)

var (
	braceEscaper = strings.NewReplacer("{", `\{`, "}", `\}`)
	pathEscaper  = strings.NewReplacer("%", "%25", "#", "%23", "{", "%7B", "}", "%7D")
)

func escape(literal string, as use) string {
	switch as {
	case asText, asURL:
		return model.PlaceholderLike.ReplaceAllString(literal, `\{$1\}`)
	case asPath, asWholePath:
		return pathEscaper.Replace(literal)
	}
	return braceEscaper.Replace(literal)
}

// needsEscaping reports whether a client can put a "%" or a "?" into a variable that is meant to
// hold only a part of a path.
func (w *writer) needsEscaping(name string) bool {
	values := w.Variables.WrittenValues(name)
	if len(values) == 0 {
		return model.RequestParts.Has(name) || strings.HasPrefix(name, "fastcgi_") || name == "request_filename" || name == "remote_user"
	}
	holds := func(text string) bool {
		return slices.ContainsFunc(values, func(value string) bool { return strings.Contains(value, text) })
	}
	return holds("$") && !holds("?") && !holds("$is_args") && !holds("$request_uri")
}

// expand writes text with placeholders in the place of its variables.
func (s *site) expand(text string, as use) string {
	const prefixedQuery = "prefixed__query"
	if as != asWholePath {
		text = model.QueryUse.ReplaceAllLiteralString(text, "${"+prefixedQuery+"}")
	}
	inPath := as == asPath || as == asWholePath
	return model.Substitute(text, func(literal string) string { return escape(literal, as) }, func(name, _ string) string {
		holder := s.placeholder(name)
		group, isGroup := strings.CutPrefix(holder, "{vars.limit_")
		switch {
		case name == prefixedQuery:
			return "{?query}"
		case isGroup && as == asQuery && model.IsGroupNumber(name):
			return "{location.query." + group
		case isGroup && (inPath || as == asURL && !s.rawGroups):
			return "{location." + group
		case (name == "uri" || name == "document_uri") && (inPath || as == asURL):
			return "{location.path}"
		case as == asWholePath && !strings.Contains(holder, "."): // a shorthand
			return "{location.limits." + name + "}"
		case as == asWholePath || as == asPath && s.needsEscaping(name):
			return "{location." + strings.Replace(holder[1:], "vars.", "http.vars.", 1)
		}
		return holder
	})
}
