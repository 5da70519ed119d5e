// Package saved keeps long windows and long bans in a file, so that they outlive the process.
//
// Limits are decided in memory, and the file follows: requests only mark the keys that they change, and
// a Keeper writes those a few times a second. The file is read when a zone is first met.
package saved

import (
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
	// logEvery is how often a failure that lasts is logged.
	logEvery = 60 * clock.Second
)

// isOptional reports whether the zone is saved only if the file can be had. That is so where a store
// judges all of its requests.
func isOptional(z *zone.Zone) bool { return z.SavingIsOptional || z.Shared && z.SyncEvery == 0 }

// KeepsBan reports whether a ban of that length in the zone needs the file.
func KeepsBan(z *zone.Zone, length clock.Duration) bool { return length >= hour && !isOptional(z) }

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

	mu        sync.Mutex
	file      *file
	journals  map[string]*journal
	logger    *zap.Logger
	needsFile bool // some hold does
	running   bool
	failing   bool
	loggedAt  clock.Time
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
	case err != nil && (!k.failing || now.Sub(k.loggedAt) >= logEvery):
		k.logger.Error("cannot save quotas and bans; they stay in force, and saving will be tried again", zap.Error(explain(k.path, err)))
		k.loggedAt = now
	case err == nil && k.failing:
		k.logger.Info("quotas and bans are saved again", zap.String("file", k.path))
	}
	k.failing, k.running = err != nil, len(k.journals) > 0
	return k.running
}

// updateJournals points each journal at its zone as the holds have it. While two configs have a zone, the
// one that remembers more counts, so a reload that fails loses nothing.
func (k *Keeper) updateJournals(now clock.Time) {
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
		j.closing = chosen == nil
		if !j.closing {
			j.follow(chosen, now)
		}
		j.checkForData(now)
		if j.closing && !j.hasData {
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
	k.updateJournals(at.now)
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
		if j.closing {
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
	if k.file == nil && k.wantsFile() {
		if err := k.open(0); err != nil && k.requiresFile() {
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
	j.checkForData(at.now)
	if k.file == nil || j.loaded || !j.hasData && k.file.index[j.zone.ID].Expires <= at.wall() {
		return nil
	}
	return j.load(k.file, at)
}

// restoreOrigin tells a zone that is about to be loaded where its saved counts came from.
func restoreOrigin(z *zone.Zone, held extent) {
	switch {
	case held.Origin > 0:
		z.SetOrigin(held.Origin - 1)
	case !held.empty() && z.SyncEvery > 0: // version 1 saved such a zone's copy of the store's counts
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

// wantsFile reports whether there is anything to save.
func (k *Keeper) wantsFile() bool {
	for _, j := range k.journals {
		if j.hasData {
			return true
		}
	}
	return k.needsFile
}

// requiresFile reports whether it is an error to be without the file. For optional zones alone it is not.
func (k *Keeper) requiresFile() bool {
	for _, j := range k.journals {
		if j.hasData && !isOptional(j.zone) {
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
	if k.file != nil && !k.wantsFile() {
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
