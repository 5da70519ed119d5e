package saved

import (
	"encoding/binary"
	"errors"
	"math"
	"slices"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/table"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// A batch is the wall clock's time when it was made, and then records whose times are relative
// to that. docs/quotas.md gives the bytes.

const (
	// batchSize is where a batch ends. bbolt writes a value's neighbours again with it.
	batchSize = 32 << 10

	// A record's tag is banTag, one more than its number of stamps, or firstKindTag plus its kind.
	// Version 1 of the format has only the first two.
	banTag       = 0
	firstKindTag = 1 << 20
	// mostStamps is as many as a tag can count.
	mostStamps = firstKindTag - 2
)

var errBadBatch = errors.New("a batch of records cannot be read")

// moment is one instant on both clocks.
type moment struct {
	now  clock.Time // on the steady clock
	skew clock.Duration
}

func (m moment) wall() clock.Time { return m.now.Add(m.skew) }

// encoder turns records into batches.
type encoder struct {
	at      moment
	batches [][]byte
	size    int64
}

func (e *encoder) add(record zone.Record) {
	if len(e.batches) == 0 || len(e.batches[len(e.batches)-1]) >= batchSize {
		e.batches = append(e.batches, binary.AppendVarint(nil, int64(e.at.wall())))
		e.size += int64(len(e.batches[len(e.batches)-1]))
	}
	last := &e.batches[len(e.batches)-1]
	batch := append(*last, record.Key[:]...)
	switch record.Kind {
	case zone.BanRecord:
		batch = binary.AppendVarint(append(batch, banTag), int64(record.Until.Sub(e.at.now)))
	case zone.NameRecord:
		batch = binary.AppendUvarint(batch, firstKindTag+uint64(record.Kind))
		batch = append(binary.AppendUvarint(batch, uint64(len(record.Name))), record.Name...)
	case zone.PreviousRecord, zone.GrantRecord, zone.LimitRecord:
		batch = binary.AppendUvarint(batch, firstKindTag+uint64(record.Kind))
		batch = binary.AppendVarint(batch, int64(record.Until.Sub(e.at.now)))
		batch = binary.AppendUvarint(batch, uint64(record.Amount))
	case zone.UseRecord, zone.TailRecord:
		if record.Kind == zone.TailRecord {
			batch = binary.AppendUvarint(batch, firstKindTag+uint64(record.Kind))
		} else if len(record.Stamps) > mostStamps {
			record.Stamps = algo.Log{Stamps: slices.Clone(record.Stamps)}.Coarsen(mostStamps).Stamps
		}
		batch = binary.AppendUvarint(batch, uint64(len(record.Stamps))+1)
		previous := e.at.now
		for _, stamp := range record.Stamps {
			batch = binary.AppendVarint(batch, int64(stamp.At().Sub(previous)))
			batch = binary.AppendUvarint(batch, uint64(stamp.Count()))
			previous = stamp.At()
		}
	}
	e.size += int64(len(batch) - len(*last))
	*last = batch
}

// decode calls use with each record of a batch, on the steady clock. use must copy what it keeps.
func decode(batch []byte, at moment, use func(zone.Record)) error {
	r := reader{rest: batch}
	made := clock.Time(number(&r, binary.Varint)).Add(-at.skew)
	var stamps []algo.Stamp
	for !r.failed && len(r.rest) > len(table.Key{}) {
		var record zone.Record
		r.rest = r.rest[copy(record.Key[:], r.rest):]
		switch tag := number(&r, binary.Uvarint); {
		case tag == banTag:
			// If the clock was set back, a ban has no more left than it had then.
			record.Kind, record.Until = zone.BanRecord, min(made, at.now).Add(r.duration())
		case tag < firstKindTag:
			stamps = r.stamps(stamps[:0], tag-1, made)
			record.Stamps = stamps
		case tag == firstKindTag+uint64(zone.TailRecord):
			stamps = r.stamps(stamps[:0], number(&r, binary.Uvarint)-1, made)
			record.Kind, record.Stamps = zone.TailRecord, stamps
			r.failed = r.failed || len(stamps) < 2
		case tag == firstKindTag+uint64(zone.NameRecord):
			record.Kind, record.Name = zone.NameRecord, r.text()
		case tag >= firstKindTag+uint64(zone.PreviousRecord) && tag <= firstKindTag+uint64(zone.LimitRecord):
			record.Kind, record.Until, record.Amount = zone.RecordKind(tag-firstKindTag), made.Add(r.duration()), r.count()
		default:
			r.failed = true
		}
		if !r.failed {
			use(record)
		}
	}
	if r.failed || len(r.rest) > 0 {
		return errBadBatch
	}
	return nil
}

type reader struct {
	rest   []byte
	failed bool
}

func number[N int64 | uint64](r *reader, read func([]byte) (N, int)) N {
	n, length := read(r.rest)
	r.rest, r.failed = r.rest[max(0, length):], r.failed || length <= 0
	return n
}

func (r *reader) duration() clock.Duration { return clock.Duration(number(r, binary.Varint)) }

func (r *reader) count() algo.Cost {
	count := number(r, binary.Uvarint)
	r.failed = r.failed || count > math.MaxUint32
	return algo.Cost(count)
}

func (r *reader) text() string {
	length := number(r, binary.Uvarint)
	if length > uint64(len(r.rest)) {
		r.failed = true
		return ""
	}
	text := string(r.rest[:length])
	r.rest = r.rest[length:]
	return text
}

func (r *reader) stamps(stamps []algo.Stamp, n uint64, at clock.Time) []algo.Stamp {
	for ; n > 0 && !r.failed; n-- {
		at = at.Add(r.duration())
		count := r.count()
		r.failed = r.failed || count == 0
		stamps = append(stamps, algo.NewStamp(at, count))
	}
	return stamps
}
