package limits

import (
	"encoding/json"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/caddyserver/caddy/v2"
)

func TestMistakesAreFoundWhileAdapting(t *testing.T) {
	const zone = "limit_req_zone $binary_remote_addr zone=a:1m rate=1r/s"
	site := func(lines string) string { return ":80 {\n@bots path /bots\n" + lines + "\n}\n" }
	global := func(lines string) string { return "{\nlimits {\n" + lines + "\n}\n}\n" }
	for text, want := range map[string]string{
		site("deny @bots"):                                              `Caddyfile:3: deny: .*write: deny @bots all$`,
		site("allow /health"):                                           `write: allow /health all$`,
		site("deny *"):                                                  `write: deny all$`,
		site("deny all @bots"):                                          `write: deny @bots all$`,
		site("limit_req zone=a rate=1r/s /login"):                       `write: limit_req /login zone=a rate=1r/s$`,
		site("limit_conn c 5 @bots"):                                    `write: limit_conn @bots c 5$`,
		site("deny 192.0.2.0 /24"):                                      `"/24" is not`,
		site("limit_req @bots {\nzone a\nrate=1r/s\nnodelay\n}"):        `Caddyfile:3: .*write one line: limit_req @bots zone=a rate=1r/s nodelay$`,
		site("limit_window {\nzone w\ncount 401 403\n}"):                `limit_window zone=w count=401,403$`,
		site("limit_conn {\nlimit 5\nzone c\nqueue 9\n}"):               `limit_conn c 5 queue=9$`,
		site("deny {\n192.0.2.1\n192.0.2.2\n}"):                         `deny 192.0.2.1 192.0.2.2$`,
		site("handle {\nlimit_req zone=absent\n}"):                      `Caddyfile:4: .*not declared`,
		site("limit_req zone=a rate=1r/s key=$nowhere"):                 `Caddyfile:3: .*unknown variable`,
		site("limit_req zone=a rate=1r/s sync"):                         `Caddyfile:3: .*store redis://`,
		site("limit_rate 1m\nhandle {\nlimit_rate 2m\n}\nlimit_rate 0"): `Caddyfile:7: .*already given.*Caddyfile:3`,
		site("location /a {\n}\nlocation ^~ /a {\n}"):                   `Caddyfile:5: .*duplicate location.*Caddyfile:3`,
		site("location ~ ( {\n}"):                                       `Caddyfile:3: location: `,
		global(zone) + site("limit_conn a 1"):                           `Caddyfile:8: .*is a limit_req_zone`,
		global("limit_req zone=absent") + site("limits"):                `Caddyfile:3: .*not declared`,

		"(s) {\nlimit_req zone=a rate={args[0]}\n}\n:80 {\nimport s 1r/s\n}\n:81 {\nimport s 1r/s\n}\n:82 {\nimport s 2r/s\n}": `imports at Caddyfile:5 and Caddyfile:11$`,
		"(s) {\n" + zone + "\n}\n" + global("import s\nimport s"):                                                              `already declared.*imports at Caddyfile:6 and Caddyfile:7`,
	} {
		if _, err := adapt("Caddyfile", text); err == nil || !regexp.MustCompile(want).MatchString(err.Error()) {
			t.Errorf("%s\n got %v\nwant %s", text, err, want)
		}
	}
}

func TestAdaptingKnowsEveryVariableAndOpensNoFile(t *testing.T) {
	_, err := adapt("Caddyfile", "{\nlimits {\nmap $uri $page {\n~^/(?<tenant>\\w+) 1\n}\ngeo $office {\ndefault 0\n}\n"+
		"geoip2 absent.mmdb {\n$country country iso_code\n}\n}\n}\n"+
		":80 {\nlimit_req zone=a rate=1r/s key=$tenant$page$office$country\ndeny file=absent.txt\n}")
	if err != nil {
		t.Error(err)
	}
}

// warningsOf returns the plugin's warnings about a site and its global block, a line each.
func warningsOf(t *testing.T, global, site string) (warnings []string) {
	t.Helper()
	adapted, err := adapt("f", "{\nlimits {\n"+global+"\n}\n}\n:80 {\n"+site+"\n}")
	if err != nil {
		t.Fatal(err)
	}
	log := filepath.Join(t.TempDir(), "log")
	writer, _ := json.Marshal(map[string]string{"output": "file", "filename": log})
	config := caddy.Config{Logging: &caddy.Logging{Logs: map[string]*caddy.CustomLog{
		"default": {BaseLog: caddy.BaseLog{WriterRaw: writer, Level: "WARN"}, Include: []string{"limits"}},
	}}}
	if err := json.Unmarshal(adapted, &config); err != nil {
		t.Fatal(err)
	}
	if err := caddy.Validate(&config); err != nil {
		t.Fatal(err)
	}
	text, _ := os.ReadFile(log) // absent if nothing was logged
	for line := range strings.Lines(string(text)) {
		warnings = append(warnings, line)
	}
	return warnings
}

func TestLikelyMistakesGetOneWarning(t *testing.T) {
	const office, bot = "allow 192.0.2.0/24\n", "deny 198.51.100.7\n"
	for _, c := range []struct{ global, site, want string }{
		{site: office + "allow 10.0.0.1", want: "f:7: allow: keeps nobody out"},
		{site: bot + office, want: "f:8: allow: keeps nobody out"},
		{site: "deny all\nlocation /a {\n" + office + "}", want: "f:9: allow: keeps nobody out"},
		{site: "location /a {\nlimit_except GET {\n" + office + "}\n}", want: "keeps nobody out"},
		{global: office, site: "limits", want: "f:3: allow: keeps nobody out"},
		{site: "deny all\n" + office + office, want: "f:8: allow: is never reached, because the line at f:7"},
		{site: "allow all\n" + bot, want: "f:8: deny: is never reached"},
		{global: bot, site: "allow 198.51.100.0/24\ndeny all", want: "the line at f:3 does not apply here"},
		{global: bot, site: "deny 192.0.2.1", want: "the line at f:3 does not apply here"},
		{global: bot, site: "allow all", want: "the line at f:3 does not apply here"},
		{site: "location /a {\nlimit_rate 500\n}", want: "f:8: limit_rate: this is 500 bytes a second; for kilobytes write 500k"},

		{site: office + "deny all\nlocation /open {\nallow all\n}"},
		{site: "deny /admin all\n" + office + "deny all"},
		{site: "@office access_list {\n" + office + "}\nrespond @office ok"},
		{site: "limit_rate 1k\nlocation /a {\nlimit_rate 0\nlimit_rate_after 10\n}"},
		{global: bot, site: office + "deny all"},
		{global: bot, site: bot + "allow 198.51.100.0/24\ndeny all"},
		{global: "deny all", site: "allow /open 192.0.2.1"},
		{global: "deny all", site: "allow all"},
	} {
		got := warningsOf(t, c.global, c.site)
		if c.want == "" && len(got) > 0 || c.want != "" && (len(got) != 1 || !strings.Contains(got[0], c.want)) {
			t.Errorf("%s%s\n got %q\nwant %s", c.global, c.site, got, c.want)
		}
	}
}

func TestWordsForWindowsAndStatuses(t *testing.T) {
	for window, wait := range map[string]int{"minute": 60, "hour": 3600} {
		_, get := serveSite(t, "http://a.localhost {\nlimit_window zone=w limit=1 count=4xx window="+window+"\nrespond /a 418\nrespond 500\n}")
		for i, step := range []struct {
			path string
			want int
		}{{"/b", 500}, {"/b", 500}, {"/a", 418}, {"/b", 429}} {
			response := get("a.localhost", step.path)
			seconds, _ := strconv.Atoi(response.Header().Get("Retry-After"))
			if response.Code != step.want || step.want == 429 && (seconds > wait || seconds < wait/2) {
				t.Errorf("%s, step %d: got %d and %v", window, i, response.Code, response.Header())
			}
		}
	}
}

// Caddy's own handlers allocate, so the site is held against the same one with no locations.
func TestMeetingTheLocationOfAFileAllocatesNothing(t *testing.T) {
	root := writeFiles(t, map[string]string{"index.php": "", "docs/index.html": ""})
	const locations = "location ~ \\.php$ {\nlimit_req zone=b" + ample + "}\nlocation /admin/ {\ndeny all\n}\n"
	for path, content := range map[string]string{"/page": "try_files {path} /index.php\nrespond ok", "/docs/": "file_server"} {
		allocations := func(more string) float64 {
			_, get := serveSite(t, "http://a.localhost {\nroot * "+root+"\nlimit_req zone=a"+ample+more+content+"\n}")
			return medianAllocations(func() {
				if status := get("a.localhost", path).Code; status != http.StatusOK {
					t.Fatalf("%s: got %d", path, status)
				}
			})
		}
		if without, with := allocations(""), allocations(locations); with > without {
			t.Errorf("%s: %v allocations with locations, and %v without", path, with, without)
		}
	}
}

func TestAMistypedZonePlaceholderDoesNotLoad(t *testing.T) {
	const global = "{\nlimits {\nlimit_window_zone $host zone=month limit=5 window=1m\n}\n}\n"
	for text, want := range map[string]string{
		"{limits.zone.mnoth.used}": `no zone is called "mnoth"; did you mean "month"?`,
		"{limits.zone.month.left}": "write .limit, .used, .remaining or .reset",
		"{limits.zone.month}":      "write .limit, .used, .remaining or .reset",
		"{limits.zone.month.used}": "",
		"{limits.zone.a.v1.reset}": "",
		`\{limits.zone.NAME.used}`: "",
	} {
		adapted, err := adapt("f", global+":80 {\nrespond "+text+"\n}\n:81 {\nlimit_req zone=a.v1 rate=1r/s\n}")
		var config caddy.Config
		if err != nil || json.Unmarshal(adapted, &config) != nil {
			t.Fatal(err)
		}
		if err := caddy.Validate(&config); (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", text, err, want)
		}
	}
}
