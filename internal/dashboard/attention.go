package dashboard

import (
	"cmp"
	"fmt"
	"net/netip"
	"regexp"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/status"
)

// alert is something that needs attention.
type alert struct {
	ID, Title, Text string
	// Zone, Who and Command are given where there are any.
	Zone, Who, WhoNote, Command string
}

// alerts lists what needs attention, the most urgent first. The zones must be in that order too.
func alerts(p Picture, cards []card) (all []alert) {
	server := p.Server
	if store := server.Store; store != nil && !store.Up {
		all = append(all, alert{ID: "store", Title: "The store does not answer", Text: "Until it does, shared zones follow its on_error setting."})
	}
	if proxy := server.UndeclaredProxy; proxy != nil {
		all = append(all, alert{ID: "proxy", Title: "A proxy hides its clients", Text: proxy.Advice()})
	}
	for _, c := range cards {
		if c.Recent.Rejected > 0 {
			all = append(all, refusalAlert(c.Zone, server.UndeclaredProxy))
		}
	}
	if p.ClosedRecently > 0 {
		all = append(all, alert{ID: "closed", Title: "limit_connections closed " + counted(p.ClosedRecently, "connection") + lately})
	}
	for _, upstream := range server.Upstreams {
		if upstream.Breaker == "open" {
			all = append(all, alert{ID: "breaker " + upstream.Address, Title: "The breaker of " + upstream.Address + " is open"})
		}
	}
	for _, list := range server.Lists {
		if trouble := list.Trouble(); trouble != "" {
			all = append(all, alert{ID: "list " + list.File, Title: "The list " + list.File + " is not up to date", Text: trouble})
		}
	}
	for _, c := range cards {
		if c.Queued > 0 {
			all = append(all, alert{ID: "queue " + c.Name, Zone: c.Name, Title: "has " + counted(uint64(c.Queued), "request") + " in its queue"})
		}
		if c.Evicted > 0 {
			all = append(all, alert{
				ID: "full " + c.Name, Zone: c.Name, Title: "has been full",
				Text: "It dropped " + counted(c.Evicted, "key") + " that had not drained. Give it a larger size.",
			})
		}
	}
	return all
}

// With fewer refusals than this, a client may just have loaded a large page.
const fewestToShutOut = 20

var lately = fmt.Sprintf(" in the last %d minutes", RecentMinutes)

// refusalAlert names whom a zone has refused most, and what to do about it.
func refusalAlert(z Zone, proxy *status.UndeclaredProxy) alert {
	recent := z.Recent
	a := alert{ID: "zone " + z.Name, Zone: z.Name, Title: "rejected " + counted(recent.Rejected, "request") + lately}
	who, shutOut := recent.Key, recent.KeyShutOut
	look, act := commandLine("show", z.Name, who.Key), commandLine("ban", z.Name, who.Key, "1h")
	if sharedKeys.MatchString(z.Key) { // a ban of this key would refuse everyone
		who, shutOut = recent.Client, recent.ClientShutOut
		look, act = commandLine("top", z.Name), commandLine("block", who.Key, "1h")
	} else if z.Quota { // a customer at the end of a quota is no offender
		act = look
	}
	if who.Rejected == 0 {
		return a
	}
	a.Who, a.WhoNote = who.Label(), status.Number(who.Rejected)+" of them"
	if !z.ByClient && who.Name != recent.Client.Name && recent.Client.Rejected > 0 {
		a.WhoNote += "; the address refused most is " + recent.Client.Key
	}
	switch {
	case shutOut:
		a.WhoNote += "; already shut out"
	case proxy != nil && isAddressOf(who.Key, proxy.Address):
		a.WhoNote += "; this is the proxy, and so all of its clients"
	case who.Rejected*10 < recent.Rejected:
		a.WhoNote += ", so no one client is the cause"
		a.Command = commandLine("top", z.Name)
	case who.Rejected < fewestToShutOut:
		a.Command = look
	default:
		a.Command = act
	}
	return a
}

// isAddressOf reports whether a key is the address, or its network.
func isAddressOf(key, address string) bool {
	network, _ := netip.ParsePrefix(key)
	parsed, _ := netip.ParseAddr(address)
	return key == address || network.Contains(parsed)
}

// commandLine writes a command for a POSIX shell. Its arguments may be a client's text.
func commandLine(verb string, args ...string) string {
	words, endOfFlags := []string{}, ""
	for _, arg := range args {
		if strings.HasPrefix(arg, "-") {
			endOfFlags = "-- "
		}
		if !shellWord.MatchString(arg) {
			// Backslashes stay outside the quotes, where fish reads them as the other shells do.
			arg = "'" + strings.NewReplacer(`'`, `'\''`, `\`, `'\\'`).Replace(arg) + "'"
		}
		words = append(words, arg)
	}
	return "caddy limits " + verb + " " + endOfFlags + strings.Join(words, " ")
}

var (
	shellWord = regexp.MustCompile(`^[\w./:-]+$`)
	// sharedKeys finds a zone's key that reads nothing but where the request is going.
	sharedKeys = regexp.MustCompile(`^([^${]|\$\{?(server_\w+|host|http_host|uri|document_uri|request_uri|request_method|scheme|upstream_addr)\b|` +
		`\{(http\.request\.)?(host|hostport|path|uri|uri\.path|method|scheme)\})*$`)
)

func counted(n uint64, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return status.Number(n) + " " + noun
}

// byTrouble orders zones: those that are refusing now, then those that limited anyone in the period.
func byTrouble(a, b card) int {
	return cmp.Or(
		cmp.Compare(b.Recent.Rejected, a.Recent.Rejected), cmp.Compare(b.Queued, a.Queued), cmp.Compare(b.Totals[rejected], a.Totals[rejected]),
		cmp.Compare(b.Totals.limited(), a.Totals.limited()), cmp.Compare(a.Name, b.Name))
}
