package engine

import (
	"cmp"
	"path"
	"regexp"
	"regexp/syntax"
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

// fixedStart returns text that every path of a location starts with, and whether its last name is
// meant as a whole one: ^/app(le|s) does not name /app. It makes nothing of a regex that Go cannot parse.
func fixedStart(spec locationSpec) (start string, endsName bool) {
	if !strings.HasPrefix(spec.Modifier, "~") {
		return spec.Pattern, true
	}
	// A lookaround is read as a plain group, which ends the fixed text just as well.
	tree, err := syntax.Parse(lookaround.ReplaceAllString(spec.Pattern, "$1("), syntax.Perl)
	if err != nil || tree.Op != syntax.OpConcat || tree.Sub[0].Op != syntax.OpBeginText {
		return "", false
	}
	text := tree.Sub[1]
	if text.Op != syntax.OpLiteral || text.Flags&syntax.FoldCase != 0 {
		return "", false
	}
	start = string(text.Rune)
	_, rest, _ := strings.Cut(spec.Pattern, path.Base(start))
	return start, endOfName.MatchString(rest)
}

var (
	lookaround = regexp.MustCompile(`([^\\])\(\?<?[=!]`)
	// endOfName finds the usual ways to write "a slash or the end".
	endOfName = regexp.MustCompile(`^(\$|/\?\$|\((\?:)?(/|\$\|/))`)
)
