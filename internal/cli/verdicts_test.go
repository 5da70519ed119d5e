package cli

import (
	"fmt"
	"strings"
	"testing"

	"github.com/caddylimits/caddy-limits/internal/replay"
)

// In a migrated site, nginx_files answers for a file that is missing or is a folder.
const migratedFiles = `:80 {
	nginx
	root * .
	route {
		limit_req /limited zone=a rate=1r/d
		limit_window /plan zone=b limit={query.plan} window=1m
		limit_req /trap zone=c rate=1r/d block=1h
		nginx_files
		file_server
	}
}`

func TestReplayRejectsOnlyWhatALimitRefuses(t *testing.T) {
	log := combinedLines(3, "192.0.2.1", 0, "/missing", 200) + combinedLines(1, "192.0.2.1", 0, "/", 200) +
		combinedLines(2, "192.0.2.2", 1, "/limited", 200) +
		combinedLines(2, "192.0.2.3", 2, "/trap", 200) + combinedLines(4, "192.0.2.3", 3, "/missing", 200) +
		combinedLines(1, "192.0.2.4", 4, "/plan?plan=gold", 200)
	const overTheRate, blocked, unusable = 2, 4, 1
	report := replayJSON(t, map[string]string{"Caddyfile": migratedFiles, "log": log}, "log")
	if want := (replay.Counts{Requests: 13, Rejected: overTheRate + blocked + unusable}); report.Counts != want {
		t.Errorf("got %+v, want %+v", report.Counts, want)
	}
}

func TestReplayMatchesAHostWithAPlaceholderAnew(t *testing.T) {
	files := map[string]string{
		"Caddyfile": ":80 {\n@own host {query.site}\nhandle @own {\ndeny all\n}\n}",
		"log":       combinedLines(1, "192.0.2.1", 0, "/?site=a.localhost", 200) + combinedLines(2, "192.0.2.1", 1, "/?site=b.localhost", 200),
	}
	if report := replayJSON(t, files, "--host", "a.localhost", "log"); report.Denied != 1 {
		t.Errorf("%d denied, want 1", report.Denied)
	}
}

func TestExplainAgreesWithTheServer(t *testing.T) {
	const (
		office  = trustedProxies + ":80 {\nallow 198.51.100.7\ndeny all\nrespond 204\n}"
		byKey   = ":80 {\nlimit_req zone=a rate=1r/s key=$http_x_key\n}"
		denyAll = `"routes":[{"handle":[{"handler":"limits","rules":[{"deny":"all"}]}]}]`
		ports   = `{"apps":{"http":{"servers":{"a":{"listen":[":8000"],"routes":[{}]},"b":{"listen":[":8001",":8002-8003"],` + denyAll + `}}}}}`
	)
	for name, c := range map[string]struct{ config, args, want string }{
		"a missing file":           {migratedFiles, "/missing", "Result: not limited; the config answers 404"},
		"a limit that is unusable": {migratedFiles, "/plan?plan=gold", "Result: refused with 429"},
		"a malformed method":       {migratedFiles, "-X get /", "Result: refused with 400"},
		"a forwarded address":      {office, "--client 10.0.0.1 -H X-Forwarded-For:198.51.100.7 /", "the config answers 204"},
		"one before a bad entry":   {office, "--client 10.0.0.1 -H X-Forwarded-For:198.51.100.7,unknown /", "Result: refused with 403"},
		"a URL in the query":       {office, "a.localhost:80/next?to=http://b.localhost/", "GET a.localhost:80/next?to=http://b.localhost/ "},
		"an underscore":            {byKey, "-H X_Key:a /", "key $http_x_key is missing"},
		"an expected underscore":   {"{\nservers {\nexpected_underscore_headers x_*\n}\n}\n" + byKey, "-H X_Key:a /", "key $http_x_key is sha256:"},
		"a later port":             {ports, "http://a.localhost:8003/", "Result: refused with 403"},
	} {
		t.Run(name, func(t *testing.T) {
			file := "Caddyfile"
			if strings.HasPrefix(c.config, `{"`) {
				file = "caddy.json"
			}
			out, err := runCommand(t, explainCommand(), map[string]string{file: c.config}, strings.Fields("-c "+file+" "+c.args)...)
			if !strings.Contains(fmt.Sprint(out, err), c.want) {
				t.Errorf("no %q in:\n%s%v", c.want, out, err)
			}
		})
	}
}
