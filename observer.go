package limits

import (
	"cmp"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/history"
	"github.com/caddylimits/caddy-limits/internal/topkeys"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// observer shows operators what one config's limits do. Counts are read from the zones when
// someone asks, so a request that simply passes never comes here.
type observer struct {
	app    *App
	events announcer
	// zones are sorted by name, once the config has started.
	zones []*liveZone
}

// zoneView is what the observer keeps for a zone, from the config's start on.
type zoneView struct{ *zonePast }

// zonePast is what outlives a reload.
type zonePast struct {
	history *history.History
	// lastFull is the second in which the zone last lacked room.
	lastFull atomic.Int64
}

var (
	// zonePasts carries each *zonePast from one config to the next, by the zone's ID.
	zonePasts = caddy.NewUsagePool()
	// denied counts the process's requests that an access rule refused.
	denied atomic.Uint64
)

// upstreamStatus is how a limited transport sees one upstream.
type upstreamStatus struct {
	Address string
	// Breaker is "closed", "half-open" or "open", or "" if there is none.
	Breaker string
	// Pauses counts the keys and credentials that the upstream has told to wait, and
	// LongestPause is the most that any has left.
	Pauses       int
	LongestPause time.Duration
}

func (o *observer) provision(ctx caddy.Context, app *App) error {
	o.app = app
	if err := registerMetrics(ctx); err != nil {
		return err
	}
	return o.events.provision(ctx, app)
}

func (o *observer) start() {
	o.zones = slices.SortedFunc(maps.Values(o.app.zones), func(a, b *liveZone) int { return cmp.Compare(a.Name, b.Name) })
	for _, z := range o.zones {
		state := z.State // and not z, which would keep this whole config alive
		fresh := &zonePast{history: history.New(clock.Now(), func() topkeys.Counts { return state.Stats().Results })}
		past, _ := zonePasts.LoadOrStore(z.ID, fresh)
		z.view.zonePast = past.(*zonePast)
	}
	go o.keepHistory()
}

// keepHistory advances the histories as each minute begins. It does so at once too, in case one
// began during the reload.
func (o *observer) keepHistory() {
	for {
		for _, z := range o.zones {
			z.view.history.Advance(clock.Now())
		}
		if !sleep(o.app.running, history.Minute-clock.Duration(clock.Now())%history.Minute) {
			return
		}
	}
}

func (o *observer) close() {
	o.events.close()
	for _, z := range o.zones {
		_, _ = zonePasts.Delete(z.ID) // fails only where a destructor does
	}
}

// claim hears of each claim that was delayed or refused, or began an episode. A refused flood comes
// through here, so it takes no lock that all keys share, and allocates nothing.
func (o *observer) claim(v *visit, l *line, c *zone.Claim) {
	z := l.zone
	if z.view.zonePast == nil {
		return
	}
	// A key near its limit is noted too, for the sake of its text and its limit.
	if result := c.Result(); result != zone.Passed || c.Onset&zone.NearLimit != 0 {
		if sketch := z.view.history.Sketch(); sketch.Add(c.Key, result, c.Limit) {
			if text := z.key.Reveal(&v.Request, c.Key); text != nil {
				sketch.Name(c.Key, text)
			}
		}
	}
	if c.Onset&zone.Full != 0 && z.view.beginsFull(c.At) {
		o.events.zoneFull(z)
	}
	if c.Onset&^zone.Full != 0 {
		o.events.episodes(v, l, c)
	}
}

// beginsFull notes that the zone lacks room, and reports whether it has had enough for some time.
func (p *zonePast) beginsFull(now clock.Time) bool {
	const quiet = 10 * 60
	second, last := now.Std().Unix(), p.lastFull.Load()
	return second > last && p.lastFull.CompareAndSwap(last, second) && second-last >= quiet
}

func (*observer) denial() { denied.Add(1) }

func (o *observer) breakerOpened(upstream string) { o.events.breakerOpened(upstream) }

// runningApp returns the app of the config that is in force, or nil.
func runningApp() *App {
	loaded, _ := caddy.ActiveContext().AppIfConfigured("limits")
	if app, ok := loaded.(*App); ok && app.ready.Load() {
		return app
	}
	return nil
}
