package saved

import (
	"math"
	"sort"

	"go.uber.org/zap"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

const (
	// A snapshot is due when a zone's batches are this much more than twice the last one.
	snapshotSlack = 128 << 10
	// A snapshot is due at this age anyway, so that expired keys leave a quiet zone too.
	snapshotAge = 24 * hour
	// snapshotStep is how many bytes of a snapshot one write takes, so that changes never wait long.
	snapshotStep = 4 << 20
	// longestWholeLog is the most stamps that are written again when a log changes.
	longestWholeLog = 64
	// clockSlack is more than the rounding of the skew, and than a request's time can lag.
	clockSlack = 5 * clock.Second

	// requestLag allows for a request that read the clock before a write and was counted after it.
	requestLag = clock.Second / 10

	never = math.MinInt64
)

// journal is the saving of one zone: batches of changed records, each replacing what earlier ones
// say of its keys. A snapshot is written into the same sequence, some parts of the zone at a time,
// and when it is whole the batches from before its start are dropped.
type journal struct {
	zone *zone.Zone
	// closing is set once no config has the zone. It is forgotten after its last write.
	closing bool
	// hasData is set once the zone has had something to save, which was last checked at checkedAt.
	hasData   bool
	checkedAt clock.Time
	// loaded is set while the zone has all that the open file holds of it.
	loaded bool
	// skippedCounts is set if the file has counts that were not loaded, because the window is now too short to save.
	skippedCounts bool

	// unwritten is what the file should hold. Its batches are the ones that it lacks.
	unwritten change
	snapshot  *snapshot
	// renewed is when the last snapshot began or the zone was loaded.
	renewed moment
	// stale asks for a snapshot, and hasTails says that a log has been written in pieces since the last one.
	stale, hasTails bool
	// tailsFrom is a time before which the file has every log's stamps.
	tailsFrom clock.Time
	// lastStamp is the latest stamp since renewed, and lastEnd the latest time at which any other record expires.
	lastStamp, lastEnd clock.Time
	scratch            []algo.Stamp

	// evicted is the zone's count of evictions as last seen, lost how many counts have been dropped
	// but not yet reported, and reported when that was last done.
	evicted, lost uint64
	reported      clock.Time
}

// snapshot is one in progress.
type snapshot struct {
	first       uint64 // its first batch
	sizeBefore  int64
	size        int64
	done, parts int
}

// follow makes the journal save this config's view of the zone.
func (j *journal) follow(z *zone.Zone, now clock.Time) {
	if z.State != j.zone.State {
		// The zone was removed and is back before its last write has succeeded.
		j.zone.Snapshot(now, 0, 1, func(record zone.Record) { z.Restore(now, record) })
		z.SetOrigin(j.zone.Origin())
		j.evicted = 0
		z.Track(j.loaded)
		j.stale = true
	}
	if z.IsQuota() && !j.zone.IsQuota() {
		j.stale, j.loaded = true, j.loaded && !j.skippedCounts
	}
	j.zone = z
}

// checkForData notes whether the zone has something to save. A ban does not remember its length, but one
// that began since the last check shows it by its end.
func (j *journal) checkForData(now clock.Time) {
	j.hasData = j.hasData || j.zone.IsQuota() || j.zone.LastBanEnd().Sub(j.checkedAt) >= hour-clockSlack
	j.checkedAt = now
}

// load gives the zone what the file holds of it, except for keys that it knows itself.
func (j *journal) load(f *file, at moment) error {
	z := j.zone
	j.hasData, j.skippedCounts, j.snapshot, j.tailsFrom = true, false, nil, never
	j.renew(at)
	z.Track(true)
	err := f.read(z.ID, func(batch []byte) error {
		return decode(batch, at, func(record zone.Record) {
			if !z.IsQuota() && record.Kind != zone.BanRecord {
				j.skippedCounts = true
				return
			}
			j.note(record)
			if !z.Restore(at.now, record) {
				j.lost++
			}
		})
	})
	j.loaded, j.unwritten = err == nil, change{extent: f.index[z.ID]}
	j.countEvictions()
	return err
}

func (j *journal) renew(at moment) {
	j.renewed, j.stale, j.hasTails, j.lastStamp, j.lastEnd = at, false, false, never, never
}

// note keeps track of when the zone's records expire.
func (j *journal) note(record zone.Record) {
	switch n := len(record.Stamps); {
	case n > 0:
		j.lastStamp = max(j.lastStamp, record.Stamps[n-1].At())
	case record.Kind == zone.PreviousRecord:
		j.lastStamp = max(j.lastStamp, record.Until.Add(-hour))
	case record.Until != 0:
		j.lastEnd = max(j.lastEnd, record.Until)
	}
}

// collect takes a step of any snapshot, and then the zone's changes, into unwritten.
func (j *journal) collect(at moment) {
	z, held := j.zone, &j.unwritten
	if j.needsSnapshot(at) {
		j.snapshot = &snapshot{first: held.Next, sizeBefore: held.Size, parts: z.Parts()}
		j.renew(at)
	}
	out := encoder{at: at}
	save := func(record zone.Record) {
		if z.IsQuota() || record.Kind == zone.BanRecord {
			j.note(record)
			out.add(record)
		}
	}
	s := j.snapshot
	if s != nil {
		for ; s.done < s.parts && (out.size < snapshotStep || j.closing); s.done++ {
			z.Snapshot(at.now, s.done, s.parts, save)
		}
		s.size += out.size
	}
	changed := z.Changes(at.now, func(record zone.Record) { save(j.tailOf(record)) })
	j.tailsFrom = at.now.Add(-requestLag)
	if !changed && s == nil {
		return
	}
	j.countEvictions()
	held.batches = out.batches
	held.Next += uint64(len(out.batches))
	held.Size += out.size
	held.Expires = max(held.Expires, j.expiry(at))
	held.Origin = z.Origin() + 1
	if s != nil && s.done == s.parts {
		held.First, held.Size, held.Snapshot, held.Expires = s.first, held.Size-s.sizeBefore, s.size, j.expiry(at)
		j.snapshot = nil
	}
}

// tailOf cuts a long log down to what is new in it, or a busy key's whole log would be written
// again and again.
func (j *journal) tailOf(record zone.Record) zone.Record {
	if len(record.Stamps) <= longestWholeLog || !j.zone.IsQuota() {
		return record
	}
	// The newest stamp is always in the tail, since a late request may have been merged into it.
	old := record.Stamps[:len(record.Stamps)-1]
	old = old[:sort.Search(len(old), func(i int) bool { return old[i].At() >= j.tailsFrom })]
	if len(old) == 0 {
		return record
	}
	var count algo.Cost
	for i := range old {
		count += old[i].Count()
	}
	j.scratch = append(append(j.scratch[:0], algo.NewStamp(old[0].At(), count)), record.Stamps[len(old):]...)
	j.hasTails = true
	return zone.Record{Kind: zone.TailRecord, Key: record.Key, Stamps: j.scratch}
}

// countEvictions adds the counts that the zone has dropped to lost. A shared zone's are still in its store.
func (j *journal) countEvictions() {
	evicted := j.zone.Stats().Evicted
	if j.zone.IsQuota() && !j.zone.Shared {
		j.lost += evicted - j.evicted
	}
	j.evicted = evicted
}

// reportLoss tells of lost counts at once, and then at most once a minute.
func (j *journal) reportLoss(logger *zap.Logger, now clock.Time) {
	if j.lost == 0 || now.Sub(j.reported) < logEvery && !j.closing {
		return
	}
	logger.Error("saved counts were lost because the zone is too small; give it a larger size",
		zap.String("zone", j.zone.Name), zap.Uint64("dropped", j.lost))
	if j.zone.OnLoss != nil {
		j.zone.OnLoss(j.lost)
	}
	j.lost, j.reported = 0, now
}

func (j *journal) needsSnapshot(at moment) bool {
	held := &j.unwritten
	clockWasSet := max(at.skew-j.renewed.skew, j.renewed.skew-at.skew) > clockSlack
	if j.stale || clockWasSet || j.closing && j.hasTails {
		return true // even in place of one in progress
	}
	return j.snapshot == nil && !j.closing && !held.empty() &&
		(held.Size > 2*held.Snapshot+snapshotSlack || held.Expires <= at.wall() || at.now.Sub(j.renewed.now) >= snapshotAge)
}

// expiry returns the wall clock's time from which the noted records no longer matter.
func (j *journal) expiry(at moment) clock.Time {
	end := j.lastEnd
	if window := &j.zone.Window; j.zone.IsQuota() && j.lastStamp >= j.zone.KeptSince(at.now) {
		start, last := window.Bounds(at.now)
		switch {
		case window.Mode == algo.ModeLog:
			last = j.lastStamp.Add(window.Length)
		case window.Mode == algo.ModeCounter && j.lastStamp >= start:
			last = last.Add(window.Length)
		case window.Calendar != nil && j.lastStamp >= start: // it is kept through the next window
			next := algo.Calendar{Unit: window.Calendar.Unit, Location: window.Calendar.Location, Skew: window.Calendar.Skew}
			_, last = next.Bounds(last)
		}
		end = max(end, last)
	}
	if end == never {
		return 0
	}
	return end.Add(at.skew)
}
