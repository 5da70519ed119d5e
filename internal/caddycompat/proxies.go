package caddycompat

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"net"
	"net/http"
	"net/netip"
	"reflect"
	"slices"
	"unsafe"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/proxyprotocol"
	"github.com/pires/go-proxyproto"

	"github.com/caddylimits/caddy-limits/internal/addrlist"
	"github.com/caddylimits/caddy-limits/internal/forwarded"
)

// These unexported fields are the only places where a server keeps its trusted proxies and its
// listener wrappers once they are loaded. Check proves that they exist and have these types.
const (
	trustedProxiesField   = "trustedProxies"
	listenerWrappersField = "listenerWrappers"
)

var trustedProxiesOffset, listenerWrappersOffset = serverOffset(trustedProxiesField), serverOffset(listenerWrappersField)

func serverOffset(name string) uintptr {
	field, _ := reflect.TypeFor[caddyhttp.Server]().FieldByName(name)
	return field.Offset
}

func checkTrustedProxies(server reflect.Type) error {
	if field, ok := server.FieldByName(trustedProxiesField); !ok || field.Type != reflect.TypeFor[caddyhttp.IPRangeSource]() {
		return errors.New("a server's trusted proxies cannot be read")
	}
	if field, ok := server.FieldByName(listenerWrappersField); !ok || field.Type != reflect.TypeFor[[]caddy.ListenerWrapper]() {
		return errors.New("a server's listener wrappers cannot be read")
	}
	return nil
}

// trustedProxies returns nil if the server has none, or has not loaded them yet.
func trustedProxies(server *caddyhttp.Server) caddyhttp.IPRangeSource {
	return *(*caddyhttp.IPRangeSource)(unsafe.Add(unsafe.Pointer(server), trustedProxiesOffset))
}

// proxyProtocols returns the server's proxy_protocol listener wrappers, loaded or not.
func proxyProtocols(server *caddyhttp.Server) (found []*proxyprotocol.ListenerWrapper) {
	for _, loaded := range *(*[]caddy.ListenerWrapper)(unsafe.Add(unsafe.Pointer(server), listenerWrappersOffset)) {
		if wrapper, ok := loaded.(*proxyprotocol.ListenerWrapper); ok {
			found = append(found, wrapper)
		}
	}
	for _, raw := range server.ListenerWrappersRaw {
		var written struct {
			Name string `json:"wrapper"`
			proxyprotocol.ListenerWrapper
		}
		if json.Unmarshal(raw, &written) == nil && written.Name == "proxy_protocol" {
			found = append(found, &written.ListenerWrapper)
		}
	}
	return found
}

// IsTrustedProxy reports whether an address is in the server's trusted_proxies. Caddy's sources of
// ranges are given a request, which those in common use ignore.
func IsTrustedProxy(server *caddyhttp.Server, r *http.Request, address netip.Addr) bool {
	source := trustedProxies(server)
	return source != nil && slices.ContainsFunc(source.GetIPRanges(r), func(network netip.Prefix) bool { return network.Contains(address) })
}

// CorrectClientIP makes Caddy's client_ip the address that nginx would read from a trusted proxy's
// header. Caddy skips an entry that it cannot parse and moves left, into the client's own text.
func CorrectClientIP(r *http.Request, vars map[string]any) {
	if vars[caddyhttp.TrustedProxyVarKey] == true {
		correctClientIP(r, vars)
	}
}

func correctClientIP(r *http.Request, vars map[string]any) {
	server := ServerOf(r.Context())
	if server == nil || server.TrustedProxiesStrict == 0 {
		return
	}
	text, _ := vars[caddyhttp.ClientIPVarKey].(string)
	if names := server.ClientIPHeaders; len(names) == 1 {
		if lines := r.Header[names[0]]; len(lines) == 1 && lines[0] == text {
			return // one address can be read only one way
		}
	}
	current, _ := addrlist.ParseAddr(text)
	client := forwardedClient(server, r)
	if client.IsValid() && client == current {
		return
	}
	peer := forwarded.Peer(r).Addr()
	client = cmp.Or(client, peer)
	if client == current || current != peer && text != caddysClientIP(server, r) {
		return // it is right, or a handler has set it on purpose
	}
	if client.IsValid() {
		vars[caddyhttp.ClientIPVarKey] = client.String()
	} else {
		vars[caddyhttp.ClientIPVarKey] = r.RemoteAddr // a Unix socket
	}
}

// forwardedClient reads the server's client_ip_headers. As in Caddy, a header that names only
// proxies leaves it to the next. The result is not valid if they give no address.
func forwardedClient(server *caddyhttp.Server, r *http.Request) (outermostProxy netip.Addr) {
	trusted := func(address netip.Addr) bool { return IsTrustedProxy(server, r, address) }
	for _, name := range server.ClientIPHeaders {
		client, allTrusted := forwarded.Client(r.Header.Values(name), trusted)
		if !allTrusted {
			return cmp.Or(client, outermostProxy)
		}
		outermostProxy = cmp.Or(outermostProxy, client)
	}
	return outermostProxy
}

func caddysClientIP(server *caddyhttp.Server, r *http.Request) any {
	return Vars(caddyhttp.PrepareRequest(r, caddy.NewEmptyReplacer(), nil, server))[caddyhttp.ClientIPVarKey]
}

// KeepProxyConns lets forwarded.Socket find the connection under a PROXY header, on each server of
// the HTTP app that is being provisioned. Call it once for a config.
func KeepProxyConns(ctx caddy.Context) {
	for _, server := range allServers(ctx) {
		if len(proxyProtocols(server)) > 0 {
			server.RegisterConnContext(keepProxyConn)
		}
	}
}

// keepProxyConn runs in the accept loop, so it must not wait for the header.
func keepProxyConn(ctx context.Context, conn net.Conn) context.Context {
	for ; conn != nil; conn = unwrap(conn) {
		if proxied, ok := conn.(*proxyproto.Conn); ok {
			return forwarded.WithProxyConn(ctx, proxied)
		}
	}
	return ctx
}

// unwrap returns the connection inside another, or nil. Caddy's own wrappers only embed theirs.
func unwrap(conn net.Conn) net.Conn {
	if wrapper, ok := conn.(interface{ NetConn() net.Conn }); ok {
		return wrapper.NetConn()
	}
	return embedded[net.Conn](conn, "Conn")
}

// embedded returns a wrapper's exported field of that name, or the zero value if it holds no T.
func embedded[T any](wrapper any, name string) (inner T) {
	if value := reflect.Indirect(reflect.ValueOf(wrapper)); value.Kind() == reflect.Struct {
		if field := value.FieldByName(name); field.IsValid() && field.CanInterface() {
			inner, _ = field.Interface().(T)
		}
	}
	return inner
}
