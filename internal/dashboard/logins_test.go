package dashboard

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/caddylimits/caddy-limits/internal/clock"
)

func TestGuessesAreBounded(t *testing.T) {
	var logins Logins
	now := clock.Now()
	// try returns how many of so many attempts were checked.
	try := func(client string, times int, right bool) (checked int) {
		for range times {
			succeeded, allowed := logins.Begin(now, netip.MustParseAddr(client))
			if allowed {
				checked++
			}
			if allowed && right {
				succeeded()
			}
		}
		return checked
	}
	expect := func(what string, got, want int) {
		t.Helper()
		if got != want {
			t.Errorf("%s: %d were checked, want %d", what, got, want)
		}
	}
	expect("a viewer", try("192.0.2.1", 500, true), 500)
	expect("a guesser", try("2001:db8::1", 500, false), 5)
	expect("the guesser's network, with the right password", try("2001:db8::2", 1, true), 0)
	checked := 0
	for i := range 200 {
		checked += try(fmt.Sprint("198.51.100.", i), 2, false)
	}
	expect("many guessers", checked, 45)
	expect("the viewer meanwhile", try("192.0.2.1", 500, true), 500)
	expect("guesses between the viewer's logins", try("192.0.2.1", 3, false)+try("192.0.2.1", 1, true)+try("192.0.2.1", 9, false), 6)
	now = now.Add(loginPeriod)
	expect("the guesser later", try("2001:db8::1", 500, false), 5)
}
