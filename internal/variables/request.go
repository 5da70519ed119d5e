// Package variables compiles text with nginx variables and Caddy placeholders, and the geo and
// map blocks that define more of them. Everything is parsed at load; a request only appends bytes.
package variables

import (
	"net"
	"net/http"
	"net/netip"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddylimits/caddy-limits/internal/addrlist"
	"github.com/caddylimits/caddy-limits/internal/forwarded"
	"github.com/caddylimits/caddy-limits/internal/pattern"
)

// Request is a request as variables see it. It may be used again after Reset.
type Request struct {
	HTTP *http.Request
	// Vars is Caddy's table of the request's variables.
	Vars map[string]any
	// Upstream is set for a request on its way out.
	Upstream Upstream
	// Response is set by whoever evaluates text after the response, such as a line's settle=.
	Response Response
	// Regexes is the request's time for regexes, in maps, conditions and locations together.
	Regexes pattern.Budget
	// Err is set by a variable that could not be evaluated. The request must then be refused.
	Err error

	client  netip.Addr
	buffer  []byte
	matches []cachedMatch // by the number of the map
	groups  []string      // of the map entry whose value is being evaluated
	key     keyState
	mapped  bool // the last geo or map gave plain text of its own
}

// Point makes the variables read r, which may have been rewritten since they last did.
func (r *Request) Point(request *http.Request, vars map[string]any) {
	r.HTTP, r.Vars, r.client = request, vars, netip.Addr{}
}

// Reset forgets the request, and keeps the buffers unless long headers have made them large.
func (r *Request) Reset() {
	const keep = 16 << 10
	r.HTTP, r.Vars, r.Upstream, r.Err = nil, nil, Upstream{}, nil
	r.Response, r.Regexes = Response{}, pattern.Budget{}
	if cap(r.buffer) > keep {
		r.buffer, r.matches = nil, nil
	}
	for i := range r.matches {
		r.matches[i].valid = false
	}
}

// Client returns Caddy's client_ip. It is not valid for a client that has no IP address.
func (r *Request) Client() netip.Addr {
	if !r.client.IsValid() {
		text, _ := r.Vars[caddyhttp.ClientIPVarKey].(string)
		var ok bool
		if r.client, ok = addrlist.ParseAddr(text); !ok {
			r.client = r.Peer()
		}
	}
	return r.client
}

// Peer returns the address that the request comes from, before any proxy's header is read.
func (r *Request) Peer() netip.Addr { return forwarded.Peer(r.HTTP).Addr() }

// canonical removes an IPv4 mapping and an IPv6 zone, so that each address has one form.
func canonical(address netip.Addr) netip.Addr {
	if address.Is4() {
		return address
	}
	return address.Unmap().WithZone("")
}

// OverUnixSocket reports whether the request came to a Unix socket.
func (r *Request) OverUnixSocket() bool {
	_, ok := LocalAddr(r.HTTP).(*net.UnixAddr)
	return ok
}

// LocalAddr returns the address that the request came to, or nil.
func LocalAddr(r *http.Request) net.Addr {
	address, _ := r.Context().Value(http.LocalAddrContextKey).(net.Addr)
	return address
}
