package admin

import (
	"bufio"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/app"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/engine"
	"github.com/caddylimits/caddy-limits/internal/status"
	"github.com/caddylimits/caddy-limits/internal/variables"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

var errWindowTurned = errors.New("the window ended during the export; run it again, with --previous for the window that has ended")

// serveExport streams a JSON array with a status.Row for each key. If that fails midway, the array
// is left open, so that nobody takes a part for the whole, and a trailer gives the reason.
func serveExport(runtime *app.Runtime, w http.ResponseWriter, r *http.Request) error {
	query := r.URL.Query()
	inspector, err := inspectNamed(runtime, query.Get("zone"))
	if err != nil {
		return err
	}
	previous, err := strconv.ParseBool(cmp.Or(query.Get("previous"), "false"))
	if err != nil {
		return apiError(http.StatusBadRequest, "previous is true or false")
	}
	if previous && inspector.zone.Window.Calendar == nil {
		return apiError(http.StatusBadRequest, "only a zone with window=day, week or month keeps its previous window")
	}
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("Trailer", status.ErrorTrailer)
	out := bufio.NewWriterSize(w, 64<<10)
	encoder, separator := json.NewEncoder(out), byte(' ')
	_, _ = out.WriteString("[\n") // a bufio.Writer keeps its first error for later calls
	err = inspector.export(previous, func(row *status.Row) bool {
		_ = out.WriteByte(separator)
		separator = ','
		return encoder.Encode(row) == nil
	})
	if err == nil {
		_, _ = out.WriteString("]\n")
	}
	_ = out.Flush() // it fails only if the client has left
	if err != nil {
		w.Header().Set(status.ErrorTrailer, err.Error())
	}
	return nil
}

// export passes on a row for each key that has used something or has a grant, until take returns false.
func (s zoneInspector) export(previous bool, take func(*status.Row) bool) error {
	z, now := s.zone, clock.Now()
	var row status.Row
	row.From, row.To = windowOf(z, now, previous)
	_, end := windowOf(z, now, false)
	err := s.runtime.Engine.Ledger.Export(now, &z.Zone, func(usage zone.Usage) bool {
		if previous {
			row.Used = float64(usage.Previous)
		} else {
			row.Used, row.Limit, row.Granted = usage.Used, s.limit(usage), int64(usage.Granted)
		}
		if row.Used == 0 && row.Granted == 0 {
			return true
		}
		row.Key = s.exportedName(usage)
		return take(&row)
	})
	if err != nil {
		return fmt.Errorf("the store failed: %w", err)
	}
	if _, endNow := windowOf(z, clock.Now(), false); z.Window.Mode == algo.ModeFixed && !endNow.Equal(end) {
		return errWindowTurned
	}
	return nil
}

// windowOf returns the start and end of the zone's present or previous window, by the wall clock.
func windowOf(z *engine.Zone, now clock.Time, previous bool) (from, to time.Time) {
	if z.Kind != zone.Window {
		return from, to
	}
	start, end, location := now.Add(-z.Window.Length), now, time.UTC
	switch {
	case previous:
		start, end = z.Window.Calendar.Previous(now)
	case z.Window.Mode == algo.ModeFixed:
		start, end = z.Window.Bounds(now)
	}
	if z.Window.Calendar != nil {
		location = z.Window.Calendar.Location
	}
	onWall := func(t clock.Time) time.Time { return t.Add(clock.Skew()).Std().Truncate(time.Second).In(location) }
	return onWall(start), onWall(end)
}

// exportedName is the key's text as it is, spaces and all, unless it could be mistaken or harm a terminal.
func (s zoneInspector) exportedName(usage zone.Usage) string {
	text := s.textOf(usage)
	if text == "" {
		return s.zone.Key.Spell(usage.Key)
	}
	if spaceless := strings.ReplaceAll(text, " ", "_"); variables.Plain(spaceless) == spaceless {
		return text
	}
	return strconv.Quote(text)
}
