package caddycompat

import (
	"bytes"
	"context"
	"net/http"
	"reflect"
	"slices"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

// ServerOf returns the server of a request's or a module's context, or nil.
func ServerOf(ctx interface{ Value(any) any }) *caddyhttp.Server {
	server, _ := ctx.Value(caddyhttp.ServerCtxKey).(*caddyhttp.Server)
	return server
}

// Vars returns Caddy's table of a request's variables. It is never nil.
func Vars(r *http.Request) map[string]any {
	if vars, ok := r.Context().Value(caddyhttp.VarsCtxKey).(map[string]any); ok {
		return vars
	}
	return map[string]any{}
}

// Replacer returns a request's replacer, or nil.
func Replacer(r *http.Request) *caddy.Replacer {
	repl, _ := r.Context().Value(caddy.ReplacerCtxKey).(*caddy.Replacer)
	return repl
}

// RouteGroupsKey is the context key of the handle and rewrite groups that a request has used up.
// Its value is a map[string]struct{}. Caddy does not export it.
const RouteGroupsKey = caddy.CtxKey("route_group")

// ForgetRouteGroups returns a context in which a request may take each handle again.
func ForgetRouteGroups(ctx context.Context) context.Context {
	return context.WithValue(ctx, RouteGroupsKey, map[string]struct{}{})
}

// HTTPConfig returns the JSON of the HTTP app that is being loaded, or nil if it cannot be seen.
func HTTPConfig(ctx caddy.Context) []byte {
	config := reflect.ValueOf(ctx).FieldByName("cfg")
	if !config.IsValid() || config.Type() != reflect.TypeFor[*caddy.Config]() || config.IsNil() {
		return nil
	}
	return (*caddy.Config)(config.UnsafePointer()).AppsRaw["http"]
}

// MayReadPlaceholders reports whether the HTTP config that is being loaded may read a placeholder
// whose name has the prefix. If it cannot see that config it says yes, which only costs time.
func MayReadPlaceholders(ctx caddy.Context, prefix string) bool {
	raw := HTTPConfig(ctx)
	// A name may also stand inside another placeholder, in an expression's quotes, or in a template file.
	signs := []string{"{" + prefix, "." + prefix, `\"` + prefix, "'" + prefix, `"templates"`}
	return len(raw) == 0 || slices.ContainsFunc(signs, func(sign string) bool { return bytes.Contains(raw, []byte(sign)) })
}
