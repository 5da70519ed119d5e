package limits

import (
	"path/filepath"
	"sync"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/saved"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// keepers has a *saved.Keeper for each path. One outlives its configs, so that it can finish
// a write that failed.
var keepers sync.Map

// savedQuotas is one config's hold on the file of saved quotas and bans.
type savedQuotas struct {
	longBans bool
	hold     *saved.Hold
}

// noteBan tells of a line's ban=. With a long one, a file that cannot be had stops the start
// instead of failing at the first ban.
func (s *savedQuotas) noteBan(z *zone.Zone, length clock.Duration) {
	s.longBans = s.longBans || saved.KeepsBan(z, length)
}

// open loads what was saved of the app's zones, and saves them from now on.
func (s *savedQuotas) open(a *App) (err error) {
	zones := make([]*zone.Zone, 0, len(a.zones))
	for _, z := range a.zones {
		zones = append(zones, &z.Zone)
	}
	path := filepath.Join(caddy.AppDataDir(), "limits", "quotas.db")
	keeper, _ := keepers.LoadOrStore(path, saved.NewKeeper(path))
	s.hold, err = keeper.(*saved.Keeper).Open(zones, s.longBans, a.logger)
	return err
}

// close writes what is not yet saved.
func (s *savedQuotas) close() error {
	if s.hold == nil {
		return nil
	}
	return s.hold.Close()
}
