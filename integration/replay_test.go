package integration

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddylimits/caddy-limits/internal/testrig"
)

func TestReplayReproducesARealLog(t *testing.T) {
	t.Parallel()
	testrig.NeedLoopbackRange(t)
	caddy := testrig.StartCaddy(t, testrig.Config{Text: testrig.Caddyfile("", `
		log {
			output file {$DIR}/access.log
		}
		limit_req zone=site rate=10r/s burst=5 nodelay
		location /api/ {
			limit_window zone=api limit=7 window=2s key=$http_x_api_key
		}
		deny /private all
		reverse_proxy {$BACKEND}`)})

	const clients, each = 4, 150
	var limited, denied atomic.Int64
	var group sync.WaitGroup
	for client := range clients {
		group.Go(func() {
			random := rand.New(rand.NewPCG(1, uint64(client)))
			for range each {
				time.Sleep(time.Duration(random.IntN(30)) * time.Millisecond)
				switch caddy.Do(testrig.Request{
					Target: []string{"/", "/", "/api/a", "/private"}[random.IntN(4)],
					From:   fmt.Sprint("127.0.0.", 2+client), Header: []string{fmt.Sprint("X-Api-Key: ", client%2)},
				}).Status {
				case 429, 503:
					limited.Add(1)
				case 403:
					denied.Add(1)
				}
			}
		})
	}
	group.Wait()
	testrig.Eventually(t, "a line for each request", func() bool {
		log, _ := os.ReadFile(caddy.Path("access.log"))
		return strings.Count(string(log), "\n") == clients*each
	})

	var report struct{ Requests, Rejected, Denied int64 }
	out := caddy.Run("limits", "replay", "--config", "Caddyfile", "--json", "access.log")
	if err := json.Unmarshal([]byte(out.Stdout), &report); err != nil {
		t.Fatal(err, out.Err)
	}
	t.Logf("%d limited and %d denied; replayed: %+v", limited.Load(), denied.Load(), report)
	// The log's times are taken a moment apart from the limiter's, which moves a request at a limit's very edge.
	near := func(got, want int64) bool { return max(got-want, want-got) <= clients*each/50 }
	if report.Requests != clients*each || limited.Load() < 50 || !near(report.Rejected, limited.Load()) || !near(report.Denied, denied.Load()) {
		t.Error("the replay differs")
	}
}

func TestReplayReadsWhatNginxWrites(t *testing.T) {
	t.Parallel()
	formats := map[string]string{
		"main": `'$remote_addr - $remote_user [$time_local] "$request" $status $body_bytes_sent "$http_referer" "$http_user_agent" "$http_x_forwarded_for"'`,
		"json": `escape=json '{"time":"$time_iso8601","remote_addr":"$remote_addr","request":"$request","status":$status,'
			'"user_agent":"$http_user_agent","xff":"$http_x_forwarded_for"}'`,
		"own": `'$msec $upstream_status $http_x_forwarded_for $remote_addr $scheme://$host$request_uri\t$http_user_agent\t$request_time'`,
	}
	var directives string
	for name, format := range formats {
		directives += fmt.Sprintf("log_format %[1]s %[2]s;\n", name, format)
	}
	nginx := testrig.StartNginx(t, testrig.Config{Text: testrig.NginxConf(directives + `server {
		listen 127.0.0.1:{$PORT};
		access_log {$DIR}/main.log main;
		access_log {$DIR}/json.log json;
		access_log {$DIR}/own.log own;
		return 200;
	}`)})
	// The agent tries to end its field and give another address.
	const agent = `é" "203.0.113.1","xff":"\`
	clients := []string{"192.0.2.1", "198.51.100.1, 192.0.2.1", "192.0.2.2", "2001:db8::1"}
	for _, client := range clients {
		nginx.Expect(testrig.Request{Target: "/a?b=c", Header: []string{"X-Forwarded-For: " + client, "User-Agent: " + agent}}, 200)
	}
	caddy := testrig.NewCaddy(t, testrig.Config{Text: testrig.Caddyfile(block("servers", strictProxy), `
		limit_req zone=address rate=1r/d
		respond hello`)})
	for name, format := range formats {
		log := nginx.Path(name + ".log")
		testrig.Eventually(t, "a line for each request", func() bool {
			text, _ := os.ReadFile(log)
			return strings.Count(string(text), "\n") == len(clients)
		})
		runs := [][]string{{"--log-format", "log_format " + name + " " + format + ";"}}
		if name != "own" {
			runs = append(runs, nil)
		}
		for _, flags := range runs {
			out := caddy.Run(append([]string{"limits", "replay", "--config", "Caddyfile", log}, flags...)...)
			if !strings.HasPrefix(out.Stdout, "4 requests, 0 delayed (0.00%), 1 rejected") || !strings.Contains(out.Stdout, "192.0.2.1 ") {
				t.Errorf("%s, with %q: %v\n%s", name, flags, out.Err, out.Stdout)
			}
		}
	}
}
