// Package config is the JSON form of the limits, and the one table of directives that turns
// statements into it, whether they come from a Caddyfile, an included file or an nginx.conf.
//
// Each type checks itself, so JSON written by hand meets the same checks as a Caddyfile.
package config

import (
	"encoding/json"
	"strconv"
	"strings"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/storeconfig"
)

// Global is the global limits block: nginx's http level.
type Global struct {
	// Zones that rules can name.
	Zones []Zone `json:"zones,omitempty"`
	// Variables that depend on an address.
	Geos []Geo `json:"geos,omitempty"`
	// Variables from MaxMind DB files.
	GeoIP2 []GeoIP2 `json:"geoip2,omitempty"`
	// For requests from these networks, geoip2 looks up the address in X-Forwarded-For.
	GeoIP2Proxies []string `json:"geoip2_proxies,omitempty"`
	// Pass over those networks' own addresses in X-Forwarded-For.
	GeoIP2ProxyRecursive bool `json:"geoip2_proxy_recursive,omitempty"`
	// Variables that depend on other variables.
	Maps []Map `json:"maps,omitempty"`
	// Variables that divide clients into groups by a hash.
	Splits []Split `json:"split_clients,omitempty"`
	// Where zones with "sync" are shared.
	Store *storeconfig.Config `json:"store,omitempty"`
	// How much of its limit, in percent, a key must use to be reported as near it. Default: 80.
	NearPercent int64 `json:"near_percent,omitempty"`
	// Rules that every site inherits. A site's own rules replace them as a location's do.
	Rules []Rule `json:"rules,omitempty"`
}

// Zone declares where keys are counted.
type Zone struct {
	// "req", "window" or "conn". A zone declared in a rule has the rule's type.
	Type string `json:"type,omitempty"`
	// The name that rules use. A zone declared in a rule has the name that the rule gives.
	Name string `json:"name,omitempty"`
	// Text with nginx variables and Caddy placeholders. An empty result is not counted.
	// Default: the client address, with IPv6 grouped by /64.
	Key string `json:"key,omitempty"`
	// "skip" leaves uncounted a request without the key's header, cookie or argument. By default a
	// "window" zone, and any zone declared in a rule, counts it by its client address.
	Empty string `json:"empty,omitempty"`
	// The most memory that the zone takes, in bytes. Default: 10 MiB, or 320 MiB for a window of an hour or more.
	Size int64 `json:"size,omitempty"`
	// Addresses in the key are cut to these many bits.
	IPv4Prefix int64 `json:"ipv4_prefix,omitempty"`
	IPv6Prefix int64 `json:"ipv6_prefix,omitempty"`
	// Share the zone through the store.
	Sync bool `json:"sync,omitempty"`
	// Decide locally, and reconcile with the store this often. Default: the store decides.
	SyncEvery caddy.Duration `json:"sync_every,omitempty"`

	// A "req" zone's rate, such as "10r/s", or a variable.
	Rate Value `json:"rate,omitempty"`

	// A "window" zone's limit: a number or a variable.
	Limit Value `json:"limit,omitempty"`
	// A duration or "second", "minute" or "hour", which slide; or "day", "week" or "month".
	Window string `json:"window,omitempty"`
	// "log" (the default), "counter" or "fixed".
	Mode string `json:"mode,omitempty"`
	// The width of the slots into which a log merges requests.
	Precision caddy.Duration `json:"precision,omitempty"`
	// The time zone of a calendar window. Default: UTC.
	TZ string `json:"tz,omitempty"`

	At nginx.Position `json:"at,omitzero"`
}

// Rule is one line of a block. Apart from Block, List, Match and At, exactly one field is set.
type Rule struct {
	Req    *Req    `json:"limit_req,omitempty"`
	Window *Window `json:"limit_window,omitempty"`
	Conn   *Conn   `json:"limit_conn,omitempty"`
	// Addresses, CIDR ranges, "private_ranges" and "unix:", with spaces between them; or "all";
	// or "file=" and the path of a list; or "url=" and its URL.
	Allow string `json:"allow,omitempty"`
	Deny  string `json:"deny,omitempty"`
	// A file of nothing but allow and deny lines.
	Include  *Include  `json:"include,omitempty"`
	Location *Location `json:"location,omitempty"`
	Except   *Except   `json:"limit_except,omitempty"`
	// The referers for which $invalid_referer is empty, as nginx's valid_referers takes them.
	ValidReferers []string `json:"valid_referers,omitempty"`
	Flood         *Flood   `json:"limit_flood,omitempty"`
	// Settings by their directives' names, such as {"limit_req_status": 429}.
	Settings map[string]Value `json:"settings,omitempty"`

	// How long a client that a limit_req, limit_window or deny refuses is shut out of every site:
	// the first time, the second time, and so on.
	Block Durations `json:"block,omitempty"`
	// How to read the list of an allow or deny.
	List ListOptions `json:"list,omitzero"`
	// The requests that a limit, allow or deny applies to. Default: all.
	Match caddy.ModuleMap `json:"match,omitempty" caddy:"namespace=http.matchers"`
	// Where the line was written, as "file:line", for messages.
	At nginx.Position `json:"at,omitzero"`
}

// Use names the zone of a limit, and may declare it.
type Use struct {
	// The zone's name.
	Zone string `json:"zone"`
	// Declares the zone in place. Equal declarations share one zone.
	Declare *Zone `json:"declare,omitempty"`
}

// Charge is what limit_req and limit_window have in common.
type Charge struct {
	// How many requests this one counts as: a number or a variable. Default: 1.
	Cost Value `json:"cost,omitempty"`
	// A variable, such as "$upstream_http_x_tokens", whose value replaces the cost once the response is in.
	Settle Value `json:"settle,omitempty"`
	// Give the cost back if the response has one of these statuses, such as 401 or "5xx".
	Refund []Value `json:"refund,omitempty"`
	// How long a key stays refused once it goes over the limit.
	Ban caddy.Duration `json:"ban,omitempty"`
}

// Req is a limit_req line.
type Req struct {
	Use
	// How many requests may be in excess of the rate: a number or a variable.
	Burst Value `json:"burst,omitempty"`
	// How many requests may come at once, none delayed: a number or a variable. It takes the place of burst.
	Capacity Value `json:"capacity,omitempty"`
	// How many of the excess requests are not delayed.
	Delay int64 `json:"delay,omitempty"`
	// Delay none of them.
	NoDelay bool `json:"nodelay,omitempty"`
	Charge
}

// Window is a limit_window line.
type Window struct {
	Use
	// Count only the requests answered with one of these statuses, such as [401, "5xx"].
	Count Statuses `json:"count,omitempty"`
	// "on" or "off": whether a request holds its place in the limit until its answer is known.
	// Default: until Caddy authenticates it, unless Count has only 404, 410 and 5xx.
	Hold string `json:"hold,omitempty"`
	Charge
}

// Conn is a limit_conn line.
type Conn struct {
	Use
	// How many requests may be in progress: a number or a variable.
	Limit Value `json:"limit"`
	// How many more may wait. By default they are served first in, first out.
	Queue int64 `json:"queue,omitempty"`
	// How long they may wait. Default: 60s.
	Timeout caddy.Duration `json:"timeout,omitempty"`
	// A whole number or a variable. Waiting requests of a higher priority go first. Default: 0.
	Priority Value `json:"priority,omitempty"`
	// Text with variables. The waiting requests of each value take turns with those of the others.
	Fair string `json:"fair,omitempty"`
	// Move the cap between this and the limit, with the backend's health.
	Adaptive int64 `json:"adaptive,omitempty"`
}

// Include stands for a long file of allow and deny lines, which is read when the config loads.
type Include struct {
	Path string `json:"path"`
	// A digest of the file's text. It makes the config differ when the file does, since Caddy
	// skips the reload of an unchanged config. It is checked only with skip or count.
	SHA256 string `json:"sha256,omitempty"`
	// In a file that has other statements too: how many come before the lines, and how many
	// lines there are. Default: all of the file.
	Skip  int `json:"skip,omitempty"`
	Count int `json:"count,omitempty"`
}

// Location holds the rules for some paths. Its own limit_req rules replace the outer limit_req
// rules, and likewise for each other directive. allow and deny count as one.
type Location struct {
	// "=", "^~", "~" or "~*". Default: a prefix.
	Modifier string `json:"modifier,omitempty"`
	Pattern  string `json:"pattern"`
	Rules    []Rule `json:"rules,omitempty"`
}

// Except holds a location's allow and deny rules for all methods but some.
type Except struct {
	// GET implies HEAD.
	Methods []string `json:"methods"`
	Rules   []Rule   `json:"rules,omitempty"`
}

// Geo defines a variable by address.
type Geo struct {
	// The variable's name, without "$".
	Name string `json:"name"`
	// A variable that holds the address. Default: the client's.
	Address string `json:"address,omitempty"`
	Default string `json:"default,omitempty"`
	// Entries are ranges such as "192.0.2.1-192.0.2.9".
	Ranges bool `json:"ranges,omitempty"`
	// For requests from these networks, X-Forwarded-For gives the address.
	Proxies []string `json:"proxies,omitempty"`
	// Pass over the proxies' own addresses in X-Forwarded-For.
	ProxyRecursive bool `json:"proxy_recursive,omitempty"`
	// Pairs of a network and its value, or of "delete" and a network, in order.
	Entries Entries `json:"entries,omitempty"`

	At nginx.Position `json:"at,omitzero"`
}

// Map defines a variable by the value of other text.
type Map struct {
	// The variable's name, without "$".
	Name    string `json:"name"`
	Source  string `json:"source"`
	Default string `json:"default,omitempty"`
	// Entries may be host names with a wildcard at one end.
	Hostnames bool `json:"hostnames,omitempty"`
	// Files of keys and values in two columns, which are followed as they change. They are searched
	// in order, before the entries, and their keys match only in the same letter case.
	Files []string `json:"files,omitempty"`
	// Pairs of a string, or "~" or "~*" and a regex, and its value, in order.
	Entries Entries `json:"entries,omitempty"`

	At nginx.Position `json:"at,omitzero"`
}

// Value is a number or a string in JSON.
type Value string

// Varies reports whether the value holds a variable or a placeholder.
func (v Value) Varies() bool { return strings.ContainsAny(string(v), "${") }

// MarshalJSON implements json.Marshaler.
func (v Value) MarshalJSON() ([]byte, error) {
	if n, err := strconv.ParseInt(string(v), 10, 64); err == nil {
		return json.Marshal(n)
	}
	return json.Marshal(string(v))
}

// UnmarshalJSON implements json.Unmarshaler.
func (v *Value) UnmarshalJSON(data []byte) error {
	if data[0] == '"' {
		return json.Unmarshal(data, (*string)(v))
	}
	return json.Unmarshal(data, (*json.Number)(v))
}
