package nginxcopy

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/verify/backend"
	"github.com/caddylimits/caddy-limits/internal/verify/nginxconf"
)

// A listenerKey is one of the configuration's addresses, for one of a server's two copies.
type listenerKey struct {
	addr      netip.AddrPort
	forwarded bool
}

// server writes a server once or twice. A request gives its client's address in a PROXY header,
// which uses up nginx's one real_ip_header. So a second copy, on other ports, has the server's
// own real_ip lines, and takes the requests that come from a trusted proxy.
func (w *writer) server(n *nginxconf.Node) {
	for _, listen := range n.Own("listen") {
		if _, ok := nginxconf.ListenAddr(listen); !ok && !slices.Contains(listen.Args, "quic") {
			w.omit(listen.Statement)
		}
	}
	if len(w.config.Sockets(n)) == 0 {
		return // with no listen line, nginx would take port 80
	}
	w.serverCopy(n)
	if slices.ContainsFunc(w.config.Nodes, func(line *nginxconf.Node) bool { return line.Name == "set_real_ip_from" }) {
		w.forwarded = true
		w.serverCopy(n)
		w.forwarded = false
	}
}

func (w *writer) serverCopy(n *nginxconf.Node) {
	w.at = n.At
	w.open("server")
	for _, socket := range w.config.Sockets(n) {
		w.listen(n, socket)
	}
	if w.forwarded {
		w.line("real_ip_header", n.Value("real_ip_header", "X-Real-IP"))
		w.line("real_ip_recursive", n.Value("real_ip_recursive", "off"))
		trusted := n.Inherited("set_real_ip_from")
		for _, line := range trusted {
			if _, ok := nginxconf.ParseRange(line.Arg(0)); ok {
				w.line(line.Name, line.Arg(0))
			}
		}
		if trusted != nil {
			w.line("set_real_ip_from", "127.0.0.1")
		} else {
			w.line("set_real_ip_from", "unix:") // so as not to inherit the first copy's
		}
	}
	w.children(n)
	w.close()
}

func (w *writer) listen(server *nginxconf.Node, socket nginxconf.Socket) {
	at := listenerKey{socket.Addr, w.forwarded}
	var options []string
	if w.ports[at] == 0 {
		w.ports[at] = w.freePort()
		options = []string{"sndbuf=64k", "backlog=4096"} // a small buffer lets an unread download stall
	}
	if socket.TLS {
		options = append(options, "ssl")
	}
	for _, line := range server.Own("listen") {
		addr, ok := nginxconf.ListenAddr(line)
		if ok && addr == socket.Addr && (slices.Contains(line.Args, "default_server") || slices.Contains(line.Args, "default")) {
			w.at, options = line.At, append(options, "default_server")
		}
	}
	w.line("listen", append([]string{fmt.Sprint("127.0.0.1:", w.ports[at]), "proxy_protocol"}, options...)...)
}

// freePort keeps the port until all are chosen, so that no two are the same.
func (w *writer) freePort() int {
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		w.err = cmp.Or(w.err, err)
		return 0
	}
	w.reserved = append(w.reserved, ln)
	return ln.Addr().(*net.TCPAddr).Port
}

func (w *writer) standIn(upstream string) string {
	addr, err := w.backends.For(upstream)
	w.err = cmp.Or(w.err, err)
	return addr
}

func withPort(address, port string) string {
	if _, _, err := net.SplitHostPort(address); err != nil && !strings.HasPrefix(address, "unix:") {
		return address + ":" + port
	}
	return address
}

// upstream replaces a whole group with one stand-in, since the two servers need not pick the same member.
func (w *writer) upstream(n *nginxconf.Node) {
	w.open("upstream", n.Arg(0))
	w.line("server", w.standIn(groupName(n)))
	w.close()
}

func groupName(upstream *nginxconf.Node) string {
	var members []string
	for _, s := range upstream.Block {
		if s.Name == "server" && len(s.Args) > 0 && !slices.Contains(s.Args, "down") {
			members = append(members, withPort(s.Args[0], "80"))
		}
	}
	return backend.Name(members)
}

var passTarget = regexp.MustCompile(`(?is)^((?:https?|grpcs?)://)?(unix:[^:]*:?|[^/?]*)(.*)$`)

// pass points a proxy_pass, grpc_pass or fastcgi_pass at a stand-in.
func (w *writer) pass(n *nginxconf.Node) {
	parts := passTarget.FindStringSubmatch(n.Arg(0))
	scheme, host, path := parts[1], parts[2], parts[3]
	if n.Name != "proxy_pass" {
		path = ""
	}
	// What follows a Unix socket's name may be any text, which must not extend a stand-in's address.
	endsAddress := path == "" || path[0] == '/' || path[0] == '?'
	isGroup := slices.ContainsFunc(w.config.HTTP.Own("upstream"), func(u *nginxconf.Node) bool {
		return u.Block != nil && strings.EqualFold(u.Arg(0), host)
	})
	switch {
	case n.Name == "proxy_pass" && (strings.Contains(host, "$") || !endsAddress):
		w.variablePass(n)
	case strings.Contains(host, "$"):
		w.line(n.Name, scheme+w.standIn(backend.Variable))
	case isGroup:
		w.line(n.Name, scheme+host+path)
	default:
		port := "80"
		if strings.HasSuffix(scheme, "s://") {
			port = "443"
		}
		w.line(n.Name, scheme+w.standIn(withPort(strings.TrimSuffix(host, ":"), port))+path)
	}
}

// variablePass has a map replace the address in the URL that a request makes. Whatever that URL
// is, the result names a stand-in or a group of them.
func (w *writer) variablePass(n *nginxconf.Node) {
	result := fmt.Sprint("$verify_url_", len(w.later))
	entries := []nginx.Statement{{Name: "volatile"}}
	for _, group := range w.config.HTTP.Own("upstream") {
		if group.Block != nil {
			pattern := `~*^(?<verify_scheme>https?://)` + regexp.QuoteMeta(group.Arg(0)) + `(?<verify_path>[/?].*)?$`
			entries = append(entries, nginx.Statement{Name: pattern, Args: []string{"${verify_scheme}" + group.Arg(0) + "$verify_path"}})
		}
	}
	entries = append(entries, nginx.Statement{
		Name: `~*^(?<verify_scheme>https?://)(?<verify_upstream>unix:[^:]*|[^/?]+):?(?<verify_path>[/?].*)?$`,
		Args: []string{"${verify_scheme}" + w.standIn(backend.Variable) + "$verify_path"},
	})
	w.later = append(w.later, nginx.Statement{At: n.At, Name: "map", Args: []string{n.Arg(0), result}, Block: entries})
	w.line(n.Name, result)
}

// addUpstreamHeader tells the stand-in which upstream a variable chose. The header is added only to
// blocks that have proxy_set_header lines, since one such line stops the outer ones being inherited.
func (w *writer) addUpstreamHeader(block *nginxconf.Node) {
	if block.Name == "http" {
		// This regex defines the variable even if no proxy_pass needs it.
		w.verbatim(nginx.Statement{Name: "map", Args: []string{"", "$verify_unused"}, Block: []nginx.Statement{{Name: "~(?<verify_upstream>.)", Args: []string{""}}}})
	}
	if block.Name == "http" || block.Own("proxy_set_header") != nil {
		w.line("proxy_set_header", backend.ChosenHeader, "$verify_upstream")
	}
}
