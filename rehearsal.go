package limits

import (
	"cmp"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"github.com/caddyserver/caddy/v2"
	caddycmd "github.com/caddyserver/caddy/v2/cmd"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/spf13/cobra"

	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/offline"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// rehearsal has an app judge requests for explain and replay instead of serving them. It keeps
// the app from contacting a store, opening saved state, watching files, logging and waiting.
type rehearsal struct {
	// now is the time of the request.
	now clock.Time

	enter func(v *visit, rules *scope, settings *settings, main bool)
	// judged hears of every claim, also one that fits in a decision that refuses.
	judged  func(l *line, c *zone.Claim)
	checked func(rule accessRule, found bool)
	faulted func(at nginx.Position, err error)
}

// stage is a config loaded for a rehearsal.
type stage struct {
	app   *App
	sites []stagedSite
}

// stagedSite is one name of a site. The name is "" where the site takes any host.
type stagedSite struct {
	name   string
	first  bool // the site's first name
	server *offline.Server
}

func addConfigFlags(cmd *cobra.Command) {
	cmd.Flags().StringP("config", "c", "Caddyfile", "The configuration file")
	cmd.Flags().StringP("adapter", "a", "", "Its config adapter, if its name does not tell")
}

// loadStage loads the config that the command's flags name.
func loadStage(cmd *cobra.Command, r *rehearsal) (*stage, error) {
	flags := caddycmd.Flags{FlagSet: cmd.Flags()}
	text, _, _, err := caddycmd.LoadConfig(flags.String("config"), flags.String("adapter"))
	if err != nil {
		return nil, err
	}
	loaded, err := offline.Load(text)
	if err != nil {
		return nil, err
	}
	s := &stage{}
	if s.app, err = appOf(loaded.Context); err != nil {
		return nil, err
	}
	s.app.rehearsal, s.app.ledger = r, zone.Local{}
	slices.SortFunc(loaded.Servers, func(a, b *offline.Server) int { return cmp.Compare(a.Name(), b.Name()) })
	for _, server := range loaded.Servers {
		anyHost := false
		for _, route := range server.Routes {
			hosts := hostsOf(route)
			for i, host := range hosts {
				s.sites = append(s.sites, stagedSite{host, i == 0, server})
			}
			anyHost = anyHost || len(hosts) == 0
		}
		if anyHost {
			s.sites = append(s.sites, stagedSite{"", true, server})
		}
	}
	return s, nil
}

// serverFor returns the server that best fits a request's Host header, or nil if no site takes it.
// A plain request for a secure site is Caddy's to redirect, and meets no limits.
func (s *stage) serverFor(host string, secure bool) (best *offline.Server) {
	port := map[bool]int{false: caddyhttp.DefaultHTTPPort, true: caddyhttp.DefaultHTTPSPort}[secure]
	if _, written, err := net.SplitHostPort(host); err == nil {
		port, _ = strconv.Atoi(written)
	}
	probe := caddyhttp.PrepareRequest(&http.Request{Host: host, URL: new(url.URL)}, caddy.NewReplacer(), nil, nil)
	bestFit := -1
	for _, site := range s.sites {
		if site.server.Secure && !secure {
			continue
		}
		fit := 0
		if site.name != "" {
			if named, _ := (caddyhttp.MatchHost{site.name}).MatchWithError(probe); !named {
				continue
			}
			fit = 2
		}
		if site.server.Port == port {
			fit += 4
		}
		if site.server.Secure == secure {
			fit++
		}
		if fit > bestFit {
			best, bestFit = site.server, fit
		}
	}
	return best
}

// siteNames lists the sites, each by its first name or else its port.
func (s *stage) siteNames() (names []string) {
	for _, site := range s.sites {
		if name := cmp.Or(site.name, ":"+strconv.Itoa(site.server.Port)); site.first && !slices.Contains(names, name) {
			names = append(names, name)
		}
	}
	return names
}

func (s *stage) noSiteFor(host string) error {
	names := s.siteNames()
	return fmt.Errorf("no site takes the host %q; the sites are %s", host, strings.Join(names[:min(len(names), 20)], ", "))
}
