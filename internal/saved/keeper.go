// Package saved keeps long windows and long bans in a file, so that they outlive the process.
//
// Memory is the truth and the file follows it: requests only mark the keys that they change, and
// a Keeper writes those a few times a second. The file is read when a zone is first met.
package saved

import (
	"errors"
	"maps"
	"os"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

const (
	// hour is the shortest window or ban that is saved.
	hour = zone.ShortestQuota
	// interval leaves a write more than half of the second that a crash may lose.
	interval = 400 * time.Millisecond
	// lockWait lets a Caddy that is exiting finish.
	lockWait = 10 * time.Second
	// complainEvery is how often a failure that lasts is logged.
	complainEvery = 60 * clock.Second
)

// isMirror reports whether a store judges all of the zone's requests. What this node knows of such a
// zone is saved if the file can be had, and nothing fails if it cannot.
func isMirror(z *zone.Zone) bool { return z.Shared && z.SyncEvery == 0 }

// KeepsBan reports whether a ban of that length in the zone needs the file.
func KeepsBan(z *zone.Zone, length clock.Duration) bool { return length >= hour && !isMirror(z) }

// Keeper saves the zones of all of a process's configs in one file. It has the file open, and
// locked, only while there is something to save. It is safe for concurrent use.
type Keeper struct {
	path     string
	clock    func() moment
	interval time.Duration
	lockWait time.Duration

	// holdsMu is never held while the disk is used, so a reload need not wait for a write.
	holdsMu sync.Mutex
	holds   []*Hold

	mu         sync.Mutex
	file       *file
	journals   map[string]*journal
	logger     *zap.Logger
	needsFile  bool // some hold does
	running    bool
	failing    bool
	complained clock.Time
	// yielded, if not nil, is the file's index as it was when Yield let go of it.
	yielded map[string]extent
}

// NewKeeper returns the keeper of the file at path, which it does not touch yet.
func NewKeeper(path string) *Keeper {
	return &Keeper{
		path: path, interval: interval, lockWait: lockWait, journals: map[string]*journal{},
		clock: func() moment { return moment{clock.Now(), clock.Skew()} },
	}
}

// Hold is one config's zones, which are saved until Close.
type Hold struct {
	keeper      *Keeper
	zones       map[string]*zone.Zone
	needsFile   bool
	onlyMirrors bool
	logger      *zap.Logger
}

// Open starts to save a config's zones, which must be open, and loads those that no other hold
// has. longBans says that the config has a line for which KeepsBan holds.
func (k *Keeper) Open(zones []*zone.Zone, longBans bool, logger *zap.Logger) (*Hold, error) {
	h := &Hold{keeper: k, zones: map[string]*zone.Zone{}, needsFile: longBans, onlyMirrors: true, logger: logger}
	for _, z := range zones {
		h.zones[z.ID] = z
		h.needsFile = h.needsFile || z.IsQuota() && !isMirror(z)
		h.onlyMirrors = h.onlyMirrors && isMirror(z)
	}
	if len(h.zones) == 0 || k.join(h) {
		return h, nil
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	if err := k.loadHold(h); err != nil {
		k.closeIfIdle()
		return nil, explain(k.path, err)
	}
	k.holdsMu.Lock()
	k.holds = append(k.holds, h)
	k.holdsMu.Unlock()
	now := k.clock().now
	k.review(now)
	for id := range h.zones {
		k.journals[id].reportLoss(logger, now)
	}
	if !k.running {
		k.running = true
		go k.run()
	}
	return h, nil
}

// join adds a hold that brings nothing new, as after most reloads, and reports whether it did.
func (k *Keeper) join(h *Hold) bool {
	k.holdsMu.Lock()
	defer k.holdsMu.Unlock()
	covered := slices.ContainsFunc(k.holds, func(other *Hold) bool {
		for id, z := range h.zones {
			if known := other.zones[id]; known == nil || z.IsQuota() && !known.IsQuota() {
				return false
			}
		}
		return other.needsFile || !h.needsFile
	})
	if covered {
		k.holds = append(k.holds, h)
	}
	return covered
}

// loadHold loads a new hold's zones. If it fails, the keeper has taken on none of them.
func (k *Keeper) loadHold(h *Hold) error {
	_, statErr := os.Stat(k.path)
	if k.file == nil && (h.needsFile || statErr == nil) {
		var wait time.Duration
		if len(k.journals) == 0 { // otherwise requests are being served, and may wait with us
			wait = k.lockWait
		}
		switch err := k.open(wait); {
		case err == nil, h.onlyMirrors:
		case errors.Is(err, errInUse) && !h.needsFile:
			h.logger.Warn("bans that operators set will not be loaded or saved", zap.Error(explain(k.path, err)))
		default:
			return err
		}
	}
	at, loaded := k.clock(), map[string]*journal{}
	for id, z := range h.zones {
		j := k.journals[id]
		if j == nil {
			j = &journal{zone: z, looked: at.now, evicted: z.Stats().Evicted}
			if k.file != nil {
				restoreOrigin(z, k.file.index[id])
			}
		} else if j.leaving || remembersMore(z, j.zone, at.now) {
			j.follow(z, at.now)
		}
		if err := k.load(j, at); err != nil {
			return err
		}
		loaded[id] = j
	}
	maps.Copy(k.journals, loaded)
	return nil
}

// Close ends the hold, and writes all that is left of the zones that no other hold has. If that
// fails, the keeper goes on trying for as long as the process lives.
func (h *Hold) Close() error {
	k := h.keeper
	k.mu.Lock()
	defer k.mu.Unlock()
	k.holdsMu.Lock()
	before := len(k.holds)
	k.holds = slices.DeleteFunc(k.holds, func(other *Hold) bool { return other == h })
	wasHeld := len(k.holds) < before
	k.holdsMu.Unlock()
	if !wasHeld {
		return nil
	}
	if k.yielded != nil && !k.reclaim() {
		return nil
	}
	return explain(k.path, k.save())
}

func (k *Keeper) run() {
	ticker := time.NewTicker(k.interval)
	defer ticker.Stop()
	for range ticker.C {
		if !k.tick() {
			return
		}
	}
}

// tick saves, and reports whether there is still a zone to look after.
func (k *Keeper) tick() bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.yielded != nil {
		return true
	}
	err, now := k.save(), k.clock().now
	switch {
	case err != nil && (!k.failing || now.Sub(k.complained) >= complainEvery):
		k.logger.Error("cannot save quotas and bans; they stay in force, and saving will be tried again", zap.Error(explain(k.path, err)))
		k.complained = now
	case err == nil && k.failing:
		k.logger.Info("quotas and bans are saved again", zap.String("file", k.path))
	}
	k.failing, k.running = err != nil, len(k.journals) > 0
	return k.running
}

// review points each journal at its zone as the holds have it. While two configs have a zone, the
// one that remembers more counts, so a reload that fails loses nothing.
func (k *Keeper) review(now clock.Time) {
	k.holdsMu.Lock()
	holds := slices.Clone(k.holds)
	k.holdsMu.Unlock()
	k.needsFile = false
	for _, h := range holds {
		k.logger, k.needsFile = h.logger, k.needsFile || h.needsFile
	}
	for id, j := range k.journals {
		var chosen *zone.Zone
		for _, h := range holds {
			if z := h.zones[id]; z != nil && (chosen == nil || remembersMore(z, chosen, now)) {
				chosen = z
			}
		}
		j.leaving = chosen == nil
		if !j.leaving {
			j.follow(chosen, now)
		}
		j.look(now)
		if j.leaving && !j.wanted {
			delete(k.journals, id)
		}
	}
}

func remembersMore(z, other *zone.Zone, now clock.Time) bool {
	return z.IsQuota() && (!other.IsQuota() || z.KeptSince(now) < other.KeptSince(now))
}

// save brings the file up to date.
func (k *Keeper) save() error {
	at := k.clock()
	k.review(at.now)
	if err := k.prepare(at); err != nil {
		return err
	}
	if k.file != nil {
		// Until a write that failed has succeeded, later changes wait in their zones, which are bounded.
		if err := k.write(at); err != nil {
			return err
		}
		for _, j := range k.journals {
			if j.loaded {
				j.collect(k.clock())
			}
			j.reportLoss(k.logger, at.now)
		}
		if err := k.write(at); err != nil {
			return err
		}
	}
	for id, j := range k.journals {
		if j.leaving {
			j.zone.Track(false)
			delete(k.journals, id)
		}
	}
	k.closeIfIdle()
	return nil
}

// prepare opens the file and loads zones, where a long ban has made that necessary or the file
// has been taken away.
func (k *Keeper) prepare(at moment) error {
	if k.file != nil && !k.file.isAt(k.path) {
		k.logger.Warn("the file of saved quotas and bans was moved or deleted; saving them all again", zap.String("file", k.path))
		k.close()
	}
	if k.file == nil && k.inUse() {
		if err := k.open(0); err != nil && k.isNeeded() {
			return err
		}
	}
	for _, j := range k.journals {
		if err := k.load(j, at); err != nil {
			return err
		}
	}
	return nil
}

// load loads a zone that is not yet loaded, if it has something to save or the file has something of it.
func (k *Keeper) load(j *journal, at moment) error {
	j.look(at.now)
	if k.file == nil || j.loaded || !j.wanted && k.file.index[j.zone.ID].Expires <= at.wall() {
		return nil
	}
	return j.load(k.file, at)
}

// restoreOrigin tells a zone that is about to be loaded where its saved counts came from.
func restoreOrigin(z *zone.Zone, held extent) {
	switch {
	case held.Origin > 0:
		z.SetOrigin(held.Origin - 1)
	case !held.empty() && z.SyncEvery > 0: // version 1 saved such a zone's picture of the store
		z.SetOrigin(zone.Mirrored)
	}
}

// write stores what has been collected, and drops the expired data of zones that are not loaded.
func (k *Keeper) write(at moment) error {
	changes := map[string]change{}
	for id, held := range k.file.index {
		if j := k.journals[id]; (j == nil || !j.loaded) && held.Expires <= at.wall() {
			changes[id] = change{}
		}
	}
	for id, j := range k.journals {
		if held := k.file.index[id]; j.loaded && held != j.unwritten.extent && (!held.empty() || !j.unwritten.empty()) {
			changes[id] = j.unwritten
		}
	}
	if err := k.file.write(changes); err != nil {
		return err
	}
	for _, j := range k.journals {
		j.unwritten.batches = nil
	}
	return nil
}

func (k *Keeper) inUse() bool {
	for _, j := range k.journals {
		if j.wanted {
			return true
		}
	}
	return k.needsFile
}

// isNeeded is inUse without the mirrors.
func (k *Keeper) isNeeded() bool {
	for _, j := range k.journals {
		if j.wanted && !isMirror(j.zone) {
			return true
		}
	}
	return k.needsFile
}

func (k *Keeper) open(wait time.Duration) (err error) {
	if err = createFile(k.path); err == nil {
		k.file, err = openFile(k.path, wait)
	}
	return err
}

func (k *Keeper) closeIfIdle() {
	if k.file != nil && !k.inUse() {
		k.close()
	}
}

func (k *Keeper) close() {
	k.file.close()
	k.file = nil
	for _, j := range k.journals {
		j.loaded = false
	}
}
