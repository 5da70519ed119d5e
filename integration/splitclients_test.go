package integration

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/caddylimits/caddy-limits/internal/testrig"
)

func TestMigratedSplitClients(t *testing.T) {
	t.Parallel()
	var fine strings.Builder
	for i := range 200 {
		fmt.Fprintf(&fine, "0.49%% g%d;\n", i)
	}
	conf := block("split_clients $http_x_id $fine", fine.String()) + `
		split_clients "${remote_addr}a ${http_x_id}" $odd { .5% .one; 20.% "two words"; 30% $uri; 10% "{host}"; 10% ""; * rest; * never; }
		split_clients $binary_remote_addr$fine $gate { 30% 1; }
		split_clients "" $constant { 1% low; * high; }
		split_clients $request_id$date_gmt $random { 50% a; * b; }
		split_clients $request_id $byid { 50% a; * b; }
		map $random$random$byid$byid $steady { ~^(aa|bb)(aa|bb)$ yes; }` +
		block("server", listenOnPort+`if ($gate) { return 403; } return 200 "$fine|$odd|$constant|$steady";`)
	requests := gets("/")
	for i := range 150 { // every length of the hash's last word, with bytes above 127 too
		requests = append(requests, testrig.Request{Header: []string{fmt.Sprint("X-Id: ", i, strings.Repeat("\xe9", i%9))}})
	}
	answersAlike(t, conf, nil, nil, requests...)
}

func TestSplitClientsLoadsAsInNginx(t *testing.T) {
	t.Parallel()
	for entries, cause := range map[string]string{
		"100% a;":       "",
		"007.5% a;":     "",
		"":              "",
		"60% a; 41% b;": "more than 100%",
		"* a; 1% b;":    "more than 100%",
		"0% a;":         "above 0",
		"1.125% a;":     "two decimals",
		"50 a;":         "percentage",
		"-1% a;":        "percentage",
		"default a;":    "percentage",
	} {
		split := block("split_clients $remote_addr $x", entries)
		nginx := testrig.NewNginx(t, testrig.Config{Text: testrig.NginxConf(split + block("server", listenOnPort))})
		if err := nginx.Start(); (err == nil) != (cause == "") {
			t.Errorf("%q: nginx gives %v", entries, err)
		}
		caddy := testrig.NewCaddy(t, testrig.Config{})
		caddy.Write("Caddyfile", block("", block("limits", split)))
		out := caddy.Run("adapt", "--config", caddy.Path("Caddyfile"))
		if (out.Exit == 0) != (cause == "") || cause != "" && (!strings.Contains(out.Stderr, cause) || !strings.Contains(out.Stderr, "Caddyfile:4")) {
			t.Errorf("%q: want %q, got exit status %d: %s", entries, cause, out.Exit, out.Stderr)
		}
	}
}

func TestVerifyOfSplitClients(t *testing.T) {
	t.Parallel()
	for source, wantExit := range map[string]int{"$remote_addr": 0, "$request_id$date_gmt": 2} {
		caddy, _ := startMigrated(t, "split_clients "+source+" $x { 50% a; * b; }"+block("server", listenOnPort+"return 200 $x;"), nil, 0)
		must(t, os.Mkdir(caddy.Path("tmp"), 0o755))
		verifyAsJSON(t, caddy, wantExit)
	}
}
