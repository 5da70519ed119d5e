package translate

import (
	"cmp"
	"regexp"
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/migrate/model"
	"github.com/caddylimits/caddy-limits/internal/migrate/report"
	"github.com/caddylimits/caddy-limits/internal/nginx"
)

// A listener is a socket with the servers that share it.
type listener struct {
	model.Socket
	tls, http2, proxyProtocol bool
	sites                     []*site
	// defaultSite gets the requests whose Host is no server's name.
	defaultSite *site
	// patterns are the names that need routes in the default site; see findPatterns.
	names, patterns []siteName
	explicit        bool // defaultSite was named by default_server
}

func (w *writer) listeners(sites []*site) []*listener {
	var list []*listener
	for _, s := range sites {
		listens := s.server.Own["listen"]
		if len(listens) == 0 {
			listens = []nginx.Statement{{At: s.server.At, Name: "server", Args: []string{"80"}}}
		}
		for _, st := range listens {
			k, _ := model.ParseListen(st) // checked when it was read
			i := slices.IndexFunc(list, func(l *listener) bool { return l.Socket == k })
			if i < 0 {
				i, list = len(list), append(list, &listener{Socket: k, defaultSite: s})
			}
			l, has := list[i], func(flag string) bool { return slices.Contains(st.Args[1:], flag) }
			l.tls = l.tls || has("ssl") || has("quic") || s.server.IsOn("ssl")
			l.http2 = l.http2 || has("http2") || s.server.IsOn("http2")
			l.proxyProtocol = l.proxyProtocol || has("proxy_protocol")
			if (has("default_server") || has("default")) && !l.explicit {
				l.defaultSite, l.explicit = s, true
			}
			if !slices.Contains(l.sites, s) {
				l.sites = append(l.sites, s)
			}
			isIPv6 := func(other nginx.Statement) bool { return strings.HasPrefix(other.Args[0], "[") }
			otherFamily := func(other nginx.Statement) bool { return isIPv6(other) != isIPv6(st) }
			if k.Host == "" && !slices.ContainsFunc(listens, otherFamily) && !has("ipv6only=off") {
				w.Report.Add(report.Differs, nginx.Statement{At: st.At, Name: "listen"}, "Caddy listens on both IPv4 and IPv6; for IPv4 alone add: bind tcp4/0.0.0.0")
			}
		}
	}
	for _, l := range list {
		l.names = l.findNames()
		l.patterns = l.findPatterns()
	}
	return slices.DeleteFunc(list, func(l *listener) bool {
		unusual := l.tls && l.Port == "80" || !l.tls && l.Port == "443"
		if unusual {
			w.Report.Add(report.Action, l.defaultSite.server.Statement, "Caddy keeps port 80 for HTTP and 443 for HTTPS, so nothing listens on %s; see its http_port and https_port options", l.ListenAddress())
		}
		return unusual
	})
}

var hostName = regexp.MustCompile(`^(\*?\.)?[a-z0-9_]([a-z0-9_.-]*[a-z0-9])?$`)

// A siteName is one of a server's names on a listener.
type siteName struct {
	name string
	site *site
}

// findNames returns the names that can match a request. Of equal ones the first counts.
func (l *listener) findNames() []siteName {
	var list []siteName
	owners := map[string]*site{}
	for _, s := range l.sites {
		for _, name := range model.ServerNames(s.server) {
			spellings := []string{name}
			if bare, ok := strings.CutPrefix(name, "."); ok {
				spellings = []string{bare, "*" + name}
			}
			for _, name := range spellings {
				switch {
				case name == "_" || name == "" && owners[name] != nil:
				case name == "":
					list, owners[name] = append(list, siteName{name, s}), s
				case name == "$hostname":
					s.Report.Add(report.Action, s.server.Own["server_name"][0], "$hostname is left out, so its requests go to the default server; write the machine's name and migrate again")
				case !hostName.MatchString(strings.TrimSuffix(name, ".*")) && !strings.HasPrefix(name, "~"):
					s.Report.Add(report.Differs, s.server.Own["server_name"][0], "%s is no host's name, and is left out", nginx.Excerpt(name))
				case owners[name] == nil:
					list, owners[name] = append(list, siteName{name, s}), s
				case owners[name] != s:
					s.Report.Add(report.Trap, s.server.Own["server_name"][0], "%s is ignored on %s, where an earlier server has it", name, l.ListenAddress())
				}
			}
		}
	}
	return list
}

// isAddress reports whether Caddy takes the name as a site's address.
func (c siteName) isAddress() bool { return hostName.MatchString(c.name) }

// findPatterns returns, in nginx's order, the names that Caddy's addresses do not match as nginx does.
// Caddy's *.example.com leaves out a.b.example.com.
func (l *listener) findPatterns() []siteName {
	list := slices.DeleteFunc(slices.Clone(l.names), func(c siteName) bool {
		return !strings.ContainsAny(c.name, "*~") && (c.name != "" || c.site == l.defaultSite)
	})
	precedence := func(c siteName) int {
		switch c.name[:min(1, len(c.name))] {
		case "": // a request with no Host
			return 3 << 16
		case "~":
			return 0
		case "*":
			return 2<<16 + len(c.name)
		}
		return 1<<16 + len(c.name)
	}
	slices.SortStableFunc(list, func(a, b siteName) int { return precedence(b) - precedence(a) })
	for len(list) > 0 && list[len(list)-1].site == l.defaultSite && !strings.Contains(list[len(list)-1].name, "(") {
		list = list[:len(list)-1]
	}
	return list
}

// address writes a site's address; an empty name stands for any.
func (l *listener) address(name string) string {
	switch {
	case name == "" && l.Port == "80":
		return ":80"
	case l.Port == "443":
		return cmp.Or(name, "https://:443")
	case l.Port == "80":
		return "http://" + name
	case l.tls:
		return "https://" + name + ":" + l.Port
	}
	return "http://" + name + ":" + l.Port
}
