package testrig

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestCaddyLifecycle(t *testing.T) {
	caddy := StartCaddy(t, Config{Text: Caddyfile("", "reverse_proxy {$BACKEND}")})
	got := caddy.Expect(Request{Target: "/a/../b?status=418&bytes=7&chunks=3"}, 418)
	if got.Body != "xxxxxxx" || !strings.HasPrefix(got.Header.Get("X-Backend-Saw"), "/a/../b?") {
		t.Errorf("the backend answered %+v", got)
	}
	caddy.Admin.Expect(Request{Target: "/config/"}, 200)
	if err := caddy.Reload(Caddyfile("", "nonsense")); err == nil || !strings.Contains(err.Error(), "nonsense") {
		t.Errorf("reloading nonsense: %v", err)
	}
	check(t, caddy.Reload(Caddyfile("", "respond 201")))
	caddy.Expect(Request{}, 201)
	caddy.Kill()
	caddy.Expect(Request{}, 0)
	check(t, caddy.Start())
	caddy.Expect(Request{}, 201)
}

func TestNginxLifecycle(t *testing.T) {
	NeedLoopbackRange(t)
	nginx := StartNginx(t, Config{
		Text:  NginxConf("server { listen 127.0.0.1:{$PORT}; include answer.conf; }"),
		Files: map[string]string{"answer.conf": "return 200 $remote_addr;"},
	})
	if got := nginx.Do(Request{From: "127.0.0.9"}); got.Body != "127.0.0.9" {
		t.Errorf("nginx answered %+v", got)
	}
	nginx.Write("answer.conf", "return 204;")
	nginx.Reload()
	nginx.Expect(Request{}, 204)
}

func TestRedisLifecycle(t *testing.T) {
	redis := StartRedis(t, Config{})
	redis.Kill()
	if redis.answers() {
		t.Error("Redis answers after Kill")
	}
	redis.Start()
	if !redis.answers() {
		t.Error("Redis does not answer after Start")
	}
}

// recorder notes how a test would have ended.
type recorder struct {
	T
	outcomes []string
}

func (r *recorder) Errorf(string, ...any) { r.outcomes = append(r.outcomes, "fail") }
func (r *recorder) Fatalf(string, ...any) { r.outcomes = append(r.outcomes, "fail") }
func (r *recorder) Skipf(string, ...any)  { r.outcomes = append(r.outcomes, "skip") }

func TestMissingProgram(t *testing.T) {
	log := filepath.Join(t.TempDir(), "skips")
	t.Setenv("CADDY_LIMITS_SKIP_LOG", log)
	for noSkip, want := range map[string]string{"": "skip", "1": "fail"} {
		t.Setenv("CADDY_LIMITS_NO_SKIP", noSkip)
		r := &recorder{T: t}
		Need(r, "no-such-program")
		if r.outcomes[0] != want {
			t.Errorf("with CADDY_LIMITS_NO_SKIP=%s: %v, want %s", noSkip, r.outcomes, want)
		}
	}
	if text, _ := os.ReadFile(log); !strings.Contains(string(text), "no-such-program\tTestMissingProgram\n") {
		t.Errorf("the skip log holds %q", text)
	}
}

func TestCrashInTheOutputFails(t *testing.T) {
	for output, want := range map[string]string{
		"ok\nWARNING: DATA RACE\n":          "[fail]",
		"ok\npanic: index out of range\n":   "[fail]",
		`{"msg":"http: panic serving ..."}`: "[fail]",
		`{"msg":"limiting requests"}`:       "[]",
	} {
		r := &recorder{T: t}
		caddy := Caddy{Server: &Server{Client: NewClient(r, "")}}
		caddy.checkOutput(output)
		if fmt.Sprint(r.outcomes) != want {
			t.Errorf("%q: %v, want %s", output, r.outcomes, want)
		}
	}
}
