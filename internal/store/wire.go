package store

import (
	"crypto/sha1"
	"embed"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"io/fs"
	"math"
	"slices"

	"github.com/redis/rueidis"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/table"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// formatVersion is in every key's name. It must change with the meaning of a name or the layout
// of a record, so that nodes of different versions never read each other's.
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

// verb is what an op does. The script has the same list.
type verb uint8

const (
	// A job of these three is one decision.
	check  verb = iota // judge only
	hold               // judge, and add the charge to this node's lease
	charge             // judge and charge

	add    // charge without judging, as of at
	refund // give back a charge that was made at at and led to level
	read
	export // read, with a window's stamps
	ban
	banOnce // ban, unless the key is banned
	reset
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

	answer answer
	// superseded is set if a later op of the same call was for the same record.
	superseded bool
}

func (o *op) record() recordID { return recordID{o.zone.ID, o.key} }

// answer is the record as a decision found it, or as any other op left it.
type answer struct {
	// outcome is by the limit alone. A ban overrules it.
	outcome zone.Outcome
	// banned is set if this op began the ban.
	banned  bool
	banLeft clock.Duration
	// used is a bucket's level, or a window's requests.
	used int64
	// own and others are the slots or pending costs that this node and the others hold.
	own, others algo.Cost
	// Of a log's total, older requests were made by olderAt, and the rest later.
	total   algo.Cost
	olderAt clock.Time
	older   algo.Cost
	stamps  []algo.Stamp
}

// level returns used as a level, whatever the zone's kind.
func (a *answer) level(z *zone.Zone) algo.Level {
	if z.Kind == zone.Req {
		return algo.Level(a.used)
	}
	return algo.Cost(a.used).Level()
}

func (a *answer) verdict() zone.Outcome {
	if a.banLeft > 0 {
		return zone.Refused
	}
	return a.outcome
}

// batch writes the keys and the argument of one call. It is used again for the next, and so is
// the memory of the strings that it returns.
type batch struct {
	records   []recordID
	kinds     []zone.Kind // of the records
	positions map[recordID]int
	lastOps   []*op
	zones     []*zone.Zone
	jobs      []byte
	text      []byte
	names     []string
	nameText  []byte
}

// fill replaces the batch's jobs.
func (b *batch) fill(jobs []*job) {
	if b.positions == nil {
		b.positions = map[recordID]int{}
	}
	clear(b.positions)
	clear(b.zones)
	b.lastOps = b.lastOps[:0]
	b.records, b.kinds, b.zones, b.jobs = b.records[:0], b.kinds[:0], b.zones[:0], b.jobs[:0]
	for _, j := range jobs {
		b.jobs = appendShort(b.jobs, len(j.ops))
		for i := range j.ops {
			b.add(&j.ops[i])
		}
	}
}

func (b *batch) add(o *op) {
	id := o.record()
	record := b.positions[id] // Lua counts from 1
	if record == 0 {
		b.records, b.kinds = append(b.records, id), append(b.kinds, o.zone.Kind)
		record = len(b.records)
		b.positions[id], b.lastOps = record, append(b.lastOps, o)
	}
	b.lastOps[record-1].superseded = true
	b.lastOps[record-1], o.superseded = o, false
	place := slices.Index(b.zones, o.zone) + 1
	if place == 0 {
		b.zones = append(b.zones, o.zone)
		place = len(b.zones)
	}
	b.jobs = appendShort(appendShort(append(b.jobs, byte(o.verb)), record), place)
	b.jobs = appendNumbers(b.jobs, int64(o.rate), int64(o.limit), int64(o.cost), int64(o.credit), int64(o.charge),
		int64(o.ban), int64(o.span), int64(o.at), int64(o.level), int64(o.release))
}

// keys returns the names of the batch's records.
func (b *batch) keys(prefix string) []string {
	b.names, b.nameText = b.names[:0], b.nameText[:0]
	for i := range b.records {
		start := len(b.nameText)
		b.nameText = b.records[i].appendName(b.nameText, prefix)
		b.names = append(b.names, rueidis.BinaryString(b.nameText[start:]))
	}
	return b.names
}

// argument returns the script's input. It runs only within margin of storeNow.
func (b *batch) argument(link *Link, storeNow clock.Time, margin clock.Duration) string {
	text := appendNumbers(appendNumbers(b.text[:0], link.node), storeNow.Add(-margin), storeNow.Add(margin))
	for i, id := range b.records {
		text = appendNumbers(append(text, byte(b.kinds[i])), link.leases.own(id))
	}
	text = appendShort(text, len(b.zones))
	for _, z := range b.zones {
		var first, second, third clock.Time
		if z.Window.Calendar != nil {
			first, second, third = link.calendars.around(z.Window.Calendar, storeNow.Add(-margin))
		}
		text = append(text, byte(z.Kind), byte(z.Window.Mode))
		text = appendNumbers(text, z.SlowestRate(0))
		text = appendNumbers(text, z.Window.Length, precision(z))
		text = appendNumbers(text, first, second, third)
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

func appendShort(text []byte, n int) []byte {
	return binary.LittleEndian.AppendUint16(text, uint16(n))
}

func appendNumbers[N ~int64](text []byte, numbers ...N) []byte {
	for _, n := range numbers {
		text = binary.LittleEndian.AppendUint64(text, math.Float64bits(float64(n)))
	}
	return text
}

var errGarbled = errors.New("the store's answer is not the script's")

// reader takes the script's answer apart. Past the end it gives zeros, and remembers.
type reader struct {
	rest  []byte
	short bool
}

func (r *reader) take(size int) []byte {
	if len(r.rest) < size {
		r.short = true
		return make([]byte, size)
	}
	taken := r.rest[:size]
	r.rest = r.rest[size:]
	return taken
}

func (r *reader) count() int64 { return int64(binary.LittleEndian.Uint32(r.take(4))) }

func (r *reader) number() int64 {
	const largest = 1 << 60 // a debt can be of any size, and sums of these must not overflow
	return int64(max(-largest, min(largest, math.Float64frombits(binary.LittleEndian.Uint64(r.take(8))))))
}

// readAnswers fills in the jobs' answers, if the script ran them, and returns the store's time.
func readAnswers(reply []byte, jobs []*job) (now clock.Time, ran bool, err error) {
	r := reader{rest: reply}
	if now, ran = clock.Time(r.number()), r.take(1)[0] == 1; ran {
		for _, j := range jobs {
			for i := range j.ops {
				j.ops[i].answer = r.answer()
			}
		}
	}
	if r.short || len(r.rest) > 0 {
		return 0, false, errGarbled
	}
	return now, ran, nil
}

func (r *reader) answer() answer {
	a := answer{outcome: min(zone.Outcome(r.take(1)[0]), zone.Refused), banned: r.take(1)[0] == 1}
	a.used, a.own, a.others, a.banLeft = r.number(), algo.Cost(r.number()), algo.Cost(r.number()), clock.Duration(r.number())
	a.total, a.olderAt, a.older = algo.Cost(r.number()), clock.Time(r.number()), algo.Cost(r.number())
	for size := r.count(); size > 0 && !r.short; size -= int64(len(algo.Stamp{})) {
		a.stamps = append(a.stamps, algo.NewStamp(clock.Time(r.number()), algo.Cost(r.count())))
	}
	return a
}
