// Package admin is what operators ask a running server: its routes on the admin endpoint, the
// metrics and the dashboard.
package admin

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strconv"
	"strings"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddylimits/caddy-limits/internal/app"
	"github.com/caddylimits/caddy-limits/internal/history"
	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/suggest"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

func init() { caddy.RegisterModule(adminAPI{}) }

// How many keys of each sort top returns.
const (
	DefaultTopKeys = 10
	mostTopKeys    = 1000
)

// adminAPI adds routes under /limits/ to Caddy's admin endpoint. Caddy logs each request's URL
// and each error, so a key is in neither.
type adminAPI struct{}

// CaddyModule returns the Caddy module information.
func (adminAPI) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "admin.api.limits", New: func() caddy.Module { return new(adminAPI) }}
}

// Provision puts the metrics in the endpoint's registry, even if the config then fails to load.
func (adminAPI) Provision(ctx caddy.Context) error { return RegisterMetrics(ctx) }

// Routes implements caddy.AdminRouter.
func (adminAPI) Routes() []caddy.AdminRoute {
	return []caddy.AdminRoute{
		adminRoute(http.MethodGet, "status", func(runtime *app.Runtime, _ *http.Request) (any, error) { return serverStatus(runtime), nil }),
		adminRoute(http.MethodGet, "top", serveTop),
		adminRoute(http.MethodGet, "blocks", serveBlocks),
		adminRoute(http.MethodPost, "block", blockRoute(block)),
		adminRoute(http.MethodPost, "unblock", blockRoute(unblock)),
		streamRoute(http.MethodGet, "export", serveExport),
		keyRoute(keyAction{name: "show"}),
		keyRoute(keyAction{name: "reset", change: resetKey}),
		keyRoute(keyAction{name: "ban", change: banKey, adds: true}),
		keyRoute(keyAction{name: "unban", change: unbanKey}),
		keyRoute(keyAction{name: "grant", change: grantKey, adds: true}),
	}
}

func apiError(status int, format string, args ...any) error {
	return caddy.APIError{HTTPStatus: status, Err: fmt.Errorf(format, args...)}
}

// adminRoute answers with a value in JSON.
func adminRoute(method, name string, answer func(*app.Runtime, *http.Request) (any, error)) caddy.AdminRoute {
	return streamRoute(method, name, func(runtime *app.Runtime, w http.ResponseWriter, r *http.Request) error {
		result, err := answer(runtime, r)
		if err != nil {
			return err
		}
		w.Header().Set("Content-Type", "application/json")
		return json.NewEncoder(w).Encode(result)
	})
}

func streamRoute(method, name string, serve func(*app.Runtime, http.ResponseWriter, *http.Request) error) caddy.AdminRoute {
	return caddy.AdminRoute{Pattern: "/limits/" + name, Handler: caddy.AdminHandlerFunc(func(w http.ResponseWriter, r *http.Request) error {
		if r.Method != method {
			w.Header().Set("Allow", method)
			return apiError(http.StatusMethodNotAllowed, "/limits/%s takes only %s", name, method)
		}
		runtime := app.Running()
		if runtime == nil {
			return apiError(http.StatusNotFound, "the running config has no limits")
		}
		return serve(runtime, w, r)
	})}
}

func inspectNamed(runtime *app.Runtime, name string) (zoneInspector, error) {
	if z := runtime.Engine.Zone(name); z != nil {
		return inspect(runtime, z), nil
	}
	// The name is not repeated: with the arguments in the wrong order, it is the key.
	var names []string
	for _, z := range runtime.Engine.Zones() {
		names = append(names, z.Name)
	}
	listed := "; the zones are " + strings.Join(names[:min(len(names), 30)], ", ")
	if len(names) == 0 {
		listed = "; the running config has none"
	}
	return zoneInspector{}, apiError(http.StatusNotFound, "there is no such zone%s", cmp.Or(suggest.Hint(name, names), listed))
}

func serveTop(runtime *app.Runtime, r *http.Request) (any, error) {
	query := r.URL.Query()
	period, ok := history.ParsePeriod(query.Get("period"))
	if !ok {
		return nil, apiError(http.StatusBadRequest, "the period is hour or day, not %q", nginx.Excerpt(query.Get("period")))
	}
	count, err := strconv.Atoi(cmp.Or(query.Get("count"), strconv.Itoa(DefaultTopKeys)))
	if err != nil || count < 1 || count > mostTopKeys {
		return nil, apiError(http.StatusBadRequest, "the count must be from 1 to %d", mostTopKeys)
	}
	inspector, err := inspectNamed(runtime, query.Get("zone"))
	if err != nil {
		return nil, err
	}
	return inspector.top(period, count), nil
}

func ledgerError(err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, zone.ErrTooManyBans), errors.Is(err, zone.ErrNoRoom):
		return apiError(http.StatusConflict, "%w", err)
	}
	return apiError(http.StatusServiceUnavailable, "the store failed: %w", err)
}

// Interface guards
var (
	_ caddy.AdminRouter = adminAPI{}
	_ caddy.Provisioner = adminAPI{}
)
