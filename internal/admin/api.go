// Package admin is what operators ask a running server: its routes on the admin endpoint, the
// metrics and the dashboard.
package admin

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"mime"
	"net/http"
	"strconv"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"go.uber.org/zap"

	"github.com/caddylimits/caddy-limits/internal/app"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/engine"
	"github.com/caddylimits/caddy-limits/internal/history"
	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/status"
	"github.com/caddylimits/caddy-limits/internal/suggest"
	"github.com/caddylimits/caddy-limits/internal/table"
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
		keyRoute("show", nil),
		keyRoute("reset", resetKey),
		keyRoute("ban", banKey),
		keyRoute("unban", unbanKey),
	}
}

func apiError(status int, format string, args ...any) error {
	return caddy.APIError{HTTPStatus: status, Err: fmt.Errorf(format, args...)}
}

func adminRoute(method, name string, answer func(*app.Runtime, *http.Request) (any, error)) caddy.AdminRoute {
	return caddy.AdminRoute{Pattern: "/limits/" + name, Handler: caddy.AdminHandlerFunc(func(w http.ResponseWriter, r *http.Request) error {
		if r.Method != method {
			w.Header().Set("Allow", method)
			return apiError(http.StatusMethodNotAllowed, "/limits/%s takes only %s", name, method)
		}
		runtime := app.Running()
		if runtime == nil {
			return apiError(http.StatusNotFound, "the running config has no limits")
		}
		result, err := answer(runtime, r)
		if err != nil {
			return err
		}
		w.Header().Set("Content-Type", "application/json")
		return json.NewEncoder(w).Encode(result)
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

// keyRoute answers with a key's state, after changing it if change is not nil.
func keyRoute(name string, change func(*app.Runtime, *engine.Zone, table.Key, status.Order) error) caddy.AdminRoute {
	return adminRoute(http.MethodPost, name, func(runtime *app.Runtime, r *http.Request) (any, error) {
		order, err := readOrder(r)
		if err != nil {
			return nil, err
		}
		inspector, err := inspectNamed(runtime, order.Zone)
		if err != nil {
			return nil, err
		}
		keys, err := inspector.zone.Key.Meant(order.Key)
		if err != nil {
			return nil, apiError(http.StatusBadRequest, "%w", err)
		}
		key := inspector.choose(keys)
		if change != nil {
			if err := change(runtime, inspector.zone, key, order); err != nil {
				return nil, err
			}
			runtime.Logger.Info("key changed by an operator", zap.String("action", name), zap.String("zone", inspector.zone.Name), zap.String("key", inspector.zone.Key.Spell(key)))
		}
		detail, err := inspector.detail(key)
		return detail, ledgerError(err)
	})
}

func readOrder(r *http.Request) (order status.Order, _ error) {
	// A page on another site can make a browser post a form, but not JSON.
	if kind, _, _ := mime.ParseMediaType(r.Header.Get("Content-Type")); kind != "application/json" {
		return order, apiError(http.StatusUnsupportedMediaType, "send the header Content-Type: application/json")
	}
	decoder := json.NewDecoder(http.MaxBytesReader(nil, r.Body, 1<<20))
	decoder.DisallowUnknownFields()
	if decoder.Decode(&order) != nil { // its error may quote the key
		return order, apiError(http.StatusBadRequest, `the body must be JSON of up to 1 MiB such as {"zone": "api", "key": "192.0.2.7"}, with "duration": "15m" for a ban`)
	}
	return order, nil
}

func resetKey(runtime *app.Runtime, z *engine.Zone, key table.Key, _ status.Order) error {
	return ledgerError(runtime.Engine.Ledger.Reset(clock.Now(), &z.Zone, key))
}

func unbanKey(runtime *app.Runtime, z *engine.Zone, key table.Key, _ status.Order) error {
	return ledgerError(runtime.Engine.Ledger.Ban(clock.Now(), &z.Zone, key, 0))
}

func banKey(runtime *app.Runtime, z *engine.Zone, key table.Key, order status.Order) error {
	duration, err := config.Duration(order.Duration)
	if err != nil { // which would quote it, and it may be the key
		return apiError(http.StatusBadRequest, "a ban needs a duration from 1ms to ten years, such as 30s, 15m, 1h or 7d")
	}
	if err := runtime.Engine.Ledger.Ban(clock.Now(), &z.Zone, key, clock.FromStd(duration)); err != nil {
		return ledgerError(err)
	}
	runtime.Observer.BannedByOperator(z, key, clock.FromStd(duration))
	return nil
}

func ledgerError(err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, zone.ErrTooManyBans):
		return apiError(http.StatusConflict, "%w", err)
	}
	return apiError(http.StatusServiceUnavailable, "the store failed: %w", err)
}

// Interface guards
var (
	_ caddy.AdminRouter = adminAPI{}
	_ caddy.Provisioner = adminAPI{}
)
