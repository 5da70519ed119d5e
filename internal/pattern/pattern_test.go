package pattern

import (
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/caddylimits/caddy-limits/internal/testrig"
)

func mustCompile(t testing.TB, expr string, ignoreCase bool) *Pattern {
	t.Helper()
	p, err := Compile(expr, ignoreCase)
	if err != nil {
		t.Fatal(err)
	}
	return p
}

// matches holds cases in which Go, regexp2 and PCRE could disagree.
var matches = []struct {
	expr    string
	yes, no []string
}{
	{`\.php$`, []string{"a.php", "a.php\n"}, []string{"a.php\n\n", "a.php\nx", "a.php\r", "a.PHP"}},
	{`\.php\Z`, []string{"a.php", "a.php\n"}, []string{"a.php\n\n"}},
	{`\.php\z`, []string{"a.php"}, []string{"a.php\n"}},
	{`^a(/|$)(?!x)`, []string{"a", "a\n", "a/"}, []string{"a/x", "ab"}},
	{`(?m)^b$`, []string{"a\nb\nc", "b\n"}, []string{"ab"}},
	{`(?m)^$`, []string{"a\n\nb"}, []string{"a\n"}},
	{`^[$]\$$`, []string{"$$"}, []string{"$"}},
	{`^.$`, []string{"a", "\xff", "\r"}, []string{"é", "\n"}},
	{`^\C{2}\z`, []string{"é", "\n\n", "a\xff"}, []string{"a", "éa"}},
	{`^.{2}$`, []string{"é"}, []string{"éé"}},
	{`^é+$`, []string{"é", "é\xa9"}, []string{"éé"}},
	{`^\xc3\xa9\303\x{a9}$`, []string{"éé"}, []string{"Ã©Ã©"}},
	{`[\x80-\xff]`, []string{"中", "\x80"}, []string{"abc"}},
	{`(?i)[\x7f-\xff]`, []string{"é"}, []string{"k", "s"}},
	{`(?i)^[^\x00-\x7f]+$`, []string{"\u212a"}, []string{"k"}},
	{`(?i)ks`, []string{"KS"}, []string{"\u212as", "k\u017f"}},
	{`(?i)é`, []string{"é"}, []string{"É", "\xe3\xa9"}},
	{`(?i)^[^a]\W$`, []string{"b-"}, []string{"A-", "bk", "bS"}},
	{`(*UTF8)(?i)^[а-я].$`, []string{"Яé"}, []string{"zé"}},
	{`^\s[\s]$`, []string{"\v\v", " \f"}, []string{"\xa0 "}},
	{`^\S$`, []string{"\xa0"}, []string{"\v"}},
	{`^\h\v$`, []string{"\t\n", "\xa0\x85"}, []string{"\n\n"}},
	{`^a\Rb\N$`, []string{"a\r\nbc", "a\nbc"}, []string{"abc", "a\nb\n"}},
	{`\bbot\b`, []string{"ébot", "a bot"}, []string{"robot"}},
	{`\bbot\b(?!x)`, []string{"ébot"}, []string{"robot"}},
	{`^\e\cA[\b]\11$`, []string{"\x1b\x01\b\t"}, []string{"ecAb11"}},
	{`^[]a][^]a][a-][[]$`, []string{"]b-["}, []string{"]]-["}},
	{`^[a-c-[b]](?!x)`, []string{"b]", "-]"}, []string{"a"}},
	{`^[[:alpha:][:digit:]]++[[:^space:]]$`, []string{"a1-"}, []string{"a1", "é-"}},
	{`^\pL\p{Lu}\P{L}$`, []string{"\xe9A1"}, []string{"aa1"}},
	{`^\Qa.$[\E[\Q]\E]$`, []string{"a.$[]"}, []string{"ab$[]"}},
	{`/\.(?!well-known)`, []string{"/.git"}, []string{"/.well-known/a"}},
	{`(?<!a)b(?<=b)(?>c+)d`, []string{"bccd"}, []string{"abcd"}},
	{`(?<!abc)(?!xyz|q)(?=bot)\b[b]o(?!ttle)`, []string{"a bot"}, []string{"bottle", "xyz"}},
	{`^(?<a>x)(y)\1\2\k<a>(?P=a)\g{-1}\g1$`, []string{"xyxyxxyx"}, []string{"xyyxxxyx"}},
	{`^(a)?(?(1)b|c)(?(?=d)de|f)$`, []string{"abde", "cf"}, []string{"acf"}},
	{"(?x) a [ ] b # [comment\n (?-x: c)(?#(note) d", []string{"a b cd"}, []string{"abcd"}},
	{`(?:(?x) a ) b`, []string{"a b"}, []string{"ab"}},
	{`^a{,2}x{$`, []string{"a{,2}x{"}, []string{"aax{"}},
	{`^a{1001}`, []string{strings.Repeat("a", 1001)}, []string{"aa"}},
	{`^\/\_\-\<\ $`, []string{"/_-< "}, []string{"/"}},
}

func TestMatch(t *testing.T) {
	for _, c := range matches {
		p := mustCompile(t, c.expr, false)
		set := NewSet([]*Pattern{p})
		for i, text := range slices.Concat(c.yes, c.no) {
			want := i < len(c.yes)
			matched, matchErr := p.Match(text)
			groups, groupsErr := p.Groups(text)
			first, firstErr := set.First(text, nil)
			if err := errors.Join(matchErr, groupsErr, firstErr); err != nil || matched != want || (groups != nil) != want || (first == 0) != want {
				t.Errorf("%#q on %q: Match %v, Groups %q, First %d, error %v", c.expr, text, matched, groups, first, err)
			}
		}
	}
}

// TestNginxAgrees tries every expression of the table on every text of it.
func TestNginxAgrees(t *testing.T) {
	var maps, answer strings.Builder
	var patterns []*Pattern
	var texts []string
	for _, c := range matches {
		texts = slices.Concat(texts, c.yes, c.no)
		for _, operator := range []string{"~", "~*"} {
			fmt.Fprintf(&maps, "map $text $m%d { default 0; \"%s%s\" 1; }\n", len(patterns), operator, strings.ReplaceAll(c.expr, `\`, `\\`))
			fmt.Fprintf(&answer, "${m%d}", len(patterns))
			patterns = append(patterns, mustCompile(t, c.expr, operator == "~*"))
		}
	}
	nginx := testrig.StartNginx(t, testrig.Config{Text: testrig.NginxConf(`
		map $uri $text { "~(?s)^/x(.*)x\z" $1; }` + maps.String() + `
		server { listen 127.0.0.1:{$PORT}; merge_slashes off; return 200 "` + answer.String() + `"; }`)})
	for _, text := range texts {
		response := nginx.Get("/x" + url.PathEscape(text) + "x")
		if len(response.Body) != len(patterns) {
			t.Fatalf("%q: %+v", text, response)
		}
		for i, p := range patterns {
			if got, err := p.Match(text); err != nil || got != (response.Body[i] == '1') {
				t.Errorf("%#q (ignoring case: %v) on %q: got %v, %v; nginx differs", p, i%2 == 1, text, got, err)
			}
		}
	}
}

func TestGroups(t *testing.T) {
	for _, suffix := range []string{"", "(?!x)"} { // once for each engine
		p := mustCompile(t, `^(?<first>\w)(.)(?P<third>[^/]+)(z)?(?'fifth'/.*)$`+suffix, false)
		if want := []string{"", "first", "", "third", "", "fifth"}; !slices.Equal(p.Names(), want) {
			t.Errorf("%s: names %q", p, p.Names())
		}
		for _, text := range []string{"aéb/c", "aéb/c\n"} {
			got, err := p.Groups(text)
			if want := []string{"aéb/c", "a", "\xc3", "\xa9b", "", "/c"}; err != nil || !slices.Equal(got, want) {
				t.Errorf("%s on %q: %q, %v", p, text, got, err)
			}
		}
	}
}

func TestCompileErrors(t *testing.T) {
	for expr, want := range map[string]string{
		`(a`: "missing closing )", `a)`: "closes no group", `[a`: `missing "]"`, `a\`: "ends in a backslash",
		`*a`: "repetition", `[z-a]`: "runs backwards", `\y`: "not supported", `\x{100}`: "(*UTF8)",
		`(a(?R))`: "not supported", `(?|a)`: "not supported", `(*FAIL)`: "not supported", `(?n)`: "not supported",
		`(?<1a>x)`: "not a group name", `(?<a>x)(?<a>y)`: "two groups", `\k<a>`: "no earlier group", `(a)\2`: "undefined group",
		`[[:alfa:]]`: "unknown class",
	} {
		if _, err := Compile(expr, false); err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), expr) {
			t.Errorf("%#q: got %v, want %q", expr, err, want)
		}
	}
}

func TestLookaroundKeepsTheIndex(t *testing.T) {
	if got := mustCompile(t, `/\.(?!well-known)`, false).literals; !slices.Equal(got, []literal{{text: "/."}}) {
		t.Errorf("got %+v", got)
	}
}

func TestTimeout(t *testing.T) {
	p := mustCompile(t, `^(?=a)(a|aa|a?a)+\1$`, false)
	text := strings.Repeat("a", 200) + "!"
	if _, err := p.Groups(text); !errors.Is(err, ErrTimeout) {
		t.Errorf("Groups: %v", err)
	}
	if index, err := NewSet([]*Pattern{p, mustCompile(t, "a", false)}).First(text, nil); index != -1 || !errors.Is(err, ErrTimeout) {
		t.Errorf("First: %d, %v", index, err)
	}
}

func TestMatchesShareABudget(t *testing.T) {
	slow, quick := mustCompile(t, `^(?=a)(a|aa)+\1$`, false), mustCompile(t, `a(?!b)`, false)
	var budget Budget
	text := strings.Repeat("a", 16) + "!"
	if _, err := slow.MatchWithin(text, &budget); err != nil || budget.spent <= 0 {
		t.Fatalf("one match: %v, %+v", err, budget)
	}
	var err error
	for i := 0; err == nil && i < 1e6; i++ {
		_, err = slow.MatchWithin(text, &budget)
	}
	if !errors.Is(err, ErrTimeout) {
		t.Fatalf("many matches: %v, %+v", err, budget)
	}
	if _, err := quick.GroupsWithin("a", &budget); !errors.Is(err, ErrTimeout) {
		t.Errorf("another pattern: %v", err)
	}
	if _, err := mustCompile(t, "a+b", false).MatchWithin(strings.Repeat("a", 8000), &budget); !errors.Is(err, ErrTimeout) {
		t.Errorf("the linear engine on a long text: %v", err)
	}
	if timeout, ok := (&Budget{spent: time.Second}).remaining(); timeout != tick || !ok {
		t.Errorf("after one long pause: %v, %v", timeout, ok)
	}
}

func TestLinearEngineStopsOnHugeText(t *testing.T) {
	p := mustCompile(t, `([ab]{500})(x)?c`, false)
	if _, err := p.Match(strings.Repeat("a", 1<<20)); !errors.Is(err, ErrTimeout) {
		t.Errorf("a megabyte: %v", err)
	}
	var groups []string
	text := strings.Repeat("b", 500)
	matched, err := p.runLinearUntil("z"+text+"c", &groups, time.Now().Add(time.Hour))
	if !matched || err != nil || !slices.Equal(groups, []string{text + "c", text, ""}) {
		t.Errorf("in time: %v, %v, %q", matched, err, groups)
	}
}

// FuzzCompile holds the two engines and the index against each other.
func FuzzCompile(f *testing.F) {
	for _, c := range matches {
		f.Add(c.expr, c.yes[0], false)
		f.Add(c.expr, c.no[0], true)
	}
	f.Add("(?(?))", "a", true)
	f.Fuzz(func(t *testing.T, expr, text string, ignoreCase bool) {
		p, err := Compile(expr, ignoreCase)
		if err != nil {
			return
		}
		matched, err := p.Match(text)
		if errors.Is(err, ErrTimeout) {
			return
		}
		if err != nil {
			t.Fatal(err)
		}
		if first, err := NewSet([]*Pattern{p}).First(text, nil); err == nil && (first == 0) != matched {
			t.Errorf("Match says %v, First %d", matched, first)
		}
		p.linear = nil
		if again, err := p.Match(text); !errors.Is(err, ErrTimeout) && (err != nil || again != matched) {
			t.Errorf("Go says %v, regexp2 %v, %v", matched, again, err)
		}
	})
}
