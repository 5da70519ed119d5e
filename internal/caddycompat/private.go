package caddycompat

import (
	"cmp"
	"fmt"
	"reflect"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
	"github.com/quic-go/quic-go/http3"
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
	return checkReplacingHandlers()
}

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
