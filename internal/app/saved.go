package app

import (
	"path/filepath"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddylimits/caddy-limits/internal/saved"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// openSaved loads what was saved of the config's zones, and saves them from now on.
func (r *Runtime) openSaved() (err error) {
	// With a long ban= or block=, a file that cannot be had stops the start instead of failing at the first ban.
	blocks, longBans := r.blocksToSave()
	zones := []*zone.Zone{blocks}
	for _, z := range r.Engine.Zones() {
		z.OnLoss = func(counts uint64) { r.Observer.CountsLost(z, counts) }
		zones, longBans = append(zones, &z.Zone), longBans || saved.KeepsBan(&z.Zone, z.LongestBan)
	}
	path := filepath.Join(caddy.AppDataDir(), "limits", "quotas.db")
	keeper, _ := r.Process.keepers.LoadOrStore(path, saved.NewKeeper(path))
	r.saved, err = keeper.(*saved.Keeper).Open(zones, longBans, r.Logger)
	return err
}
