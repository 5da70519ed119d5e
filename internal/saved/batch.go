package saved

import (
	"encoding/binary"
	"errors"
	"math"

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
	banTag    = 0 // any other tag is one more than a number of stamps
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
	if record.BannedUntil != 0 {
		batch = binary.AppendVarint(append(batch, banTag), int64(record.BannedUntil.Sub(e.at.now)))
	} else {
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
		if tag := number(&r, binary.Uvarint); tag == banTag {
			// If the clock was set back, a ban has no more left than it had then.
			record.BannedUntil = max(1, min(made, at.now).Add(clock.Duration(number(&r, binary.Varint))))
		} else {
			stamps = r.stamps(stamps[:0], tag-1, made)
			record.Stamps = stamps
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

func (r *reader) stamps(stamps []algo.Stamp, n uint64, at clock.Time) []algo.Stamp {
	for ; n > 0 && !r.failed; n-- {
		at = at.Add(clock.Duration(number(r, binary.Varint)))
		count := number(r, binary.Uvarint)
		r.failed = r.failed || count == 0 || count > math.MaxUint32
		stamps = append(stamps, algo.NewStamp(at, algo.Cost(count)))
	}
	return stamps
}
