package table

import (
	"encoding/binary"
	"unsafe"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
)

// Kind tells apart the entries that one key may have.
type Kind uint8

// The kinds of entry.
const (
	free     Kind = iota
	Use           // what the key has used
	Ban           // when its ban ends
	Pending       // requests whose answer will decide whether they count
	Previous      // what it used in the last finished calendar window
	Grant         // allowance that an operator has added to its limit
	Limit         // the limit that it last met, in a zone where that varies

	kindMask = 7
)

// Flags are marks that the owner puts on an entry.
type Flags uint8

// The flags of an entry.
const (
	Near    Flags = 8 << iota // the key has come near its limit
	Refused                   // the key has gone over its limit
	Unsaved                   // the entry has changed since it was saved
	Named                     // the zone has asked for the key's name
	spilled                   // the entry's log is in the arena
)

// Entry is a key's slot. A pointer to it is good until the next Insert, Delete or Resize.
type Entry struct {
	Key   Key
	value [1]algo.Stamp
	meta  uint8
}

const entrySize = int(unsafe.Sizeof(Entry{}))

// Kind returns the entry's kind.
func (e *Entry) Kind() Kind { return Kind(e.meta & kindMask) }

// Has reports whether any of the flags is set.
func (e *Entry) Has(flags Flags) bool { return Flags(e.meta)&flags != 0 }

// Set sets flags.
func (e *Entry) Set(flags Flags) { e.meta |= uint8(flags) }

// Clear clears flags.
func (e *Entry) Clear(flags Flags) { e.meta &^= uint8(flags) }

func (e *Entry) number() uint64     { return binary.LittleEndian.Uint64(e.value[0][:]) }
func (e *Entry) setNumber(n uint64) { binary.LittleEndian.PutUint64(e.value[0][:], n) }

// Count reads the entry as a number of slots or of pending requests.
func (e *Entry) Count() algo.Cost { return algo.Cost(e.number()) }

// SetCount stores what Count returns.
func (e *Entry) SetCount(count algo.Cost) { e.setNumber(uint64(count)) }

// Until reads the entry as the end of a ban.
func (e *Entry) Until() clock.Time { return clock.Time(e.number()) }

// SetUntil stores what Until returns.
func (e *Entry) SetUntil(until clock.Time) { e.setNumber(uint64(until)) }

// Amount reads a Previous, Grant or Limit entry: a number of requests, and the time at which it ends.
func (e *Entry) Amount() (amount algo.Cost, until clock.Time) {
	return e.value[0].Count(), e.value[0].At()
}

// SetAmount stores what Amount returns.
func (e *Entry) SetAmount(amount algo.Cost, until clock.Time) {
	e.value[0] = algo.NewStamp(until, amount)
}

// Bucket reads the entry as a bucket: what was used, and how long before now. Only 48 bits of
// the time are kept, nine years' worth. A time just after now gives a negative age.
func (e *Entry) Bucket(now clock.Time) (used algo.Level, age clock.Duration) {
	const mask, ahead = 1<<48 - 1, 24 * 60 * 60 * clock.Second
	low := binary.LittleEndian.Uint64(e.value[0][:])
	high := binary.LittleEndian.Uint32(e.value[0][8:])
	return algo.Level(low>>48) | algo.Level(high)<<16, (now.Sub(clock.Time(low&mask))+ahead)&mask - ahead
}

// SetBucket stores what Bucket returns.
func (e *Entry) SetBucket(used algo.Level, at clock.Time) {
	binary.LittleEndian.PutUint64(e.value[0][:], uint64(at)&(1<<48-1)|uint64(used)<<48)
	binary.LittleEndian.PutUint32(e.value[0][8:], uint32(used>>16))
}
