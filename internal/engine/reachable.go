package engine

import (
	"cmp"
	"regexp"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/caddycompat"
)

// checkStrippedPrefixes refuses a location that names a prefix which the path has lost by then.
func checkStrippedPrefixes(specs []locationSpec, bounds *caddycompat.PathBounds) error {
	for _, spec := range specs {
		start, endsName := fixedStart(spec)
		if prefix := bounds.StrippedFrom(start); prefix != "" && (endsName || len(start) > len(prefix)) {
			advice := "take " + prefix + " out of the pattern"
			if start == spec.Pattern {
				advice = "write location " + strings.TrimSpace(spec.Modifier+" "+cmp.Or(start[len(prefix):], "/"))
			}
			return spec.Value.At.Errorf("location %s: handle_path or uri strip_prefix has taken %s off the path by now, so this "+
				"does not match the requests that it names; %s, or move it out to the site", spec.Value.Location, prefix, advice)
		}
		if err := checkStrippedPrefixes(spec.Nested, bounds); err != nil {
			return err
		}
	}
	return nil
}

// warnOfExcluded warns of locations outside the path of their handle. It is no error, because a
// snippet of locations may be meant for several handles.
func (c *Compiler) warnOfExcluded(specs []locationSpec, bounds *caddycompat.PathBounds) {
	for _, spec := range specs {
		if start, _ := fixedStart(spec); bounds.Excludes(start) {
			c.Warn(spec.Value.At.Errorf("location %s: no such request enters this block, which takes only %s; a location needs the whole path",
				spec.Value.Location, strings.Join(bounds.Patterns, " ")))
		}
	}
}

var (
	// anchoredText finds the plain text after a regex's ^, less a last character that is optional.
	anchoredText = regexp.MustCompile(`^\^((?:[\w/-]|\\[./-])*)((?:[^?*{].*)?)$`)
	// endOfName finds the usual ways to write "a slash or the end".
	endOfName = regexp.MustCompile(`^(\$|/\?\$|\((\?:)?(/|\$\|/))`)
)

// fixedStart returns text that every path of a location starts with, and whether its last name is
// meant as a whole one: ^/app(le|s) does not name /app.
func fixedStart(spec locationSpec) (start string, endsName bool) {
	if !strings.HasPrefix(spec.Modifier, "~") {
		return spec.Pattern, true
	}
	found := anchoredText.FindStringSubmatch(spec.Pattern)
	if found == nil || hasOuterAlternatives(spec.Pattern) {
		return "", false
	}
	return strings.ReplaceAll(found[1], `\`, ""), endOfName.MatchString(found[2])
}

// hasOuterAlternatives reports whether a regex has a | outside all brackets.
func hasOuterAlternatives(expr string) bool {
	depth := 0
	for i := 0; i < len(expr); i++ {
		switch expr[i] {
		case '\\':
			i++
		case '(':
			depth++
		case ')':
			depth--
		case '|':
			if depth <= 0 {
				return true
			}
		}
	}
	return false
}
