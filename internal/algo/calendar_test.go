package algo

import (
	"testing"
	"time"
	_ "time/tzdata"

	"github.com/caddylimits/caddy-limits/internal/clock"
)

func TestCalendarBounds(t *testing.T) {
	for _, c := range []struct {
		name, zone      string
		unit            Unit
		now, start, end string
	}{
		{"a 23-hour day", "Europe/Berlin", Day, "2026-03-29T12:00:00+02:00", "2026-03-29T00:00:00+01:00", "2026-03-30T00:00:00+02:00"},
		{"a 25-hour day", "Europe/Berlin", Day, "2026-10-25T02:30:00+01:00", "2026-10-25T00:00:00+02:00", "2026-10-26T00:00:00+01:00"},
		{"a day with no midnight", "America/Sao_Paulo", Day, "2018-11-04T09:00:00-02:00", "2018-11-04T01:00:00-02:00", "2018-11-05T00:00:00-02:00"},
		{"the day before it", "America/Sao_Paulo", Day, "2018-11-03T23:30:00-03:00", "2018-11-03T00:00:00-03:00", "2018-11-04T01:00:00-02:00"},
		{"a day with two midnights", "America/Havana", Day, "2023-11-05T00:30:00-05:00", "2023-11-05T00:00:00-04:00", "2023-11-06T00:00:00-05:00"},
		{"before a skipped day", "Pacific/Apia", Day, "2011-12-29T12:00:00-10:00", "2011-12-29T00:00:00-10:00", "2011-12-31T00:00:00+14:00"},
		{"a Sunday", "UTC", Week, "2027-01-03T23:59:59Z", "2026-12-28T00:00:00Z", "2027-01-04T00:00:00Z"},
		{"a Monday's first moment", "Pacific/Kiritimati", Week, "2027-01-04T00:00:00+14:00", "2027-01-04T00:00:00+14:00", "2027-01-11T00:00:00+14:00"},
		{"the 31st", "Asia/Kolkata", Month, "2027-01-31T23:00:00+05:30", "2027-01-01T00:00:00+05:30", "2027-02-01T00:00:00+05:30"},
		{"a leap February", "UTC", Month, "2028-02-29T10:00:00Z", "2028-02-01T00:00:00Z", "2028-03-01T00:00:00Z"},
	} {
		location, err := time.LoadLocation(c.zone)
		if err != nil {
			t.Fatal(err)
		}
		calendar := Calendar{Unit: c.unit, Location: location}
		start, end := calendar.Bounds(micros(t, c.now))
		if start != micros(t, c.start) || end != micros(t, c.end) {
			t.Errorf("%s: from %v to %v", c.name, start.Std().In(location), end.Std().In(location))
		}
		if next, _ := calendar.Bounds(end); next != end {
			t.Errorf("%s: the next period starts at %v", c.name, next.Std().In(location))
		}
	}
}

func TestSettingTheWallClockResetsNoQuota(t *testing.T) {
	const day = secondsPerDay * clock.Second
	for _, step := range []clock.Duration{-400 * day, -day, 3600 * clock.Second, day, 400 * day} {
		var skew clock.Duration
		window := Window{Mode: ModeFixed, Calendar: &Calendar{Location: time.UTC, Skew: func() clock.Duration { return skew }}}
		now := micros(t, "2027-01-02T12:00:00Z")
		log := Log{Stamps: []Stamp{NewStamp(now, 5)}, Total: 5}
		window.Cutoff(now)
		skew, now = step, now.Add(2*clock.Second)
		if used := log.Since(window.Cutoff(now)).Total; used != 5 {
			t.Errorf("step %d: %d used, want 5", step, used)
		}
		if reset := now.Add(window.Wait(log, now, 0)).Add(skew); reset%clock.Time(day) != 0 {
			t.Errorf("step %d: the quota resets at %v by the new clock", step, reset.Std().UTC())
		}
	}
}

func micros(t *testing.T, text string) clock.Time {
	t.Helper()
	parsed, err := time.Parse(time.RFC3339, text)
	if err != nil {
		t.Fatal(err)
	}
	return clock.Time(parsed.UnixMicro())
}
