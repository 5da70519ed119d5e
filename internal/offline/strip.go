package offline

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"slices"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddylimits/caddy-limits/internal/caddycompat"
)

type object = map[string]any

// keptHandlers run for real. They bear on which limits a request meets, and touch nothing outside it.
var keptHandlers = []string{"limits", "subroute", "invoke", "rewrite", "vars", "map", "headers", "reroute", "reroute_point", "nginx", "nginx_rewrite", "nginx_files"}

// strip cuts a config down to what decides limits. It also returns the names of the TLS servers.
func strip(config []byte) (stripped []byte, secure map[string]bool, err error) {
	var whole struct {
		Apps struct {
			Limits object
			HTTP   struct {
				Servers   map[string]object
				HTTPPort  int `json:"http_port"`
				HTTPSPort int `json:"https_port"`
			}
		}
	}
	decoder := json.NewDecoder(bytes.NewReader(config))
	decoder.UseNumber()
	if err := decoder.Decode(&whole); err != nil {
		return nil, nil, err
	}
	if len(whole.Apps.HTTP.Servers) == 0 {
		return nil, nil, errors.New("the config has no site")
	}
	servers, secure := object{}, map[string]bool{}
	for name, server := range whole.Apps.HTTP.Servers {
		secure[name] = isSecure(server, cmp.Or(whole.Apps.HTTP.HTTPPort, 80), cmp.Or(whole.Apps.HTTP.HTTPSPort, 443))
		servers[name] = stripServer(server)
	}
	apps := object{"http": object{"servers": servers}}
	if limits := whole.Apps.Limits; limits != nil {
		apps["limits"] = limits
		if limits["store"] != nil {
			// It is never started, and the real one's password may not be at hand.
			limits["store"] = object{"urls": []string{"redis://localhost"}}
		}
	}
	stripped, err = json.Marshal(object{"apps": apps})
	return stripped, secure, err
}

// isSecure tells whether Caddy would give the server TLS, by its config or automatically.
func isSecure(server object, httpPort, httpsPort int) bool {
	var s caddyhttp.Server
	if text, err := json.Marshal(server); err != nil || json.Unmarshal(text, &s) != nil {
		return false // provisioning reports the fault
	}
	address, _ := caddy.ParseNetworkAddress(cmp.Or(s.Listen...))
	auto := cmp.Or(s.AutoHTTPS, &caddyhttp.AutoHTTPSConfig{})
	switch port := int(address.StartPort); {
	case port == httpPort:
		return false
	case len(s.TLSConnPolicies) > 0:
		return true
	case auto.Disabled || port == httpsPort:
		return !auto.Disabled
	}
	return slices.ContainsFunc(s.Routes, func(route caddyhttp.Route) bool {
		return slices.ContainsFunc(route.MatcherSetsRaw, func(set caddy.ModuleMap) bool {
			var hosts []string
			_ = json.Unmarshal(set["host"], &hosts) // absent in most sets
			return slices.ContainsFunc(hosts, func(host string) bool { return !slices.Contains(auto.Skip, host) })
		})
	})
}

func stripServer(server object) object {
	kept := object{"automatic_https": object{"disable": true}}
	for _, field := range []string{
		"listen", "routes", "named_routes", "trusted_proxies", "trusted_proxies_strict", "trusted_proxies_unix", "client_ip_headers",
		"expected_underscore_headers", "expected_dot_headers",
	} {
		if value, ok := server[field]; ok {
			kept[field] = value
		}
	}
	if proxies, ok := kept["trusted_proxies"].(object); ok && proxies["source"] != "static" {
		kept["trusted_proxies"] = object{"source": "static"} // other sources fetch their ranges
	}
	stripRoutes(kept["routes"])
	named, _ := kept["named_routes"].(object)
	for _, route := range named {
		stripRoutes([]any{route})
	}
	return kept
}

func stripRoutes(routes any) {
	list, _ := routes.([]any)
	for _, item := range list {
		route, _ := item.(object)
		handlers, _ := route["handle"].([]any)
		for i, item := range handlers {
			if handler, ok := item.(object); ok {
				handlers[i] = stripHandler(handler)
			}
		}
	}
}

func stripHandler(handler object) object {
	name, _ := handler["handler"].(string)
	if slices.Contains(keptHandlers, name) {
		stripRoutes(handler["routes"])
		delete(handler, "errors")
		return handler
	}
	standIn := object{"handler": standInName, "for": name}
	keepPicker(standIn, handler)
	switch {
	case name == "authentication" || name == "nginx_auth":
		standIn["authenticates"] = true
	case name == "reverse_proxy" && handler["rewrite"] != nil && handler["handle_response"] != nil:
		standIn["for"], standIn["authenticates"] = "forward_auth", true
	case caddycompat.MayAnswer(name) && handler["pass_thru"] != true:
		standIn["answers"] = true
		if handler["abort"] == true {
			standIn["status"] = "444"
		} else if status, ok := handler["status_code"].(json.Number); ok {
			standIn["status"] = status.String()
		}
	}
	return standIn
}
