package caddycompat

import (
	"cmp"
	"encoding/json"
	"errors"
	"net"
	"reflect"
	"slices"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

func init() { caddy.RegisterModule(emptyWrapper{}) }

// tlsWrapper is the module that marks where TLS stands among a server's listener wrappers.
const tlsWrapper = "caddy.listeners.tls"

type wrapperFunc func(net.Listener) net.Listener

func (f wrapperFunc) WrapListener(listener net.Listener) net.Listener { return f(listener) }

// emptyWrapper does nothing. Caddy refuses a list of wrappers that starts with tls, so this starts it.
type emptyWrapper struct{}

func (emptyWrapper) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "caddy.listeners.limits_empty", New: func() caddy.Module { return new(emptyWrapper) }}
}

func (emptyWrapper) WrapListener(listener net.Listener) net.Listener { return listener }

// wrapListenersFirst puts a wrapper before all that the config gives a server, whether or not Caddy has loaded
// those yet. The list must name tls, or Caddy would apply the wrapper after TLS.
func wrapListenersFirst(server *caddyhttp.Server, wrap wrapperFunc) {
	loaded := listenerWrappers.of(server)
	if written := WrapperNames(server); len(written) > 0 && !slices.Contains(written, "tls") {
		server.ListenerWrappersRaw = slices.Insert(server.ListenerWrappersRaw, 0,
			json.RawMessage(`{"wrapper":"limits_empty"}`), json.RawMessage(`{"wrapper":"tls"}`))
	} else if len(written) == 0 && len(*loaded) == 0 {
		marker, _ := newTLSWrapper() // Check has seen to it
		*loaded, server.ListenerWrappersRaw = []caddy.ListenerWrapper{marker}, nil
	}
	insertWrapper(server, wrap)
}

// insertWrapper puts a wrapper before the loaded ones, but after those that we have put there.
func insertWrapper(server *caddyhttp.Server, wrap wrapperFunc) {
	loaded, place := listenerWrappers.of(server), 0
	for _, wrapper := range *loaded {
		if _, ours := wrapper.(wrapperFunc); !ours {
			break
		}
		place++
	}
	*loaded = slices.Insert(*loaded, place, caddy.ListenerWrapper(wrap))
}

func newTLSWrapper() (caddy.ListenerWrapper, error) {
	if module, err := caddy.GetModule(tlsWrapper); err == nil {
		if wrapper, ok := module.New().(caddy.ListenerWrapper); ok {
			return wrapper, nil
		}
	}
	return nil, errors.New("a listener cannot be wrapped before TLS")
}

func checkTLSWrapper() error {
	_, err := newTLSWrapper()
	return err
}

// BareTCPListener returns the TCP listener inside one that Caddy has opened, or nil if anything but
// Caddy's count of its users stands between the two.
func BareTCPListener(listener net.Listener) *net.TCPListener {
	if reflect.TypeOf(listener).String() != "caddy.deleteListener" {
		return nil
	}
	return embedded[*net.TCPListener](listener, "Listener")
}

// KeepAliveOf returns the TCP keep-alive that Caddy gives a server's connections.
func KeepAliveOf(server *caddyhttp.Server) net.KeepAliveConfig {
	if server.KeepAliveInterval < 0 {
		return net.KeepAliveConfig{Enable: true} // Caddy means to turn it off, but Go then takes its defaults
	}
	return net.KeepAliveConfig{
		Enable: true, Interval: time.Duration(server.KeepAliveInterval), Idle: time.Duration(server.KeepAliveIdle), Count: server.KeepAliveCount,
	}
}

// WrapperNames lists a server's listener wrappers, until Caddy has loaded them all.
func WrapperNames(server *caddyhttp.Server) (names []string) {
	for _, raw := range server.ListenerWrappersRaw {
		var module struct{ Wrapper string }
		_ = json.Unmarshal(raw, &module) // Caddy reports a fault when it loads the wrapper
		names = append(names, module.Wrapper)
	}
	return names
}

// RedirectServersFor returns the servers that do nothing but Caddy's automatic redirects to HTTPS,
// if the given server is where they mainly lead: one on the HTTPS port or, if there is none, any with TLS.
func RedirectServersFor(app *caddyhttp.App, server *caddyhttp.Server) (found []*caddyhttp.Server) {
	if len(server.TLSConnPolicies) == 0 {
		return nil
	}
	for _, other := range app.Servers {
		if onHTTPSPort(app, other) && !onHTTPSPort(app, server) {
			return nil
		}
		if len(other.Routes) > 0 && !slices.ContainsFunc(other.Routes, isWritten) {
			found = append(found, other)
		}
	}
	return found
}

func isWritten(route caddyhttp.Route) bool {
	return len(route.Handlers) != 1 || !handlersOf(route)[0].automatic
}

// HasWrapper reports whether a server's config names a listener wrapper, loaded yet or not.
func HasWrapper(server *caddyhttp.Server, name string) bool {
	return slices.Contains(WrapperNames(server), name) ||
		slices.ContainsFunc(*listenerWrappers.of(server), func(w caddy.ListenerWrapper) bool { return caddy.GetModuleName(w) == name })
}

func onHTTPSPort(app *caddyhttp.App, server *caddyhttp.Server) bool {
	port := uint(cmp.Or(app.HTTPSPort, caddyhttp.DefaultHTTPSPort))
	return slices.ContainsFunc(server.Listen, func(listen string) bool {
		address, err := caddy.ParseNetworkAddress(listen)
		return err == nil && address.StartPort <= port && port <= address.EndPort
	})
}

// mayServeHTTP3 errs towards yes. While Caddy loads the matchers of a server's own routes, it has
// not yet decided whether automatic HTTPS gives the server TLS.
func mayServeHTTP3(app *caddyhttp.App, server *caddyhttp.Server) bool {
	if len(server.Protocols) > 0 && !slices.Contains(slices.Concat(append(slices.Clone(server.ListenProtocols), server.Protocols)...), "h3") {
		return false
	}
	if len(server.TLSConnPolicies) > 0 {
		return true
	}
	undecided := slices.ContainsFunc(server.Routes, func(route caddyhttp.Route) bool { return len(route.MatcherSetsRaw) > 0 })
	named := slices.ContainsFunc(server.Routes, func(route caddyhttp.Route) bool { return len(HostsOf(route)) > 0 })
	return undecided && (named || onHTTPSPort(app, server))
}
