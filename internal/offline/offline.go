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
	Port   int
	// Proxies are the server's trusted proxies, if the config lists them.
	Proxies []netip.Prefix

	routes caddyhttp.Handler
	run    run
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
	r := &s.run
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

// Run takes a request through the routes. It fails only if the target is not a path.
func (s *Server) Run(request *Request) (Result, error) {
	if s.routes == nil { // not earlier, since starting the limits adds to the routes
		s.routes = caddycompat.Guarded(s.Server, chain(s.Routes, nothing))
	}
	r := &s.run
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
	r.vars[caddyhttp.ClientIPVarKey] = s.clientOf(request)
	s.serve()
	r.result.Client, _ = r.vars[caddyhttp.ClientIPVarKey].(string)
	return r.result, nil
}

func (s *Server) serve() {
	r := &s.run
	defer func() {
		if cause := recover(); cause == http.ErrAbortHandler { //nolint:errorlint // net/http compares it so too
			r.result.Status = 444 // nginx's word for closing the connection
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

// run is the context and the response writer of the request in hand.
type run struct {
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

const runKey caddy.CtxKey = "limits_offline"

func (r *run) Value(key any) any {
	switch name, _ := key.(caddy.CtxKey); name {
	case caddyhttp.VarsCtxKey:
		return r.vars
	case runKey:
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

func (r *run) placeholder(name string) (any, bool) {
	if name == "http.auth.user.id" && r.result.PassedAuth != "" {
		return r.request.User, true
	}
	return r.base.Get(name)
}

func (r *run) Header() http.Header         { return r.header }
func (r *run) Write(p []byte) (int, error) { return len(p), nil }
func (r *run) WriteHeader(status int)      { r.result.Status = status }

const standInName = "limits_stand_in"

// standIn takes the place of a handler that is left out.
type standIn struct {
	For           string `json:"for"`
	Authenticates bool   `json:"authenticates"`
	Answers       bool   `json:"answers"`
	Status        string `json:"status"`
	picker
}

func (standIn) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.handlers." + standInName, New: func() caddy.Module { return new(standIn) }}
}

func (s *standIn) ServeHTTP(w http.ResponseWriter, request *http.Request, next caddyhttp.Handler) error {
	r := request.Context().Value(runKey).(*run)
	if s.Answers || (s.Authenticates && r.request.Status == http.StatusUnauthorized) {
		r.result.AnsweredBy, r.result.FixedStatus = s.For, s.Status
		w.WriteHeader(r.request.Status)
		return nil
	}
	if s.Authenticates {
		r.result.PassedAuth = s.For
	}
	return next.ServeHTTP(w, request)
}
