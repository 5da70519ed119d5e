package limits

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"mime"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"go.uber.org/zap"

	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/history"
	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/status"
	"github.com/caddylimits/caddy-limits/internal/suggest"
	"github.com/caddylimits/caddy-limits/internal/table"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

func init() { caddy.RegisterModule(adminAPI{}) }

// How many keys of each sort top returns.
const defaultTopKeys, mostTopKeys = 10, 1000

// adminAPI adds routes under /limits/ to Caddy's admin endpoint. Caddy logs each request's URL
// and each error, so a key is in neither.
type adminAPI struct{}

// CaddyModule returns the Caddy module information.
func (adminAPI) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "admin.api.limits", New: func() caddy.Module { return new(adminAPI) }}
}

// Provision puts the metrics in the endpoint's registry, even if the config then fails to load.
func (adminAPI) Provision(ctx caddy.Context) error { return registerMetrics(ctx) }

// Routes implements caddy.AdminRouter.
func (adminAPI) Routes() []caddy.AdminRoute {
	return []caddy.AdminRoute{
		adminRoute(http.MethodGet, "status", func(a *App, _ *http.Request) (any, error) { return a.status(), nil }),
		adminRoute(http.MethodGet, "top", (*App).serveTop),
		keyRoute("show", nil),
		keyRoute("reset", (*App).resetKey),
		keyRoute("ban", (*App).banKey),
		keyRoute("unban", (*App).unbanKey),
	}
}

func apiError(status int, format string, args ...any) error {
	return caddy.APIError{HTTPStatus: status, Err: fmt.Errorf(format, args...)}
}

func adminRoute(method, name string, answer func(*App, *http.Request) (any, error)) caddy.AdminRoute {
	return caddy.AdminRoute{Pattern: "/limits/" + name, Handler: caddy.AdminHandlerFunc(func(w http.ResponseWriter, r *http.Request) error {
		if r.Method != method {
			w.Header().Set("Allow", method)
			return apiError(http.StatusMethodNotAllowed, "/limits/%s takes only %s", name, method)
		}
		app := runningApp()
		if app == nil {
			return apiError(http.StatusNotFound, "the running config has no limits")
		}
		result, err := answer(app, r)
		if err != nil {
			return err
		}
		w.Header().Set("Content-Type", "application/json")
		return json.NewEncoder(w).Encode(result)
	})}
}

func (a *App) surveyNamed(name string) (survey, error) {
	if z := a.zones[name]; z != nil {
		return a.survey(z), nil
	}
	// The name is not repeated: with the arguments in the wrong order, it is the key.
	names := slices.Sorted(maps.Keys(a.zones))
	listed := "; the zones are " + strings.Join(names[:min(len(names), 30)], ", ")
	if len(names) == 0 {
		listed = "; the running config has none"
	}
	return survey{}, apiError(http.StatusNotFound, "there is no such zone%s", cmp.Or(suggest.Hint(name, names), listed))
}

func (a *App) serveTop(r *http.Request) (any, error) {
	query := r.URL.Query()
	period, ok := history.ParsePeriod(query.Get("period"))
	if !ok {
		return nil, apiError(http.StatusBadRequest, "the period is hour or day, not %q", nginx.Excerpt(query.Get("period")))
	}
	count, err := strconv.Atoi(cmp.Or(query.Get("count"), strconv.Itoa(defaultTopKeys)))
	if err != nil || count < 1 || count > mostTopKeys {
		return nil, apiError(http.StatusBadRequest, "the count must be from 1 to %d", mostTopKeys)
	}
	s, err := a.surveyNamed(query.Get("zone"))
	if err != nil {
		return nil, err
	}
	return s.top(period, count), nil
}

// keyRoute answers with a key's state, after changing it if change is not nil.
func keyRoute(name string, change func(*App, *liveZone, table.Key, status.Order) error) caddy.AdminRoute {
	return adminRoute(http.MethodPost, name, func(a *App, r *http.Request) (any, error) {
		order, err := readOrder(r)
		if err != nil {
			return nil, err
		}
		s, err := a.surveyNamed(order.Zone)
		if err != nil {
			return nil, err
		}
		keys, err := s.zone.key.Meant(order.Key)
		if err != nil {
			return nil, apiError(http.StatusBadRequest, "%w", err)
		}
		key := s.choose(keys)
		if change != nil {
			if err := change(a, s.zone, key, order); err != nil {
				return nil, err
			}
			a.logger.Info("key changed by an operator", zap.String("action", name), zap.String("zone", s.zone.Name), zap.String("key", s.zone.key.Spell(key)))
		}
		detail, err := s.detail(key)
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

func (a *App) resetKey(z *liveZone, key table.Key, _ status.Order) error {
	return ledgerError(a.ledger.Reset(clock.Now(), &z.Zone, key))
}

func (a *App) unbanKey(z *liveZone, key table.Key, _ status.Order) error {
	return ledgerError(a.ledger.Ban(clock.Now(), &z.Zone, key, 0))
}

func (a *App) banKey(z *liveZone, key table.Key, order status.Order) error {
	duration, err := config.Duration(order.Duration)
	if err != nil { // which would quote it, and it may be the key
		return apiError(http.StatusBadRequest, "a ban needs a duration from 1ms to ten years, such as 30s, 15m, 1h or 7d")
	}
	if err := a.ledger.Ban(clock.Now(), &z.Zone, key, clock.FromStd(duration)); err != nil {
		return ledgerError(err)
	}
	a.observer.events.bannedByOperator(z, key, clock.FromStd(duration))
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
