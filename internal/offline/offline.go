// Package offline runs requests through a config's real routes and limits without serving them.
// Handlers that make content have stand-ins; nothing is started, listened on or contacted.
package offline

import (
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"sync"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddylimits/caddy-limits/internal/caddycompat"
)

// Request is a request to run.
type Request struct {
	Method, Host string
	// Proto is HTTP/1.1 by default.
	Proto string
	// Target is the path and query as sent.
	Target string
	Header http.Header
	// Peer is the address and port that the connection comes from.
	Peer string
	// Client is the client address. If it is empty, Caddy works it out from Peer and Header.
	Client string
	// User is whom authentication finds.
	User string
	// Status is what the content answers. With 401, authentication fails.
	Status int
}

// Result is how a request ended.
type Result struct {
	Status int
	// AnsweredBy is the content handler that the request reached, if any, and FixedStatus the
	// status written in its config.
	AnsweredBy, FixedStatus string
	// PassedAuth is the authentication that was taken to succeed, if any.
	PassedAuth string
	// Client is the client address that the request ended with.
	Client string
}

// Config is a loaded config.
type Config struct {
	// Context gives the apps, provisioned and not started.
	Context caddy.Context
	Servers []*Server
}

// Server runs the requests of one of the config's servers. It is not safe for concurrent use.
type Server struct {
	*caddyhttp.Server
	Secure bool
	// Port is the first that it listens on.
	Port int
	// Proxies are the server's trusted proxies, if the config lists them.
	Proxies []netip.Prefix

	routes  caddyhttp.Handler
	current requestState
}

// registerModules is not an init function, so that a running server cannot load these modules.
var registerModules = sync.OnceFunc(func() {
	caddy.RegisterModule(standIn{})
	caddy.RegisterModule(warningCore{})
})

// Load provisions a JSON config.
func Load(config []byte) (*Config, error) {
	registerModules()
	stripped, secure, err := strip(config)
	if err != nil {
		return nil, err
	}
	var parsed caddy.Config
	if err := json.Unmarshal(caddy.RemoveMetaFields(stripped), &parsed); err != nil {
		return nil, err
	}
	parsed.Logging = Logging()
	loaded := &Config{}
	if loaded.Context, err = caddy.ProvisionContext(&parsed); err != nil {
		return nil, err
	}
	app, err := loaded.Context.App("http")
	if err != nil {
		return nil, err
	}
	for name, server := range app.(*caddyhttp.App).Servers {
		s := newServer(server, secure[name])
		if s.Proxies, err = proxiesOf(stripped, name); err != nil {
			return nil, err
		}
		loaded.Servers = append(loaded.Servers, s)
	}
	return loaded, nil
}

func newServer(server *caddyhttp.Server, secure bool) *Server {
	s := &Server{Server: server, Secure: secure}
	if address, err := caddy.ParseNetworkAddress(cmp.Or(server.Listen...)); err == nil {
		s.Port = int(address.StartPort)
	}

	// Preparing a request costs more than judging it, so one is prepared and used again.
	r := &s.current
	r.header, r.base = http.Header{}, caddy.NewReplacer()
	local := context.WithValue(context.Background(), http.LocalAddrContextKey, &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: s.Port})
	r.http = caddyhttp.PrepareRequest((&http.Request{URL: &r.url}).WithContext(local), r.base, r, server)
	r.Context = r.http.Context()
	r.vars, r.groups = r.Context.Value(caddyhttp.VarsCtxKey).(map[string]any), map[string]struct{}{}
	*r.http = *r.http.WithContext(r)
	if s.Secure {
		r.http.TLS = &tls.ConnectionState{HandshakeComplete: true, Version: tls.VersionTLS13}
	}
	return s
}

// ListensOn reports whether any of the server's addresses has the port.
func (s *Server) ListensOn(port int) bool {
	return slices.ContainsFunc(s.Listen, func(listen string) bool {
		address, err := caddy.ParseNetworkAddress(listen)
		return err == nil && int(address.StartPort) <= port && port <= int(address.EndPort)
	})
}

// KeepsHeader reports whether Caddy lets a header reach the routes. One whose name has an underscore
// or a dot must be expected. Run does not check, since a logged header has got that far.
func (s *Server) KeepsHeader(name string) bool {
	name = strings.ToLower(name)
	isExpected := func(entry string) bool {
		prefix, isGlob := strings.CutSuffix(strings.ToLower(entry), "*")
		return name == prefix || isGlob && strings.HasPrefix(name, prefix)
	}
	hasUnderscore, hasDot := strings.Contains(name, "_"), strings.Contains(name, ".")
	return !hasUnderscore && !hasDot ||
		hasUnderscore && slices.ContainsFunc(s.ExpectedUnderscoreHeaders, isExpected) ||
		hasDot && slices.ContainsFunc(s.ExpectedDotHeaders, isExpected)
}

// Run takes a request through the routes. It fails only if the target is not a path.
func (s *Server) Run(request *Request) (Result, error) {
	if s.routes == nil { // not earlier, since starting the limits adds to the routes
		s.routes = caddycompat.Guarded(s.Server, chain(s.Routes, emptyHandler))
	}
	r := &s.current
	if err := parseTarget(request.Target, &r.url); err != nil {
		return Result{}, err
	}
	r.request, r.result, r.replacer, r.sent = request, Result{}, nil, r.url
	r.http.Method, r.http.Host, r.http.RequestURI, r.http.RemoteAddr = request.Method, request.Host, request.Target, request.Peer
	r.http.URL, r.http.Header, r.http.Proto = &r.url, request.Header, cmp.Or(request.Proto, "HTTP/1.1")
	r.http.ProtoMajor, r.http.ProtoMinor, _ = http.ParseHTTPVersion(r.http.Proto)
	clear(r.vars)
	clear(r.groups)
	clear(r.header)
	// The limits correct Caddy's reading of a header only if they know that the peer is trusted.
	r.vars[caddyhttp.ClientIPVarKey], r.vars[caddyhttp.TrustedProxyVarKey] = s.clientOf(request)
	s.serve()
	r.result.Client, _ = r.vars[caddyhttp.ClientIPVarKey].(string)
	return r.result, nil
}

func (s *Server) serve() {
	r := &s.current
	defer func() {
		if cause := recover(); cause == http.ErrAbortHandler { //nolint:errorlint // net/http compares it so too
			r.result.Status = 444 // nginx's status for closing the connection
		} else if cause != nil {
			panic(cause)
		}
	}()
	if err := s.routes.ServeHTTP(r, r.http); err != nil {
		r.result.Status = caddyhttp.Error(http.StatusInternalServerError, err).StatusCode
	}
}

func parseTarget(target string, into *url.URL) error {
	if path, query, _ := strings.Cut(target, "?"); strings.HasPrefix(path, "/") && !strings.Contains(path, "%") {
		*into = url.URL{Path: path, RawQuery: query}
		return nil
	}
	parsed, err := url.ParseRequestURI(target)
	if err == nil {
		*into = *parsed
	}
	return err
}

// requestState is the context and the response writer of the current request.
type requestState struct {
	context.Context
	request   *Request
	result    Result
	http      *http.Request
	url, sent url.URL
	header    http.Header
	vars      map[string]any
	groups    map[string]struct{}
	// base reads the request; replacer also has what handlers add, and is made when first wanted.
	base, replacer *caddy.Replacer
}

const stateKey caddy.CtxKey = "limits_offline"

func (r *requestState) Value(key any) any {
	switch name, _ := key.(caddy.CtxKey); name {
	case caddyhttp.VarsCtxKey:
		return r.vars
	case stateKey:
		return r
	case caddycompat.RouteGroupsKey:
		return r.groups
	case caddyhttp.ErrorCtxKey:
		return nil
	case caddyhttp.OriginalRequestCtxKey:
		return http.Request{Method: r.request.Method, RemoteAddr: r.request.Peer, RequestURI: r.request.Target, URL: &r.sent}
	case caddy.ReplacerCtxKey:
		if r.replacer == nil {
			r.replacer = caddy.NewEmptyReplacer()
			r.replacer.Map(r.placeholder)
		}
		return r.replacer
	}
	return r.Context.Value(key)
}

func (r *requestState) placeholder(name string) (any, bool) {
	if name == "http.auth.user.id" && r.result.PassedAuth != "" {
		return r.request.User, true
	}
	return r.base.Get(name)
}

func (r *requestState) Header() http.Header         { return r.header }
func (r *requestState) Write(p []byte) (int, error) { return len(p), nil }
func (r *requestState) WriteHeader(status int)      { r.result.Status = status }
