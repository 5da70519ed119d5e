package probe

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/verify/nginxconf"
)

// Plan is the requests for a configuration, and the files that they need.
type Plan struct {
	Requests []Request
	// Files are the real paths that get stand-ins. A folder ends in a slash.
	Files []string

	config      *nginxconf.Config
	hints       hints
	prefix      string // where relative roots start
	defaultRoot string
	// base holds the simplest request for each scope, which the others vary.
	base    map[*nginxconf.Node]Request
	seen    map[string]int // index in Requests
	files   map[string]bool
	covered map[nginx.Position]bool // the lines for which there is a request
	counter uint32
}

// New makes the plan. prefix is nginx's, where relative roots start, and caddyJSON is the other config.
func New(config *nginxconf.Config, prefix string, caddyJSON []byte) *Plan {
	p := &Plan{
		config: config, hints: readHints(config, caddyJSON), prefix: prefix, defaultRoot: defaultRoot(prefix), base: map[*nginxconf.Node]Request{},
		seen: map[string]int{}, files: map[string]bool{}, covered: map[nginx.Position]bool{},
	}
	for _, server := range config.Servers() {
		if sockets := config.Sockets(server); len(sockets) > 0 {
			p.server(server, sockets)
		}
	}
	return p
}

// HasRequestFor reports whether a request was made for a table's entry or a line of an access list.
func (p *Plan) HasRequestFor(line nginx.Position) bool { return p.covered[line] }

func (p *Plan) add(requests ...Request) {
	for _, r := range requests {
		if !r.isSendable() {
			continue
		}
		p.covered[r.For] = true
		r.Forwarded = r.Get(realIPHeader(r.Scope)) != "" && isTrusted(r.Scope, r.Client)
		key := fmt.Sprint(r.Socket, r.Client, r.Method, r.Host, r.Target, r.Header, r.BodySize, r.Chunked, r.BackendStatus)
		if i, ok := p.seen[key]; ok {
			p.Requests[i].ForLimits = p.Requests[i].ForLimits || r.ForLimits
			continue
		}
		p.seen[key], p.Requests = len(p.Requests), append(p.Requests, r)
	}
}

func (p *Plan) addForLimits(r Request) {
	r.ForLimits = true
	p.add(r)
}

// FreshClient returns an address that no earlier request had, from the range kept for benchmarks.
func (p *Plan) FreshClient() netip.Addr {
	p.counter++
	return netip.AddrFrom4([4]byte{198, 18 + byte(p.counter>>16&1), byte(p.counter >> 8), byte(p.counter)})
}

// scopes returns the server and its locations, other than named ones.
func scopes(server *nginxconf.Node) []*nginxconf.Node {
	list := []*nginxconf.Node{server}
	for location := range server.All("location") {
		if modifier, _ := location.Pattern(); modifier != "@" {
			list = append(list, location)
		}
	}
	return list
}

func (p *Plan) server(server *nginxconf.Node, sockets []nginxconf.Socket) {
	main := sockets[max(0, slices.IndexFunc(sockets, func(s nginxconf.Socket) bool { return s.TLS }))]
	hosts := hostsOf(server)
	for _, scope := range scopes(server) {
		r := Request{Socket: main, Method: "GET", Host: hosts[0], Scope: scope, For: scope.At}
		if paths := pathsOf(scope); len(paths) > 0 {
			p.base[scope] = p.admitted(r.withPath(paths[0]))
			if p.config.Echoed == nil {
				p.paths(p.base[scope], paths)
				p.variations(p.base[scope], sockets)
			}
		}
	}
	if p.config.Echoed == nil {
		p.hosts(p.base[server], hosts, sockets)
		p.overlaps(server)
		p.conditionsAndRewrites(server)
		p.accessLists(server)
		p.trustedProxies(server)
		p.bodySizes(server)
		p.serverFiles(server)
		p.hinted(server)
	}
	p.tables(server)
}

// hostsOf returns a host for each of a server's names.
func hostsOf(server *nginxconf.Node) (hosts []string) {
	for _, line := range server.Own("server_name") {
		for _, name := range line.Args {
			if expr, ok := strings.CutPrefix(name, "~"); ok {
				hosts = append(hosts, samples(expr)...)
			} else {
				hosts = append(hosts, hostsMatching(name)...)
			}
		}
	}
	hosts = slices.DeleteFunc(hosts, func(host string) bool { return strings.Trim(host, "_-") == "" || strings.ContainsAny(host, "$:/ @#!") })
	return append(hosts, "unnamed.test")
}

// hostsMatching reads a name that may have a wildcard.
func hostsMatching(name string) []string {
	name = strings.ToLower(name)
	if strings.HasPrefix(name, ".") {
		return []string{name[1:], "a" + name, "a.b" + name}
	}
	return slices.Compact([]string{strings.Replace(name, "*", "a", 1), strings.Replace(name, "*", "a.b", 1)})
}

func (p *Plan) hosts(base Request, hosts []string, sockets []nginxconf.Socket) {
	for _, socket := range sockets {
		r := base
		r.Socket = socket
		for _, r.Host = range append(hosts, strings.ToUpper(hosts[0]), "other."+hosts[0], "192.0.2.1") {
			p.add(r, r.withTarget("/"))
		}
		for _, r.Host = range []string{hosts[0] + ".", "", hosts[0] + "..x"} {
			p.add(r.odd())
		}
	}
	for _, method := range []string{"TRACE", "PROPFIND", "get"} {
		p.add(base.withMethod(method).odd())
	}
}

// variations changes one thing at a time in a scope's base request.
func (p *Plan) variations(base Request, sockets []nginxconf.Socket) {
	scope := base.Scope
	p.addForLimits(base)
	for _, socket := range sockets {
		r := base
		r.Socket = socket
		p.add(r)
	}
	methods := []string{"HEAD", "POST", "PUT", "DELETE", "OPTIONS"}
	for _, except := range scope.Own("limit_except") {
		methods = append(append(methods, "PATCH"), except.Args...)
	}
	for _, method := range methods {
		p.add(base.withMethod(strings.ToUpper(method)))
	}
	p.addForLimits(base.withMethod("POST"))
	chunked := base.withMethod("POST")
	chunked.Chunked = true
	p.add(chunked, base.withTarget(base.Target+"?a=1&b=%2F+c"))
	for _, status := range append([]int{302, 401, 404, 500}, errorPageStatuses(scope)...) {
		r := base
		r.BackendStatus = status
		p.add(r)
	}
	p.add(base.WithHeader("X-Forwarded-For", "203.0.113.9").WithHeader("X-Real-IP", "203.0.113.8").WithHeader("Cookie", "a=1; b=2").
		WithHeader("X_Underscore", "1"))
	full := p.withInputs(base)
	p.addForLimits(full)
	for _, input := range p.KeyInputs(full) { // one header may exempt a request from another's limit
		alone, _ := assignBuiltin(base, input, inputValue)
		p.addForLimits(alone)
	}
	if r, ok := throughProxy(base); ok {
		p.addForLimits(r)
	}
	p.passwords(base)
}

func errorPageStatuses(scope *nginxconf.Node) (statuses []int) {
	for _, line := range scope.Inherited("error_page") {
		for _, arg := range line.Args {
			if status := int(nginxconf.ParseSize(arg)); status >= 400 && status < 600 {
				statuses = append(statuses, status)
			}
		}
	}
	return statuses
}

// maxBodySize bounds the client_max_body_size whose edge is tried.
const maxBodySize = 64 << 20

// bodySizes tries both edges of each size limit, at one scope that has a backend.
func (p *Plan) bodySizes(server *nginxconf.Node) {
	tried := map[int64]bool{}
	for _, scope := range scopes(server) {
		size := nginxconf.ParseSize(scope.Value("client_max_body_size", "1m"))
		base, ok := p.base[scope]
		if !ok || tried[size] || scope.Own("proxy_pass", "fastcgi_pass") == nil || scope.Inherited("internal") != nil {
			continue
		}
		tried[size] = true
		r := base.withMethod("POST")
		if size == 0 || size > maxBodySize {
			r.BodySize = 2 << 20
			p.add(r)
			continue
		}
		if line := scope.Inherited("client_max_body_size"); line != nil {
			r.For = line[0].At
		}
		for _, r.BodySize = range []int64{size, size + 1} {
			p.add(r)
		}
	}
}

// Logged is a request from an access log. Its host may be unknown.
type Logged struct {
	Client               netip.Addr
	Method, Host, Target string
	Header               []Field
}

// AddLogged sends a logged request to the server of its host, or else to the one with most locations.
func (p *Plan) AddLogged(logged Logged) {
	host, _, _ := strings.Cut(strings.ToLower(logged.Host), ":")
	var best Request
	bestScore := 0
	for _, server := range p.config.Servers() {
		score := len(scopes(server))
		if slices.Contains(hostsOf(server), host) {
			score += len(p.config.Nodes)
		}
		if base, ok := p.base[server]; ok && score > bestScore {
			best, bestScore = base, score
		}
	}
	if bestScore == 0 {
		return
	}
	r := best.withMethod(logged.Method).withTarget(logged.Target)
	r.Client, r.For, r.FixedClient = logged.Client, nginx.Position{}, true
	if host != "" {
		r.Host = host
	}
	for _, field := range logged.Header {
		r = r.WithHeader(field.Name, field.Value)
	}
	r.Odd = isOdd(r.Path())
	p.add(r)
	p.copyRealFile(r)
}
