package variables

import (
	"net/http/httptest"
	"testing"
	"time"

	"github.com/caddylimits/caddy-limits/internal/config"
)

func TestSplitByTheTimeKeepsARequestInOneGroup(t *testing.T) {
	now := time.Unix(1_800_000_000, 0)
	s := &Set{Now: func() time.Time { now = now.Add(time.Millisecond); return now }}
	if err := s.Define(nil, nil, []config.Split{{Name: "x", Source: "a${msec}", Entries: [][2]string{{"50%", "a"}, {"*", "b"}}}}); err != nil {
		t.Fatal(err)
	}
	thrice, err := s.Compile("$x$x$x")
	if err != nil {
		t.Fatal(err)
	}
	seen := map[string]bool{}
	for range 50 {
		seen[thrice.Text(&Request{HTTP: httptest.NewRequest("GET", "/", nil), Vars: map[string]any{}})] = true
	}
	if len(seen) != 2 || !seen["aaa"] || !seen["bbb"] {
		t.Errorf("got %v, want aaa and bbb", seen)
	}
}
