package integration

import (
	"net/http"
	"os"
	"strings"
	"testing"

	"github.com/caddylimits/caddy-limits/internal/testrig"
)

func newListSite(t *testing.T, rules string, lists files) *testrig.Caddy {
	t.Helper()
	return testrig.NewCaddy(t, testrig.Config{
		Text:  testrig.Caddyfile(block("servers", strictProxy), rules+"\nrespond ok"),
		Files: lists,
	})
}

func visitorFrom(address string) testrig.Request {
	return testrig.Request{Header: []string{"X-Forwarded-For: " + address}}
}

// awaitDenied waits for a change of the list, during which a bystander is served throughout.
func awaitDenied(t *testing.T, caddy *testrig.Caddy, address string) {
	t.Helper()
	testrig.Eventually(t, address+" to be denied", func() bool {
		caddy.Expect(visitorFrom("203.0.113.1"), 200)
		return caddy.Do(visitorFrom(address)).Status == http.StatusForbidden
	})
}

func TestLiveListFollowsItsFile(t *testing.T) {
	t.Parallel()
	caddy := newListSite(t, "deny file=blocked.txt", files{"blocked.txt": "192.0.2.1\n"})
	must(t, caddy.Start())
	caddy.Expect(visitorFrom("192.0.2.1"), 403)

	caddy.Write("blocked.txt", "192.0.2.2\r\n")
	awaitDenied(t, caddy, "192.0.2.2")
	caddy.Expect(visitorFrom("192.0.2.1"), 200)

	caddy.Write("new", `["2001:db8::/32"]`)
	must(t, os.Rename(caddy.Path("new"), caddy.Path("blocked.txt")))
	awaitDenied(t, caddy, "2001:db8::1")

	must(t, caddy.Reload("", "--force"))
	caddy.Write("blocked.txt", "192.0.2.3-192.0.2.9\n")
	awaitDenied(t, caddy, "192.0.2.5")
	caddy.Stop()
	if reloads := strings.Count(caddy.Log(), "list reloaded"); reloads != 3 {
		t.Errorf("three changes were logged %d times", reloads)
	}
}

func TestLiveListBehindASwappedSymlink(t *testing.T) {
	t.Parallel()
	caddy := newListSite(t, "deny file=blocked.txt", files{"v1/list": "192.0.2.1\n", "v2/list": "192.0.2.2\n"})
	must(t, os.Symlink("v1", caddy.Path("..data")))
	must(t, os.Symlink("..data/list", caddy.Path("blocked.txt")))
	must(t, caddy.Start())

	must(t, os.Symlink("v2", caddy.Path("..data_tmp")))
	must(t, os.Rename(caddy.Path("..data_tmp"), caddy.Path("..data")))
	awaitDenied(t, caddy, "192.0.2.2")
}

func TestLiveListOutlastsBadVersions(t *testing.T) {
	t.Parallel()
	caddy := newListSite(t, "deny file=blocked.txt", files{"blocked.txt": "192.0.2.1\n"})
	must(t, caddy.Start())
	for _, c := range [][2]string{{"", "the file is empty"}, {"192.0.2.2\n<html>\n", "blocked.txt:2:"}, {"allow 192.0.2.2;", "has allow lines"}} {
		caddy.Write("blocked.txt", c[0])
		caddy.WaitLog(c[1])
		caddy.Expect(visitorFrom("192.0.2.1"), 403)
		caddy.Expect(visitorFrom("192.0.2.2"), 200)
	}
	must(t, os.Remove(caddy.Path("blocked.txt")))
	caddy.WaitLog("no such file")
	if caddy.Reload("", "--force") == nil {
		t.Error("a reload without the list succeeded")
	}
	caddy.Expect(visitorFrom("192.0.2.1"), 403)

	caddy.Write("blocked.txt", "192.0.2.3\n")
	awaitDenied(t, caddy, "192.0.2.3")
}

func TestEmptyListGainsDenyLines(t *testing.T) {
	t.Parallel()
	caddy := newListSite(t, "deny file=bans.conf", files{"bans.conf": "# none yet\n"})
	must(t, caddy.Start())
	caddy.Write("bans.conf", "deny 192.0.2.1;\n")
	awaitDenied(t, caddy, "192.0.2.1")
}

func TestListMistakesStopTheStart(t *testing.T) {
	t.Parallel()
	for text, want := range map[string]string{
		"":                            "the file is empty",
		"192.0.2.1\n192.0.2.300\n":    "office.txt:2:",
		"allow 192.0.2.1;\ndeny all;": "use include",
		"deny 192.0.2.1;":             "deny file=",
	} {
		err := newListSite(t, "allow file=office.txt\ndeny all", files{"office.txt": text}).Start()
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", text, err, want)
		}
	}
}

func TestAllowListCutInMidLine(t *testing.T) {
	t.Parallel()
	caddy := newListSite(t, "allow file=office.txt\ndeny all", files{"office.txt": "192.0.2.0/24\n"})
	must(t, caddy.Start())
	caddy.Write("office.txt", "192.0.2.0/2")
	caddy.WaitLog("half written")
	caddy.Expect(visitorFrom("203.0.113.9"), 403)
	caddy.Expect(visitorFrom("192.0.2.9"), 200)
}

func TestSeveralClientsOnALineAndLongRunsAmongOtherLines(t *testing.T) {
	t.Parallel()
	long := strings.Repeat("deny 198.51.100.1;\n", 300)
	caddy := newListSite(t, "allow private_ranges 192.0.2.1 2001:db8::/32\ninclude mixed.conf", files{
		"mixed.conf": "allow file=a.txt;\n" + long + "allow 192.0.2.3 192.0.2.4;\ndeny file=b.txt;\n" + long + "allow 192.0.2.0/29;\nlimit_req_status 429;\ndeny all;\n",
		"a.txt":      "192.0.2.99\n",
		"b.txt":      "192.0.2.4\n192.0.2.5\n",
	})
	must(t, caddy.Start())
	for address, status := range map[string]int{
		"10.1.2.3": 200, "fd00::1": 200, "192.0.2.1": 200, "2001:db8::1": 200, "192.0.2.99": 200,
		"192.0.2.4": 200, "192.0.2.5": 403, "192.0.2.6": 200, "192.0.2.8": 403, "198.51.100.1": 403,
	} {
		caddy.Expect(visitorFrom(address), status)
	}
	adapted := caddy.Run("adapt", "--config", "Caddyfile").Stdout
	if strings.Contains(adapted, "198.51.100.1") {
		t.Error("a long run was copied into the JSON")
	}
	caddy.Write("adapted.json", adapted)
	caddy.Write("mixed.conf", long+long+long)
	if err := caddy.Run("validate", "--config", "adapted.json").Err; err == nil || !strings.Contains(err.Error(), "has changed since") {
		t.Errorf("JSON that names a run of another version of the file: %v", err)
	}
}
