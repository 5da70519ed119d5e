package storeconfig

import (
	"encoding/json"
	"strings"
	"testing"
	"time"

	"github.com/caddylimits/caddy-limits/internal/nginx"
)

const secret = "hunter2"

var environment = strings.NewReplacer("{env.PASSWORD}", secret, "{env.URL}", "rediss://cache.example:6380/2")

// load takes a directive all the way to its settings.
func load(text string) (*Config, *Settings, error) {
	statements, err := nginx.Parse("Caddyfile", text, "", nginx.Dialect{})
	if err != nil || len(statements) == 0 {
		return nil, nil, err
	}
	config, err := Parse(statements[0])
	if err != nil {
		return nil, nil, err
	}
	settings, err := config.Resolve(func(text string) (string, error) { return environment.Replace(text), nil })
	return config, settings, err
}

func TestDefaults(t *testing.T) {
	_, s, err := load("store redis://[::1];")
	must(t, err)
	expect(t, "the address", s.Addresses[0], "[::1]:6379")
	expect(t, "the timeout", s.Timeout, 500*time.Millisecond)
	expect(t, "on_error", s.OnError, LimitLocally)
	expect(t, "the prefix", s.Prefix, "caddy-limits")
}

func TestPlaceholdersStayOutOfTheJSON(t *testing.T) {
	config, s, err := load(`store "{env.URL}" other.example:26379 { password "{env.PASSWORD}"; sentinel main; on_error deny; timeout 1s; }`)
	must(t, err)
	text, err := json.Marshal(config)
	must(t, err)
	expect(t, "the JSON", string(text),
		`{"urls":["{env.URL}","other.example:26379"],"timeout":"1s","on_error":"deny","password":"{env.PASSWORD}","sentinel":"main"}`)
	expect(t, "the password", s.Password, secret)
	expect(t, "the addresses", strings.Join(s.Addresses, " "), "cache.example:6380 other.example:26379")
	expect(t, "the database", s.Database, 2)
	expect(t, "TLS", s.TLS != nil, true)
}

func TestOnlyTimeoutAndOnErrorKeepTheLink(t *testing.T) {
	_, base, err := load("store redis://a;")
	must(t, err)
	for text, same := range map[string]bool{
		"store redis://a:6379/0 { timeout 1s; on_error deny; }": true,
		"store redis://a/1;":              false,
		"store rediss://a;":               false,
		"store redis://a { prefix b; }":   false,
		"store redis://a { password b; }": false,
	} {
		_, s, err := load(text)
		must(t, err)
		expect(t, text, s.Identity() == base.Identity(), same)
	}
}

var mistakes = map[string]string{
	"store;":                                                "Caddyfile:1: store: needs an address",
	"store localhost:6379;":                                 "Caddyfile:1: store: address 1 is not a URL with a host; write redis://",
	"store http://:hunter2@a;":                              "unknown scheme",
	"store redis://:hunter2/x@a;":                           "address 1 is not a URL",
	"store redis://u:12/hunter2@a;":                         "database that is not a number",
	"store redis://a?password=hunter2;":                     `has a "?"`,
	"store redis://a b:70000;":                              "address 2 has a port outside",
	"store redis://:hunter2@a redis://:b@b;":                "address 2 differs",
	"store redis://a rediss://b;":                           "address 2 differs",
	"store redis://a/1 b;":                                  "only database 0",
	"store redis://a {\ntimeout 50; }":                      `Caddyfile:2: timeout: "50" is not a time`,
	"store redis://a { timeout 1m; }":                       "from 1ms to 10s",
	"store redis://a { on_error open; }":                    "not local, allow or deny",
	`store redis://a { prefix "a{b}"; }`:                    "letters, digits",
	"store redis://a { password a hunter2; }":               "takes one value",
	"store redis://a { prefix a; prefix b; }":               "given twice",
	"store redis://a { hunter2; }":                          "unknown option; the options are timeout, on_error",
	"store redis://a { sentinel_password hunter2; }":        "sentinel MASTER_NAME",
	"store redis://a { tls_ca ca.pem; }":                    "rediss://",
	"store rediss://a { tls_ca config_test.go; }":           "holds no certificate",
	"store rediss://a { tls_cert config_test.go; }":         "give both or neither",
	"store rediss://a { tls_cert none; tls_key none.key; }": "tls_cert and tls_key: open none",
}

func TestMistakesAreExplainedWithoutSecrets(t *testing.T) {
	for text, want := range mistakes {
		if _, _, err := load(text); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), secret) {
			t.Errorf("%s\ngot %v\nwant %s", text, err, want)
		}
	}
}

func FuzzParse(f *testing.F) {
	for text := range mistakes {
		f.Add(text)
	}
	f.Add("store redis://user:word@a:1/2 { timeout 1s; }")
	f.Fuzz(func(t *testing.T, text string) {
		text = strings.ReplaceAll(text, "tls_", "-") // those options read the files that they name
		if _, s, err := load(text); err == nil && s != nil && (len(s.Addresses) == 0 || s.Timeout <= 0 || strings.ContainsAny(s.Prefix, "{}")) {
			t.Errorf("accepted %+v", s)
		}
	})
}

func expect[V comparable](t *testing.T, what string, got, want V) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
