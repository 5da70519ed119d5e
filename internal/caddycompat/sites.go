package caddycompat

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

// CheckEverySiteInherits finds sites that no handler would take the global rules to.
func CheckEverySiteInherits(ctx caddy.Context) error {
	app, err := ctx.AppIfConfigured("http")
	if errors.Is(err, caddy.ErrNotConfigured) {
		return nil
	} else if err != nil {
		return err
	}
	var bare []string
	for _, server := range app.(*caddyhttp.App).Servers {
		bare = append(bare, sitesWithoutLimits(server)...)
	}
	slices.Sort(bare)
	if len(bare) > 0 {
		return fmt.Errorf(`the global limits block has rules, which reach only sites that have a limits line of their own, outside any `+
			`handle or route, and before anything that answers requests; add a line with just the word "limits" to %s, `+
			`and drop any order option that puts a handler before it`, strings.Join(bare[:min(len(bare), 20)], ", "))
	}
	return nil
}

func sitesWithoutLimits(server *caddyhttp.Server) (names []string) {
	if startsWithLimits(server.Routes) {
		return nil
	}
	for _, route := range server.Routes {
		handlers := handlersOf(route)
		if len(handlers) > 0 && route.Terminal && (handlers[0].Name == "limits" || startsWithLimits(handlers[0].Routes)) {
			continue
		}
		if len(handlers) == 1 && handlers[0].automatic {
			continue
		}
		name := strings.Join(server.Listen, " ")
		if hosts := HostsOf(route); route.Terminal && len(hosts) > 0 {
			name = hosts[0]
		}
		if !slices.Contains(names, name) {
			names = append(names, name)
		}
	}
	return names
}

// startsWithLimits reports whether every request meets a limits handler before it can be answered.
func startsWithLimits(routes caddyhttp.RouteList) bool {
	for _, route := range routes {
		for _, handler := range handlersOf(route) {
			if handler.Name == "limits" && takesEverything(route) {
				return true
			}
			if MayAnswer(handler.Name) && !handler.automatic {
				return false
			}
		}
	}
	return false
}

// HostsOf returns the host names that a route matches.
func HostsOf(route caddyhttp.Route) (hosts []string) {
	for _, set := range route.MatcherSetsRaw {
		var listed []string
		_ = json.Unmarshal(set["host"], &listed) // absent in most sets
		hosts = append(hosts, listed...)
	}
	for _, set := range route.MatcherSets {
		for _, matcher := range set {
			if listed, ok := matcher.(*caddyhttp.MatchHost); ok {
				hosts = append(hosts, *listed...)
			}
		}
	}
	return hosts
}
