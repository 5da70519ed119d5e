// Package caddycompat holds all that depends on how Caddy is built inside: its Caddyfile tokens,
// its adapter, the shape of its routes, and a few things that it does not export. Check proves
// those against the Caddy in this program, since several would otherwise fail silently.
package caddycompat

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"reflect"
	"regexp"
	"strings"
	"sync"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

// The versions of Caddy that are known to work.
const (
	OldestVersion = "v2.11.7"
	NewestVersion = "v2.11.9"
)

// Check fails if this program's Caddy differs from the known versions in a way that matters.
// PositionOf proves its own part, on each config.
var Check = sync.OnceValue(func() error {
	return unsupported(cmp.Or(checkTrustedProxies(reflect.TypeFor[caddyhttp.Server]()), checkTokens(), checkFolding(), checkRouteGroups(),
		checkPrivateFields(), checkTLSWrapper()))
})

func unsupported(cause error) error {
	if cause == nil {
		return nil
	}
	version, _ := caddy.Version()
	return fmt.Errorf("the limits plugin cannot work safely with Caddy %s: %w. It works with Caddy %s to %s; build it with: xcaddy build %[4]s",
		version, cause, OldestVersion, NewestVersion)
}

func checkTokens() error {
	blocks, err := caddyfile.Parse("probe", []byte("(s) {\n\tline \"quoted\" `raw`\n}\n:80 {\n\timport s\n}\n"))
	if err != nil {
		return err
	}
	if len(blocks) != 1 || len(blocks[0].Segments) != 1 || len(blocks[0].Segments[0]) != 3 {
		return errors.New("a Caddyfile is split into other tokens")
	}
	tokens := blocks[0].Segments[0]
	if isRaw(tokens[1]) || !isRaw(tokens[2]) {
		return errors.New("a token's kind of quotes cannot be read")
	}
	if file, snippet := firstImport(tokens[0]); file != "probe" || snippet != "s" {
		return errors.New("the file that imported a token cannot be read")
	}
	return nil
}

// checkFolding adapts a Caddyfile, and looks that each block's lines are in one handler of their own.
func checkFolding() error {
	const sites = "http://a.invalid {\n\tdeny ::1\n\thandle /x {\n\t\tdeny ::2\n\t\tdeny ::3\n\t}\n\tdeny ::4\n}\n\nhttp://b.invalid {\n\tdeny ::5\n}\n"
	adapted, _, err := caddyfile.Adapter{ServerType: httpcaddyfile.ServerType{}}.Adapt([]byte(sites), nil)
	if err != nil {
		return err
	}
	found := regexp.MustCompile(`"limits"|::\d`).FindAllString(string(adapted), -1)
	if strings.Join(found, " ") != `"limits" ::1 ::4 "limits" ::2 ::3 "limits" ::5` {
		return errors.New("the lines of one Caddyfile block cannot be told from those of another")
	}
	return nil
}

// checkRouteGroups looks that a request takes a group of routes once, and again after ForgetRouteGroups.
func checkRouteGroups() error {
	passedOver := 0
	route := caddyhttp.Route{Group: "probe", Terminal: true}
	handler := route.Compile(caddyhttp.HandlerFunc(func(http.ResponseWriter, *http.Request) error {
		passedOver++
		return nil
	}))
	r := caddyhttp.PrepareRequest(&http.Request{URL: new(url.URL)}, caddy.NewReplacer(), nil, nil)
	for _, ctx := range []context.Context{r.Context(), r.Context(), ForgetRouteGroups(r.Context())} {
		if err := handler.ServeHTTP(nil, r.WithContext(ctx)); err != nil {
			return err
		}
	}
	if passedOver != 1 {
		return errors.New("a request cannot be routed a second time")
	}
	return nil
}
