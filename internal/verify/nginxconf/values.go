package nginxconf

import (
	"cmp"
	"net"
	"net/netip"
	"regexp"
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/config"
)

// Socket is an address on which nginx listens.
type Socket struct {
	Addr               netip.AddrPort
	TLS, ProxyProtocol bool
}

// ListenAddr reads a listen line's address. It fails for a Unix socket, for QUIC, and for a host
// name, which only a resolver could read.
func ListenAddr(listen *Node) (addr netip.AddrPort, ok bool) {
	host, port, err := net.SplitHostPort(listen.Arg(0))
	if err != nil {
		host, port = strings.Trim(listen.Arg(0), "[]"), "80"
		if strings.Trim(host, "0123456789") == "" {
			host, port = "*", host
		}
	}
	host = cmp.Or(map[string]string{"*": "0.0.0.0", "localhost": "127.0.0.1"}[host], host)
	addr, err = netip.ParseAddrPort(net.JoinHostPort(host, port))
	return addr, err == nil && !slices.Contains(listen.Args, "quic")
}

// Sockets returns where a server listens. An option of one server holds for all on its address.
func (c *Config) Sockets(server *Node) (sockets []Socket) {
	listens := server.Own("listen")
	if listens == nil {
		sockets = []Socket{{Addr: netip.AddrPortFrom(netip.IPv4Unspecified(), 80)}}
	}
	for _, listen := range listens {
		if addr, ok := ListenAddr(listen); ok {
			sockets = append(sockets, Socket{Addr: addr})
		}
	}
	for _, other := range c.Servers() {
		for _, listen := range other.Own("listen") {
			addr, ok := ListenAddr(listen)
			if i := slices.IndexFunc(sockets, func(s Socket) bool { return s.Addr == addr }); ok && i >= 0 {
				sockets[i].TLS = sockets[i].TLS || slices.Contains(listen.Args, "ssl") || other.Value("ssl", "off") == "on"
				sockets[i].ProxyProtocol = sockets[i].ProxyProtocol || slices.Contains(listen.Args, "proxy_protocol")
			}
		}
	}
	return sockets
}

// ParseRange reads an address or a CIDR range.
func ParseRange(text string) (netip.Prefix, bool) {
	if addr, err := netip.ParseAddr(text); err == nil {
		return netip.PrefixFrom(addr, addr.BitLen()), addr.Zone() == ""
	}
	prefix, err := netip.ParsePrefix(text)
	return prefix.Masked(), err == nil
}

// ParseSize reads a size such as 50k. It returns 0 for anything else.
func ParseSize(text string) int64 {
	if size, ok := config.Size(text); ok {
		return size
	}
	return 0
}

// VariablePattern finds a variable. Its name is in the first or the second group.
var VariablePattern = regexp.MustCompile(`\$(?:\{(\w+)\}|(\w+))`)

func variableName(word string) string { return strings.ToLower(strings.Trim(word, "${}")) }

// Variables returns the names of the variables in the texts, in lower case.
func Variables(texts ...string) (names []string) {
	for _, text := range texts {
		if strings.Contains(text, "$") {
			for _, word := range VariablePattern.FindAllString(text, -1) {
				names = append(names, variableName(word))
			}
		}
	}
	return names
}

// Variable returns the name of the variable that a map or geo defines.
func (n *Node) Variable() string { return variableName(n.Arg(-1)) }

// Source returns the text that a map or geo looks up.
func (n *Node) Source() string {
	if len(n.Args) == 1 {
		return "$remote_addr"
	}
	return n.Arg(0)
}

// Sets returns the set lines that assign a variable.
func (c *Config) Sets(variable string) []*Node { return c.sets[variable] }

// Reads returns the variables on which a line depends, through zones, tables and set lines.
func (c *Config) Reads(line *Node) []string {
	pending := Variables(line.Args...)
	switch line.Name {
	case "set":
		pending = Variables(line.Arg(1))
	case "limit_req", "limit_conn":
		if zone := c.Zone(line); zone != nil {
			pending = Variables(zone.Arg(0))
		}
	}
	var names []string
	for ; len(pending) > 0; pending = pending[1:] {
		name := pending[0]
		if slices.Contains(names, name) {
			continue
		}
		names = append(names, name)
		if table := c.Tables[name]; table != nil {
			pending = append(pending, Variables(table.Source())...)
			for _, entry := range table.Block {
				pending = append(pending, Variables(entry.Args...)...)
			}
		}
		for _, set := range c.sets[name] {
			pending = append(pending, Variables(set.Arg(1))...)
		}
	}
	return names
}
