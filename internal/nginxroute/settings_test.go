package nginxroute

import (
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/caddyserver/caddy/v2"
)

func TestParseTime(t *testing.T) {
	for text, want := range map[string]time.Duration{"90": 90 * time.Second, "500ms": time.Second / 2, "1h 30m": 90 * time.Minute, "1M1d": 31 * day, "0": 0} {
		if got, ok := ParseTime(text); !ok || got != want {
			t.Errorf("%q: got %v, %t", text, got, ok)
		}
	}
	for _, text := range []string{"", "h", "1x", "-1", "1.5s", "999y", "99999999999999999999"} {
		if got, ok := ParseTime(text); ok {
			t.Errorf("%q is read as %v", text, got)
		}
	}
}

func TestOnlyAHostAndPortAreDialled(t *testing.T) {
	for host, want := range map[string]string{"a.test": "a.test:80", "[::1]:81": "[::1]:81", "unix//run/a.sock": "", "a.test:1-9": "", "{env.A}": "", "": ""} {
		if got := (&upstreamCall{host: host}).address("80"); got != want {
			t.Errorf("%q: got %q", host, got)
		}
	}
}

func FuzzLine(f *testing.F) {
	for name := range directives {
		f.Add(name, "~(a)(b) $host${arg_a-b}{vars.a} always")
		f.Add(name, "-s")
	}
	f.Fuzz(func(t *testing.T, name, args string) {
		line := Line{Name: name, Args: strings.Split(args, " ")}
		if err := CheckLines(line, line); err == nil && !IsSetting(name) {
			t.Errorf("%q is taken for a directive", name)
		}
	})
}

func FuzzParseTarget(f *testing.F) {
	for _, uri := range []string{"/a%2Fb|c?d e", "a\r\nHost: b", "//a", "/%zz", "/a?"} {
		f.Add(uri)
	}
	f.Fuzz(func(t *testing.T, uri string) {
		sent := parseTarget(uri).RequestURI()
		if _, err := url.ParseRequestURI(sent); err != nil || sent[0] != '/' || strings.ContainsAny(sent, " \r\n") {
			t.Errorf("%q is sent as %q: %v", uri, sent, err)
		}
	})
}

func TestTextKeepsWhatIsNeitherVariableNorPlaceholder(t *testing.T) {
	req := &request{replacer: caddy.NewEmptyReplacer(), vars: map[string]any{groupVar + "1": `a"b`}}
	req.replacer.Set("known", "é")
	for source, want := range map[string]string{
		"":                       "",
		`{"a": "$1", "b": $2}`:   `{"a": "a\x22b", "b": -}`,
		`\{known\} {known} {no}`: `{known} \xC3\xA9 {no}`,
		`{$1}$12 5$`:             `{a\x22b}a\x22b2 5$`,
	} {
		if got := string(new(compiler).text(source).append(nil, req, escapeForLog)); got != want {
			t.Errorf("%s: got %s, want %s", source, got, want)
		}
	}
}
