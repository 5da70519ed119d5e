package app

import (
	"fmt"
	"sync"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddylimits/caddy-limits/internal/store"
	"github.com/caddylimits/caddy-limits/internal/storeconfig"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// openStore checks the store's config. It connects to nothing, and leaves a running link as it is.
func (r *Runtime) openStore(config *storeconfig.Config) error {
	replacer := caddy.NewReplacer()
	settings, err := config.Resolve(func(text string) (string, error) {
		return replacer.ReplaceOrErr(text, true, true)
	})
	if err != nil {
		return fmt.Errorf("store: %w", err)
	}
	link, _ := r.Process.storeLinks.LoadOrStore(settings.Identity(), store.NewLink(settings))
	r.Store = store.NewLedger(link.(*store.Link), settings)
	// The ledger stays usable for requests in flight.
	r.closeStore = sync.OnceFunc(func() {
		r.Store.Stop()
		_, _ = r.Process.storeLinks.Delete(settings.Identity()) // Destruct cannot fail
	})
	return nil
}

// startStore does not wait for a store that is down.
func (r *Runtime) startStore() {
	var zones []*zone.Zone
	for _, z := range r.Engine.Zones() {
		zones = append(zones, &z.Zone)
	}
	r.Store.Start(r.Logger, zones...)
}
