package dashboard

import (
	"net/netip"
	"slices"
	"sync"

	"github.com/caddylimits/caddy-limits/internal/blocklist"
	"github.com/caddylimits/caddy-limits/internal/clock"
)

// So many logins may fail ahead of the limits in each period, for one client and for all strangers together.
const (
	loginPeriod         = 600 * clock.Second
	failuresPerClient   = 5
	failuresOfStrangers = 50

	mostKnownClients = 256
)

// Logins bounds the credentials that are checked ahead of a site's limits, which would otherwise let
// anyone guess without end. A client that has logged in before is no stranger, so guesses from
// elsewhere cannot shut it out. No credential is remembered: comparing with one would be a free guess.
// The zero value is ready for use.
type Logins struct {
	mu    sync.Mutex
	began clock.Time
	// failures counts checks that failed or are under way. The limits above bound its size.
	failures  map[netip.Addr]int
	strangers int
	known     []netip.Addr // the latest last
}

// Begin reports whether the client's credential may be checked. That counts as a failure until succeeded is called.
func (l *Logins) Begin(now clock.Time, client netip.Addr) (succeeded func(), allowed bool) {
	client = blocklist.NetworkOf(client).Addr()
	l.mu.Lock()
	defer l.mu.Unlock()
	if now.Sub(l.began) >= loginPeriod {
		l.began, l.failures, l.strangers = now, map[netip.Addr]int{}, 0
	}
	stranger, began := !slices.Contains(l.known, client), l.began
	if l.failures[client] >= failuresPerClient || (stranger && l.strangers >= failuresOfStrangers) {
		return nil, false
	}
	l.count(client, stranger, 1)
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		if l.began == began {
			l.count(client, stranger, -1)
		}
		l.known = append(slices.DeleteFunc(l.known, func(known netip.Addr) bool { return known == client }), client)
		l.known = l.known[max(0, len(l.known)-mostKnownClients):]
	}, true
}

func (l *Logins) count(client netip.Addr, stranger bool, change int) {
	l.failures[client] += change
	if l.failures[client] == 0 {
		delete(l.failures, client)
	}
	if stranger {
		l.strangers += change
	}
}
