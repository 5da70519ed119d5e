package admin

import (
	"strings"
	"testing"

	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
)

// FuzzDashboardBlock checks that no block is accepted without naming someone who may look.
func FuzzDashboardBlock(f *testing.F) {
	for _, seed := range []string{"", "allow 10.0.0.0/8 ::1; user a 'b c'", "user a\nuser_header Remote-User", "allow @m all", "allow ''", "user {\n}"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, lines string) {
		tokens, err := caddyfile.Tokenize([]byte("limits_dashboard {\n"+lines+"\n}"), "Caddyfile")
		var d Dashboard
		if err != nil || d.UnmarshalCaddyfile(caddyfile.NewDispenser(tokens)) != nil {
			return
		}
		if strings.Join(append(d.Allow, d.Users...), "") == "" {
			t.Fatalf("%q lets nobody look, and is accepted", lines)
		}
	})
}
