package variables

import (
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
	"unicode"
	"unicode/utf8"

	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/table"
)

func spellingKey(t testing.TB, text string, grouping Grouping) *Key {
	t.Helper()
	var set Set
	err := set.Define(nil, []config.Map{
		{Name: "plan", Source: "$http_x_api_key", Default: "free"},
		{Name: "token", Source: "$http_authorization", Entries: [][2]string{{"~^Bearer (.*)", "$1"}}},
	}, nil)
	if err != nil {
		t.Fatal(err)
	}
	key, err := set.CompileKey(text, grouping)
	if err != nil {
		t.Fatal(err)
	}
	return key
}

func TestWhatOperatorsMean(t *testing.T) {
	digest := func(text string) string { return table.TextKey([]byte(text), true).String() }
	for _, c := range []struct {
		key      string
		grouping Grouping
		typed    string
		want     string // the likeliest key, or part of the error
	}{
		{"$binary_remote_addr", DefaultGrouping, "::ffff:192.0.2.7", "192.0.2.7"},
		{"$binary_remote_addr", DefaultGrouping, "2001:db8::7", "2001:db8::/64"},
		{"$binary_remote_addr", DefaultGrouping, "2001:db8::/64", "2001:db8::/64"},
		{"$binary_remote_addr", Grouping{IPv4: 24}, "192.0.2.7", "192.0.2.0/24"},
		{"$binary_remote_addr", DefaultGrouping, "192.0.2.0/24", "use a deny line"},
		{"$binary_remote_addr", DefaultGrouping, "192.0.2.300", "are client addresses"},
		{"$binary_remote_addr", DefaultGrouping, "unix:", "unix:"},
		{"$host", Grouping{}, "a.example", "a.example"},
		{"$host", Grouping{}, "a-long-name.example", digest("a-long-name.example")},
		{"$host", Grouping{}, `""`, "is empty"},
		{"$host", Grouping{}, "sha256:12ab", "cut short"},
		{"$uri", Grouping{}, `"/a\tb"`, `"/a\tb"`},
		{"$http_x_api_key", Grouping{}, "short", digest("short")},
		{"$http_x_api_key", Grouping{}, digest("short"), digest("short")},
		{"$http_x_real_ip", Grouping{}, "192.0.2.7", digest("192.0.2.7")},
		{"$http_x_real_ip", Grouping{IPv4: 32}, "192.0.2.7", "192.0.2.7"},
		{"{http.request.cookie.id}", Grouping{}, "short", digest("short")},
		{"{http.auth.user.id}", Grouping{}, "alice", "alice"},
		{"{http.auth.user.email}", Grouping{}, "a@example.com", digest("a@example.com")},
		{"$plan", Grouping{}, "free", "free"},
		{"$token", Grouping{}, "short", digest("short")},
	} {
		key := spellingKey(t, c.key, c.grouping)
		if keys, err := key.Meant(c.typed); err != nil && !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s, %s: %v", c.key, c.typed, err)
		} else if err == nil && key.Spell(keys[0]) != c.want {
			t.Errorf("%s, %s: got %s, want %s", c.key, c.typed, key.Spell(keys[0]), c.want)
		}
	}
}

func TestRevealKeepsSecrets(t *testing.T) {
	for text, want := range map[string]string{
		"$host$uri": "example.com/a-long-path", "$plan$uri": "free/a-long-path", "$host": "", "$host$request_uri": "", "$token": "",
	} {
		var r Request
		r.Point(httptest.NewRequest("GET", "/a-long-path?password=1", nil), nil)
		r.HTTP.Header.Set("Authorization", "Bearer a-long-secret-token")
		key, of := spellingKey(t, text, Grouping{}), table.Key{}
		key.Of(&r, &of)
		if string(key.Reveal(&r, of)) != want {
			t.Errorf("%s: got %q, want %q", text, key.Reveal(&r, of), want)
		}
	}
}

// FuzzSpelling checks that any text is shown harmlessly, and that what is shown finds its key.
func FuzzSpelling(f *testing.F) {
	for _, seed := range []string{"a", "-", `"a"`, "a b", "\x1b[2J", "\u202egnp", "\xff\x00", "sha256:12", "sha256:" + strings.Repeat("0", 28), "192.0.2.1", "192.0.2.0/24", "/a/path/of/more/than/14/bytes"} {
		f.Add(seed)
	}
	k := spellingKey(f, "$uri", Grouping{})
	f.Fuzz(func(t *testing.T, text string) {
		if text == "" {
			return
		}
		key := table.TextKey([]byte(text), false)
		for _, shown := range []string{k.Spell(key), Plain(text)} {
			if !utf8.ValidString(shown) || strings.ContainsFunc(shown, func(r rune) bool { return !unicode.IsPrint(r) }) {
				t.Fatalf("%q is shown as %q", text, shown)
			}
			if keys, err := k.Meant(shown); err != nil || slices.Index(keys, key) != 0 {
				t.Fatalf("%q, shown as %q, means %v, %v", text, shown, keys, err)
			}
		}
	})
}
