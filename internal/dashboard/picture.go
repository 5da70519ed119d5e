package dashboard

import (
	"slices"
	"time"

	"github.com/caddylimits/caddy-limits/internal/status"
)

// How many keys a list has room for on the front page, and when it is opened in full.
const (
	KeysShown  = 6
	KeysInFull = 5000
)

// RecentMinutes is how far back the page looks for trouble.
const RecentMinutes = 5

// The lists that open in full.
const (
	QuotaList = "quotas"
	BanList   = "bans"
	BlockList = "blocks"
)

// Focus is what a page shows in full: one zone or one list. The zero value is the front page.
type Focus struct{ Zone, List string }

// Room returns how many keys each of the page's lists has room for.
func (f Focus) Room() int {
	if f == (Focus{}) {
		return KeysShown
	}
	return KeysInFull
}

// Picture is what the page shows.
type Picture struct {
	At time.Time
	// Period is "hour" or "day", and Step is the length of its steps.
	Period string
	Step   time.Duration
	Focus  Focus

	Server status.Server
	Zones  []Zone
	// Requests has each of the period's requests once, apart from those in Denied.
	Requests status.Counts
	Denied   uint64
	// Closed counts the connections that limit_connections closed in the period, and lately.
	Closed, ClosedRecently uint64
	// Covered is when the period's counts were kept.
	Covered []Span
	Blocks  status.Blocks
}

// Span is a stretch of time.
type Span struct{ From, To time.Time }

// Zone is a zone with its rules, its keys and its past.
type Zone struct {
	status.Zone
	Rules Rules
	// Quota is set for a window of an hour or more, and ByClient if the key is the client's address.
	Quota, ByClient bool
	Top             status.Top
	// LimitedKeys is how many keys the period remembers as limited.
	LimitedKeys int64
	Steps       []status.Step
	Covered     []Span
	Recent      Recent
}

// Recent is what a zone did in the last RecentMinutes.
type Recent struct {
	status.Limited
	// Key is the most limited key. Client is the most refused address, in a zone that is not ByClient.
	Key, Client status.LimitedKey
	// KeyShutOut and ClientShutOut say that they are banned or blocked already.
	KeyShutOut, ClientShutOut bool
}

// Rule is a line of the config, with the settings that it has in some places.
type Rule struct {
	// Text is the line without its zone's declaration, and At is its file and line.
	Text, At string
	// Places are sites, with any paths.
	Places []string
	Status int
	DryRun bool
}

// Rules are those that use one zone.
type Rules []Rule

// Enforced reports whether any rule refuses what the zone does not admit.
func (rules Rules) Enforced() bool {
	return slices.ContainsFunc(rules, func(r Rule) bool { return !r.DryRun })
}

// Mode says how far the rules are in dry run. It is "" if none is.
func (rules Rules) Mode() string {
	switch {
	case len(rules) == 0:
		return "not in use"
	case !rules.Enforced():
		return "dry run"
	case slices.ContainsFunc(rules, func(r Rule) bool { return r.DryRun }):
		return "partly dry run"
	}
	return ""
}

// Lookup is all that is known of one client. It never holds a text that may be secret.
type Lookup struct {
	At       time.Time
	Findings []Finding
	// Unknown are the zones that have no record of the client.
	Unknown []string
	// IsAddress is set if an address was asked for. Only then are Block and Access looked for.
	IsAddress bool
	Block     *status.Block
	Access    []Access
}

// Finding is a client's state in one zone.
type Finding struct {
	Zone   status.Zone
	Rules  Rules
	Detail status.Detail
	// OtherKey is set if the address is not the zone's key, so that Detail has only LastHour.
	OtherKey bool
	// Fault says why the state is not known, if so.
	Fault string
}

// Access is an allow or deny line that names an address.
type Access struct {
	Allow  bool
	At     string
	Places []string
	// Conditional is set if the line applies to only some requests.
	Conditional bool
}
