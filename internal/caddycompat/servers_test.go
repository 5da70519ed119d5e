package caddycompat

import (
	"encoding/json"
	"fmt"
	"net"
	"slices"
	"testing"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

// firstWrapper is a handler that wraps the listeners of every server, as yet loaded or not.
type firstWrapper struct{ caddyhttp.StaticResponse }

func (firstWrapper) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.handlers.first_wrapper", New: func() caddy.Module { return new(firstWrapper) }}
}

func (firstWrapper) Provision(ctx caddy.Context) error {
	for _, server := range HTTPAppOf(ctx).Servers {
		wrapListenersFirst(server, func(l net.Listener) net.Listener { return l })
	}
	return nil
}

func init() { caddy.RegisterModule(firstWrapper{}) }

func TestListenerHookStandsBeforeTLSAndMovesNoOtherWrapper(t *testing.T) {
	t.Setenv("XDG_DATA_HOME", t.TempDir())
	for written, want := range map[string][]string{
		``:                            {"tls"},
		`{"wrapper":"http_redirect"}`: {"tls", "http_redirect"},
		`{"wrapper":"http_redirect"},{"wrapper":"tls"}`: {"http_redirect", "tls"},
	} {
		// Whichever server is loaded first meets the other before that is loaded.
		server := func(port int) string {
			return fmt.Sprintf(`{"listen":[":%d"],"listener_wrappers":[%s],"routes":[{"handle":[{"handler":"first_wrapper"}]}]}`, port, written)
		}
		var config caddy.Config
		text := fmt.Sprintf(`{"logging":{"logs":{"default":{"level":"ERROR"}}},"apps":{"http":{"servers":{"a":%s,"b":%s}}}}`, server(1), server(2))
		if err := json.Unmarshal([]byte(text), &config); err != nil {
			t.Fatal(err)
		}
		ctx, err := caddy.ProvisionContext(&config)
		if err != nil {
			t.Fatal(err)
		}
		app, _ := ctx.App("http")
		for _, server := range app.(*caddyhttp.App).Servers {
			var names []string
			for _, wrapper := range *listenerWrappers.of(server) {
				if name := caddy.GetModuleName(wrapper); name != "limits_empty" {
					names = append(names, name)
				}
			}
			if !slices.Equal(names, append([]string{"", ""}, want...)) {
				t.Errorf("with %s the wrappers are %q", written, names)
			}
		}
	}
}

func TestChangedPrivateFieldIsNoticed(t *testing.T) {
	if err := checkPrivateFields(); err != nil {
		t.Error(err)
	}
	if privateField[caddyhttp.Server, int]("h3server").check() == nil || privateField[caddyhttp.Server, int]("gone").check() == nil {
		t.Error("a field of another type, or none, passes the check")
	}
}
