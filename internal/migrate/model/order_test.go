package model

import (
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/caddylimits/caddy-limits/internal/location"
	"github.com/caddylimits/caddy-limits/internal/migrate/pathregex"
	"github.com/caddylimits/caddy-limits/internal/pattern"
)

func drawPath(t *rapid.T) string {
	return strings.Join(rapid.SliceOfN(rapid.SampledFrom([]string{"a", "b", "a/", "b/"}), 0, 3).Draw(t, "path"), "")
}

func drawLocations(t *rapid.T, parent *Scope, depth int) (list []*Scope) {
	for range rapid.IntRange(0, 4).Draw(t, "locations") {
		loc := &Scope{Modifier: rapid.SampledFrom([]string{"", "", "^~", "=", "~"}).Draw(t, "modifier"), Pattern: parent.Pattern + drawPath(t)}
		if loc.IsRegex() {
			loc.Pattern = rapid.SampledFrom([]string{"a$", "b/", "^/a", "^/b/a", "ab"}).Draw(t, "regex")
			loc.regex, _ = pattern.Compile(loc.Pattern, false)
			loc.Start = pathregex.AnchoredPrefix(loc.Pattern)
		} else if parent.IsRegex() || slices.ContainsFunc(list, func(other *Scope) bool { return other.Pattern == loc.Pattern && other.IsExact() == loc.IsExact() }) {
			continue
		}
		if depth < 3 && !loc.IsExact() {
			loc.Locations = drawLocations(t, loc, depth+1)
		}
		list = append(list, loc)
	}
	return list
}

// TestFirstMatchingChoiceIsNginxsLocation compares the flat list with the plugin's search of the tree.
func TestFirstMatchingChoiceIsNginxsLocation(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		locations := drawLocations(t, &Scope{Pattern: "/"}, 1)
		tree, err := location.New(specs(locations))
		if err != nil {
			t.Fatal(err)
		}
		choices := Choices(locations)
		for range 30 {
			path := "/" + drawPath(t) + drawPath(t)
			want, _, _ := tree.Find(path, nil)
			var got *Scope
			if i := slices.IndexFunc(choices, func(c Choice) bool { return c.Matches(path) }); i >= 0 {
				got = choices[i].Location
			}
			if got != want {
				t.Fatalf("%s: got %+v, want %+v", path, got, want)
			}
		}
	})
}
