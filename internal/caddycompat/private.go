package caddycompat

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"reflect"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
	"github.com/quic-go/quic-go/http3"
	"go.uber.org/zap"
)

// privateField names a field of type T that the struct S does not export.
type privateField[S, T any] string

// The private fields that we write. Caddy offers no other way to reach these places.
const (
	primaryChain     privateField[caddyhttp.Server, caddyhttp.Handler]         = "primaryHandlerChain"
	errorChain       privateField[caddyhttp.Server, caddyhttp.Handler]         = "errorHandlerChain"
	listenerWrappers privateField[caddyhttp.Server, []caddy.ListenerWrapper]   = "listenerWrappers"
	packetWrappers   privateField[caddyhttp.Server, []caddy.PacketConnWrapper] = "packetConnWrappers"
	http3Server      privateField[caddyhttp.Server, *http3.Server]             = "h3server"
	routeMiddleware  privateField[caddyhttp.Route, []caddyhttp.Middleware]     = "middleware"
	dialErrorCause   privateField[reverseproxy.DialError, error]               = "error"
)

func checkPrivateFields() error {
	if err := cmp.Or(primaryChain.check(), errorChain.check(), listenerWrappers.check(), packetWrappers.check(),
		http3Server.check(), routeMiddleware.check(), dialErrorCause.check()); err != nil {
		return err
	}
	return cmp.Or(checkReplacingHandlers(), checkChains(primaryChain, errorChain))
}

// checkChains looks that a server takes a request through the handler in one field, and its error
// through the handler in the other.
func checkChains(forRequests, forErrors privateField[caddyhttp.Server, caddyhttp.Handler]) (err error) {
	server := &caddyhttp.Server{Errors: &caddyhttp.HTTPErrorConfig{Routes: caddyhttp.RouteList{{}}}}
	for field := range reflect.TypeFor[caddyhttp.Server]().Fields() {
		if field.Type == reflect.TypeFor[*zap.Logger]() {
			*privateField[caddyhttp.Server, *zap.Logger](field.Name).of(server) = zap.NewNop()
		}
	}
	*forRequests.of(server) = caddyhttp.HandlerFunc(func(http.ResponseWriter, *http.Request) error { return errReplaced })
	*forErrors.of(server) = caddyhttp.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) error {
		if cause, _ := r.Context().Value(caddyhttp.ErrorCtxKey).(error); errors.Is(cause, errReplaced) {
			err = nil
		}
		return nil
	})
	defer func() { _ = recover() }() // another Caddy may need more of a server, and then the error stands
	err = errors.New("requests cannot be met before a server's routes")
	server.ServeHTTP(headerOnly{}, &http.Request{Method: http.MethodGet, URL: &url.URL{Path: "/"}, Header: http.Header{}})
	return err
}

// headerOnly is a response to which nothing is written.
type headerOnly struct{ http.ResponseWriter }

func (headerOnly) Header() http.Header { return http.Header{} }

func (name privateField[S, T]) check() error {
	owner := reflect.TypeFor[S]()
	if field, ok := owner.FieldByName(string(name)); !ok || field.Type != reflect.TypeFor[T]() {
		return fmt.Errorf("%s has no field %s of type %s", owner, string(name), reflect.TypeFor[T]())
	}
	return nil
}

// of returns the field. Check must have passed.
func (name privateField[S, T]) of(owner *S) *T {
	return (*T)(reflect.ValueOf(owner).Elem().FieldByName(string(name)).Addr().UnsafePointer())
}

// DialError marks an error as a failure to connect, after which reverse_proxy may try another
// upstream. The oldest supported Caddy has no function for that.
func DialError(cause error) error {
	var marked reverseproxy.DialError
	*dialErrorCause.of(&marked) = cause
	return marked
}
