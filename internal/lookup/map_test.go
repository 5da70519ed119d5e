package lookup

import (
	"fmt"
	"strings"
	"testing"
)

// In each case a key's value is its number from 1, and 0 is the default.
var mapCases = []struct {
	hostnames bool
	keys      []string
	refusal   string // of the last key, in words that nginx uses too
	finds     map[string]int
}{
	{false, []string{"~^b", "Bot", "~*^B", `\~x`, `\default`, "*.a", "É"}, "", map[string]int{
		"bot": 2, "BOT": 2, "bots": 1, "Bots": 3, "~X": 4, "default": 5, "x.a": 0, "*.a": 6, "bot.": 1, "É": 7, "é": 0, "": 0,
	}},
	{false, []string{"~^$", "~.*", "~.*"}, "", map[string]int{"": 0, "a": 2}},
	{false, []string{"~.*", ""}, "", map[string]int{"": 2}},
	{true, []string{`~\.org$`, "www.*", "www.example.*", "*.com", "*.example.com", ".example.org", "www.example.com", "*.b.example.org"}, "", map[string]int{
		"www.example.com": 7, "WWW.Example.com.": 7, "a.b.example.com": 5, "example.com": 4, ".example.com": 5, "com": 0,
		"example.org": 6, "a.example.org": 6, "b.example.org": 6, "a.b.example.org": 8, "notexample.org": 1, "other.org.": 1,
		"www.example.net": 3, "www.example": 2, "www.a.com": 4, "www.a.org": 2, "www": 0, "www.": 0, "www..": 2, ".": 0,
		strings.Repeat("a.", 400) + "example.com": 5, "www.example." + strings.Repeat("a", 800): 3,
	}},
	{false, []string{"a", "A"}, "conflicting parameter", nil},
	{true, []string{"example.com", ".example.com"}, "conflicting parameter", nil},
	{true, []string{".example.com", "example.com"}, "conflicting parameter", nil},
	{true, []string{"*.example.com", ".example.com"}, "conflicting parameter", nil},
	{true, []string{"www.*", "WWW.*"}, "conflicting parameter", nil},
	{true, []string{"*.example.*"}, "invalid hostname or wildcard", nil},
	{true, []string{"w*.example.com"}, "invalid hostname or wildcard", nil},
	{true, []string{"*"}, "invalid hostname or wildcard", nil},
	{true, []string{"a..b"}, "invalid hostname or wildcard", nil},
	{false, []string{"~(a"}, "missing closing", nil},
}

func buildMap(hostnames bool, keys []string) (m *Map, err error) {
	m = NewMap(hostnames)
	for i := 0; i < len(keys) && err == nil; i++ {
		_, err = m.Add(keys[i], i+1)
	}
	m.Seal()
	return m, err
}

func TestMap(t *testing.T) {
	for _, c := range mapCases {
		m, err := buildMap(c.hostnames, c.keys)
		if (err != nil) != (c.refusal != "") || !strings.Contains(fmt.Sprint(err), c.refusal) {
			t.Errorf("%q: %v", c.keys, err)
		}
		for source, want := range c.finds {
			if got, ok, err := m.Find(source, nil); got != want || ok != (want != 0) || err != nil {
				t.Errorf("%q: %q gave %d, %v, want %d", c.keys, source, got, err, want)
			}
		}
	}
}

func TestNginxAgreesOnMap(t *testing.T) {
	for _, c := range mapCases {
		block := "map $http_x $result {\n"
		if c.hostnames {
			block += "hostnames;\n"
		}
		for i, key := range c.keys {
			block += fmt.Sprintf("%q %d;\n", key, i+1)
		}
		expectOfNginx(t, block+"default 0; }", c.refusal, c.finds)
	}
}

func TestGroupsOfAHostname(t *testing.T) {
	m := NewMap(true)
	p, err := m.Add(`~^(\w+)\.com$`, 1)
	if err != nil {
		t.Fatal(err)
	}
	if groups, err := p.Groups(m.Subject("Shop.com.")); err != nil || len(groups) != 2 || groups[1] != "Shop" {
		t.Errorf("%q, %v", groups, err)
	}
}

func TestFindDoesNotAllocate(t *testing.T) {
	m, err := buildMap(true, []string{"example.com", "*.example.com", "www.*", "~*crawler"})
	if err != nil {
		t.Fatal(err)
	}
	if allocations := testing.AllocsPerRun(20, func() { _, _, _ = m.Find("Shop.Example.org", nil) }); allocations != 0 {
		t.Errorf("%v allocations", allocations)
	}
}

func FuzzMap(f *testing.F) {
	for _, c := range mapCases {
		f.Add(strings.Join(c.keys, "\n"), c.hostnames)
	}
	f.Fuzz(func(t *testing.T, block string, hostnames bool) {
		keys := strings.Split(block, "\n")
		m, err := buildMap(hostnames, keys)
		for i, key := range keys {
			isPlain := !strings.ContainsAny(key, `~\*`) && strings.Trim(key, ".") == key
			if got, _, _ := m.Find(key, nil); err == nil && isPlain && got != i+1 {
				t.Errorf("%q gave %d", key, got)
			}
		}
	})
}
