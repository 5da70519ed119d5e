// Package probe makes requests from an nginx configuration: some for each server, location, range,
// table entry and condition. It only guesses where a request will go; nginx says where it went.
package probe

import (
	"fmt"
	"net/netip"
	"net/url"
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/verify/nginxconf"
)

// Request is one request for both servers. Its With methods return a changed copy.
type Request struct {
	Socket nginxconf.Socket
	// Client is the address that the connection comes from, or that its PROXY header names.
	Client netip.Addr
	// Balancer, if set, is the trusted sender of that PROXY header.
	Balancer netip.Addr
	// Forwarded is set if Client is a trusted proxy, and a header names the client behind it.
	Forwarded bool

	Method, Host, Target string
	Header               []Field
	BodySize             int64
	Chunked              bool
	// BackendStatus is what a backend will answer. Zero means 200.
	BackendStatus int

	// Scope is the server or location that it is meant for, and For the line that it was made for.
	Scope *nginxconf.Node
	For   nginx.Position
	// Odd is set if it is malformed, or spells its path in an unusual way, on purpose.
	Odd bool
	// ForLimits is set on those that are also used to look for limits.
	ForLimits bool
	// FixedClient is set if another client would not test the same line.
	FixedClient bool
}

// Field is a header line.
type Field struct{ Name, Value string }

// Get returns a header's value.
func (r Request) Get(name string) string {
	for _, field := range r.Header {
		if strings.EqualFold(field.Name, name) {
			return field.Value
		}
	}
	return ""
}

// WithHeader sets a header, or removes it if value is empty.
func (r Request) WithHeader(name, value string) Request {
	r.Header = slices.DeleteFunc(slices.Clone(r.Header), func(f Field) bool { return strings.EqualFold(f.Name, name) })
	if value != "" {
		r.Header = append(r.Header, Field{name, value})
	}
	return r
}

// WithClient changes the client, also where a proxy's header names it.
func (r Request) WithClient(client netip.Addr) Request {
	if r.Forwarded {
		return r.WithHeader(realIPHeader(r.Scope), client.String())
	}
	r.Client = client
	return r
}

// Path returns the target without its query.
func (r Request) Path() string {
	path, _, _ := strings.Cut(r.Target, "?")
	return path
}

// withPath takes a path that is not yet escaped.
func (r Request) withPath(path string) Request {
	r.Target = (&url.URL{Path: path}).EscapedPath() + r.Target[len(r.Path()):]
	return r
}

func (r Request) withTarget(target string) Request {
	r.Target = target
	return r
}

func (r Request) withMethod(method string) Request {
	r.Method = method
	if method == "POST" || method == "PUT" || method == "PATCH" {
		r.BodySize = 5000
	}
	return r
}

func (r Request) odd() Request {
	r.Odd = true
	return r
}

// URL returns the request's address as a person would type it.
func (r Request) URL() string {
	if r.Socket.TLS {
		return "https://" + r.HostHeader() + r.Target
	}
	return "http://" + r.HostHeader() + r.Target
}

// HostHeader returns the host, with the port unless that is the scheme's own.
func (r Request) HostHeader() string {
	port := r.Socket.Addr.Port()
	if r.Host == "" || port == 443 && r.Socket.TLS || port == 80 && !r.Socket.TLS {
		return r.Host
	}
	return fmt.Sprint(r.Host, ":", port)
}

// String describes the request on one line.
func (r Request) String() string {
	text := fmt.Sprint(r.Method, " ", r.URL(), " from ", r.Client)
	if !r.Socket.Addr.Addr().IsUnspecified() {
		text += fmt.Sprint(" to ", r.Socket.Addr)
	}
	for _, field := range r.Header {
		text += fmt.Sprintf(", %s: %s", field.Name, nginx.Excerpt(field.Value))
	}
	if r.BodySize > 0 {
		text += fmt.Sprintf(", with a body of %d bytes", r.BodySize)
	}
	if r.Chunked {
		text += " in chunks"
	}
	if r.BackendStatus != 0 {
		text += fmt.Sprint(", when the backend answers ", r.BackendStatus)
	}
	return text
}

// isSendable reports whether the request can be written as one HTTP request.
func (r Request) isSendable() bool {
	isControl := func(c rune) bool { return c < ' ' || c == 0x7f }
	line := r.Method + r.Host + r.Target
	return r.Method != "" && strings.HasPrefix(r.Target, "/") && !strings.ContainsFunc(line, isControl) && !strings.Contains(line, " ") &&
		!slices.ContainsFunc(r.Header, func(f Field) bool { return strings.ContainsFunc(f.Name+f.Value, isControl) })
}
