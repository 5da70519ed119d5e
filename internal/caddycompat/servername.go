package caddycompat

import (
	"cmp"
	"net/http"
	"strings"
	"sync"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddylimits/caddy-limits/internal/variables"
)

// serverNames finds the first name of the site that a host belongs to, on one server.
type serverNames struct {
	exact     map[string]string
	wildcards []wildcardSite
}

type wildcardSite struct {
	hosts caddyhttp.MatchHost
	name  string
}

func newServerNames(server *caddyhttp.Server) *serverNames {
	names := &serverNames{exact: map[string]string{}}
	for _, route := range server.Routes {
		hosts := HostsOf(route)
		for _, host := range hosts {
			if strings.ContainsAny(host, "*{") {
				names.wildcards = append(names.wildcards, wildcardSite{caddyhttp.MatchHost{host}, hosts[0]})
			} else {
				host = strings.TrimSuffix(host, ".")
				names.exact[host] = cmp.Or(names.exact[host], hosts[0])
			}
		}
	}
	return names
}

// SiteNames answers $server_name for the servers of one config.
type SiteNames struct {
	byServer sync.Map // *caddyhttp.Server to its *serverNames
}

// Of returns the name of the request's site. It is never empty, and never text that the client chose.
func (s *SiteNames) Of(r *http.Request) string {
	server := ServerOf(r.Context())
	if server == nil {
		return "localhost"
	}
	known, ok := s.byServer.Load(server)
	if !ok {
		known, _ = s.byServer.LoadOrStore(server, newServerNames(server))
	}
	names := known.(*serverNames)
	if name, ok := names.exact[strings.Trim(variables.Host(r), "[]")]; ok {
		return name
	}
	for _, site := range names.wildcards {
		if matches, _ := site.hosts.MatchWithError(r); matches {
			return site.name
		}
	}
	return cmp.Or(cmp.Or(server.Listen...), server.Name(), "localhost")
}
