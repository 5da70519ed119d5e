package caddycompat

import (
	"encoding/json"
	"reflect"
	"strings"
	"testing"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

func TestAChangedServerIsNoticed(t *testing.T) {
	type renamed struct{ _ caddyhttp.IPRangeSource }
	type retyped struct{ trustedProxies []string }
	for _, server := range []any{renamed{}, retyped{trustedProxies: nil}} {
		err := unsupported(checkTrustedProxies(reflect.TypeOf(server)))
		if err == nil || !strings.Contains(err.Error(), OldestVersion+" to "+NewestVersion) {
			t.Errorf("%T: %v", server, err)
		}
	}
}

func TestFoldingIsCheckedOnTheRealAdapter(t *testing.T) {
	// This test's program has no deny directive, which stands for any adapter that does not fold.
	if checkFolding() == nil {
		t.Error("the check passed")
	}
}

func TestARouteThatDoesNotHoldTheHandlerIsNoticed(t *testing.T) {
	written := caddyhttp.Route{HandlersRaw: []json.RawMessage{[]byte(`{"handler":"limits"}`)}}
	other := caddyhttp.Route{HandlersRaw: []json.RawMessage{[]byte(`{"handler":"vars"}`)}}
	loaded := caddyhttp.Route{HandlersRaw: written.HandlersRaw, Handlers: []caddyhttp.MiddlewareHandler{caddyhttp.VarsMiddleware{}}}
	for name, c := range map[string]struct {
		routes caddyhttp.RouteList
		want   bool
	}{
		"as today":                        {caddyhttp.RouteList{{}, written, other}, true},
		"raw handlers are never cleared":  {caddyhttp.RouteList{loaded, written}, true},
		"raw handlers are cleared sooner": {caddyhttp.RouteList{{}, other}, false},
		"all are cleared at once":         {caddyhttp.RouteList{{}, {}}, false},
	} {
		if got := isLoading(&caddyhttp.Server{Routes: c.routes}, routeInProvision(c.routes), "limits"); got != c.want {
			t.Errorf("%s: got %t", name, got)
		}
	}
}

func TestChainsThatServeAnotherPurposeAreNoticed(t *testing.T) {
	if err := checkChains(primaryChain, errorChain); err != nil {
		t.Error(err)
	}
	if checkChains(errorChain, primaryChain) == nil {
		t.Error("swapped fields passed")
	}
}
