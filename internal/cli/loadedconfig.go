package cli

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

	"github.com/caddylimits/caddy-limits/internal/app"
	"github.com/caddylimits/caddy-limits/internal/caddycompat"
	"github.com/caddylimits/caddy-limits/internal/engine"
	"github.com/caddylimits/caddy-limits/internal/offline"
)

// loadedConfig is a config that is loaded to run in a simulation.
type loadedConfig struct {
	engine *engine.Engine
	sites  []loadedSite
}

// loadedSite is one name of a site. The name is "" where the site takes any host.
type loadedSite struct {
	name   string
	first  bool // the site's first name
	server *offline.Server
}

func addConfigFlags(cmd *cobra.Command) {
	cmd.Flags().StringP("config", "c", "Caddyfile", "The configuration file")
	cmd.Flags().StringP("adapter", "a", "", "Its config adapter, if its name does not tell")
}

// loadConfig loads the config that the command's flags name.
func loadConfig(cmd *cobra.Command, env engine.Env) (*loadedConfig, error) {
	flags := caddycmd.Flags{FlagSet: cmd.Flags()}
	text, _, _, err := caddycmd.LoadConfig(flags.String("config"), flags.String("adapter"))
	if err != nil {
		return nil, err
	}
	loaded, err := offline.Load(text)
	if err != nil {
		return nil, err
	}
	runtime, err := app.Of(loaded.Context)
	if err != nil {
		return nil, err
	}
	runtime.Simulate(env)
	c := &loadedConfig{engine: runtime.Engine}
	slices.SortFunc(loaded.Servers, func(a, b *offline.Server) int { return cmp.Compare(a.Name(), b.Name()) })
	for _, server := range loaded.Servers {
		anyHost := false
		for _, route := range server.Routes {
			hosts := caddycompat.HostsOf(route)
			for i, host := range hosts {
				c.sites = append(c.sites, loadedSite{host, i == 0, server})
			}
			anyHost = anyHost || len(hosts) == 0
		}
		if anyHost {
			c.sites = append(c.sites, loadedSite{"", true, server})
		}
	}
	return c, nil
}

// serverFor returns the server that best fits a request's Host header, or nil if no site takes it.
// A plain request for a secure site is Caddy's to redirect, and meets no limits.
func (c *loadedConfig) serverFor(host string, secure bool) (best *offline.Server) {
	port := caddyhttp.DefaultHTTPPort
	if secure {
		port = caddyhttp.DefaultHTTPSPort
	}
	if _, written, err := net.SplitHostPort(host); err == nil {
		port, _ = strconv.Atoi(written)
	}
	probe := caddyhttp.PrepareRequest(&http.Request{Host: host, URL: new(url.URL)}, caddy.NewReplacer(), nil, nil)
	bestFit := -1
	for _, site := range c.sites {
		if site.server.Secure && !secure {
			continue
		}
		// The port counts most, then a name, then the scheme.
		fit := 0
		if site.name != "" {
			if named, _ := (caddyhttp.MatchHost{site.name}).MatchWithError(probe); !named {
				continue
			}
			fit = 2
		}
		if site.server.ListensOn(port) {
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
func (c *loadedConfig) siteNames() (names []string) {
	for _, site := range c.sites {
		if name := cmp.Or(site.name, ":"+strconv.Itoa(site.server.Port)); site.first && !slices.Contains(names, name) {
			names = append(names, name)
		}
	}
	return names
}

func (c *loadedConfig) noSiteFor(host string) error {
	names := c.siteNames()
	return fmt.Errorf("no site takes the host %q; the sites are %s", host, strings.Join(names[:min(len(names), 20)], ", "))
}
