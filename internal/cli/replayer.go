package cli

import (
	"cmp"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/caddylimits/caddy-limits/internal/accesslog"
	"github.com/caddylimits/caddy-limits/internal/blocklist"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/engine"
	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/offline"
	"github.com/caddylimits/caddy-limits/internal/replay"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// replayer takes a log's entries through a config, and keeps count.
type replayer struct {
	*loadedConfig
	nopObserver
	simulation
	slots       replay.Ledger
	defaultHost string
	servers     map[hostAndScheme]*offline.Server
	request     offline.Request
	header      http.Header
	values      []string // backs the header's values

	// These say what became of the current request. met has its most severe claim on each zone.
	met                      []metZone
	denied, blocked, faulted bool

	counts  replay.Counts
	tallies map[*engine.Zone]*replay.Tally
	first   clock.Time
	denials int64
	late    int64
	// These count the requests for no site, with no usable path, left under a trusted proxy's
	// address, and left under the address of an untrusted one.
	noSite, noPath, unforwarded, untrusted occurrences
	headersSeen                            map[string]bool
	blocksBegun, blockedRequests           int64
	firstFault                             string
}

// occurrences counts something, and keeps the first example.
type occurrences struct {
	count int64
	first string
}

func (o *occurrences) add(example string) {
	o.count++
	if o.count == 1 {
		o.first = nginx.Excerpt(example)
	}
}

type hostAndScheme struct {
	host   string
	secure bool
}

type metZone struct {
	zone   *engine.Zone
	claim  zone.Claim
	result zone.Result
}

func newReplayer(cmd *cobra.Command, host string) (_ *replayer, err error) {
	r := &replayer{
		defaultHost: host, servers: map[hostAndScheme]*offline.Server{}, header: http.Header{},
		tallies: map[*engine.Zone]*replay.Tally{}, headersSeen: map[string]bool{},
	}
	r.ledger = &r.slots
	if r.loadedConfig, err = loadConfig(cmd, r.env(r)); err != nil {
		return nil, err
	}
	r.engine.Variables.Unrecorded = func(header string) bool { return !r.headersSeen[header] }
	if names := r.siteNames(); host == "" && len(names) == 1 {
		r.defaultHost = names[0]
	}
	if host != "" && r.serverFor(host, true) == nil {
		return nil, r.noSiteFor(host)
	}
	return r, nil
}

func (r *replayer) AccessChecked(check engine.AccessCheck) { r.denied = check.Denied() }

func (r *replayer) BlockBegan(*engine.RequestState, blocklist.Block) { r.blocksBegun++ }

func (r *replayer) RefusedForBlock(blocklist.Block) {
	r.blocked = true
	r.blockedRequests++
}

func (r *replayer) Faulted(f engine.Fault) {
	r.faulted = true
	if r.firstFault == "" {
		r.firstFault = fmt.Sprintf("%s: %v", f.At, f.Err)
	}
}

func (r *replayer) Judged(j engine.Judgement) {
	l, c := j.Line, j.Claim
	result := c.Result()
	for i := range r.met {
		if met := &r.met[i]; met.zone == l.Zone {
			if engine.Severity(result) > engine.Severity(met.result) {
				met.claim, met.result = *c, result
			}
			return
		}
	}
	r.met = append(r.met, metZone{l.Zone, *c, result})
}

func (r *replayer) judge(e *accesslog.Entry) error {
	host := cmp.Or(e.Host, r.defaultHost)
	if host == "" {
		return fmt.Errorf("the log names no host and the config has several sites; choose one with --host: %s", strings.Join(r.siteNames(), ", "))
	}
	server := r.server(hostAndScheme{host, !e.Plain})
	if server == nil && e.Plain && !slices.Contains(redirects, e.Status) {
		// It was not sent on to HTTPS, so a balancer had ended its TLS, or the site had none then.
		server = r.server(hostAndScheme{host, true})
	}
	if server == nil {
		r.noSite.add(host)
		return nil
	}
	if clock.Time(e.At) < r.now {
		r.late++
	}
	r.now, r.first = max(r.now, clock.Time(e.At)), cmp.Or(r.first, clock.Time(e.At))
	r.slots.Begin(r.now, clock.Time(e.At+e.Duration))
	r.met, r.denied, r.blocked, r.faulted = r.met[:0], false, false, false
	outcome, err := server.Run(r.requestFor(e, host, server))
	if err != nil {
		r.noPath.add(e.Target)
		return nil //nolint:nilerr // the server would have turned it away before any limit
	}

	r.checkClient(e, server, outcome.Client)
	r.count(outcome)
	return nil
}

// count adds the current request to its zones' tallies and to the totals.
func (r *replayer) count(outcome offline.Result) {
	worst := zone.Passed
	for i := range r.met {
		met := &r.met[i]
		if r.tallies[met.zone] == nil {
			r.tallies[met.zone] = replay.NewTally()
		}
		r.tallies[met.zone].Add(&met.claim, met.result)
		if rank[met.result] > rank[worst] {
			worst = met.result
		}
	}
	if r.denied {
		r.denials++
	} else if r.blocked || r.faulted && outcome.Status != 0 && outcome.AnsweredBy == "" { // not every fault refuses
		worst = zone.Rejected
	}
	r.counts.Add(worst)
}

var redirects = []int{http.StatusMovedPermanently, http.StatusFound, http.StatusTemporaryRedirect, http.StatusPermanentRedirect}

// rank puts what really happens to a request above what a dry run says.
var rank = [...]int{zone.Passed: 0, zone.DelayedDryRun: 1, zone.RejectedDryRun: 2, zone.Delayed: 3, zone.Rejected: 4}

func (r *replayer) server(key hostAndScheme) *offline.Server {
	const maxHosts = 10_000 // clients choose the Host, so the cache needs a bound
	server, known := r.servers[key]
	if !known {
		if len(r.servers) == maxHosts {
			clear(r.servers)
		}
		server = r.serverFor(key.host, key.secure)
		r.servers[key] = server
	}
	return server
}

func (r *replayer) requestFor(e *accesslog.Entry, host string, server *offline.Server) *offline.Request {
	clear(r.header)
	r.values = r.values[:0]
	for _, h := range e.Headers {
		if earlier := r.header[h.Name]; earlier != nil {
			r.header[h.Name] = append(earlier, h.Value)
		} else {
			r.values = append(r.values, h.Value)
			r.header[h.Name] = slices.Clip(r.values[len(r.values)-1:])
		}
		if r.engine.Variables.Headers[h.Name] {
			r.headersSeen[h.Name] = true
		}
	}
	r.request = offline.Request{
		Method: e.Method, Host: host, Target: e.Target, Proto: e.Proto, Header: r.header,
		Peer: "@", Client: e.Client, User: e.User, Status: cmp.Or(e.Status, http.StatusOK),
	}
	if e.Peer != accesslog.UnixPeer {
		r.request.Peer = net.JoinHostPort(e.Peer, "0")
		if e.Client == "" && !server.IsProxy(e.Peer) {
			r.request.Client = e.Peer
		}
	}
	return &r.request
}

// checkClient counts the requests whose client may be a balancer, which makes many clients one.
func (r *replayer) checkClient(e *accesslog.Entry, server *offline.Server, client string) {
	if client != e.Peer {
		return
	}
	// nginx's real_ip module logs the forwarded address as the peer's too.
	forwarded := r.header["X-Forwarded-For"]
	if server.IsProxy(client) {
		r.unforwarded.add(client)
	} else if len(forwarded) > 0 && !strings.Contains(forwarded[0], client) {
		r.untrusted.add(client)
	}
}

// proxies returns the trusted proxies of all servers.
func (r *replayer) proxies() (proxies []netip.Prefix) {
	seen := map[*offline.Server]bool{}
	for _, site := range r.sites {
		if !seen[site.server] {
			seen[site.server] = true
			proxies = append(proxies, site.server.Proxies...)
		}
	}
	return proxies
}
