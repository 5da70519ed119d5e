package limits

import (
	"bytes"
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig"
	_ "github.com/caddyserver/caddy/v2/modules/standard"

	"github.com/caddylimits/caddy-limits/internal/app"
)

var update = flag.Bool("update", false, "rewrite the golden files")

func adapt(path, text string) ([]byte, error) {
	config, _, err := caddyconfig.GetAdapter("caddyfile").Adapt([]byte(text), map[string]any{"filename": path})
	return config, err
}

// quiet parses a JSON config, and keeps it from logging.
func quiet(text []byte) (*caddy.Config, error) {
	var config caddy.Config
	if err := json.Unmarshal(text, &config); err != nil {
		return nil, err
	}
	return &config, json.Unmarshal([]byte(`{"logging":{"logs":{"default":{"writer":{"output":"discard"}}}}}`), &config)
}

func provision(t testing.TB, text []byte) caddy.Context {
	t.Helper()
	t.Setenv("XDG_DATA_HOME", t.TempDir())
	app.ThisProcess = app.NewProcess()
	config, err := quiet(text)
	if err != nil {
		t.Fatal(err)
	}
	ctx, err := caddy.ProvisionContext(config)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if loaded, err := ctx.AppIfConfigured("limits"); err == nil {
			_ = loaded.(*App).Cleanup() // nothing is saved
		}
	})
	return ctx
}

func validate(text []byte) error {
	config, err := quiet(text)
	if err != nil {
		return err
	}
	return caddy.Validate(config)
}

// writeFiles makes a folder of files, and returns it.
func writeFiles(t testing.TB, files map[string]string) string {
	t.Helper()
	dir := t.TempDir()
	for name, text := range files {
		path := filepath.Join(dir, name)
		if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	return dir
}

// Each golden file is a Caddyfile, a line of dashes, and its JSON.
func TestAdaptGolden(t *testing.T) {
	const divider = "----------\n"
	paths, _ := filepath.Glob("testdata/adapt/*.txt")
	if len(paths) == 0 {
		t.Fatal("no golden files")
	}
	for _, path := range paths {
		golden, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		text, want, _ := strings.Cut(string(golden), divider)
		config, err := adapt("Caddyfile", text)
		if err == nil {
			err = validate(config)
		}
		var got bytes.Buffer
		if err == nil {
			err = json.Indent(&got, append(config, '\n'), "", " ")
		}
		if err == nil && *update {
			want, err = got.String(), os.WriteFile(path, []byte(text+divider+got.String()), 0o600)
		}
		if err != nil || got.String() != want {
			t.Errorf("%s: %v\n%s", path, err, &got)
		}
	}
}

func TestMistakesNameTheirLine(t *testing.T) {
	files := map[string]string{
		"bad.conf": "deny 192.0.2.1;\ndeny 192.0.2.300;", "loop.conf": "include loop.conf;", "matcher.conf": "deny /admin all;",
		"long.conf": strings.Repeat("deny 192.0.2.1;\n", 300) + "deny 192.0.2.300;", "empty.txt": "",
		"bare.txt": "192.0.2.1\n192.0.2.2\n", "denials.txt": "deny 192.0.2.1;",
	}
	dir := writeFiles(t, files)
	const zone = "limit_req_zone $binary_remote_addr zone=a:1m rate=1r/s"
	for _, c := range []struct{ global, site, want string }{
		{site: "limit_req zone=a brust=5", want: `site:1: limit_req: unknown parameter "brust=5"; did you mean "burst"\?`},
		{site: "limit_req zone=a burst = 5", want: `site:1: limit_req: burst needs a value`},
		{site: "limit_req zone=a burst=1 burst=2", want: `burst is given twice`},
		{site: "limit_req zone=a burst=-1", want: `burst: "-1" is not a whole number`},
		{site: "limit_req zone=a burst=99999999999999999999", want: `burst must be from 0 to`},
		{site: "limit_req burst=1", want: `needs a zone`},
		{site: "limit_req zone=a rate=0.5r/s", want: `"0.5r/s" is not a rate.*30r/m`},
		{site: "limit_req zone=a key=$host", want: `needs a rate`},
		{site: "limit_req zone=a rate=1r/s capacity=5 burst=2", want: `one or the other`},
		{site: "limit_req zone=a rate=1r/s size=9999g", want: `size of zone "a" must be from 32k`},
		{site: "limit_req zone=a rate=1r/s sync", want: `site:1: .*store redis://`},
		{site: "limit_req zone=a rate=1r/s key=$upstream_addr", want: `site:1: .*transport limited`},
		{site: "limit_req zone=a rate=1r/s key={clientip}", want: `site:1: .*did you mean \{client_ip\}`},
		{site: "limit_req zone=a rate=1r/s key={headers.X-Key}", want: `did you mean \{header.X-Key\}`},
		{site: "limit_req zone=a rate=1r/s key={remote_user}", want: `is written \$remote_user`},
		{site: "limit_req zone=a rate=1r/s\nlimit_req zone=a rate=2r/s", want: `site:2: .*differently at .*site:1`},
		{site: "limit_req zone=a rate=1r/s\nlimit_req zone=a", want: `site:2: .*declared in place at .*site:1`},
		{site: "limit_req zone=a rate=1r/s key=client_ip", want: `same for every request; write \{client_ip\}`},
		{site: "limit_req zone=a rate=1r/s key=binary_remote_addr", want: `write \$binary_remote_addr`},
		{site: `limit_req zone=a rate=1r/s key="{header.A}"`, want: `quotes inside a word`},
		{site: "limit_req zone=a rate=1r/s key={http.auth.usr.id}", want: `did you mean \{http.auth.user.id\}`},
		{site: "limit_req zone=a rate=1r/s key={http.request.uri.path.base}", want: `unknown placeholder`},
		{site: "limit_req zone=a rate=1r/s key={http.response.header.A}", want: `always empty`},
		{site: "limit_req zone=a rate=1r/s key={upstream_hostport}", want: `transport limited`},
		{site: "route {\nhandle {\nrespond open\n}\ndeny all\n}", want: `site:5: deny: no request gets this far`},
		{site: "include bare.txt", want: `bare.txt:1: .*deny file=PATH`},
		{global: "geo $a {\ninclude bare.txt\n}", want: `bare.txt:1: geo: "192.0.2.1" has no value`},
		{global: "limit_req_zone key=$host zone=a:1m rate=1r/s", want: `with no key= before it`},
		{site: "limit_req @absent zone=a", want: `site:1: .*@absent`},
		{site: "limit_window zone=w limit=5", want: `needs both limit= and window=`},
		{site: "limit_window zone=w limit=5 window=day tz=Mars/Base", want: `"Mars/Base" is not a time zone`},
		{site: "limit_window zone=w limit=5 window=1m tz=UTC", want: `tz= is for window=day`},
		{site: "limit_window zone=w limit=5 window=1m mode=fixed precision=1s", want: `precision= is for mode=log`},
		{site: "limit_window zone=w limit=5 window=1m count=40x", want: `not a list of statuses`},
		{site: "limit_conn zone=addr 10", want: `such as: limit_conn addr 10`},
		{site: "limit_conn c 1 key=all timeout=5s", want: `add queue=N`},
		{site: "limit_req_status 200", want: `from 400 to 599`},
		{site: "limit_req_status 429\nlimit_req_status 503", want: `site:2: .*already given.*site:1`},
		{site: zone, want: `site:1: limit_req_zone: belongs in the limits block`},
		{site: "satisfy any", want: `(?s)site:1: satisfy.*basic_auth @outside`},
		{site: "deny file=a file=b", want: `write a line for each`},
		{site: "deny all; respond hello", want: `site:1: respond: not a limit`},
		{site: "include bad.conf", want: `bad.conf:2: deny: "192.0.2.300" is not an address`},
		{site: "include long.conf", want: `long.conf:301: deny: "192.0.2.300"`},
		{site: "include loop.conf", want: `loop.conf:1: include: a cycle`},
		{site: "include matcher.conf", want: `matcher.conf:1: deny: takes a Caddy matcher only`},
		{site: "deny file=empty.txt", want: `site:1: deny: .*empty`},
		{site: "allow file=denials.txt", want: `site:1: allow: .*deny`},
		{site: "location /a\ndeny all", want: `site:1: location: needs a block`},
		{site: "location /admin/* {\ndeny all\n}", want: `write "/admin/"`},
		{site: "location ~ ( {\n}", want: `site:1: location: `},
		{site: "location /a {\n}\nlocation /a {\n}", want: `site:3: location: `},
		{site: "location /a {\ndeny all\ndney all\n}", want: `site:3: dney: .*did you mean "deny"`},
		{site: "location /a {\nlimit_except GTE {\n}\n}", want: `site:2: .*did you mean "GET"`},
		{site: "@a limit_var $nowhere 1\nrespond @a 403", want: `site:1: limit_var: unknown variable \$nowhere`},
		{global: zone, site: "limit_conn a 1", want: `site:1: .*is a limit_req_zone, declared at .*global:1`},
		{global: "limit_req_zone zone=a:1m rate=1r/s", want: `global:1: .*needs a key`},
		{global: "limit_req_zone zone=a:1m rtae=1r/s", want: `did you mean "rate"`},
		{global: "map $a $b {\n}\nmap $b $a {\n}", want: `global:\d: .*depends on itself`},
		{global: "map $host $a {\nx 1\nx 2\n}", want: `global:3: map: `},
		{global: "map $host $uri {\n}", want: `one of nginx's own`},
		{global: "geo $a {\ndefault 0\n192.0.2.300 1\n}", want: `global:3: geo: .*192.0.2.300`},
		{global: "location /a {\n}", want: `belongs in a site`},
		{global: "deny 192.0.2.1", site: "respond hello", want: `the word "limits" to a.localhost`},
		{global: "deny 192.0.2.1", site: "handle /a {\nallow all\n}", want: `the word "limits" to a.localhost`},
	} {
		for name, text := range map[string]string{"global": c.global + "\n#", "site": c.site + "\n#"} {
			if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600); err != nil {
				t.Fatal(err)
			}
		}
		config, err := adapt(filepath.Join(dir, "Caddyfile"), "{\nlimits {\nimport global\n}\n}\nhttp://a.localhost {\nimport site\n}")
		if err == nil {
			err = validate(config)
		}
		if err == nil || !regexp.MustCompile(c.want).MatchString(err.Error()) {
			t.Errorf("%s%s\n got %v\nwant %s", c.global, c.site, err, c.want)
		}
	}
}

func TestForgeableAddressInALinesMatcher(t *testing.T) {
	config, err := adapt("Caddyfile", "{\nservers {\ntrusted_proxies static 10.0.0.0/8\n}\n}\n"+
		":80 {\n@outside not client_ip 192.0.2.0/24\nlimit_req @outside zone=a rate=1r/s key=$host\n}")
	if err == nil {
		err = validate(config)
	}
	if err == nil || !strings.Contains(err.Error(), "trusted_proxies_strict") {
		t.Error(err)
	}
}

func TestUseOfTheClientAddressIsReadFromTheMatcher(t *testing.T) {
	for matcher, uses := range map[string]bool{
		"client_ip 192.0.2.0/24":                       true,
		"not not client_ip 192.0.2.0/24":               true,
		"`client_ip('192.0.2.0/24')`":                  true,
		"`{client_ip} == '192.0.2.1'`":                 true,
		"vars client_ip 192.0.2.1":                     true,
		"vars_regexp {client_ip} ^192":                 true,
		"header X-Own {client_ip}":                     true,
		"path /docs/client_ip":                         false,
		"not header X-Topic client_ip":                 false,
		"vars topic client_ip":                         false,
		"`{path}.startsWith('/docs/client_ip/usage')`": false,
	} {
		config, err := adapt("Caddyfile", "{\nservers {\ntrusted_proxies static 10.0.0.0/8\n}\n}\n"+
			":80 {\n@m "+matcher+"\nlimit_req @m zone=a rate=1r/s key=$host\n}")
		if err == nil {
			err = validate(config)
		}
		if (err != nil) != uses || (uses && !strings.Contains(err.Error(), "trusted_proxies_strict")) {
			t.Errorf("%s: %v", matcher, err)
		}
	}
}

func TestNoAnsweringHandlerStandsBeforeGlobalRules(t *testing.T) {
	for handler, loads := range map[string]bool{
		`"metrics"`: false, `"static_response"`: false, `"reroute"`: false,
		`"limits_dashboard","allow":["all"]`: false, `"vars"`: true, `"headers"`: true,
	} {
		err := validate(fmt.Appendf(nil, `{"apps":{"limits":{"rules":[{"deny":"all"}]},"http":{"servers":{"s":{"routes":[
			{"match":[{"path":["/a"]}],"handle":[{"handler":%s}]},{"handle":[{"handler":"limits"}]}]}}}}}`, handler))
		if (err == nil) != loads || (!loads && !strings.Contains(err.Error(), "before anything that answers requests")) {
			t.Errorf("%s: %v", handler, err)
		}
	}
}

func TestJSONMeetsTheSameChecks(t *testing.T) {
	for rule, want := range map[string]string{
		`{}`:                           "a rule is one limit",
		`{"allow":"all","deny":"all"}`: "a rule is one limit",
		`{"deny":"192.0.2.300"}`:       "is not an address",
		`{"limit_req":{"zone":"a","burst":-1,"declare":{"rate":"1r/s"}}}`:  "burst must be from 0",
		`{"limit_req":{"zone":"a","declare":{"rate":"1r/s","limit":5}}}`:   "parameters of another type",
		`{"settings":{"limit_req_staus":429}}`:                             `did you mean "limit_req_status"`,
		`{"settings":{"limit_req_status":429},"match":{"method":["GET"]}}`: "takes no matcher",
		`{"limit_except":{"methods":["GET"]}}`:                             "belongs in a location",
	} {
		err := validate(fmt.Appendf(nil, `{"apps":{"http":{"servers":{"s":{"routes":[{"handle":[{"handler":"limits","rules":[%s]}]}]}}}}}`, rule))
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %s", rule, err, want)
		}
	}
}

func TestLongListStaysOutOfTheJSONButChangesIt(t *testing.T) {
	var configs []string
	dir := t.TempDir()
	for _, last := range []string{"deny 192.0.2.2;", "deny 192.0.2.3;"} {
		if err := os.WriteFile(filepath.Join(dir, "list.conf"), []byte(strings.Repeat("deny 192.0.2.1;\n", 5000)+last), 0o600); err != nil {
			t.Fatal(err)
		}
		config, err := adapt(filepath.Join(dir, "Caddyfile"), ":80 {\ninclude list.conf\n}")
		if err != nil || len(config) > 1000 {
			t.Fatalf("%d bytes, %v", len(config), err)
		}
		configs = append(configs, string(config))
	}
	if configs[0] == configs[1] {
		t.Error("a changed list leaves the config the same, so caddy reload would skip it")
	}
}

// Whatever a site's lines are, loading them ends in a config or an error.
func FuzzSiteLines(f *testing.F) {
	f.Add("limit_req zone=a rate=1r/s key=${host}{path}$arg_a burst=2; deny all;# end")
	f.Add("location ~* '\\.(?!x)' {\nlimit_except GET { deny ::1/64; }\nlimit_rate $arg_r\n}")
	f.Add("limit_window /a* zone=w:1m limit=$http_n window=week tz=Asia/Tokyo count=401 ban=1h")
	f.Fuzz(func(t *testing.T, lines string) {
		if strings.Contains(lines, "import") || strings.Contains(lines, "include") || strings.Contains(lines, "file") {
			return // these would read the machine's files
		}
		config, err := adapt("Caddyfile", ":80 {\nlimits {\n"+lines+"\n}\n}")
		if err == nil && !json.Valid(config) {
			t.Fatalf("not JSON: %s", config)
		}
	})
}
