package model

import (
	"net"
	"net/netip"
	"strconv"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/nginx"
)

// A Socket is an address that servers listen on.
type Socket struct {
	Host string // empty for all addresses, or as Caddy's bind takes it
	Port string
}

// ParseListen reads the address of a listen directive.
func ParseListen(s nginx.Statement) (Socket, error) {
	address := s.Args[0]
	if path, ok := strings.CutPrefix(address, "unix:"); ok && IsAddress(address) {
		return Socket{Host: "unix/" + path, Port: "80"}, nil
	}
	if isNumber(address) {
		address = ":" + address
	}
	host, port, err := net.SplitHostPort(WithPort(address, "80"))
	if number, _ := strconv.Atoi(port); err != nil || number < 1 || number > 65535 || host != "" && host != "*" && !IsAddress(address) {
		return Socket{}, s.Errorf("%q is not an address or a port; if this is a template, fill it in first", s.Args[0])
	}
	if ip, err := netip.ParseAddr(host); host == "*" || err == nil && ip.IsUnspecified() {
		host = ""
	} else if ip.Is6() {
		host = "[" + host + "]"
	}
	return Socket{host, strings.TrimLeft(port, "0+")}, nil
}

// ListenAddress is the socket's name in Caddy's servers option.
func (k Socket) ListenAddress() string {
	if strings.HasPrefix(k.Host, "unix/") {
		return k.Host
	}
	return k.Host + ":" + k.Port
}

// ServerNames is never empty: nginx's default name is "".
func ServerNames(server *Scope) []string {
	var list []string
	for _, st := range server.Own["server_name"] {
		for _, name := range st.Args {
			if !strings.HasPrefix(name, "~") {
				name = strings.ToLower(name)
			}
			list = append(list, name)
		}
	}
	if list == nil {
		return []string{""}
	}
	return list
}
