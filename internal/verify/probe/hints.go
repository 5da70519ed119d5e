package probe

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	limitsconfig "github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/verify/nginxconf"
)

// hints are the addresses, paths, hosts and table entries that only the Caddy config names. An
// edit that adds an allow line or a route shows on no request made from nginx's lines alone.
type hints struct {
	ranges, paths, hosts []string
	// entries holds keys by the name of their table's variable.
	entries map[string][]string
	known   map[string]bool
}

// maxHints bounds the ranges, the paths and the hosts that are tried.
const maxHints = 50

func readHints(config *nginxconf.Config, caddyJSON []byte) hints {
	h := hints{entries: map[string][]string{}, known: map[string]bool{}}
	for _, n := range config.Nodes {
		for _, arg := range n.Args {
			h.known[arg] = true
		}
		if n.Name == "map" || n.Name == "geo" {
			for _, entry := range n.Block {
				h.known[n.Variable()+" "+entry.Name] = true
			}
		}
	}
	var tree any
	_ = json.Unmarshal(caddyJSON, &tree) // caddycopy reports a config that is no JSON
	h.collect(tree)
	return h
}

func (h *hints) collect(value any) {
	switch value := value.(type) {
	case []any:
		for _, item := range value {
			h.collect(item)
		}
	case map[string]any:
		for _, name := range slices.Sorted(maps.Keys(value)) {
			h.field(value, name)
			h.collect(value[name])
		}
	}
}

// words returns a JSON string's words, or a list's strings.
func words(value any) (list []string) {
	if text, ok := value.(string); ok {
		return strings.Fields(text)
	}
	items, _ := value.([]any)
	for _, item := range items {
		if text, ok := item.(string); ok {
			list = append(list, text)
		}
	}
	return list
}

// tableEntries notes the keys of a geo or map.
func (h *hints) tableEntries(table map[string]any) {
	variable := strings.ToLower(strings.TrimPrefix(fmt.Sprint(table["name"]), "$"))
	var entries limitsconfig.Entries
	if data, err := json.Marshal(table["entries"]); err != nil || json.Unmarshal(data, &entries) != nil {
		return // another module's field of that name
	}
	for _, entry := range entries {
		if !h.known[variable+" "+entry[0]] {
			h.entries[variable] = append(h.entries[variable], entry[0])
		}
	}
}

func (h *hints) field(object map[string]any, name string) {
	if name == "entries" {
		h.tableEntries(object)
		return
	}
	_, isList := object[name].([]any) // as a path matcher is, and a file's path is not
	for _, word := range words(object[name]) {
		if h.known[word] {
			continue
		}
		_, isRange := nginxconf.ParseRange(word)
		switch modifier, _ := object["modifier"].(string); {
		case isRange:
			h.ranges = append(h.ranges, word)
		case name == "host":
			h.hosts = append(h.hosts, hostsMatching(word)...)
		case strings.HasPrefix(name, "pattern") && strings.HasPrefix(modifier, "~"):
			h.paths = append(h.paths, pathsMatching(word, false, "/")...)
		case strings.HasPrefix(name, "pattern") || name == "path" && isList:
			h.paths = append(h.paths, "/"+strings.TrimPrefix(strings.ReplaceAll(word, "*", "verify"), "/"))
		default:
			continue
		}
		h.known[word] = true
	}
}

// hinted tries the hints at a server: each range at every scope, and each path and host once.
func (p *Plan) hinted(server *nginxconf.Node) {
	for _, scope := range scopes(server) {
		for _, text := range pickEvenly(p.hints.ranges, maxHints) {
			for _, client := range edges(text, false) {
				if base, ok := p.base[scope]; ok {
					r := base.WithClient(client)
					r.FixedClient = true
					p.add(r)
					if header := realIPHeader(scope); header != "proxy_protocol" && !isTrusted(scope, client) {
						p.add(r.WithHeader(header, unlistedClient.String())) // Caddy alone may trust it as a proxy
					}
				}
			}
		}
	}
	base := p.base[server]
	for _, path := range pickEvenly(p.hints.paths, maxHints) {
		if !strings.ContainsAny(path, "{$") {
			p.addPath(base, path)
			r := base.withPath(path)
			r.Odd = isOdd(path)
			p.addForLimits(r)
		}
	}
	for _, base.Host = range pickEvenly(p.hints.hosts, maxHints) {
		if !strings.ContainsAny(base.Host, "{$:/") {
			p.add(base)
		}
	}
}

// hintedEntries returns the keys that only Caddy's table of that name has.
func (p *Plan) hintedEntries(table *nginxconf.Node) (entries []nginx.Statement) {
	for _, key := range pickEvenly(p.hints.entries[table.Variable()], maxHints) {
		entries = append(entries, nginx.Statement{At: table.At, Name: key})
	}
	return entries
}
