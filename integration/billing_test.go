package integration

import (
	"compress/gzip"
	"encoding/json"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/caddylimits/caddy-limits/internal/status"
	"github.com/caddylimits/caddy-limits/internal/testrig"
)

const longAccount = "0b9e5c1e-7d0f-4a56-9c55-3f1f0c7f2a10"

// billingSite has accounts with plans, and a zone that counts API keys.
func billingSite(options, sync string) scenario {
	return scenario{
		http: options + `
			map $http_x_api_key $account {
				default anonymous
				file=accounts.csv
			}
			map $account $plan {
				default 1
				file=plans.csv
			}`,
		server: `
			limit_window zone=month key=$account limit=$plan window=month tz=Asia/Tokyo ` + sync + `
			limit_window zone=keys key=$http_x_api_key limit=100 window=24h ` + sync,
		files: files{
			"accounts.csv": "sk_live_1," + longAccount + "\nsk_live_2,\"=1+1;Acme, Inc\"\nsk_live_3,idle\n",
			"plans.csv":    longAccount + ",3\n",
		},
	}
}

func limitsCommand(caddy *testrig.Caddy, args ...string) testrig.Output {
	return caddy.Run(append([]string{"limits"}, args...)...)
}

func expectFailure(t *testing.T, output testrig.Output, want string) {
	t.Helper()
	if output.Err == nil || !strings.Contains(output.Err.Error(), want) {
		t.Errorf("got %v, want an error with %q", output.Err, want)
	}
}

func needWallClock(t *testing.T) {
	if runtime.GOOS != "linux" || runtime.GOARCH != "amd64" {
		t.Skip("the test binary can set its wall clock only on linux/amd64")
	}
}

func TestSupportAndBilling(t *testing.T) {
	t.Parallel()
	server := billingSite("", "").mustStart(t, pasted)
	checkSupport(t, server, server.caddy)
	expectSteps(t, server, "restart")
	checkExport(t, server.caddy)
}

func TestSupportAndBillingThroughAStore(t *testing.T) {
	t.Parallel()
	redis := testrig.StartRedis(t, testrig.Config{})
	site := billingSite(block("store "+redis.URL(), "timeout 5s"), "sync")
	server, other := site.mustStart(t, pasted), site.mustStart(t, pasted).caddy
	checkSupport(t, server, other)
	checkExport(t, other)
	redis.Kill()
	expectFailure(t, limitsCommand(other, "export", "month"), "the export is not complete: the store failed")
	expectFailure(t, limitsCommand(other, "export", "month", "--json"), "the export is not complete: the store failed")
}

// checkSupport sends requests to one server, and commands to another or the same.
func checkSupport(t *testing.T, server running, caddy *testrig.Caddy) {
	expectSteps(t, server, `
		/ header=X-Api-Key:sk_live_1 => 200*3 429
		/ header=X-Api-Key:sk_live_2 => 200`)
	expectPrinted(t, limitsCommand(caddy, "show", "month", longAccount), ` 3 of 3 `, `^Remaining: 0$`, `^Resets in: \d`)
	expectPrinted(t, limitsCommand(caddy, "grant", "month", longAccount, "5"), ` 3 of 8 +within its limit`, `^Granted for this window: 5$`)
	expectPrinted(t, limitsCommand(caddy, "grant", "month", "-H", "X-Api-Key: sk_live_1", "--", "-3"), longAccount+` +3 of 5 `, `^Remaining: 2$`)
	expectSteps(t, server, `until / header=X-Api-Key:sk_live_1 => 200`)

	expectFailure(t, limitsCommand(caddy, "ban", "month", "sk_live_1", "1d"), "has never seen this key, or no longer remembers it; the zone's key is $account")
	expectPrinted(t, limitsCommand(caddy, "reset", "month", "sk_live_1"), `^Note: zone month has never seen`)
	expectPrinted(t, caddy.RunWithInput("X-Api-Key: sk_live_3\n", "limits", "ban", "month", "-H", "-", "1d"), `idle +0 of 1 +banned`)
	expectPrinted(t, limitsCommand(caddy, "ban", "month", "newcomer", "1d", "--force"), `banned`)
	expectPrinted(t, limitsCommand(caddy, "ban", "keys", "sk_live_9", "1d"), `banned`, `never seen`)
	expectSteps(t, server, `/ header=X-Api-Key:sk_live_3 => 429`)
	expectFailure(t, limitsCommand(caddy, "show", "keys", "-H", "X-Other: 1"), "those headers alone do not give this zone's key, which is $http_x_api_key")
	expectFailure(t, limitsCommand(caddy, "grant", "month", "idle", "0"), "a grant needs an amount")
	if strings.Contains(caddy.Log(), "sk_live") {
		t.Errorf("the log has a secret:\n%s", caddy.Log())
	}
}

// checkExport looks at what checkSupport has left.
func checkExport(t *testing.T, caddy *testrig.Caddy) {
	const bounds = `,\d{4}-\d\d-01T00:00:00\+09:00,\d{4}-\d\d-01T00:00:00\+09:00$`
	month := limitsCommand(caddy, "export", "month")
	expectPrinted(t, month, `\Akey,used,limit,granted,from,to$`, `^`+longAccount+`,4,5,2`+bounds, `^"'=1\+1;Acme, Inc",1,1,`+bounds)
	if strings.Count(month.Stdout, "\n") != 3 {
		t.Errorf("the export is:\n%s", month.Stdout)
	}
	var rows []status.Row
	must(t, json.Unmarshal([]byte(limitsCommand(caddy, "export", "keys", "--json").Stdout), &rows))
	if len(rows) != 2 || rows[0].Used+rows[1].Used != 5 || !strings.HasPrefix(rows[0].Key, "sha256:") || !strings.HasPrefix(rows[1].Key, "sha256:") {
		t.Errorf("the rows are %+v", rows)
	}
	expectPrinted(t, limitsCommand(caddy, "top", "month"), `^`+longAccount+` +4 of 5`)
	expectPrinted(t, limitsCommand(caddy, "export", "month", "--previous"), `\Akey,used,limit,granted,from,to\n\z`)
	expectFailure(t, limitsCommand(caddy, "export", "keys", "--previous"), "only a zone with window=day, week or month")
}

func TestThePreviousWindowIsExported(t *testing.T) {
	t.Parallel()
	needWallClock(t)
	server := scenario{server: "limit_window zone=day limit=3 window=day"}.mustStart(t, pasted)
	// The window that holds the requests ends a moment after the second setting.
	midnight := time.Now().UTC().Truncate(24 * time.Hour).Add(48 * time.Hour)
	setWallClock(t, server, time.Until(midnight)-time.Hour)
	expectSteps(t, server, "/ => 200*3 429")
	setWallClock(t, server, time.Until(midnight)-time.Second)
	expectSteps(t, server, "until / => 200")
	expectPrinted(t, limitsCommand(server.caddy, "export", "day", "--previous"), `^127.0.0.1,3,,,.*,`+midnight.Format(time.RFC3339)+`$`)
	expectPrinted(t, limitsCommand(server.caddy, "export", "day"), `^127.0.0.1,1,3,,`+midnight.Format(time.RFC3339)+`,`)
	expectPrinted(t, limitsCommand(server.caddy, "show", "day", "127.0.0.1"), `^Used in the previous window: 3$`)
}

// The file was written on 4 January 2027 by commit 8a6a0bf, with these zones.
func TestAVersion1FileOpensWhole(t *testing.T) {
	t.Parallel()
	needWallClock(t)
	packed, err := os.Open("testdata/quotas-version1.db.gz")
	must(t, err)
	defer packed.Close()
	reader, err := gzip.NewReader(packed)
	must(t, err)
	content, err := io.ReadAll(reader)
	must(t, err)

	server := scenario{}.mustStart(t, pasted)
	caddy := server.caddy
	setWallClock(t, server, time.Until(time.Date(2027, time.January, 5, 0, 0, 0, 0, time.UTC)))
	must(t, os.MkdirAll(filepath.Dir(caddy.Path(quotaFile)), 0o700))
	must(t, os.WriteFile(caddy.Path(quotaFile), content, 0o600))
	zones := scenario{
		http: block("map $http_x_api_key $account", "default anonymous\nsk_1 "+longAccount+"\nsk_2 acme"),
		server: `
			limit_window /log zone=log key=$http_x_api_key limit=100 window=3650d
			limit_window /counter zone=counter key=$account limit=100 window=3650d mode=counter
			limit_req /login zone=login rate=1r/m ban=3650d`,
	}.caddyfile()
	must(t, caddy.Reload(zones))
	expectSteps(t, server, `
		/log header=X-Api-Key:sk_1 => 200
		/counter header=X-Api-Key:sk_1 => 200`)

	// Without the zones, Caddy forgets them and closes the file, which is now of version 2.
	must(t, caddy.Reload(scenario{}.caddyfile()))
	must(t, caddy.Reload(zones))
	expectPrinted(t, limitsCommand(caddy, "show", "log", "sk_1"), ` 71 of 100 `)
	expectPrinted(t, limitsCommand(caddy, "export", "counter"), `^`+longAccount+`,4,`, `^acme,1,`)
	expectPrinted(t, limitsCommand(caddy, "show", "login", "127.0.0.1"), `banned for 3649d`)
}
