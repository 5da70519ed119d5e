package saved

import (
	"encoding/binary"
	"os"
	"path/filepath"
	"testing"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/table"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

const (
	minute = 60 * clock.Second
	day    = 24 * hour
)

// noon is on a Wednesday in the middle of a month.
var noon = clock.Time(time.Date(2026, time.July, 15, 12, 0, 0, 0, time.UTC).UnixMicro())

// process stands for one run of Caddy, with a clock and ticks that the test moves.
type process struct {
	*Keeper
	t    testing.TB
	now  clock.AtomicTime
	skew clock.Duration
	log  *zap.Logger
	logs *observer.ObservedLogs
}

func firstRun(t testing.TB) *process {
	return newProcess(t, filepath.Join(t.TempDir(), "limits", "quotas.db"), noon)
}

func newProcess(t testing.TB, path string, now clock.Time) *process {
	core, logs := observer.New(zap.InfoLevel)
	p := &process{Keeper: NewKeeper(path), t: t, log: zap.New(core), logs: logs}
	p.now.Store(now)
	p.clock = func() moment { return moment{p.now.Load(), p.skew} }
	p.running, p.lockWait = true, 0 // so that it starts no ticker
	t.Cleanup(p.kill)
	return p
}

// kill lets go of the file without another write.
func (p *process) kill() {
	if p.file != nil {
		p.close()
	}
}

// restart kills the process, and starts another when the wall clock has moved so far.
func (p *process) restart(later clock.Duration) *process {
	p.kill()
	return newProcess(p.t, p.path, p.clock().wall().Add(later))
}

func (p *process) newZone(name string, kind zone.Kind, size int64, window algo.Window) *zone.Zone {
	z := &zone.Zone{State: zone.NewState(kind, size), Name: name, ID: kind.String() + ":" + name, Size: size, Window: window, Rate: 1}
	z.Open(p.now.Load())
	return z
}

func (p *process) calendar(unit algo.Unit, days clock.Duration) algo.Window {
	return algo.Window{Mode: algo.ModeFixed, Length: days * day, Calendar: &algo.Calendar{Unit: unit, Location: time.UTC, Skew: func() clock.Duration { return p.skew }}}
}

// quota is a zone with window=month.
func (p *process) quota(name string) *zone.Zone {
	return p.newZone(name, zone.Window, 1<<20, p.calendar(algo.Month, 31))
}

func (p *process) sliding(name string, length clock.Duration) *zone.Zone {
	return p.newZone(name, zone.Window, 1<<20, algo.Window{Length: length})
}

func (p *process) rate(name string) *zone.Zone {
	return p.newZone(name, zone.Req, 1<<20, algo.Window{})
}

// reloaded is the next config's view of a zone.
func (p *process) reloaded(z *zone.Zone, window algo.Window) *zone.Zone {
	next := *z
	next.Window = window
	next.Open(p.now.Load())
	return &next
}

func (p *process) tryOpen(zones ...*zone.Zone) (*Hold, error) { return p.Open(zones, false, p.log) }

func (p *process) hold(zones ...*zone.Zone) *Hold {
	p.t.Helper()
	h, err := p.tryOpen(zones...)
	must(p.t, err)
	return h
}

// held is hold for one zone, which it returns.
func (p *process) held(z *zone.Zone) *zone.Zone {
	p.t.Helper()
	p.hold(z)
	return z
}

func (p *process) flush() {
	p.t.Helper()
	must(p.t, p.save())
}

func key(n int) table.Key {
	return table.TextKey(binary.BigEndian.AppendUint32(nil, uint32(n)), false)
}

func (p *process) charge(z *zone.Zone, n int, cost algo.Cost) {
	claims := [1]zone.Claim{{Zone: z, Key: key(n), Rate: z.Rate, Limit: algo.MaxLimit, Cost: cost, Charge: cost}}
	if (zone.Local{}).Decide(p.now.Load(), claims[:]) != zone.Admitted {
		p.t.Errorf("key %d was refused", n)
	}
}

func (p *process) ban(z *zone.Zone, n int, length clock.Duration) {
	p.t.Helper()
	must(p.t, zone.Local{}.Ban(p.now.Load(), z, key(n), length))
}

func (p *process) reset(z *zone.Zone, n int) {
	p.t.Helper()
	must(p.t, zone.Local{}.Reset(p.now.Load(), z, key(n)))
}

func (p *process) usage(z *zone.Zone, n int) zone.Usage {
	usage, _ := zone.Local{}.Inspect(p.now.Load(), z, key(n))
	return usage
}

func (p *process) expect(z *zone.Zone, n int, used algo.Cost, banLeft clock.Duration) {
	p.t.Helper()
	if got := p.usage(z, n); algo.Cost(got.Used) != used || got.BanLeft != banLeft {
		p.t.Fatalf("key %d of %s has used %v and is banned for %d, want %d and %d", n, z.Name, got.Used, got.BanLeft, used, banLeft)
	}
}

func (p *process) expectLogs(text string, want int) {
	p.t.Helper()
	if got := p.logs.FilterMessageSnippet(text).Len(); got != want {
		p.t.Errorf("%q was logged %d times, want %d: %v", text, got, want, p.logs.All())
	}
}

func (p *process) bytes() []byte {
	p.t.Helper()
	content, err := os.ReadFile(p.path)
	must(p.t, err)
	return content
}

// fillDisk makes every write fail that needs the file to grow, until the returned function is called.
func (p *process) fillDisk() (makeRoom func()) {
	p.file.db.MaxSize = 1
	return func() { p.file.db.MaxSize = 0 }
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
