package config

import (
	"encoding/json"
	"io/fs"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddylimits/caddy-limits/internal/nginx"
)

// includable has the files that a test's text can include, by name.
var includable = map[string]string{
	"two.conf":      "allow 192.0.2.1;\ndeny all;\n",
	"mistake.conf":  "allow 192.0.2.1;\ndeny 192.0.2.300;\n",
	"matcher.conf":  "deny /admin all;\n",
	"entries.conf":  "192.0.2.0/24 1;\n",
	"long.conf":     strings.Repeat("deny 192.0.2.1;\n", minLongRun),
	"longer.conf":   strings.Repeat("deny 192.0.2.1;\n", minLongRun+1),
	"long-bad.conf": strings.Repeat("deny 192.0.2.1;\n", minLongRun) + "deny nobody;\n",
}

// readText reads text as a block of the given context, in a file named f.
func readText(context Context, text string) (global Global, warnings []string, err error) {
	statements, err := nginx.Parse("f", text, "", Dialect)
	if err != nil {
		return global, nil, err
	}
	reader := NewReader(&nginx.Files{
		Dialect: Dialect,
		Warn:    func(at nginx.Position, message string) { warnings = append(warnings, at.String()+": "+message) },
		Glob:    func(string) ([]string, error) { return nil, nil },
		Read: func(path string) (string, error) {
			if text, ok := includable[filepath.Base(path)]; ok {
				return text, nil
			}
			return "", fs.ErrNotExist
		},
	})
	reader.Matcher = func(token string) (caddy.ModuleMap, error) {
		quoted, err := json.Marshal(token)
		return caddy.ModuleMap{"token": quoted}, err
	}
	if context == InGlobal {
		err = reader.Global(&global, statements)
	} else {
		global.Rules, err = reader.Rules(context, statements)
	}
	return global, warnings, err
}

var positionField = regexp.MustCompile(`,"at":"[^"]*"`)

// expectJSON compares a value's JSON, less its positions, with want, in any order of fields.
func expectJSON(t *testing.T, text string, value any, want string) {
	t.Helper()
	encoded, err := json.Marshal(value)
	if err != nil {
		t.Fatal(err)
	}
	encoded = positionField.ReplaceAll(encoded, nil)
	var got, wanted any
	if json.Unmarshal(encoded, &got) != nil || json.Unmarshal([]byte(want), &wanted) != nil || !reflect.DeepEqual(got, wanted) {
		t.Errorf("%s\n got %s\nwant %s", text, encoded, want)
	}
}

func TestRulesAreRead(t *testing.T) {
	for text, want := range map[string]string{
		"limit_req zone=a":                          `{"limit_req":{"zone":"a"}}`,
		"limit_req zone=a burst=5 nodelay":          `{"limit_req":{"zone":"a","burst":5,"nodelay":true}}`,
		"limit_req delay=2 burst=5 zone=a":          `{"limit_req":{"zone":"a","burst":5,"delay":2}}`,
		"limit_req zone=a capacity=10":              `{"limit_req":{"zone":"a","burst":9,"nodelay":true}}`,
		"limit_req zone=a cost=$price ban=2":        `{"limit_req":{"zone":"a","cost":"$price","ban":2000000000}}`,
		"limit_req zone=a:1m rate=5r/m key=$host":   `{"limit_req":{"zone":"a","declare":{"key":"$host","size":1048576,"rate":"5r/m"}}}`,
		"limit_req /api/* zone=a":                   `{"limit_req":{"zone":"a"},"match":{"token":"/api/*"}}`,
		"limit_window zone=a count=401,403 cost=2":  `{"limit_window":{"zone":"a","count":[401,403],"cost":2}}`,
		"limit_window zone=a limit=9 window=1m":     `{"limit_window":{"zone":"a","declare":{"limit":9,"window":"1m"}}}`,
		"limit_conn a 10":                           `{"limit_conn":{"zone":"a","limit":10}}`,
		"limit_conn a $cap queue=3 timeout=1s":      `{"limit_conn":{"zone":"a","limit":"$cap","queue":3,"timeout":1000000000}}`,
		"limit_conn a 10 adaptive=2 key=$host":      `{"limit_conn":{"zone":"a","limit":10,"adaptive":2,"declare":{"key":"$host"}}}`,
		"allow 2001:db8::/32":                       `{"allow":"2001:db8::/32"}`,
		"allow unix:":                               `{"allow":"unix:"}`,
		"deny @bots all":                            `{"deny":"all","match":{"token":"@bots"}}`,
		"include two.conf":                          `{"allow":"192.0.2.1"},{"deny":"all"}`,
		"location /a { deny all; }":                 `{"location":{"pattern":"/a","rules":[{"deny":"all"}]}}`,
		"location = /a { }":                         `{"location":{"modifier":"=","pattern":"/a"}}`,
		"location ~*php$ { }":                       `{"location":{"modifier":"~*","pattern":"php$"}}`,
		"location / { limit_except get { } }":       `{"location":{"pattern":"/","rules":[{"limit_except":{"methods":["GET"]}}]}}`,
		"limit_req_status 429":                      `{"settings":{"limit_req_status":429}}`,
		"limit_conn_dry_run ON":                     `{"settings":{"limit_conn_dry_run":"on"}}`,
		"limit_window_log_level warn":               `{"settings":{"limit_window_log_level":"warn"}}`,
		"limit_headers draft-12":                    `{"settings":{"limit_headers":"draft-12"}}`,
		"limit_rate $Speed":                         `{"settings":{"limit_rate":"$Speed"}}`,
		"limit_rate_after 1M":                       `{"settings":{"limit_rate_after":"1m"}}`,
		"allow ::1; deny all":                       `{"allow":"::1"},{"deny":"all"}`,
		"deny\nall\nallow ::1":                      `{"deny":"all"},{"allow":"::1"}`,
		"limit_req zone=a\nburst=1\nnodelay\n# end": `{"limit_req":{"zone":"a","burst":1,"nodelay":true}}`,
	} {
		global, warnings, err := readText(Site, text)
		if err != nil || warnings != nil {
			t.Errorf("%s: %v, with warnings %q", text, err, warnings)
			continue
		}
		expectJSON(t, text, global.Rules, "["+want+"]")

		// The JSON that a Caddyfile becomes must load again, and pass the checks on JSON.
		var loaded []Rule
		if err := json.Unmarshal([]byte("["+want+"]"), &loaded); err != nil {
			t.Errorf("%s: %v", want, err)
		}
		for _, rule := range loaded {
			if err := rule.Check(Site); err != nil {
				t.Errorf("%s: %v", want, err)
			}
		}
	}
}

func TestGlobalBlockIsRead(t *testing.T) {
	for text, want := range map[string]string{
		"limit_req_zone $host zone=a:10m rate=2r/s":               `"zones":[{"type":"req","name":"a","key":"$host","size":10485760,"rate":"2r/s"}]`,
		"limit_req_zone zone=a sync=1s $host":                     `"zones":[{"type":"req","name":"a","key":"$host","rate":"1r/s","sync":true,"sync_every":1000000000}]`,
		"limit_conn_zone $remote_addr zone=a ipv6_prefix=56 sync": `"zones":[{"type":"conn","name":"a","key":"$remote_addr","ipv6_prefix":56,"sync":true}]`,
		"limit_window_zone k zone=a limit=$n window=day tz=UTC":   `"zones":[{"type":"window","name":"a","key":"k","limit":"$n","window":"day","tz":"UTC"}]`,
		"geo $g {\ndefault 0\ninclude entries.conf\n}":            `"geos":[{"name":"g","default":"0","entries":[["192.0.2.0/24","1"]]}]`,
		"geo $arg_ip $g { ranges; 10.0.0.1-10.0.0.9 x; }":         `"geos":[{"name":"g","address":"$arg_ip","ranges":true,"entries":[["10.0.0.1-10.0.0.9","x"]]}]`,
		"geo $g { proxy 10.0.0.0/8; proxy_recursive; }":           `"geos":[{"name":"g","proxies":["10.0.0.0/8"],"proxy_recursive":true}]`,
		"map $host $m {\nhostnames\nvolatile\n.a.test ''\n}":      `"maps":[{"name":"m","source":"$host","hostnames":true,"entries":[[".a.test",""]]}]`,
		"map $uri $m { default d; ~^/a 1; }":                      `"maps":[{"name":"m","source":"$uri","default":"d","entries":[["~^/a","1"]]}]`,
		"limit_near 90%; deny all":                                `"near_percent":90,"rules":[{"deny":"all"}]`,
	} {
		global, warnings, err := readText(InGlobal, text)
		if err != nil || warnings != nil {
			t.Errorf("%s: %v, with warnings %q", text, err, warnings)
			continue
		}
		expectJSON(t, text, global, "{"+want+"}")
	}
}

func TestDoubtfulLinesAreReadWithAWarning(t *testing.T) {
	for _, c := range []struct{ text, want, warning string }{
		{"deny 192.0.2.9/24", `{"deny":"192.0.2.0/24"}`, "f:1: deny: "},
		{"limit_req zone=a delay=2 nodelay", `{"limit_req":{"zone":"a","nodelay":true}}`, "only the later one holds"},
		{"limit_req zone=a nodelay delay=2", `{"limit_req":{"zone":"a","delay":2}}`, "only the later one holds"},
		{"location api { }", `{"location":{"pattern":"api"}}`, "does not start with a slash"},
	} {
		global, warnings, err := readText(Site, c.text)
		if err != nil || len(warnings) != 1 || !strings.Contains(warnings[0], c.warning) {
			t.Errorf("%s: %v, with warnings %q", c.text, err, warnings)
		}
		expectJSON(t, c.text, global.Rules, "["+c.want+"]")
	}
}

func TestDirectivesStandOnlyInTheirContexts(t *testing.T) {
	for text, allowed := range map[string]Context{
		"limit_req_zone k zone=a rate=1r/s":            InGlobal,
		"limit_window_zone k zone=a limit=1 window=1s": InGlobal,
		"limit_conn_zone k zone=a":                     InGlobal,
		"geo $g { }":                                   InGlobal,
		"map $uri $m { }":                              InGlobal,
		"store redis://localhost":                      InGlobal,
		"limit_near 50":                                InGlobal,
		"limit_req zone=a":                             InGlobal | Site | InLocation | Outbound,
		"limit_window zone=a":                          InGlobal | Site | InLocation | Outbound,
		"limit_conn a 1":                               InGlobal | Site | InLocation | Outbound,
		"limit_req_status 429":                         InGlobal | Site | InLocation | Outbound,
		"limit_rate_after 1k":                          InGlobal | Site | InLocation,
		"satisfy all":                                  InGlobal | Site | InLocation,
		"allow all":                                    InGlobal | Site | InLocation | AccessOnly,
		"include two.conf":                             InGlobal | Site | InLocation | AccessOnly,
		"deny /admin all":                              Site,
		"location / { }":                               Site | InLocation,
		"limit_except GET { }":                         InLocation,
	} {
		for _, context := range []Context{InGlobal, Site, InLocation, AccessOnly, Outbound} {
			if _, _, err := readText(context, text); (err == nil) != (allowed&context != 0) {
				t.Errorf("%s, in context %05b: the error is %v", text, context, err)
			}
		}
	}
}

func TestLongListIsKeptOutOfTheJSON(t *testing.T) {
	global, _, err := readText(Site, "include long.conf\ninclude longer.conf\ninclude long.conf")
	if err != nil || len(global.Rules) != 3 || slices.ContainsFunc(global.Rules, func(r Rule) bool { return r.Include == nil }) {
		t.Fatalf("%d rules, %v", len(global.Rules), err)
	}
	first, other, again := *global.Rules[0].Include, *global.Rules[1].Include, *global.Rules[2].Include
	if first != again || first.SHA256 == other.SHA256 {
		t.Errorf("the digest does not follow the text: %v, %v, %v", first, other, again)
	}
}
