package caddycopy

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddylimits/caddy-limits/internal/verify/sandbox"
)

// object is a JSON object.
type object = map[string]any

func child(o object, name string) object {
	value, _ := o[name].(object)
	return value
}

func items(o object, name string) []any {
	list, _ := o[name].([]any)
	return list
}

// children returns the objects in a list.
func children(o object, name string) (list []object) {
	for _, item := range items(o, name) {
		if item, ok := item.(object); ok {
			list = append(list, item)
		}
	}
	return list
}

func text(o object, name string) string {
	if o[name] == nil {
		return ""
	}
	return fmt.Sprint(o[name])
}

// filter keeps the objects of a list that pass, and drops whatever is no object.
func filter(o object, name string, keep func(object) bool) {
	if o[name] == nil {
		return
	}
	kept := []any{}
	for _, item := range children(o, name) {
		if keep(item) {
			kept = append(kept, item)
		}
	}
	o[name] = kept
}

// rewriter turns one decoded config into a harmless copy, in place.
type rewriter struct {
	*Copy
	limits sandbox.Limits
	rates  map[string]sandbox.Rate // by zone
	found  findings
	err    error
}

func (w *rewriter) omit(where, what string) {
	omission := sandbox.Omission{Where: cmp.Or(where, w.source.Name), What: what}
	if !slices.Contains(w.found.omitted, omission) {
		w.found.omitted = append(w.found.omitted, omission)
	}
}

// only deletes the fields that are not kept, and reports whether all of those were safe to ignore.
// Go matches JSON's names in any letter case, so a field in another case must go too.
func (w *rewriter) only(o object, f fields, kind string) (whole bool) {
	whole = true
	for _, name := range slices.Sorted(maps.Keys(o)) {
		if slices.Contains(strings.Fields(f.kept), name) {
			continue
		}
		if !slices.Contains(strings.Fields(f.ignored), name) && name != "@id" {
			w.omit(text(o, "at"), kind+" "+name)
			whole = false
		}
		delete(o, name)
	}
	return whole
}

// config returns a new top level, so the admin endpoint, logs and storage are never the original's.
func (w *rewriter) config(original object) object {
	apps := child(original, "apps")
	if apps == nil {
		apps = object{}
	}
	w.only(apps, appsFields, "the app")
	w.limitsApp(child(apps, "limits"))
	if w.echoed != nil && apps["http"] == nil {
		apps["http"] = echoApp(w.echoed)
	}
	http := child(apps, "http")
	w.only(http, httpFields, "the http option")
	servers := child(http, "servers")
	for _, name := range slices.Sorted(maps.Keys(servers)) {
		if server := child(servers, name); server != nil {
			w.server(server)
		}
	}
	apps["tls"] = object{
		"certificates":          object{"load_files": []any{object{"certificate": w.folder.CertFile, "key": w.folder.KeyFile}}},
		"disable_ocsp_stapling": true,
		"disable_storage_clean": true,
	}
	return object{
		"admin":   object{"disabled": true, "config": object{"persist": false}},
		"logging": object{"logs": object{"default": object{"writer": object{"output": "discard"}}}},
		"storage": object{"module": "file_system", "root": w.folder.Path("storage")},
		"apps":    apps,
	}
}

// echoApp answers the path /NAME with a variable's value, as nginxconf's added server does.
func echoApp(variables []string) object {
	routes := []any{object{"handle": []any{object{"handler": "limits", "rules": []any{object{"allow": "all"}}}}}}
	for _, name := range variables {
		routes = append(routes, object{
			"match":  []any{object{"path": []any{"/" + name}}},
			"handle": []any{object{"handler": "static_response", "body": "is {limits." + name + "}"}},
		})
	}
	return object{"servers": object{"echo": object{"listen": []any{":80"}, "routes": routes}}}
}

func (w *rewriter) server(server object) {
	w.only(server, serverFields, "the server option")
	var listen []any
	for _, address := range items(server, "listen") {
		listen = append(listen, w.listenAddress(fmt.Sprint(address))...)
	}
	server["listen"], server["protocols"] = listen, []any{"h1"}
	automatic := object{"disable_certificates": true}
	for _, name := range []string{"disable", "disable_redirects", "skip"} {
		if value, ok := child(server, "automatic_https")[name]; ok {
			automatic[name] = value
		}
	}
	automatic["ignore_loaded_certificates"] = true // the throw-away certificate must not cancel a redirect
	server["automatic_https"] = automatic

	filter(server, "listener_wrappers", func(wrapper object) bool {
		return w.isAllowed(plainListenerWrappers, "the listener wrapper", text(wrapper, "wrapper"))
	})
	if proxies := child(server, "trusted_proxies"); proxies != nil && !w.isAllowed([]string{"static"}, "the trusted_proxies source", text(proxies, "source")) {
		delete(server, "trusted_proxies")
	}
	filter(server, "tls_connection_policies", func(policy object) bool {
		w.only(policy, tlsPolicyFields, "the tls option")
		for name := range child(policy, "match") {
			if !w.isAllowed([]string{"sni", "sni_regexp", "remote_ip", "local_ip"}, "the tls matcher", name) {
				return false
			}
		}
		return true
	})
	w.routes(server)
	w.errorRoutes(server)
	named := child(server, "named_routes")
	for _, name := range slices.Sorted(maps.Keys(named)) {
		if !w.route(child(named, name)) {
			named[name] = object{}
		}
	}
}

func (w *rewriter) isAllowed(allowed []string, kind, name string) bool {
	if !slices.Contains(allowed, name) {
		w.omit("", kind+" "+name)
		return false
	}
	return true
}

// listenAddress moves an address to the network that has no sockets. See Serve.
func (w *rewriter) listenAddress(address string) []any {
	parsed, err := caddy.ParseNetworkAddress(caddy.NewReplacer().ReplaceAll(address, ""))
	if parsed.Host == "localhost" {
		parsed.Host = "127.0.0.1"
	}
	_, notIP := netip.ParseAddr(parsed.Host)
	if err != nil || !strings.HasPrefix(parsed.Network, "tcp") || parsed.Host != "" && notIP != nil {
		w.omit("", "the listener "+address)
		return nil
	}
	parsed.Network = network
	return []any{parsed.String()}
}

func (w *rewriter) routes(holder object) { filter(holder, "routes", w.route) }

func (w *rewriter) errorRoutes(holder object) {
	w.only(child(holder, "errors"), fields{kept: "routes"}, "the errors option")
	w.routes(child(holder, "errors"))
}

// route reports whether the route can run.
func (w *rewriter) route(route object) bool {
	w.only(route, fields{kept: "group match handle terminal"}, "the route option")
	for _, set := range children(route, "match") {
		if !w.matchers(set) {
			return false
		}
	}
	filter(route, "handle", w.handler)
	return true
}

// matchers reports whether all of a set's matchers can run.
func (w *rewriter) matchers(set object) bool {
	for _, name := range slices.Sorted(maps.Keys(set)) {
		switch name {
		case "not":
			if slices.ContainsFunc(children(set, name), func(inner object) bool { return !w.matchers(inner) }) {
				return false
			}
		case "file":
			w.only(child(set, name), fileMatcherFields, "the file matcher's option")
			w.moveRoot(child(set, name))
		case "nginx_file":
			if test := child(set, name); test != nil {
				test["path"] = w.folder.StandIn(text(test, "path"), w.workDir)
			}
		case "access_list":
			w.only(child(set, name), fields{kept: "rules"}, "the access_list option")
			w.rules(child(set, name))
		default:
			if !w.isAllowed(plainMatchers, "the matcher", name) {
				return false
			}
		}
	}
	return true
}

func (w *rewriter) moveRoot(o object) {
	if root := text(o, "root"); root != "" {
		o["root"] = w.folder.StandIn(root, w.workDir)
	}
}
