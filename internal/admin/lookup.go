package admin

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"

	"github.com/caddylimits/caddy-limits/internal/app"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/dashboard"
	"github.com/caddylimits/caddy-limits/internal/engine"
	"github.com/caddylimits/caddy-limits/internal/history"
	"github.com/caddylimits/caddy-limits/internal/observe"
	"github.com/caddylimits/caddy-limits/internal/status"
	"github.com/caddylimits/caddy-limits/internal/table"
	"github.com/caddylimits/caddy-limits/internal/topkeys"
	"github.com/caddylimits/caddy-limits/internal/variables"
)

// lookUp gathers all that is known of an address, a key or a header line. The text may be a secret,
// so the answer names only keys that a zone already holds.
func lookUp(runtime *app.Runtime, inv *inventory, text string) dashboard.Lookup {
	lookup := dashboard.Lookup{At: history.Now().Std()}
	address := addressIn(text)
	for _, z := range runtime.Engine.Zones() {
		if finding, found := inspect(runtime, z).find(text, address); found {
			finding.Zone, finding.Rules = zoneStatus(runtime, z), inv.rules[z]
			lookup.Findings = append(lookup.Findings, finding)
		} else {
			lookup.Unknown = append(lookup.Unknown, z.Name)
		}
	}
	lookup.IsAddress = address.IsValid()
	if lookup.IsAddress {
		lookup.Access = inv.accessOf(address)
		if b, blocked := runtime.Engine.BlockOf(address); blocked {
			lookup.Block = new(blockStatus(b, clock.Now()))
		}
	}
	return lookup
}

// addressIn reads an address, or the start of a network, as logs and lists write them.
func addressIn(text string) netip.Addr {
	address, _ := netip.ParseAddr(strings.Trim(text, "[]"))
	network, _ := netip.ParsePrefix(text)
	withPort, _ := netip.ParseAddrPort(text)
	return cmp.Or(address, network.Addr(), withPort.Addr()).Unmap().WithZone("")
}

// find returns the client's state in the zone, if the zone has a record of it or cannot tell.
func (s zoneInspector) find(text string, address netip.Addr) (_ dashboard.Finding, found bool) {
	for _, target := range s.candidates(text, address) {
		// Short text is its own key, and may be a secret that was meant for another zone. So a store
		// is asked for it by name only if the zone holds it already.
		if s.zone.Shared && !address.IsValid() && !target.key.IsDigest() && target.key.String() == text {
			if held, err := s.holds(target.key); !held && err != nil {
				return dashboard.Finding{Fault: "Not all of the store could be searched; ask with caddy limits show."}, true
			} else if !held {
				continue
			}
		}
		detail, err := s.detail(target)
		if err != nil {
			return dashboard.Finding{Fault: "The store does not answer."}, true
		}
		if detail.Used > 0 || detail.BanSeconds > 0 || detail.Granted > 0 || detail.Previous > 0 || detail.LastHour != (status.Limited{}) {
			return dashboard.Finding{Detail: detail}, true
		}
	}
	if !address.IsValid() {
		return dashboard.Finding{}, false
	}
	_, clients := s.runtime.Observer.RefusedClients(s.zone).Read(history.Now(), history.Hour)
	i := slices.IndexFunc(clients, func(client topkeys.Entry) bool { return client.Key == observe.ClientKey(address) })
	if i < 0 {
		return dashboard.Finding{}, false
	}
	return dashboard.Finding{OtherKey: true, Detail: status.Detail{LastHour: namedCounts(clients[i].Counts).Limited}}, true
}

// candidates returns the zone's keys that the text may stand for, the likeliest first.
func (s zoneInspector) candidates(text string, address netip.Addr) (all []subject) {
	readings := []string{text}
	if address.IsValid() && address.String() != text {
		readings = append(readings, address.String())
	}
	for _, reading := range readings {
		keys, _ := s.zone.Key.Meant(reading) // text that cannot be one of its keys gives none
		for _, key := range keys {
			target := subject{key: key}
			if key == table.TextKey([]byte(text), true) || key == table.TextKey([]byte(text), false) {
				target.limit, target.hasLimit = s.zone.LimitOfKey(text)
			}
			all = append(all, target)
		}
	}
	for _, line := range s.headerLines(text) {
		// A map's default is every stranger's key, and says nothing about this client.
		name, _, _ := strings.Cut(line, ":")
		stranger, strangerErr := s.subjectWith([]string{name + ": \x00"})
		if target, err := s.subjectWith([]string{line}); err == nil && (strangerErr != nil || target.key != stranger.key) {
			all = append(all, target)
		}
	}
	return all
}

// headerLines returns the headers in which a client might have sent the text.
func (s zoneInspector) headerLines(text string) (lines []string) {
	if name, _, isLine := strings.Cut(text, ": "); isLine && httpguts.ValidHeaderFieldName(name) {
		lines = append(lines, text)
	}
	for _, input := range s.zone.Key.Inputs {
		if input.Kind == variables.HeaderInput {
			lines = append(lines, input.Name+": "+text)
			if input.Name == "Authorization" {
				lines = append(lines, "Authorization: Bearer "+text)
			}
		}
	}
	return lines
}

// accessOf returns the allow and deny lines that decide about an address anywhere.
func (inv *inventory) accessOf(address netip.Addr) (lines []dashboard.Access) {
	indexes := map[engine.AccessMatch]int{}
	for _, scope := range inv.scopes {
		for _, match := range scope.AccessMatches(address) {
			if _, listed := indexes[match]; !listed {
				indexes[match] = len(lines)
				lines = append(lines, dashboard.Access{Allow: match.Allow, At: match.At.String(), Conditional: match.Conditional})
			}
			line := &lines[indexes[match]]
			line.Places = append(line.Places, scope.place)
		}
	}
	return lines
}
