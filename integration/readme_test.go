package integration

import (
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/caddylimits/caddy-limits/internal/testrig"
)

// startReadmeExample runs the README's Caddyfile on loopback, with 127.0.0.2 as the office and a
// quota that is small enough to use up.
func startReadmeExample(t *testing.T) *testrig.Caddy {
	readme, err := os.ReadFile(filepath.Join(testrig.Root(t), "README.md"))
	must(t, err)
	site := caddyfileBlock.FindStringSubmatch(string(readme))[1]
	for written, local := range map[string]string{
		"example.com":    ":{$PORT}",
		"localhost:8080": testrig.StartBackend(t).Addr,
		"192.0.2.0/24":   "127.0.0.2",
		"limit=10000":    "limit=2",
	} {
		if !strings.Contains(site, written) {
			t.Fatalf("the README's example no longer has %s", written)
		}
		site = strings.ReplaceAll(site, written, local)
	}
	return testrig.StartCaddy(t, testrig.Config{Text: testrig.GlobalBlock("") + site})
}

func TestTheReadmeExampleDoesWhatItSays(t *testing.T) {
	t.Parallel()
	testrig.NeedLoopbackRange(t)
	caddy := startReadmeExample(t)

	// Only the office reaches /admin, however the path is spelt.
	for _, path := range []string{"/admin", "/admin/", "/admin/users", "/ADMIN", "//admin", "/%61dmin", "/x/../admin", "/admin;x"} {
		caddy.Expect(testrig.Request{Target: path, From: "127.0.0.3"}, 403)
	}
	caddy.Expect(testrig.Request{Target: "/admin", From: "127.0.0.2"}, 200)

	// A key has one quota from any address, and a request without a key does not escape it.
	key := []string{"X-Api-Key: one"}
	caddy.Expect(testrig.Request{Target: "/api/a", From: "127.0.0.4", Header: key}, 200, 200, 429)
	caddy.Expect(testrig.Request{Target: "/api/b", From: "127.0.0.5", Header: key}, 429)
	caddy.Expect(testrig.Request{Target: "/api/a", From: "127.0.0.5"}, 200, 200, 429)
	caddy.Expect(testrig.Request{Target: "/", From: "127.0.0.5"}, 200)

	// A burst passes, and a client that goes on is told why it is refused. The rate covers every path.
	for from, path := range map[string]string{"127.0.0.6": "/", "127.0.0.2": "/admin"} {
		var admitted int
		var refusal testrig.Response
		testrig.Eventually(t, "a refusal", func() bool {
			for _, response := range caddy.Together(30, testrig.Request{Target: path, From: from}) {
				if response.Status == http.StatusOK {
					admitted++
				} else {
					refusal = response
				}
			}
			return refusal.Status != 0
		})
		if admitted < 20 || refusal.Status != 429 || refusal.Header.Get("Retry-After") == "" || !strings.HasPrefix(refusal.Body, "Too many requests") {
			t.Errorf("%s: admitted %d, and then answered %+v", path, admitted, refusal)
		}
	}
}
