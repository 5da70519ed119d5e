package store

import (
	"cmp"
	"crypto/sha1"
	"embed"
	"encoding/binary"
	"encoding/hex"
	"io/fs"
	"math"
	"slices"
	"strconv"

	"github.com/redis/rueidis"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/table"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// formatVersion is in every key's name. A new one would lose every stored count, so a record may only
// gain fields that older nodes pass over.
const formatVersion = "v1"

//go:embed lua
var luaFiles embed.FS

// script is Lua, and the name by which a store that has seen it knows it.
type script struct{ source, sha string }

func newScript(source string) script {
	digest := sha1.Sum([]byte(source))
	return script{source, hex.EncodeToString(digest[:])}
}

func luaSource() string {
	var source []byte
	names, _ := fs.Glob(luaFiles, "lua/*.lua") // embedded files are always readable
	for _, name := range names {
		text, _ := luaFiles.ReadFile(name)
		source = append(source, text...)
	}
	return string(source)
}

// partitions is how many Cluster slots the keys are spread over. They are few, because one call
// can only carry work for one slot.
const partitions = len(tags)

// tags[i] hashes to the middle of the i-th thirty-second of the slots.
var tags = [...]string{
	"6u", "by", "25", "f9", "0n", "db", "o2", "gg", "8c", "06", "4g", "4v", "ed", "m1", "fa", "2m",
	"k4", "ca", "4h", "x5", "63", "ez", "2s", "yk", "z6", "6k", "ab", "i7", "c9", "0p", "gy", "40",
}

// partitionOf is the same on every node and in every zone, so that one client's zones share a slot.
func partitionOf(key *table.Key) int {
	const golden = 0x9e3779b97f4a7c15
	mixed := binary.BigEndian.Uint64(key[:8])*golden ^ binary.BigEndian.Uint64(key[8:])
	return int((mixed ^ mixed>>32) * golden >> 32 * uint64(partitions) >> 32)
}

// recordID names what the store knows of one key of one zone.
type recordID struct {
	zone string
	key  table.Key
}

func (id *recordID) appendName(name []byte, prefix string) []byte {
	for _, part := range [...]string{prefix, ":" + formatVersion + ":{", tags[partitionOf(&id.key)], "}:", id.zone, ":"} {
		name = append(name, part...)
	}
	return hex.AppendEncode(name, id.key[:])
}

// keyName returns the name of a key in a partition that is no record.
func (l *Link) keyName(partition int, sort, name string) string {
	return l.prefix + ":" + formatVersion + ":{" + tags[partition] + "}:" + sort + ":" + name
}

// verb is what an op does. The script has the same list.
type verb uint8

const (
	// A job of these three is one decision.
	check  verb = iota // judge only
	hold               // judge, and add the charge to this node's lease
	charge             // judge and charge

	add    // charge without judging: charge as of at, or else level, or else stamps
	refund // give back a charge that was made at at and led to level
	read
	describe // read, with a window's limit, previous count and name
	export   // read, with a window's stamps
	copyKey  // describe and export, for a zone that is no longer shared
	ban
	banUntil // ban until at, unless the key is banned for longer
	reset
	grant
	setName
	restoreKey
	markRefused // among keys of equal use, a full zone keeps those that were refused
)

// op is one thing to do to one record. Times are on the store's clock.
type op struct {
	verb verb
	zone *zone.Zone
	key  table.Key

	rate                        algo.Rate
	limit, cost, credit, charge algo.Cost
	ban, span                   clock.Duration
	at                          clock.Time
	level                       algo.Level
	// release is how much of its lease on the record this node gives up with the op.
	release algo.Cost

	// undoes is set on the refund of a decision that came too late. The mirror may have seen the charge.
	undoes bool
	// data and stamps are what some verbs need besides.
	data   []byte
	stamps []algo.Stamp

	answer answer
	// superseded is set if a later op of the same call was for the same record.
	superseded bool
}

// batch writes the keys and the argument of one call. It is used again for the next, and so is
// the memory of the strings that it returns.
type batch struct {
	records   []recordID
	lastOps   []*op // of each record
	positions map[recordID]int
	zones     []*zone.Zone

	jobs, text, nameText []byte
	names                []string
	// receipt and indexes are key names, made when they are first needed.
	receipt string
	indexes map[string]string
	width   int32
}

// fill replaces the batch's jobs. The script is also told of the other zones.
func (b *batch) fill(jobs []*job, others []*zone.Zone) {
	if b.positions == nil {
		b.positions = map[recordID]int{}
	}
	clear(b.positions)
	clear(b.zones)
	clear(b.lastOps)
	b.records, b.lastOps, b.zones, b.jobs = b.records[:0], b.lastOps[:0], append(b.zones[:0], others...), b.jobs[:0]
	for _, j := range jobs {
		b.jobs = appendShort(b.jobs, len(j.ops))
		for i := range j.ops {
			b.add(&j.ops[i])
		}
	}
}

func (b *batch) add(o *op) {
	id := recordID{o.zone.ID, o.key}
	record, known := b.positions[id]
	if !known {
		record = len(b.records)
		b.positions[id], b.records, b.lastOps = record, append(b.records, id), append(b.lastOps, o)
	}
	b.lastOps[record].superseded = true
	b.lastOps[record], o.superseded = o, false
	if !slices.Contains(b.zones, o.zone) {
		b.zones = append(b.zones, o.zone)
	}
	// Lua counts from 1, and its first key is the receipt.
	text := appendShort(appendShort(append(b.jobs, byte(o.verb)), record+2), slices.Index(b.zones, o.zone)+1)
	text = appendNumbers(text, cmp.Or(o.rate, o.zone.SlowestRate(0)))
	text = appendNumbers(text, o.limit, o.cost, o.credit, o.charge)
	text = appendNumbers(text, int64(o.ban), int64(o.span), int64(o.at), int64(o.level), int64(o.release))
	text = append(binary.LittleEndian.AppendUint32(text, uint32(len(o.data)+len(o.stamps)*stampSize)), o.data...)
	for _, stamp := range o.stamps {
		text = binary.LittleEndian.AppendUint32(appendNumbers(text, stamp.At()), uint32(stamp.Count()))
	}
	b.jobs = text
}

// keys returns the names of the receipt, the records and the zones' indexes.
func (b *batch) keys(p *pipeline) []string {
	link := p.link
	if width := link.width.Load(); width != b.width || len(b.indexes) > 1<<14 {
		b.width, b.indexes = width, map[string]string{}
		b.receipt = link.keyName(p.number, "receipt", strconv.FormatInt(link.node, 16))
	}
	b.names, b.nameText = append(b.names[:0], b.receipt), b.nameText[:0]
	for i := range b.records {
		start := len(b.nameText)
		b.nameText = b.records[i].appendName(b.nameText, link.prefix)
		b.names = append(b.names, rueidis.BinaryString(b.nameText[start:]))
	}
	for _, z := range b.zones {
		if b.indexes[z.ID] == "" {
			b.indexes[z.ID] = link.keyName(p.number, "index/"+strconv.Itoa(int(b.width)), z.ID)
		}
		b.names = append(b.names, b.indexes[z.ID])
	}
	return b.names
}

// argument returns the script's input. It runs only within margin of storeNow.
func (b *batch) argument(p *pipeline, storeNow clock.Time, margin clock.Duration) string {
	text := appendNumbers(appendNumbers(b.text[:0], p.link.node), storeNow.Add(-margin), storeNow.Add(margin))
	text = appendShort(appendShort(appendNumbers(text, p.sequence, p.acknowledged), len(b.records)), len(b.zones))
	for _, z := range b.zones {
		var boundaries [5]clock.Time
		if z.Window.Calendar != nil {
			boundaries = p.link.calendars.around(z.Window.Calendar, storeNow.Add(-margin))
		}
		var tiered byte
		if z.Tiered || (z.Kind == zone.Req && z.Rate == 0) {
			tiered = 1
		}
		text = appendNumbers(append(text, byte(z.Kind), byte(z.Window.Mode), tiered), capacity(z.Kind, storeSize(z))/int64(b.width), capacity(z.Kind, smallestSize)/int64(b.width))
		text = appendNumbers(text, z.SlowestRate(0))
		text = appendNumbers(appendNumbers(text, z.Window.Length, precision(z)), boundaries[:]...)
	}
	for i, id := range b.records {
		text = appendNumbers(appendShort(text, slices.Index(b.zones, b.lastOps[i].zone)+1), p.link.leases.own(id))
	}
	b.text = append(text, b.jobs...)
	return rueidis.BinaryString(b.text)
}

// precision is the width of the slots of a zone's log in the store. Nodes that reconcile fetch
// the whole log each time, so theirs is kept short.
func precision(z *zone.Zone) clock.Duration {
	const reconciledSlots = 256
	if z.SyncEvery > 0 {
		return max(z.Window.Precision, z.Window.Length/reconciledSlots)
	}
	return z.Window.Precision
}

const stampSize = len(algo.Stamp{})

func appendShort(text []byte, n int) []byte {
	return binary.LittleEndian.AppendUint16(text, uint16(n))
}

func appendNumbers[N ~int64](text []byte, numbers ...N) []byte {
	for _, n := range numbers {
		text = binary.LittleEndian.AppendUint64(text, math.Float64bits(float64(n)))
	}
	return text
}
