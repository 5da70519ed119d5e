package migrate

import (
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/caddylimits/caddy-limits/internal/location"
	"github.com/caddylimits/caddy-limits/internal/pattern"
)

func drawPath(t *rapid.T) string {
	return strings.Join(rapid.SliceOfN(rapid.SampledFrom([]string{"a", "b", "a/", "b/"}), 0, 3).Draw(t, "path"), "")
}

func drawLocations(t *rapid.T, parent *scope, depth int) (list []*scope) {
	for range rapid.IntRange(0, 4).Draw(t, "locations") {
		loc := &scope{modifier: rapid.SampledFrom([]string{"", "", "^~", "=", "~"}).Draw(t, "modifier"), pattern: parent.pattern + drawPath(t)}
		if loc.isRegex() {
			loc.pattern = rapid.SampledFrom([]string{"a$", "b/", "^/a", "^/b/a", "ab"}).Draw(t, "regex")
			loc.regex, _ = pattern.Compile(loc.pattern, false)
			loc.start = anchoredPrefix(loc.pattern)
		} else if parent.isRegex() || slices.ContainsFunc(list, func(other *scope) bool { return other.pattern == loc.pattern && other.isExact() == loc.isExact() }) {
			continue
		}
		if depth < 3 && !loc.isExact() {
			loc.locations = drawLocations(t, loc, depth+1)
		}
		list = append(list, loc)
	}
	return list
}

// TestFirstMatchingChoiceIsNginxsLocation compares the flat list with the plugin's search of the tree.
func TestFirstMatchingChoiceIsNginxsLocation(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		locations := drawLocations(t, &scope{pattern: "/"}, 1)
		tree, err := location.New(specs(locations))
		if err != nil {
			t.Fatal(err)
		}
		s := &site{choices: choices(locations)}
		for range 30 {
			path := "/" + drawPath(t) + drawPath(t)
			want, _, _ := tree.Find(path, nil)
			if got, _ := s.choose(path); got.location != want {
				t.Fatalf("%s: got %+v, want %+v", path, got.location, want)
			}
		}
	})
}
