package integration

import (
	"fmt"
	"strings"
	"testing"

	"github.com/caddylimits/caddy-limits/internal/testrig"
)

func TestVerifyDoesNotTakeLargeLimitsForEqual(t *testing.T) {
	t.Parallel()
	const zones = "limit_conn_zone $binary_remote_addr zone=c:1m;\nlimit_req_zone $binary_remote_addr zone=r:1m rate=1r/s;\n"
	for name, c := range map[string]struct {
		nginx, caddy string
		exit         int
		want         string
	}{
		// A fixed answer cannot be held, which spares the test hundreds of connections.
		"equal":       {"limit_conn c 600; return 204;", "limit_conn c 600\nrespond 204", 0, "No difference"},
		"connections": {"limit_conn c 600; return 204;", "limit_conn c 6000\nrespond 204", 2, "Caddyfile: limit_conn 6000, which the other config lacks"},
		"added":       {"", "limit_conn c 40", 1, "one client: 40 at a time, then 503"},
		"burst":       {"limit_req zone=r burst=30000; return 204;", "respond 204", 2, "nginx.conf: burst=30000, which the other config lacks"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			nginx := fmt.Sprintf("%sserver { location / { return 404; } location = /a { %s %s } }", zones, c.nginx, nginxToApp)
			caddy := fmt.Sprintf("{\nlimits {\n%s}\n}\n:80 {\n@a location = /a\nhandle @a {\n%s\n%s\n}\nhandle {\nrespond 404\n}\n}\n", zones, c.caddy, caddyToApp)
			out := runVerify(t, newVerification(t, "client_max_body_size 0;\n"+nginx, caddy, testrig.Config{}))
			if out.Exit != c.exit || !strings.Contains(out.Stdout, c.want) {
				t.Errorf("exit status %d, want %d and %q:\n%s%s", out.Exit, c.exit, c.want, out.Stdout, out.Stderr)
			}
		})
	}
}
