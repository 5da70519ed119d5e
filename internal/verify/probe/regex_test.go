package probe

import (
	"slices"
	"testing"

	"github.com/caddylimits/caddy-limits/internal/pattern"
)

func TestSamplesCoverEachBranch(t *testing.T) {
	for expr, want := range map[string][]string{
		`\.(gif|png)$`:          {".gif", ".png"},
		`^/(a|b)/\d{3}/(x|yy)$`: {"/a/111/x", "/b/111/yy"},
		`/\.(?!well-known)`:     {"/."},
		`(?<id>[^/.]++)\.php`:   {"a.php"},
		`^c\++$`:                {"c+"},
		`woff2?`:                {"woff2", "woff"},
		`(?<!(a|b))\(x\)`:       {"(x)"},
	} {
		got := samples(expr)
		if !slices.Equal(got, want) {
			t.Errorf("%s: %q, want %q", expr, got, want)
		}
		regex, err := pattern.Compile(expr, false)
		if err != nil {
			t.Fatal(err)
		}
		for _, sample := range got {
			if matched, _ := regex.Match(sample); !matched {
				t.Errorf("%s does not match its sample %q", expr, sample)
			}
		}
	}
}

func FuzzSamples(f *testing.F) {
	f.Add(`^/(a|b)/(?=x)\d{3,}[^/]*+$`)
	f.Fuzz(func(t *testing.T, expr string) {
		if n := len(samples(expr)); n > maxSamples {
			t.Errorf("%d samples", n)
		}
	})
}
