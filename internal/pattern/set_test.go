package pattern

import (
	"fmt"
	"math/rand/v2"
	"regexp"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

func tryInTurn(patterns []*Pattern, text string) (int, error) {
	for i, p := range patterns {
		if matched, err := p.Match(text); matched || err != nil {
			return i, err
		}
	}
	return -1, nil
}

func drawExpr(t *rapid.T, depth int) string {
	var expr strings.Builder
	for range rapid.IntRange(1, 4).Draw(t, "parts") {
		switch kind := rapid.IntRange(0, 9).Draw(t, "kind"); {
		case kind == 0:
			expr.WriteString(rapid.SampledFrom([]string{`^`, `$`, `\b`, `(?i)`, `(?!a)`}).Draw(t, "assertion"))
			continue
		case kind <= 2 && depth > 0:
			expr.WriteString("(" + drawExpr(t, depth-1) + "|" + drawExpr(t, depth-1) + ")")
		default:
			expr.WriteString(rapid.SampledFrom([]string{"a", "B", "ab", "abab", "kBa-b", "é", ".", "[aA]", "[ab]", `\x00`, `\n`}).Draw(t, "atom"))
		}
		expr.WriteString(rapid.SampledFrom([]string{"", "", "", "", "?", "*", "+", "{2}", "{0,2}"}).Draw(t, "repeat"))
	}
	return expr.String()
}

func TestFirstIsTryingInTurn(t *testing.T) {
	pieces := rapid.SliceOfN(rapid.SampledFrom([]string{"a", "A", "b", "B", "ab", "ABAB", "kBa-b", "Kba-B", "é", "\xa9", "-", "\n", "\x00"}), 0, 8)
	rapid.Check(t, func(r *rapid.T) {
		patterns := make([]*Pattern, rapid.IntRange(0, 12).Draw(r, "patterns"))
		for i := range patterns {
			patterns[i] = mustCompile(t, drawExpr(r, 2), rapid.Bool().Draw(r, "ignoreCase"))
		}
		set := NewSet(patterns)
		for range 30 {
			text := strings.Join(pieces.Draw(r, "text"), "")
			want, wantErr := tryInTurn(patterns, text)
			got, err := set.First(text, nil)
			if err == nil && wantErr == nil && got != want {
				r.Fatalf("%q on %q: got %d, want %d", patterns, text, got, want)
			}
		}
	})
}

// botList returns patterns shaped as those of bad-bot block lists, and a text for each.
func botList(t testing.TB, n int) (patterns []*Pattern, names []string) {
	random := rand.New(rand.NewPCG(1, 2))
	syllables := strings.Fields("bot web seo craw ler spi der net link scan ma ko zi la ro ch me fa ri go pro top buy site")
	for i := range n {
		var name strings.Builder
		for range 2 + random.IntN(3) {
			name.WriteString(syllables[random.IntN(len(syllables))])
		}
		fmt.Fprintf(&name, "%d%s", i, []string{"", ".com", ".ru", ".org"}[i%4])
		names = append(names, name.String())
		patterns = append(patterns, mustCompile(t, `(?:\b)`+strings.ReplaceAll(name.String(), ".", `\.`)+`(?:\b)`, true))
	}
	return patterns, names
}

func browser(version int) string {
	return fmt.Sprintf("Mozilla/5.0 (Windows NT 10.0; Win64; x64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/%d.0.0.0 Safari/537.36", version)
}

func TestFirstInSetsOfEverySize(t *testing.T) {
	patterns, names := botList(t, 17_000)
	for _, size := range []int{1, 64, 65, 257, 7000, 17_000} {
		set := NewSet(patterns[:size])
		for _, want := range []int{0, size / 2, size - 1} {
			if got, err := set.First(names[size-1]+" "+strings.ToUpper(names[want]), nil); got != want || err != nil {
				t.Errorf("%d patterns: got %d, %v, want %d", size, got, err, want)
			}
		}
	}

	set, text := NewSet(patterns[:7000]), browser(140)
	if allocations := testing.AllocsPerRun(20, func() { _, _ = set.First(text, nil) }); allocations != 0 {
		t.Errorf("%v allocations for a browser", allocations)
	}
}

func TestNamesRunTogetherStartNoSearch(t *testing.T) {
	patterns, names := botList(t, 1000)
	for _, p := range patterns {
		p.linear = func() *regexp.Regexp {
			t.Fatalf("%s was tried", p)
			return nil
		}
	}
	if index, err := NewSet(patterns).First("x"+strings.Join(names, "x"), nil); index != -1 || err != nil {
		t.Errorf("got %d, %v", index, err)
	}
}

func BenchmarkFirst(b *testing.B) {
	texts := make([]string, 1000)
	for i := range texts {
		texts[i] = browser(i)
	}
	for _, size := range []int{3, 7000} {
		patterns, _ := botList(b, size)
		_, _ = tryInTurn(patterns, "") // the first match builds a pattern's engine
		run := func(name string, first func(string) (int, error)) {
			b.Run(fmt.Sprintf("%d/%s", size, name), func(b *testing.B) {
				b.ReportAllocs()
				for i := 0; b.Loop(); i++ {
					if index, err := first(texts[i%len(texts)]); index != -1 || err != nil {
						b.Fatal(index, err)
					}
				}
			})
		}
		set := NewSet(patterns)
		run("set", func(text string) (int, error) { return set.First(text, nil) })
		run("in_turn", func(text string) (int, error) { return tryInTurn(patterns, text) })
	}
}

func BenchmarkCompile7000(b *testing.B) {
	for b.Loop() {
		patterns, _ := botList(b, 7000)
		NewSet(patterns)
	}
}

func TestPatternsAnchoredAtTheEnd(t *testing.T) {
	for _, expr := range []string{`\.(css|js|woff2?)$`, `\.php(/.)?$`, `^/a/bc$`, `ab.*c$`, `(abcd){2}$`, `\bjs$`, `(ab$|cd)`, `ab(?=c)c$`} {
		p, err := Compile(expr, true)
		if err != nil {
			t.Fatal(err)
		}
		for _, end := range []string{".css", ".JS", ".woff2", ".js\n", ".php", ".php/x", "/a/bc", "ab-far-away-c", "abcdabcd", "cd and more", "abc", ".cs"} {
			for _, text := range []string{end, "/a/long/path/before" + end, end + "/after"} {
				want, _ := tryInTurn([]*Pattern{p}, text)
				if got, err := NewSet([]*Pattern{p}).First(text, nil); got != want || err != nil {
					t.Errorf("%s on %q: got %d, want %d (%v)", expr, text, got, want, err)
				}
			}
		}
	}
}
