package cli

import (
	"cmp"
	"fmt"
	"maps"
	"net"
	"net/http"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/caddylimits/caddy-limits/internal/accesslog"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/engine"
	"github.com/caddylimits/caddy-limits/internal/offline"
	"github.com/caddylimits/caddy-limits/internal/replay"
	"github.com/caddylimits/caddy-limits/internal/variables"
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
	header      http.Header // for entries in the combined format

	// What became of the request in hand: its most severe claim on each zone.
	met    []metZone
	denied bool

	counts      replay.Counts
	tallies     map[*engine.Zone]*replay.Tally
	first       clock.Time
	denials     int64
	late, stray int64
	combined    bool
	headersSeen map[string]bool
	firstFault  string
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
	if names := r.siteNames(); host == "" && len(names) == 1 {
		r.defaultHost = names[0]
	}
	if host != "" && r.serverFor(host, true) == nil {
		return nil, r.noSiteFor(host)
	}
	return r, nil
}

func (r *replayer) AccessChecked(check engine.AccessCheck) { r.denied = check.Denied() }

func (r *replayer) Faulted(f engine.Fault) {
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
	server := r.server(hostAndScheme{host, e.Detail == nil || e.Detail.Secure})
	if server == nil {
		r.stray++
		return nil
	}
	if clock.Time(e.At) < r.now {
		r.late++
	}
	r.now, r.first = max(r.now, clock.Time(e.At)), cmp.Or(r.first, clock.Time(e.At))
	r.slots.Begin(r.now, clock.Time(e.At+e.Duration))
	r.met, r.denied = r.met[:0], false
	outcome, err := server.Run(r.requestFor(e, host))
	if err != nil {
		r.stray++
		return nil //nolint:nilerr // the server would have turned it away before any limit
	}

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
	} else if outcome.Status != 0 && outcome.AnsweredBy == "" {
		worst = zone.Rejected // also where a limit could not be worked out
	}
	r.counts.Add(worst)
	return nil
}

// rank puts what really happens to a request above what a dry run says.
var rank = [...]int{zone.Passed: 0, zone.DelayedDryRun: 1, zone.RejectedDryRun: 2, zone.Delayed: 3, zone.Rejected: 4}

func (r *replayer) server(key hostAndScheme) *offline.Server {
	const mostHosts = 10_000 // clients choose them
	server, known := r.servers[key]
	if !known {
		if len(r.servers) == mostHosts {
			clear(r.servers)
		}
		server = r.serverFor(key.host, key.secure)
		r.servers[key] = server
	}
	return server
}

func (r *replayer) requestFor(e *accesslog.Entry, host string) *offline.Request {
	request := &r.request
	*request = offline.Request{Method: e.Method, Host: host, Target: e.Target, Proto: e.Proto, Client: e.Client, User: e.User, Status: cmp.Or(e.Status, http.StatusOK)}
	clear(r.header)
	request.Header = r.header
	peer := e.Client
	if e.Detail == nil {
		r.combined = true
		values := []string{e.Referer, e.UserAgent}
		for i, name := range [...]string{"Referer", "User-Agent"} {
			if values[i] != "" {
				r.header[name] = values[i : i+1 : i+1]
			}
		}
	} else {
		peer = e.Detail.Peer
		maps.Copy(r.header, e.Detail.Header)
		for name := range r.engine.Variables.Headers {
			r.headersSeen[name] = r.headersSeen[name] || r.header[name] != nil
		}
	}
	request.Peer = net.JoinHostPort(peer, "0")
	if e.User != "" && e.Detail == nil { // for $remote_user
		(&http.Request{Header: r.header}).SetBasicAuth(e.User, "")
	}
	return request
}

func (r *replayer) report(skipped accesslog.Skipped) *replay.Report {
	report := &replay.Report{
		Counts: r.counts, Denied: r.denials, Zones: []replay.Zone{},
		Unreadable: skipped.Unreadable, FirstUnreadable: skipped.First, Notes: r.notes(skipped),
	}
	if r.counts.Requests > 0 {
		report.From, report.To = r.first.Std().UTC(), r.now.Std().UTC()
	}
	for _, z := range r.engine.Zones() {
		report.Zones = append(report.Zones, cmp.Or(r.tallies[z], replay.NewTally()).Report(&z.Zone, z.Key.Spell))
	}
	return report
}

func (r *replayer) notes(skipped accesslog.Skipped) []string {
	notes := []string{}
	note := func(applies bool, format string, args ...any) {
		if applies {
			notes = append(notes, fmt.Sprintf(format, args...))
		}
	}
	note(r.combined, "The combined format tells no order within a second, and when a request ended, not when it began. "+
		"Each second's requests were taken to arrive at once, so rates above 1r/s may refuse and delay more here than they would.")
	for _, name := range slices.Sorted(maps.Keys(r.engine.Variables.Headers)) {
		logged := r.headersSeen[name] || (r.combined && (name == "Referer" || name == "User-Agent" || name == "Authorization"))
		note(!logged, "The config reads the %s header, which the log does not have. It was taken as empty, and an empty key is not counted.", name)
	}
	for _, z := range r.engine.Zones() {
		name := z.Name
		note(z.Kind == zone.Conn && r.combined, "The combined format has no durations, so zone %s saw no two requests at once.", name)
		note(z.Key.Needs&variables.NeedsUpstream != 0, "Zone %s limits requests to upstreams, which are not replayed.", name)
		note(z.Shared, "Zone %s is shared; give the logs of all nodes together.", name)
		note(z.Stats().Coarsened > 0, "Zone %s merged logs for want of room, and may have refused early.", name)
		note(z.Stats().Evicted > 0, "Zone %s was full and dropped %d live keys.", name, z.Stats().Evicted)
	}
	note(r.firstFault != "", "Some requests were refused because a limit could not be worked out. The first: %s", r.firstFault)
	note(r.late > 0, "%d requests were more than %d lines out of order, and were judged late.", r.late, accesslog.Window)
	note(r.stray > 0, "%d requests were left out, as they are for no site of this config or have no usable path.", r.stray)
	note(skipped.NoRequest > 0, "%d lines were left out, as they are not requests that a limit would see.", skipped.NoRequest)
	return notes
}
