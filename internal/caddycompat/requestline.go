package caddycompat

import (
	"net/http"
	"net/netip"
	"strings"
	"unicode"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

// entrance stands before all of a server's routes. It is one frame on the stack, however many hooks it has.
type entrance struct {
	routes  caddyhttp.Handler
	guarded bool
	hooks   []func(http.ResponseWriter, *http.Request) bool
}

func (e *entrance) ServeHTTP(w http.ResponseWriter, r *http.Request) error {
	if e.answers(w, r) {
		return nil
	}
	if direct, ok := e.routes.(caddyhttp.HandlerFunc); ok { // which spares the stack another
		return direct(w, r)
	}
	return e.routes.ServeHTTP(w, r)
}

// answers refuses what Go lets in and a backend may read otherwise than the routes do, and then asks
// the hooks. It writes the status itself, since handle_errors could pass the same request on.
func (e *entrance) answers(w http.ResponseWriter, r *http.Request) bool {
	if e.guarded {
		if !validMethod(r.Method) || !validTarget(r) || !validHost(r.Host) || r.TLS != nil && !validServerName(r.TLS.ServerName) {
			w.WriteHeader(http.StatusBadRequest)
			return true
		}
		if r.URL.Path == "" && r.Method != http.MethodConnect {
			r.URL.Path = "/" // a backend is asked for "/" when the target is "http://host"
		}
	}
	for _, answers := range e.hooks {
		if answers(w, r) {
			return true
		}
	}
	return false
}

// guardedErrors guards handle_errors. It leaves out the Host, which a handler may have changed.
type guardedErrors struct{ routes caddyhttp.Handler }

func (g guardedErrors) ServeHTTP(w http.ResponseWriter, r *http.Request) error {
	if !validMethod(r.Method) || !validTarget(r) {
		w.WriteHeader(http.StatusBadRequest)
		return nil
	}
	return g.routes.ServeHTTP(w, r)
}

// validMethod is nginx's rule. Many backends read "post" as POST.
func validMethod(method string) bool {
	for _, c := range []byte(method) {
		if (c < 'A' || c > 'Z') && c != '_' && c != '-' {
			return false
		}
	}
	return true
}

// validTarget takes the four forms of RFC 9112. Go also takes "x:http://h/admin", which has no path
// for the routes to match, and which reverse_proxy sends on as "http://h/admin".
func validTarget(r *http.Request) bool {
	switch target := r.URL; {
	case target.Opaque != "":
		return false
	case target.Scheme != "" && target.Host == "":
		return false
	case target.Path == "*":
		return r.Method == http.MethodOptions
	case target.Path == "":
		return target.Host != ""
	}
	return r.URL.Path[0] == '/'
}

// validServerName takes only ASCII. Caddy's strict_sni_host takes a name with a long s or a Kelvin sign
// for the Host with an s or a k, although the handshake has not used that site's client_auth.
func validServerName(name string) bool {
	return !strings.ContainsFunc(name, func(c rune) bool { return c > unicode.MaxASCII })
}

// validHost takes a name or an IPv6 address in brackets, and then perhaps a port. Caddy matches
// "staff.test:80:80" to no named site, while a backend reads it as staff.test.
func validHost(host string) bool {
	name := host
	if colon := strings.LastIndexByte(host, ':'); colon >= 0 && host[len(host)-1] != ']' {
		if strings.TrimLeft(host[colon+1:], "0123456789") != "" {
			return false
		}
		name = host[:colon]
	}
	if len(name) > 2 && name[0] == '[' && name[len(name)-1] == ']' {
		address, err := netip.ParseAddr(name[1 : len(name)-1])
		return err == nil && address.Is6()
	}
	for i, c := range []byte(name) {
		if c == ':' || c == '[' || c == ']' || c == '.' && i > 0 && name[i-1] == '.' {
			return false
		}
	}
	return true
}
