package store

import (
	"cmp"
	"encoding/binary"
	"math"
	"slices"
	"strconv"

	"github.com/redis/rueidis"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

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

// precision is the width of the slots of a zone's log in the store. With sync=INTERVAL a node
// fetches the whole log each time, so it is kept short.
func precision(z *zone.Zone) clock.Duration {
	const periodicSlots = 256
	if z.SyncEvery > 0 {
		return max(z.Window.Precision, z.Window.Length/periodicSlots)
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
