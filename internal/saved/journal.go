package saved

import (
	"math"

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
	// changedStamps bounds a log that is written because it changed, or a busy key's whole log
	// would be written again and again. Snapshots, and so clean stops, keep every stamp.
	changedStamps = 64
	// clockSlack is more than the rounding of the skew, and than a request's time can lag.
	clockSlack = 5 * clock.Second

	never = math.MinInt64
)

// journal is the saving of one zone: batches of changed records, each replacing what earlier ones
// say of its keys. A snapshot is written into the same sequence, some parts of the zone at a time,
// and when it is whole the batches from before its start are dropped.
type journal struct {
	zone *zone.Zone
	// leaving is set once no config has the zone. It is forgotten after its last write.
	leaving bool
	// wanted is set once the zone has had something to save, and looked is when that was last asked.
	wanted bool
	looked clock.Time
	// loaded is set while the zone has all that the open file holds of it.
	loaded bool
	// passedOver is set if the file has counts from when the zone's window was long.
	passedOver bool

	// unwritten is what the file should hold. Its batches are the ones that it lacks.
	unwritten change
	snapshot  *snapshot
	// renewed is when the last snapshot began or the zone was loaded.
	renewed moment
	// stale asks for a snapshot, and coarse says that a log has been merged since the last one.
	stale, coarse bool
	// The latest stamp and the latest end of a ban since renewed.
	lastStamp, lastBan clock.Time
	scratch            []algo.Stamp
}

// snapshot is one in progress.
type snapshot struct {
	first      uint64 // its first batch
	sizeBefore int64
	size       int64
	parts      int // how many are done
}

// follow makes the journal save this config's view of the zone.
func (j *journal) follow(z *zone.Zone, now clock.Time) {
	if z.State != j.zone.State {
		// The zone was removed and is back before its last write has succeeded.
		for part := range j.zone.Parts() {
			j.zone.Export(now, part, true, func(record zone.Record) { z.Restore(now, record) })
		}
		z.Track(j.loaded)
		j.stale = true
	}
	if keepsCounts(z) && !keepsCounts(j.zone) {
		j.stale, j.loaded = true, j.loaded && !j.passedOver
	}
	j.zone = z
}

// look notes whether the zone has something to save. A ban does not remember its length, but one
// that began since the last look shows it by its end.
func (j *journal) look(now clock.Time) {
	j.wanted = j.wanted || keepsCounts(j.zone) || j.zone.LastBanEnd().Sub(j.looked) >= hour-clockSlack
	j.looked = now
}

// load gives the zone what the file holds of it, except for keys that it knows itself. It returns
// how many records found no room.
func (j *journal) load(f *file, at moment) (dropped uint64, err error) {
	z, counts := j.zone, keepsCounts(j.zone)
	*j = journal{zone: z, leaving: j.leaving, wanted: true, looked: j.looked, renewed: at, lastStamp: never, lastBan: never}
	z.Track(true)
	evicted := z.Stats().Evicted
	err = f.read(z.ID, func(batch []byte) error {
		return decode(batch, at, func(record zone.Record) {
			if !counts && record.BannedUntil == 0 {
				j.passedOver = true
			} else if j.note(record); !z.Restore(at.now, record) {
				dropped++
			}
		})
	})
	j.loaded, j.unwritten.extent = err == nil, f.index[z.ID]
	return dropped + z.Stats().Evicted - evicted, err
}

func (j *journal) note(record zone.Record) {
	if record.BannedUntil != 0 {
		j.lastBan = max(j.lastBan, record.BannedUntil)
	} else if n := len(record.Stamps); n > 0 {
		j.lastStamp = max(j.lastStamp, record.Stamps[n-1].At())
	}
}

// collect takes the zone's changes, and a step of any snapshot, into unwritten.
func (j *journal) collect(at moment) {
	held := &j.unwritten
	if j.needsSnapshot(at) {
		j.snapshot = &snapshot{first: held.Next, sizeBefore: held.Size}
		j.renewed, j.stale, j.coarse, j.lastStamp, j.lastBan = at, false, false, never, never
	}
	out, counts := encoder{at: at}, keepsCounts(j.zone)
	var whole bool
	save := func(record zone.Record) {
		if !counts && record.BannedUntil == 0 {
			return
		}
		if !whole && !j.leaving && len(record.Stamps) > changedStamps {
			j.scratch = append(j.scratch[:0], record.Stamps...)
			record.Stamps, j.coarse = algo.Log{Stamps: j.scratch}.Coarsen(changedStamps).Stamps, true
		}
		j.note(record)
		out.add(record)
	}
	var step int64
	for part := range j.zone.Parts() {
		before := out.size
		whole = j.snapshot != nil && j.snapshot.parts == part && (step < snapshotStep || j.leaving)
		if j.zone.Export(at.now, part, whole, save); whole {
			step += out.size - before
			j.snapshot.parts++
		}
	}
	held.batches = out.batches
	held.Next += uint64(len(out.batches))
	held.Size += out.size
	held.Expires = max(held.Expires, j.expiry(at))
	if s := j.snapshot; s != nil {
		if s.size += step; s.parts == j.zone.Parts() {
			held.First, held.Size, held.Snapshot, held.Expires = s.first, held.Size-s.sizeBefore, s.size, j.expiry(at)
			j.snapshot = nil
		}
	}
}

func (j *journal) needsSnapshot(at moment) bool {
	held := &j.unwritten
	clockWasSet := max(at.skew-j.renewed.skew, j.renewed.skew-at.skew) > clockSlack
	if j.stale || clockWasSet || j.leaving && j.coarse {
		return true // even in place of one in progress
	}
	return j.snapshot == nil && !j.leaving && !held.empty() &&
		(held.Size > 2*held.Snapshot+snapshotSlack || held.Expires <= at.wall() || at.now.Sub(j.renewed.now) >= snapshotAge)
}

// expiry returns the wall clock's time from which the noted records no longer matter.
func (j *journal) expiry(at moment) clock.Time {
	end := j.lastBan
	if window := &j.zone.Window; keepsCounts(j.zone) && j.lastStamp >= window.Cutoff(at.now) {
		start, last := window.Bounds(at.now)
		switch {
		case window.Mode == algo.ModeLog:
			last = j.lastStamp.Add(window.Length)
		case window.Mode == algo.ModeCounter && j.lastStamp >= start:
			last = last.Add(window.Length)
		}
		end = max(end, last)
	}
	if end == never {
		return 0
	}
	return end.Add(at.skew)
}
