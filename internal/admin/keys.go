package admin

import (
	"encoding/json"
	"mime"
	"net/http"

	"github.com/caddyserver/caddy/v2"
	"go.uber.org/zap"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/app"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/engine"
	"github.com/caddylimits/caddy-limits/internal/status"
	"github.com/caddylimits/caddy-limits/internal/table"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// keyAction is a command on one key.
type keyAction struct {
	name string
	// change is nil for a command that only looks.
	change func(*app.Runtime, *engine.Zone, table.Key, status.Order) error
	// adds is set if the change has an effect on a key that the zone has no record of.
	adds bool
}

// keyRoute answers with a key's state after the action.
func keyRoute(action keyAction) caddy.AdminRoute {
	return adminRoute(http.MethodPost, action.name, func(runtime *app.Runtime, r *http.Request) (any, error) {
		var order status.Order
		if err := readJSON(r, &order, `{"zone": "api", "key": "192.0.2.7"}, with "duration": "15m" for a ban or "amount": 500 for a grant`); err != nil {
			return nil, err
		}
		inspector, err := inspectNamed(runtime, order.Zone)
		if err != nil {
			return nil, err
		}
		target, err := inspector.subjectOf(order)
		if err != nil {
			return nil, apiError(http.StatusBadRequest, "%w", err)
		}
		note := inspector.noteOn(target)
		if err := action.apply(inspector, target, order, note); err != nil {
			return nil, err
		}
		detail, err := inspector.detail(target)
		detail.Note = note
		return detail, ledgerError(err)
	})
}

// apply makes the action's change. note is what noteOn says of the key.
func (a keyAction) apply(s zoneInspector, target subject, order status.Order, note string) error {
	z := s.zone
	// Such a key is probably the map's source, which may be a secret. It must not be stored or logged.
	mistaken := note != "" && target.mayBeMapSource && !order.Force
	if mistaken && a.adds {
		return apiError(http.StatusNotFound, "%s; if it is the right key, add --force", note)
	}
	if mistaken || a.change == nil {
		return nil
	}
	if err := a.change(s.runtime, z, target.key, order); err != nil {
		return err
	}
	if a.adds && z.Named && target.name != "" {
		s.runtime.Engine.Ledger.Name(clock.Now(), &z.Zone, target.key, target.name)
	}
	fields := []zap.Field{zap.String("action", a.name), zap.String("zone", z.Name), zap.String("key", z.Key.Spell(target.key))}
	if order.Amount != 0 {
		fields = append(fields, zap.Int64("amount", order.Amount))
	}
	s.runtime.Logger.Info("key changed by an operator", fields...)
	return nil
}

// readJSON reads a request's body into order. An error shows the example.
func readJSON(r *http.Request, order any, example string) error {
	// A page on another site can make a browser post a form, but not JSON.
	if kind, _, _ := mime.ParseMediaType(r.Header.Get("Content-Type")); kind != "application/json" {
		return apiError(http.StatusUnsupportedMediaType, "send the header Content-Type: application/json")
	}
	decoder := json.NewDecoder(http.MaxBytesReader(nil, r.Body, 1<<20))
	decoder.DisallowUnknownFields()
	if decoder.Decode(order) != nil { // its error may quote the key
		return apiError(http.StatusBadRequest, "the body must be JSON of up to 1 MiB such as %s", example)
	}
	return nil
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

func grantKey(runtime *app.Runtime, z *engine.Zone, key table.Key, order status.Order) error {
	switch {
	case z.Kind != zone.Window:
		return apiError(http.StatusBadRequest, "%w, and this is a limit_%s zone", zone.ErrNoWindow, z.Kind)
	case order.Amount == 0 || order.Amount > algo.MaxLimit || order.Amount < -algo.MaxLimit:
		return apiError(http.StatusBadRequest, "a grant needs an amount from 1 to %d, or a negative one to take a grant back", int64(algo.MaxLimit))
	}
	return ledgerError(runtime.Engine.Ledger.Grant(clock.Now(), &z.Zone, key, algo.Cost(order.Amount)))
}
