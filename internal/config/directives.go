package config

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/addrlist"
	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/storeconfig"
	"github.com/caddylimits/caddy-limits/internal/suggest"
)

// Context is a set of places where a directive may stand.
type Context uint8

// The places.
const (
	InGlobal   Context = 1 << iota // the global limits block
	Site                           // a site, handle or route
	InLocation                     // a location block
	AccessOnly                     // limit_except, or the access_list matcher
	Outbound                       // the limited transport

	inbound = InGlobal | Site | InLocation
)

type directive struct {
	contexts Context
	// words is how many arguments always follow the name, on its line or not.
	words int
	block bool
	// matcher is whether a Caddy matcher may come first.
	matcher bool
	// read fills in the rule, or adds to the global block.
	read func(*Reader, nginx.Statement, *Rule) error
}

var directives map[string]directive

// The table is filled here because its readers refer back to it.
func init() {
	directives = map[string]directive{
		"limit_req_zone":    {contexts: InGlobal, words: 3, read: readZone},
		"limit_window_zone": {contexts: InGlobal, words: 3, read: readZone},
		"limit_conn_zone":   {contexts: InGlobal, words: 2, read: readZone},
		"geo":               {contexts: InGlobal, block: true, read: readGeo},
		"map":               {contexts: InGlobal, block: true, read: readMap},
		"split_clients":     {contexts: InGlobal, block: true, read: readSplit},
		"store":             {contexts: InGlobal, words: 1, read: readStore},
		"limit_near":        {contexts: InGlobal, words: 1, read: readNear},

		"geoip2":                 {contexts: InGlobal, words: 1, block: true, read: readGeoIP2},
		"geoip2_proxy":           {contexts: InGlobal, words: 1, read: readGeoIP2Proxy},
		"geoip2_proxy_recursive": {contexts: InGlobal, words: 1, read: readGeoIP2ProxyRecursive},

		"limit_req":    {contexts: inbound | Outbound, words: 1, matcher: true, read: readReq},
		"limit_window": {contexts: inbound | Outbound, words: 1, matcher: true, read: readWindow},
		"limit_conn":   {contexts: inbound | Outbound, words: 2, matcher: true, read: readConn},
		"limit_flood":  {contexts: inbound, read: readFlood},
		"allow":        {contexts: inbound | AccessOnly, words: 1, matcher: true, read: readAccess},
		"deny":         {contexts: inbound | AccessOnly, words: 1, matcher: true, read: readAccess},
		"include":      {contexts: inbound | AccessOnly | Outbound, words: 1},
		"location":     {contexts: Site | InLocation, block: true, read: readLocation},
		"limit_except": {contexts: InLocation, block: true, read: readExcept},
		"satisfy":      {contexts: inbound, words: 1, read: readSatisfy},

		"valid_referers": {contexts: Site | InLocation, words: 1, read: readReferers},
	}
	for name := range settings {
		contexts := inbound
		if strings.Count(name, "_") > 1 && name != "limit_rate_after" { // a limit's own setting
			contexts |= Outbound
		}
		directives[name] = directive{contexts: contexts, words: 1, read: readSetting}
	}
}

// Names lists the directives that may stand in any of the contexts.
func Names(contexts Context) []string {
	var names []string
	for name, d := range directives {
		if d.contexts&contexts != 0 {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}

// Dialect is nginx's syntax with optional semicolons: a line break ends a statement unless
// the next line can only be the rest of it.
var Dialect = nginx.Dialect{EndsAtLineBreak: endsAtLineBreak}

func endsAtLineBreak(block string, words []string, next string) bool {
	switch block {
	case "geo", "map", "split_clients":
		return len(words) > 1 || strings.HasPrefix(words[0], "file=") || slices.Contains([]string{"hostnames", "volatile", "ranges", "proxy_recursive"}, words[0])
	case "geoip2":
		return endsGeoIP2Line(words, next)
	case "store":
		return true
	}
	d, known := directives[words[0]]
	if _, starts := directives[next]; starts || !known {
		return true
	}
	isParameter := strings.Contains(next, "=") || strings.Contains(next, "://") || next == "nodelay" || next == "sync" || words[0] == "valid_referers"
	return len(words) > d.words && !d.block && !isParameter
}

const migrateHint = `"caddy limits migrate" turns a whole nginx configuration into a Caddyfile`

func checkContext(name string, context Context) error {
	d, known := directives[name]
	switch {
	case known && d.contexts&context != 0:
		return nil
	case !known:
		if hint := suggest.Hint(name, Names(context)); hint != "" {
			return errors.New("unknown directive" + hint)
		}
		if _, _, err := addrlist.ParseRange(name); err == nil {
			return errors.New("an address with no allow or deny before it; to use a plain list, write deny file=PATH or allow file=PATH")
		}
		if context&inbound != 0 {
			return errors.New("not a limit or an access rule, which are all that can stand here; content is for Caddy's own directives, and " + migrateHint)
		}
	case d.contexts == InGlobal:
		return errors.New("belongs in the limits block of the global options")
	case d.contexts == InLocation:
		return errors.New("belongs in a location block")
	case context == InGlobal:
		return errors.New("belongs in a site")
	}
	return fmt.Errorf("cannot stand here; this block takes %s", strings.Join(Names(context), ", "))
}

func readStore(r *Reader, s nginx.Statement, _ *Rule) (err error) {
	if r.global.Store != nil {
		return errors.New("is given twice; list all of a store's addresses on one line")
	}
	if r.global.Store, err = storeconfig.Parse(s); err != nil {
		return &positionedError{err}
	}
	r.global.Store.Anchor(r.files.Dir)
	return nil
}

func readNear(r *Reader, s nginx.Statement, _ *Rule) error {
	if r.global.NearPercent != 0 {
		return errors.New("is given twice")
	}
	percent, ok := Whole(strings.TrimSuffix(strings.Join(s.Args, " "), "%"))
	if !ok || percent < 1 || percent > 100 {
		return errors.New("takes a percentage from 1% to 100%")
	}
	r.global.NearPercent = percent
	return nil
}

func readSatisfy(_ *Reader, s nginx.Statement, _ *Rule) error {
	if slices.Equal(s.Args, []string{"all"}) { // nginx's default, and always so here
		return nil
	}
	return errors.New(`in Caddy, authentication runs apart from access rules. To ask only other addresses for a password, write:

	@outside not access_list {
		allow 10.0.0.0/8
	}
	basic_auth @outside {
		USER HASH
	}`)
}
