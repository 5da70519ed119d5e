package store

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/table"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// A reload waits this long for the counts of zones that lose sync. The rest come in the background.
const copyWait = 5 * time.Second

// sharedZones follows zones into and out of the store as configs come and go.
//
// A zone that gains sync stays on its node until the old config has let go of it, so a reload that
// fails changes nothing. Then its counts are added to the store's, and it becomes a mirror. A zone
// that loses sync takes a copy of the store's counts.
type sharedZones struct {
	mu  sync.Mutex
	all sync.Map // *zone.State to *sharedZone
}

type sharedZone struct {
	state *zone.State
	// shared is set while the store has the zone's counts and this node a mirror.
	shared atomic.Bool
	// copying is locked while the counts are copied back.
	copying sync.Mutex

	// evicted counts the keys that the store has dropped for this node's calls.
	evicted atomic.Uint64
	// full is set by an eviction until a request has reported it.
	full atomic.Bool
	// logged is what evicted was at loggedAt, when the log last told of it.
	logged   uint64
	loggedAt time.Time
	// lifetime is that of the zone's records when it was last compared with the store's, at compared.
	lifetime clock.Duration
	compared time.Time
}

func (s *sharedZones) find(z *zone.Zone) *sharedZone {
	found, _ := s.all.Load(z.State)
	entry, _ := found.(*sharedZone)
	return entry
}

func (s *sharedZones) add(z *zone.Zone) *sharedZone {
	if found := s.find(z); found != nil {
		return found
	}
	found, _ := s.all.LoadOrStore(z.State, &sharedZone{state: z.State})
	return found.(*sharedZone)
}

func (s *sharedZones) each(yield func(*sharedZone) bool) {
	s.all.Range(func(_, entry any) bool { return yield(entry.(*sharedZone)) })
}

func (s *sharedZones) isShared(z *zone.Zone) bool {
	entry := s.find(z)
	return entry != nil && entry.shared.Load()
}

// mirrors yields the zones whose counts the store has.
func (s *sharedZones) mirrors(yield func(*zone.Zone) bool) {
	for entry := range s.each {
		if shared, _ := entry.state.Declarations(); len(shared) > 0 && entry.shared.Load() && !yield(shared[0]) {
			return
		}
	}
}

// restores returns a restore of each mirror.
func (s *sharedZones) restores(heardAt, keptUntil clock.Time) (all []*restore) {
	for z := range s.mirrors {
		all = append(all, &restore{zone: z, reason: lostData, heardAt: heardAt, keptUntil: keptUntil})
	}
	return all
}

// share reports whether the store has a zone's counts, and hands them over if it is time to.
func (l *Link) share(z *zone.Zone) bool {
	if l.zones.isShared(z) {
		return true
	}
	entry := l.zones.add(z)
	// Until the store answers, the node's own counts stay marked as such, also in the saved file.
	if z.Origin() != zone.Mirrored && z.Kind != zone.Conn && !l.anyReachable() {
		return false
	}
	l.zones.mu.Lock()
	defer l.zones.mu.Unlock()
	if entry.shared.Load() {
		return true
	}
	shared, local := z.Declarations()
	// A mirror that two configs declare may still have charges on their way through the old one's link.
	inReload := len(local) > 0 || (len(shared) > 1 && z.Origin() == zone.Mirrored)
	if len(shared) == 0 || inReload || !entry.copying.TryLock() {
		return false
	}
	defer entry.copying.Unlock()

	origin := z.Origin()
	reasons := [...]reason{zone.Own: ownCounts, zone.Mirrored: savedMirror, zone.Copied: copiedCounts}
	l.tallies.lock(allStripes)
	defer l.tallies.unlock(allStripes)
	z.SetOrigin(zone.Mirrored)
	l.restore(&restore{zone: shared[0], reason: reasons[origin], heardAt: endOfTime})
	entry.shared.Store(true)
	return true
}

// unshareZones copies back the zones that have lost sync, and forgets those that are gone.
// It returns a channel that is closed when that is done.
func (l *Link) unshareZones() <-chan struct{} {
	var copies sync.WaitGroup
	for entry := range l.zones.each {
		shared, local := entry.state.Declarations()
		switch {
		case len(shared) > 0:
		case len(local) == 0 || entry.state.Origin() != zone.Mirrored:
			l.zones.all.Delete(entry.state)
		default:
			copies.Go(func() { l.unshare(entry) })
		}
	}
	done := make(chan struct{})
	go func() {
		copies.Wait()
		close(done)
	}()
	return done
}

// unshare adds to a zone what the other nodes have counted. If it fails, it is tried again later.
func (l *Link) unshare(entry *sharedZone) {
	l.copies.Add(1)
	defer l.copies.Add(-1)
	entry.copying.Lock()
	defer entry.copying.Unlock()
	shared, local := entry.state.Declarations()
	if len(shared) > 0 || len(local) == 0 || entry.state.Origin() != zone.Mirrored {
		return
	}
	entry.shared.Store(false)
	if l.checkUp() != nil {
		return
	}
	z := local[0]
	// The zone is in use, and what it admits from here on must stay on top of the store's counts.
	known := map[table.Key]algo.Level{}
	for _, key := range z.Keys() {
		known[key] = z.KeyState(l.now(), key).Level
	}
	err := l.scan(z, copyKey, func(j *job, o *op) bool {
		z.AddCopy(l.now(), o.key, known[o.key], o.answer.keyState(z, j))
		return true
	})
	if err == nil {
		z.SetOrigin(zone.Copied)
	}
}

// reviewZones moves idle zones into or out of the store, and logs evictions. It runs once a second.
func (l *Link) reviewZones() {
	l.unshareZones()
	for entry, z := range l.stableZones {
		l.share(z)
		l.logEvictions(entry, z)
	}
}

// stableZones yields the zones with sync that only one config declares, so none during a reload.
func (l *Link) stableZones(yield func(*sharedZone, *zone.Zone) bool) {
	for entry := range l.zones.each {
		shared, local := entry.state.Declarations()
		if len(shared) == 1 && len(local) == 0 && !l.unused.Load() && !yield(entry, shared[0]) {
			return
		}
	}
}
