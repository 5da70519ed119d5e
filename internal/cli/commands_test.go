package cli

import (
	"bytes"
	"compress/gzip"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/spf13/cobra"

	"github.com/caddylimits/caddy-limits/internal/app"
	"github.com/caddylimits/caddy-limits/internal/replay"
)

// writeFiles makes a folder of files, and returns it.
func writeFiles(t testing.TB, files map[string]string) string {
	t.Helper()
	dir := t.TempDir()
	for name, text := range files {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	return dir
}

// runCommand runs a subcommand in a folder of files, and returns what it printed.
func runCommand(t *testing.T, cmd *cobra.Command, files map[string]string, args ...string) (string, error) {
	t.Helper()
	dir := writeFiles(t, files)
	t.Chdir(dir)
	t.Setenv("XDG_DATA_HOME", filepath.Join(dir, "data"))
	app.ThisProcess = app.NewProcess()
	var out strings.Builder
	cmd.SetOut(&out)
	cmd.SetErr(new(strings.Builder))
	cmd.SetArgs(args)
	err := cmd.Execute()
	if written, _ := filepath.Glob(filepath.Join(dir, "data", "*", "*")); len(written) > 0 {
		t.Errorf("it wrote %v", written)
	}
	return out.String(), err
}

const explained = `{
	servers {
		trusted_proxies static 10.0.0.0/8
		trusted_proxies_strict
	}
	limits {
		store redis://127.0.0.1:1 {
			password {env.NOT_SET}
		}
		limit_req_zone $binary_remote_addr zone=site:1m rate=5r/s sync
		limit_window_zone $http_x_key zone=quota:1m limit=9 window=month
	}
}
a.localhost {
	limit_req zone=site burst=3
	location /admin/ {
		include admin.conf
	}
	location /api/ {
		limit_window zone=quota
	}
	basic_auth /user/* {
		ann $2a$04$zM668Q9kCQcqsmkjuT5nu.9S0J8pMVKTWkUdF.Uqq037D/cZtBJ0m
	}
	handle_path /user/* {
		limit_conn /files* users 2 key={http.auth.user.id}
	}
	reverse_proxy 127.0.0.1:1
}
http://b.localhost {
	respond 204
}
d.localhost:8443 {
	@secure protocol https
	deny @secure all
}`

func TestExplain(t *testing.T) {
	files := map[string]string{"Caddyfile": explained, "admin.conf": "allow 198.51.100.7;\ndeny all;"}
	for args, wanted := range map[string][]string{
		"https://a.localhost/":    {"in no location block", "limit_req zone=site rate=5r/s burst=3 (Caddyfile:15)", "is 192.0.2.1", "passed on to reverse_proxy"},
		"a.localhost/x/../admin/": {"location /admin/ (Caddyfile:16)", "denied by the deny at ", "admin.conf:2", "refused with 403"},
		"--client 10.0.0.1 -H X-Forwarded-For:198.51.100.7 a.localhost/admin/": {"from 198.51.100.7", "allowed by the allow at", "admin.conf:1"},
		"a.localhost/api/":                      {"key $http_x_key is missing, so the client address counts: 192.0.2.1"},
		"-H X-Key:abc a.localhost/api/":         {"window=month (Caddyfile:20)", "sha256:ba7816bf", "PASSED; over the limit it answers 429"},
		"https://ann:x@a.localhost/user/files/": {"for the path /files/", "{http.auth.user.id} is ann", "taken to pass authentication"},
		"d.localhost:8443/":                     {"refused with 403"},
		"http://a.localhost/":                   {"Caddy redirects plain requests"},
		"a.localhost/user/other":                {"its matcher does not match"},
		"-X POST http://b.localhost/":           {"POST b.localhost/", "meets no limits", "answers 204"},
		"http://c.localhost/":                   {`no site takes the host "c.localhost"; the sites are a.localhost, b.localhost`},
	} {
		t.Run(args, func(t *testing.T) {
			out, err := runCommand(t, explainCommand(), files, strings.Fields(args)...)
			for _, want := range wanted {
				if !strings.Contains(fmt.Sprint(out, err), want) {
					t.Errorf("no %q in:\n%s%v", want, out, err)
				}
			}
		})
	}
}

func combinedLines(n int, client string, second int, path string, status int) string {
	return strings.Repeat(fmt.Sprintf(`%s - - [02/Jan/2027:10:00:%02d +0100] "GET %s HTTP/1.1" %d 5 "-" "curl"`+"\n", client, second, path, status), n)
}

func replayJSON(t *testing.T, files map[string]string, args ...string) (report replay.Report) {
	t.Helper()
	out, err := runCommand(t, replayCommand(), files, append(args, "--json")...)
	if err == nil {
		err = json.Unmarshal([]byte(out), &report)
	}
	if err != nil {
		t.Fatal(err)
	}
	return report
}

func TestReplayCombinedLogs(t *testing.T) {
	var older bytes.Buffer
	packer := gzip.NewWriter(&older)
	// The later line comes first, and would be refused if it were judged first.
	_, _ = packer.Write([]byte(combinedLines(1, "192.0.2.1", 9, "/", 200) + combinedLines(10, "192.0.2.1", 0, "/", 200)))
	_ = packer.Close()
	newer := "garbage \x1b[2J\n" + combinedLines(2, "192.0.2.2", 20, "/private", 200) +
		combinedLines(2, "192.0.2.3", 21, "/login", 200) + combinedLines(2, "192.0.2.3", 30, "/login", 401) +
		`192.0.2.4 - - [02/Jan/2027:10:00:31 +0100] "\x16\x03" 400 0 "-" "-"` + "\n"
	for i := range 200 {
		newer += combinedLines(1, fmt.Sprint("198.51.100.", i), 40, "/", 200)
	}
	report := replayJSON(t, map[string]string{"old.gz": older.String(), "new": newer, "Caddyfile": `:80 {
		limit_req zone=a rate=1r/s burst=3 delay=1
		limit_window /login zone=fails limit=1 window=1m count=401
		limit_window zone=keys limit=1 window=1m key=$http_x_key
		deny /private all
		respond hello
	}`}, "new", "old.gz")

	if want := (replay.Counts{Requests: 217, Delayed: 2, Rejected: 7}); report.Counts != want || report.Denied != 2 {
		t.Errorf("got %+v and %d denied, want %+v and 2", report.Counts, report.Denied, want)
	}
	a := report.Zones[0]
	if want := (replay.Bursts{For99: 1, For999: 9, Clients: 203}); *a.Bursts != want || a.LongestDelay != 2 ||
		a.MostLimited[0] != (replay.Limited{Key: "192.0.2.1", Delayed: 2, Rejected: 6}) {
		t.Errorf("zone a: %+v, %+v", a, a.Bursts)
	}
	notes := strings.Join(report.Notes, "\n")
	if !strings.Contains(notes, "X-Key header") || !strings.Contains(notes, "order within a second") || !strings.Contains(notes, "1 lines were left out") {
		t.Errorf("notes: %s", notes)
	}
	if report.Unreadable != 1 || !strings.HasPrefix(report.FirstUnreadable, "new:1: ") || strings.Contains(report.String(), "\x1b") {
		t.Errorf("%d unreadable: %q", report.Unreadable, report.FirstUnreadable)
	}
}

func TestReplayUsesHostsAndDurations(t *testing.T) {
	entry := func(host string, start, took float64) string {
		return fmt.Sprintf(`{"ts":%f,"logger":"http.log.access.log0","duration":%f,"status":200,`+
			`"request":{"client_ip":"192.0.2.1","method":"GET","host":%q,"uri":"/","headers":{"Authorization":["REDACTED"]}}}`+"\n", 1.8e9+start+took, took, host)
	}
	files := map[string]string{
		"Caddyfile": "http://a.localhost {\nlimit_conn c 1 key=all\nlimit_req zone=r rate=1r/m key=$http_authorization\n}\nhttp://b.localhost {\nrespond hello\n}",
		// Lines are written as requests end, so the long one that holds the slot comes late.
		"log": entry("a.localhost", 1, 0.1) + entry("b.localhost", 2, 0.1) + entry("a.localhost", 0, 5) + entry("a.localhost", 6, 1) +
			entry("c.localhost", 7, 1) + `{"ts":1.8e9,"logger":"tls","msg":"hello"}`,
		"combined": combinedLines(1, "192.0.2.1", 0, "/", 200),
	}
	if report := replayJSON(t, files, "log"); report.Counts != (replay.Counts{Requests: 4, Rejected: 1}) || report.Unreadable != 0 {
		t.Errorf("%+v", report)
	}
	if _, err := runCommand(t, replayCommand(), files, "combined"); err == nil || !strings.Contains(err.Error(), "--host: a.localhost, b.localhost") {
		t.Errorf("with no host: %v", err)
	}
	if report := replayJSON(t, files, "--host", "b.localhost", "combined"); report.Requests != 1 {
		t.Errorf("%+v", report)
	}
}

func TestReplayTakesAQueueAsMoreSlots(t *testing.T) {
	var log string
	for i := range 5 {
		log += fmt.Sprintf(`{"ts":%f,"duration":5.5,"request":{"client_ip":"192.0.2.1","host":"h","uri":"/"}}`+"\n", 1.8e9+float64(i)/10)
	}
	files := map[string]string{"log": log, "Caddyfile": ":80 {\nlimit_conn c 1 key=all queue=2\nlimit_conn_status 444\n}"}
	if report := replayJSON(t, files, "log"); report.Counts != (replay.Counts{Requests: 5, Rejected: 2}) {
		t.Errorf("%+v", report)
	}
}

func TestReplayTakesSlotsAfterTheDelay(t *testing.T) {
	var log string
	for i := range 5 { // all arrive at once, and each works for a tenth of a second
		took := float64(i)/2 + 0.1
		log += fmt.Sprintf(`{"ts":%f,"duration":%f,"request":{"client_ip":"192.0.2.1","host":"h","uri":"/"}}`+"\n", 1.8e9+took+float64(i)/1000, took)
	}
	files := map[string]string{"log": log, "Caddyfile": ":80 {\nlimit_req zone=a rate=2r/s burst=10\nlimit_conn c 1 key=all\n}"}
	if report := replayJSON(t, files, "log"); report.Counts != (replay.Counts{Requests: 5, Delayed: 4}) {
		t.Errorf("%+v", report)
	}
}
