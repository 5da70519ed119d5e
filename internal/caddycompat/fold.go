package caddycompat

import (
	"encoding/json"
	"reflect"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/nginx"
)

// Caddy sorts a block's directives by name and matcher, which would lose the order of our lines.
// So all of a block's lines are folded into one handler: the first returns the route, and later
// ones extend its JSON, which Caddy does not read until the block has ended.

// folded is the handler that a block's lines have made so far.
type folded struct {
	block httpcaddyfile.Helper
	// json is the route's own slot for the handler.
	json  *json.RawMessage
	empty bool
	// written is for the caller's notes of what the lines have given.
	written map[string]nginx.Position
}

const (
	foldKey     = "limits.fold"
	handlerHead = `{"handler":"limits","rules":[`
	handlerTail = `]}`
)

// Fold adds rules to the block's handler, and returns the handler's route if it is new.
func Fold(h httpcaddyfile.Helper, rules []config.Rule) (route []httpcaddyfile.ConfigValue, _ error) {
	h.Dispenser = nil
	handler, ok := h.BlockState[foldKey].(*folded)
	if !ok || !sameBlock(handler.block, h) {
		raw := []json.RawMessage{json.RawMessage(handlerHead + handlerTail)}
		handler = &folded{block: h, json: &raw[0], empty: true, written: map[string]nginx.Position{}}
		h.BlockState[foldKey] = handler
		// With no matcher set at all, Caddy merges the route with its neighbours. That saves each
		// request a step, but a named route would then keep only its first handler.
		var matchers []caddy.ModuleMap
		if mayBeInNamedRoute(h) {
			matchers = []caddy.ModuleMap{{}}
		}
		route = []httpcaddyfile.ConfigValue{{Class: "route", Value: caddyhttp.Route{MatcherSetsRaw: matchers, HandlersRaw: raw}}}
	}
	text := (*handler.json)[:len(*handler.json)-len(handlerTail)]
	for _, rule := range rules {
		encoded, err := json.Marshal(rule)
		if err != nil {
			return nil, err
		}
		if !handler.empty {
			text = append(text, ',')
		}
		text, handler.empty = append(text, encoded...), false
	}
	*handler.json = append(text, handlerTail...)
	return route, nil
}

// WrittenIn returns the notes of the block that a line has just been folded into.
func WrittenIn(h httpcaddyfile.Helper) map[string]nginx.Position {
	return h.BlockState[foldKey].(*folded).written
}

// IsNested reports whether the line is in a handle, route or the like, not directly in a site.
func IsNested(h httpcaddyfile.Helper) bool { return !sameMap(h.BlockState, h.State) }

// mayBeInNamedRoute says yes if it cannot tell, which only costs time.
func mayBeInNamedRoute(h httpcaddyfile.Helper) bool {
	outermost := reflect.ValueOf(h).FieldByName("parentBlock")
	if !outermost.IsValid() || outermost.Type() != reflect.TypeFor[caddyfile.ServerBlock]() {
		return IsNested(h)
	}
	return outermost.FieldByName("IsNamedRoute").Bool()
}

func sameMap(a, b map[string]any) bool {
	return reflect.ValueOf(a).UnsafePointer() == reflect.ValueOf(b).UnsafePointer()
}

// sameBlock needs both tests: all sites share one BlockState, and a nested block starts with
// a copy of the outer one's, in a helper that is otherwise equal.
func sameBlock(a, b httpcaddyfile.Helper) bool {
	return sameMap(a.BlockState, b.BlockState) && reflect.DeepEqual(a, b)
}
