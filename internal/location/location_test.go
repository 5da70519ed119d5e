package location

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net/url"
	"path"
	"regexp"
	"runtime"
	"strings"
	"testing"

	"github.com/caddylimits/caddy-limits/internal/pattern"
	"github.com/caddylimits/caddy-limits/internal/testrig"
)

// at returns the location written as text, which is also its value.
func at(text string, nested ...Spec[string]) Spec[string] {
	modifier, name, hasModifier := strings.Cut(text, " ")
	if !hasModifier {
		modifier, name = "", text
	}
	return Spec[string]{Modifier: modifier, Pattern: name, Value: text, Nested: nested}
}

func mustBuild(t testing.TB, specs ...Spec[string]) *Tree[string] {
	t.Helper()
	tree, err := New(specs)
	if err != nil {
		t.Fatal(err)
	}
	return tree
}

func TestReadingsOfAPath(t *testing.T) {
	for _, c := range [][3]string{ // sent, nginx's, Caddy's
		{"/", "/", "/"},
		{"", "/", "/"},
		{"/A/.b/..c/", "/A/.b/..c/", "/A/.b/..c/"},
		{"//a///b//", "/a/b/", "/a/b/"},
		{"/admin/.", "/admin/", "/admin"},
		{"/admin/x/..", "/admin/", "/admin"},
		{"/a/../b/./c", "/b/c", "/b/c"},
		{"/../../a", "/a", "/a"},
		{"*", "/*", "*"},
	} {
		if got := [3]string{c[0], Normalize(c[0]), CaddyReading(c[0])}; got != c {
			t.Errorf("got %q, want %q", got, c)
		}
	}
	if got := windowsReading(`/private. \..\a./b`); got != "/private/../a/b" {
		t.Errorf("on Windows: %q", got)
	}
}

func FuzzReadings(f *testing.F) {
	for _, seed := range []string{"/", "/a/./b/..", "//.a/...", "a/"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, sent string) {
		normal := Normalize(sent)
		if !isClean(normal) || path.Clean(normal) != path.Clean("/"+sent) {
			t.Errorf("Normalize gave %q", normal)
		}
		if got := CaddyReading(sent); sent != "" && runtime.GOOS != "windows" && got != clean(sent, strings.HasSuffix(sent, "/")) {
			t.Errorf("CaddyReading gave %q", got)
		}
	})
}

func TestBothReadings(t *testing.T) {
	tree := mustBuild(t,
		at("/admin/"), at("= /Login"), at("/Docs"), at("/docs"), at("/DOCS"), at("/é"), at("/kit"), at("@named"),
		at("^~ /static/", at(`~ \.map$`)),
		at("/app/", at("^~ /app/raw/"), at("= /app/x.php")),
		at(`~ \.php$`, at("~ ^/old")), at(`~ \.PHP$`), at(`~ ^/Upper`),
		at("~ /re", at("/re/never")),
	)
	for _, c := range [][3]string{ // path, nginx's choice, Caddy's
		{"/other", "", ""},
		{"@named", "", ""},
		{"/admin/a", "/admin/", "/admin/"},
		{"/ADMIN/a", "", "/admin/"},
		{"/ADMIN/" + strings.Repeat("a", 2*pooledPathLength), "", "/admin/"},
		{"/login", "", "= /Login"},
		{"/Login/", "", ""},
		{"/docs", "/docs", "/docs"},
		{"/DOCS/a", "/DOCS", "/DOCS"},
		{"/Docs", "/Docs", "/Docs"},
		{"/dOCs", "", "/Docs"},
		{"/É", "", "/é"},
		{"/\u212ait", "", "/kit"},
		{"/static/a.php", "^~ /static/", "^~ /static/"},
		{"/Static/a.MAP", "", `~ \.map$`},
		{"/app/raw/a.php", `~ \.php$`, `~ \.php$`}, // an inner ^~ does not stop outer regexes
		{"/app/x.php", "= /app/x.php", "= /app/x.php"},
		{"/old.php\n", "~ ^/old", "~ ^/old"},
		{"/a.PHP", `~ \.PHP$`, `~ \.php$`},
		{"/Upper", "~ ^/Upper", "~ ^/Upper"},
		{"/re/never", "~ /re", "~ /re"},
	} {
		byNginx, found, nginxErr := tree.Find(c[0], nil)
		byCaddy, _, caddyErr := tree.FindLikeCaddy(c[0], nil)
		if got := [3]string{c[0], byNginx, byCaddy}; got != c || found != (byNginx != "") || nginxErr != nil || caddyErr != nil {
			t.Errorf("got %q, want %q (errors %v, %v)", got, c, nginxErr, caddyErr)
		}
	}
}

func TestSlowRegexIsAnError(t *testing.T) {
	tree := mustBuild(t, at("/", at(`~ ^/(?=a)(a|aa|a?a)+\1$`)))
	if _, found, err := tree.FindLikeCaddy("/"+strings.Repeat("A", 200)+"!", nil); found || !errors.Is(err, pattern.ErrTimeout) {
		t.Errorf("found %v, error %v", found, err)
	}
}

var refused = []struct {
	specs         []Spec[string]
	culprit, want string
}{
	{[]Spec[string]{at("/a"), at("^~ /a")}, "^~ /a", "duplicate location"},
	{[]Spec[string]{at("/", at("= /a"), at("/a"), at("= /a"))}, "= /a", "duplicate location"},
	{[]Spec[string]{at("/", at("~ (a"))}, "~ (a", "missing closing"},
	{[]Spec[string]{at("/a", at("/b"))}, "/b", "is outside location"},
	{[]Spec[string]{at("~ ^/a", at("/a/b"))}, "/a/b", "is outside location"},
	{[]Spec[string]{at("= /a", at("~ b"))}, "~ b", "inside the exact location"},
	{[]Spec[string]{at("@a", at("~ b"))}, "~ b", "inside the named location"},
	{[]Spec[string]{at("/", at("@a"))}, "@a", "named location"},
	{[]Spec[string]{at("!~ a")}, "!~ a", "invalid location modifier"},
}

func TestRefusals(t *testing.T) {
	for _, c := range refused {
		_, err := New(c.specs)
		var fault *SpecError[string]
		if !errors.As(err, &fault) || fault.Value != c.culprit || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%v: got %v", c.specs, err)
		}
	}
}

func TestNginxRefusesTheSame(t *testing.T) {
	for _, c := range refused {
		err := testrig.NewNginx(t, testrig.Config{Text: testrig.NginxConf(server("a", c.specs))}).Start()
		if err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%v: nginx said %v", c.specs, err)
		}
	}
}

func server(name string, specs []Spec[string]) string {
	return "server { listen 127.0.0.1:{$PORT}; server_name " + name + ";\n" + blocks(specs) + "}\n"
}

func blocks(specs []Spec[string]) string {
	var text strings.Builder
	for _, s := range specs {
		fmt.Fprintf(&text, "location %s '%s' { return 200 '%s $uri';\n%s}\n", s.Modifier, s.Pattern, s.Value, blocks(s.Nested))
	}
	return text.String()
}

func pick(random *rand.Rand, most int, words ...string) string {
	var text strings.Builder
	for range random.IntN(most + 1) {
		text.WriteString(words[random.IntN(len(words))])
	}
	return text.String()
}

func randomSpecs(random *rand.Rand, parent string, depth int) (specs []Spec[string]) {
	seen := map[string]bool{}
	for range random.IntN(3 + 3*depth) {
		s := Spec[string]{Modifier: []string{"", "", "", "=", "^~", "~", "~*"}[random.IntN(7)], Value: fmt.Sprint(random.Uint32())}
		s.Pattern = parent + pick(random, 2, "a", "A", "b", "/", "a/")
		if s.isRegex() {
			s.Pattern = []string{"a$", "^/a", "b/", "/A", "/a", "a.*b", "/$"}[random.IntN(7)]
		}
		if id := fmt.Sprint(s.Modifier == "=", s.isRegex(), s.Pattern); !seen[id] {
			seen[id] = true
			if s.Modifier != "=" && depth > 0 {
				s.Nested = randomSpecs(random, s.Pattern, depth-1)
			}
			specs = append(specs, s)
		}
	}
	return specs
}

func randomPath(random *rand.Rand) string {
	return "/" + pick(random, 5, "a", "a", "A", "b", "B", "/", "/", "/.", "/..")
}

func TestNginxAgrees(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	var conf strings.Builder
	var trees []*Tree[string]
	for i := range 60 {
		specs := randomSpecs(random, "/", 2)
		trees = append(trees, mustBuild(t, specs...))
		conf.WriteString(server(fmt.Sprint("s", i), specs))
	}
	nginx := testrig.StartNginx(t, testrig.Config{Text: testrig.NginxConf("root {$DIR}/none; log_not_found off;\n" + conf.String())})
	for i, tree := range trees {
		for range 40 {
			sent := randomPath(random)
			response := nginx.Do(testrig.Request{Host: fmt.Sprint("s", i), Target: "/" + url.PathEscape(sent[1:])})
			if response.Status == 400 { // above the root
				continue
			}
			value, found, err := tree.Find(Normalize(sent), nil)
			if err != nil || !found && response.Status != 404 || found && response.Body != value+" "+Normalize(sent) {
				t.Fatalf("server %d, %q: got %q, %v; nginx %d %q", i, sent, value, err, response.Status, response.Body)
			}
		}
	}
}

// model tries every location in turn. fold is how the reading treats case.
func model(specs []Spec[string], inRegex bool, sent string, fold func(string) string) (value string, final bool) {
	var best *Spec[string]
	bestRank := 0
	for i, s := range specs {
		if s.isRegex() || inRegex || !strings.HasPrefix(fold(sent), fold(s.Pattern)) || s.Modifier == "=" && len(s.Pattern) != len(sent) {
			continue
		}
		rank := 4 * len(s.Pattern)
		if s.Modifier == "=" {
			rank += 2
		}
		if strings.HasPrefix(sent, s.Pattern) {
			rank++
		}
		if rank > bestRank {
			best, bestRank = &specs[i], rank
		}
	}
	if best != nil {
		if value, final = model(best.Nested, false, sent, fold); value == "" {
			value = best.Value
		}
		if final = final || best.Modifier == "="; final || best.Modifier == "^~" {
			return value, final
		}
	}
	for _, s := range specs {
		if !s.isRegex() {
			continue
		}
		re := regexp.MustCompile(map[string]string{"~*": "(?i)"}[s.Modifier] + s.Pattern)
		if re.MatchString(sent) || re.MatchString(fold(sent)) {
			if value, _ = model(s.Nested, true, sent, fold); value == "" {
				value = s.Value
			}
			return value, true
		}
	}
	return value, false
}

func TestModelAgrees(t *testing.T) {
	random := rand.New(rand.NewPCG(5, 6))
	for range 500 {
		specs := randomSpecs(random, "/", 2)
		tree := mustBuild(t, specs...)
		for range 30 {
			sent := Normalize(randomPath(random))
			want, _ := model(specs, false, sent, strings.Clone)
			if got, _, err := tree.Find(sent, nil); got != want || err != nil {
				t.Fatalf("Find(%q) = %q, %v, want %q in\n%s", sent, got, err, want, blocks(specs))
			}
			want, _ = model(specs, false, sent, strings.ToLower)
			if got, _, err := tree.FindLikeCaddy(sent, nil); got != want || err != nil {
				t.Fatalf("FindLikeCaddy(%q) = %q, %v, want %q in\n%s", sent, got, err, want, blocks(specs))
			}
		}
	}
}

func largeTree(t testing.TB) *Tree[string] {
	var specs []Spec[string]
	for i := range 500 {
		specs = append(specs, at(fmt.Sprintf([]string{"/api/v1/part%d/", "/shop/%d", "= /page/%d", "^~ /static/%d/", `~* \.ext%d$`}[i%5], i)))
	}
	return mustBuild(t, specs...)
}

func TestUsualPathsDoNotAllocate(t *testing.T) {
	tree := largeTree(t)
	for _, sent := range []string{"/api/v1/part250/.well-known/", "/API/v1/part250/Users"} {
		allocations := testing.AllocsPerRun(100, func() {
			_, _, _ = tree.Find(Normalize(sent), nil)
			_, _, _ = tree.FindLikeCaddy(CaddyReading(sent), nil)
		})
		if allocations != 0 {
			t.Errorf("%s: %v allocations", sent, allocations)
		}
	}
}

func BenchmarkFindAmong500(b *testing.B) {
	tree := largeTree(b)
	run := func(name, sent string, read func(string) string, find func(string, *pattern.Budget) (string, bool, error)) {
		b.Run(name, func(b *testing.B) {
			b.ReportAllocs()
			for b.Loop() {
				if _, found, _ := find(read(sent), nil); !found {
					b.Fatal("no location")
				}
			}
		})
	}
	run("nginx", "/api/v1/part250/users/42", Normalize, tree.Find)
	run("caddy", "/api/v1/part250/users/42", CaddyReading, tree.FindLikeCaddy)
	run("caddy_capitals", "/API/v1/part250/Users/42", CaddyReading, tree.FindLikeCaddy)
}
