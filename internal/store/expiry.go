package store

import (
	"context"
	"strconv"
	"time"

	"github.com/redis/rueidis"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// lifetime returns a duration that grows with how long a zone's records must last, or 0 if that is
// not known. It serves only to notice a change.
func lifetime(z *zone.Zone) clock.Duration {
	switch {
	case z.Kind == zone.Req && z.Rate > 0:
		return z.Rate.Wait(algo.Request)
	case z.Window.Calendar != nil || z.Window.Mode == algo.ModeCounter:
		return 2 * z.Window.Length
	}
	return z.Window.Length
}

func (l *Link) renewAllExpiries() {
	for entry, z := range l.stableZones {
		l.renewExpiries(entry, z)
	}
}

// renewExpiries gives all of a zone's records a new expiry if its window or rate has changed. Keys
// that are in use get one anyway. The others would be kept too long, or lost too early. The store
// has the zone's last lifetime, so a change is also found after a restart, and dealt with only once.
func (l *Link) renewExpiries(entry *sharedZone, z *zone.Zone) {
	wanted := lifetime(z)
	if wanted == 0 || (wanted == entry.lifetime && time.Since(entry.compared) < time.Hour) {
		return
	}
	name, text := l.keyName(0, "lifetime", z.ID), strconv.FormatInt(int64(wanted), 10)
	ctx := context.Background()
	var stored string
	err := l.do(ctx, func(ctx context.Context, client rueidis.Client) (err error) {
		stored, err = getString(ctx, client, name)
		return err
	})
	// Records from before lifetimes were stored do not outlast their calendar window, as they now must.
	if err == nil && stored != text && (stored != "" || z.Window.Calendar != nil) {
		err = l.scan(z, read, func(*job, *op) bool { return true })
	}
	if err == nil {
		err = l.do(ctx, func(ctx context.Context, client rueidis.Client) error {
			return client.Do(ctx, client.B().Set().Key(name).Value(text).Ex(wanted.Std()+24*time.Hour).Build()).Error()
		})
	}
	if err == nil {
		entry.lifetime, entry.compared = wanted, time.Now()
	}
}

// getString uses MGET, which the store's user may run. A missing key gives "".
func getString(ctx context.Context, client rueidis.Client, name string) (string, error) {
	values, err := client.Do(ctx, client.B().Mget().Key(name).Build()).AsStrSlice()
	if err != nil || len(values) == 0 {
		return "", err
	}
	return values[0], nil
}
