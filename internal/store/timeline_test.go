package store

import (
	"fmt"
	"testing"
	_ "time/tzdata"

	"pgregory.net/rapid"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/storeconfig"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// timeline plays a timeline on nodes that take its requests in turn.
type timeline struct {
	*testing.T
	fake  *testClock
	nodes []*node
	turn  int
}

func (s *timeline) next() *node {
	for _, n := range s.nodes {
		n.rest()
	}
	s.turn++
	return s.nodes[s.turn%len(s.nodes)]
}

func (s *timeline) after(duration clock.Duration) *timeline {
	s.next()
	s.turn--
	s.fake.Add(duration)
	return s
}

func (s *timeline) expect(outcome zone.Outcome, wait clock.Duration, lines ...line) *request {
	s.Helper()
	r := s.next().ask(lines...)
	if r.outcome != outcome || r.wait() != wait {
		s.Fatalf("%d µs in: got outcome %d and wait %d, want %d and %d", s.fake.Load().Sub(noon), r.outcome, r.wait(), outcome, wait)
	}
	return r
}

func (s *timeline) passes(times int, lines ...line) (last *request) {
	s.Helper()
	for range times {
		last = s.expect(zone.Admitted, 0, lines...)
	}
	return last
}

func (s *timeline) refuses(wait clock.Duration, lines ...line) *request {
	s.Helper()
	return s.expect(zone.Refused, wait, lines...)
}

var timelines = map[string]func(*timeline){
	"a burst is delayed, then refused, then drains": func(s *timeline) {
		l := line{zone: bucket(), rate: perSecond(10), limit: 3, delayAbove: 1}
		s.passes(1, l)
		s.expect(zone.Admitted, 100*milli, l)
		s.expect(zone.Admitted, 200*milli, l)
		s.refuses(100*milli, l)
		s.after(100*milli-1).refuses(1, l)
		s.after(1).expect(zone.Admitted, 200*milli, l)
		s.passes(1, l.by("other"))
	},
	"a cost above the capacity never fits": func(s *timeline) {
		l := line{zone: bucket(), rate: perHour(60), limit: 10, cost: 4}
		s.refuses(clock.Never, l.with(func(l *line) { l.cost = 11 }))
		s.passes(2, l)
		s.refuses(2*minute, l)
	},
	"the largest bucket drains to the microsecond": func(s *timeline) {
		l := line{zone: bucket(), rate: 999_999_937, limit: algo.MaxCapacity, cost: algo.MaxCapacity}
		full := l.rate.Wait(algo.MaxCapacity * algo.Request)
		s.passes(1, l)
		s.after(full-1).refuses(1, l)
		s.after(1).passes(1, l)
	},
	"a key that changes tier keeps what it has used": func(s *timeline) {
		free := line{zone: window(algo.ModeLog, minute), limit: 2}
		s.passes(2, free)
		s.refuses(minute, free)
		s.after(second).passes(3, free.with(func(l *line) { l.limit = 5 }))
		s.refuses(minute, free)
	},
	"a changed rate applies at once": func(s *timeline) {
		slow := line{zone: bucket(), rate: perHour(1), limit: 1}
		s.passes(1, slow)
		s.after(second).refuses(slow.rate.Wait(slow.rate.Drain(algo.Request, second)), slow)
		s.passes(1, slow.with(func(l *line) { l.rate = perSecond(1) }))
	},
	"a changed window applies at once": func(s *timeline) {
		long := line{zone: window(algo.ModeLog, hour), limit: 40}
		for range 40 {
			s.after(second).passes(1, long)
		}
		counter := long.with(func(l *line) {
			l.zone = long.zone.with(func(z *spec) { z.window = algo.Window{Mode: algo.ModeCounter, Length: minute} })
		})
		s.after(50*second).passes(20, counter) // half of the last minute's 40 still count
		s.refuses(1500*milli, counter)
	},
	"a log lets each request go after exactly the window": func(s *timeline) {
		l := line{zone: window(algo.ModeLog, minute), limit: 100}
		for range 100 {
			s.after(100*milli).passes(1, l)
		}
		s.refuses(50*second+100*milli, l)
		s.refuses(57*second, l.with(func(l *line) { l.cost = 70 }))
		s.after(57*second).passes(70, l)
		s.refuses(100*milli, l)
	},
	"precision merges into slots and refuses early": func(s *timeline) {
		l := line{zone: newSpec(zone.Window, algo.Window{Length: minute, Precision: 10 * second}), limit: 2}
		s.passes(1, l)
		s.after(9*second).passes(1, l)
		s.after(51*second).refuses(9*second, l)
	},
	"the largest counter fades exactly": func(s *timeline) {
		const year = 365 * 24 * hour
		l := line{zone: window(algo.ModeCounter, year), limit: algo.MaxLimit, cost: algo.MaxLimit}
		s.passes(1, l)
		half := l.with(func(l *line) { l.cost /= 2 })
		s.after(year-noon.Sub(0)%year+year/2-1).refuses(1, half)
		s.after(1).passes(1, half)
	},
	"a fixed window resets at its boundary": func(s *timeline) {
		l := line{zone: window(algo.ModeFixed, minute), limit: 2}
		s.after(59*second).passes(2, l)
		s.refuses(second, l)
		s.after(second).passes(2, l)
		s.refuses(minute, l)
	},
	"a daily quota follows daylight saving": func(s *timeline) {
		l := line{zone: quota(algo.Day, "Europe/Berlin"), limit: 1}
		s.passes(1, l)
		s.refuses(11*hour, l)
		s.after(11*hour).passes(1, l)
		s.refuses(23*hour, l)
	},
	"a monthly quota ends with the month": func(s *timeline) {
		l := line{zone: quota(algo.Month, "UTC"), limit: 1}
		s.passes(1, l)
		s.after(108*hour-1).refuses(1, l)
		s.after(1).passes(1, l)
		s.refuses(30*24*hour, l)
	},
	"a refusal charges no zone, local or in another slot": func(s *timeline) {
		tight := line{zone: bucket(), rate: perHour(1), limit: 1}
		wide := line{zone: window(algo.ModeLog, minute), limit: 3, key: apart(s)}
		own := line{zone: window(algo.ModeLog, minute).unshared(), limit: 2}
		s.passes(1, tight, wide)
		for range 4 {
			s.refuses(hour, own, wide, tight)
		}
		s.nodes = s.nodes[:1]
		s.passes(2, own, wide)
		s.refuses(minute, wide)
		other := wide.by("third")
		s.refuses(minute, other, own)
		s.passes(3, other)
	},
	"Retry-After covers a shared zone when a local one refuses": func(s *timeline) {
		s.nodes = s.nodes[:1]
		own, shared := line{zone: bucket().unshared(), rate: perSecond(1), limit: 1}, line{zone: bucket(), rate: perHour(1), limit: 1}
		s.passes(1, own, shared)
		s.refuses(hour, own, shared)
		s.after(36*milli).refuses(hour-36*milli, own, shared)
	},
	"an inner block charges once, and its refusal gives back": func(s *timeline) {
		for _, outer := range []line{{zone: bucket(), rate: perHour(1), limit: 3}, {zone: window(algo.ModeLog, hour), limit: 3}} {
			inner := outer.with(func(l *line) { l.limit = 1 })
			expect(s, "the first request", s.passes(1, outer).ask(inner).admitted(), true)
			r := s.passes(1, outer).ask(inner)
			expect(s, "the second request", r.admitted(), false)
			r.release()
			s.passes(2, outer)
			s.refuses(hour, outer)
		}
	},
	"pending requests make others wait, and count only if they fail": func(s *timeline) {
		l := line{zone: window(algo.ModeLog, minute), limit: 2, tentative: true}
		good, bad := s.passes(1, l), s.passes(1, l)
		s.expect(zone.Undecided, second, l)
		good.release()
		bad.confirm()
		s.passes(1, l).confirm()
		s.refuses(minute, l)
	},
	"a ban outlasts the limit, and refusals do not extend it": func(s *timeline) {
		l := line{zone: bucket(), rate: perSecond(1), limit: 1, ban: minute}
		s.passes(1, l)
		s.refuses(second, l.with(func(l *line) { l.dryRun = true }))
		expect(s, "the onset", s.refuses(minute, l).latest[0].Onset&zone.Banned, zone.Banned)
		expect(s, "a second onset", s.refuses(minute, l).latest[0].Onset&zone.Banned, 0)
		s.after(59*second).refuses(second, l)
		s.after(second).passes(1, l)
	},
	"a reset and a lifted ban reach every node within a second": func(s *timeline) {
		l := line{zone: window(algo.ModeFixed, hour), limit: 2}
		admin, key := s.nodes[0], keyOf("")
		must(s, admin.Ban(s.fake.Load(), admin.zone(l.zone), key, minute))
		s.refuses(minute, l)
		s.refuses(minute, l)
		must(s, admin.Ban(s.fake.Load(), admin.zone(l.zone), key, 0))
		s.after(second).passes(2, l)
		s.refuses(hour-second, l)
		s.refuses(hour-second, l)
		must(s, admin.Reset(s.fake.Load(), admin.zone(l.zone), key))
		s.after(second).passes(2, l)
	},
	"slots come back when released": func(s *timeline) {
		l := line{zone: slots(), limit: 2}
		first := s.passes(1, l)
		s.passes(1, l)
		s.refuses(clock.Never, l)
		expect(s, "slots in use", s.next().used(s, l), 2)
		first.release()
		s.after(slotRefusalLife).passes(1, l)
		s.refuses(clock.Never, l)
	},
}

func playTimelines(t *testing.T, nodes func(*testing.T, *testClock) []*node) {
	for name, play := range timelines {
		t.Run(name, func(t *testing.T) {
			fake := newClock()
			play(&timeline{T: t, fake: fake, nodes: nodes(t, fake)})
		})
	}
}

func TestTimelines(t *testing.T) {
	t.Run("memory", func(t *testing.T) {
		playTimelines(t, func(t *testing.T, fake *testClock) []*node { return []*node{inMemory(t, fake)} })
	})
	eachTopology(t, func(t *testing.T, config storeconfig.Config) {
		playTimelines(t, func(t *testing.T, fake *testClock) []*node {
			return []*node{connect(t, config, fake.drive), connect(t, config, fake.drive)}
		})
	})
}

// TestAgreesWithMemory holds every verdict of random timelines against zone.Local's.
func TestAgreesWithMemory(t *testing.T) {
	eachTopology(t, func(t *testing.T, config storeconfig.Config) {
		fake := newClock()
		shared := connect(t, config, fake.drive)
		rapid.Check(t, func(rt *rapid.T) {
			shared.zones.Clear()
			shared.states.Clear()
			newTwins(fake, inMemory(t, fake), shared).play(rt)
		})
	})
}

// twins do everything in memory and in the store.
type twins struct {
	fake  *testClock
	nodes [2]*node
	zones []*spec
	open  [][2]*request
}

func newTwins(fake *testClock, memory, shared *node) *twins {
	return &twins{fake: fake, nodes: [2]*node{memory, shared}, zones: []*spec{
		bucket(), window(algo.ModeLog, 10*second), window(algo.ModeCounter, 3*second), window(algo.ModeFixed, 7*second),
		newSpec(zone.Window, algo.Window{Length: 5 * second, Precision: second}), quota(algo.Day, "America/Havana"),
		bucket().unshared(), window(algo.ModeLog, 2*second).unshared(), slots(),
	}}
}

var twinKeys = []string{"client", "other"}

func (w *twins) line(t *rapid.T, z *spec) line {
	l := line{zone: z, key: rapid.SampledFrom(twinKeys).Draw(t, "key"), limit: draw[algo.Cost](t, "limit", 1, 8)}
	if z.kind == zone.Conn {
		return l
	}
	l.cost = rapid.SampledFrom([]algo.Cost{1, 1, 1, 2, 3, 9}).Draw(t, "cost")
	l.ban = rapid.SampledFrom([]clock.Duration{0, 0, 0, 0, 0, 0, 0, 2 * second, 5 * second}).Draw(t, "ban")
	l.free = rapid.IntRange(0, 9).Draw(t, "free") == 9
	if z.kind == zone.Req {
		l.rate = rapid.SampledFrom([]algo.Rate{perSecond(1), perSecond(7), perHour(1000), 100_003}).Draw(t, "rate")
		l.delayAbove = draw[algo.Cost](t, "delayAbove", 1, l.limit)
	} else {
		l.tentative = rapid.IntRange(0, 5).Draw(t, "tentative") == 5
	}
	return l
}

func (w *twins) ask(t *rapid.T, pair [2]*request) {
	lines := []line{w.line(t, rapid.SampledFrom(w.zones).Draw(t, "zone"))}
	for more := rapid.IntRange(0, 2).Draw(t, "more"); more > 0 && lines[0].zone.kind != zone.Conn; more-- {
		lines = append(lines, w.line(t, rapid.SampledFrom(w.zones[:len(w.zones)-1]).Draw(t, "zone")))
	}
	want, got := pair[0].ask(lines...), pair[1].ask(lines...)
	for i := range want.latest {
		a, b := &want.latest[i], &got.latest[i]
		if !want.admitted() || len(lines) > 1 && a.Zone.Kind == zone.Window && sharesKey(want.latest, i) {
			a.Reset, b.Reset = 0, 0 // it is for admitted requests, and depends on the order of charges
		}
		if verdictText(a) != verdictText(b) || want.outcome != got.outcome {
			t.Fatalf("claim %d in %s: memory says %s, the store %s", i, a.Zone.ID, verdictText(a), verdictText(b))
		}
	}
	if want.admitted() {
		w.open = append(w.open, pair)
	} else {
		want.release()
		got.release()
	}
}

func sharesKey(claims []zone.Claim, i int) bool {
	for j := range claims {
		if j != i && claims[j].Zone == claims[i].Zone && claims[j].Key == claims[i].Key {
			return true
		}
	}
	return false
}

func verdictText(c *zone.Claim) string {
	return fmt.Sprintf("outcome %d, level %d, wait %d, reset %d, held %t, banned %t",
		c.Outcome, c.Level, c.Wait, c.Reset, c.Held, c.Onset&zone.Banned != 0)
}

func (w *twins) takeOpen(t *rapid.T) [2]*request {
	if len(w.open) == 0 {
		t.Skip("no request is in progress")
	}
	i := rapid.IntRange(0, len(w.open)-1).Draw(t, "request")
	pair := w.open[i]
	w.open = append(w.open[:i], w.open[i+1:]...)
	return pair
}

func (w *twins) play(t *rapid.T) {
	fresh := func(t *rapid.T) { w.ask(t, [2]*request{{node: w.nodes[0]}, {node: w.nodes[1]}}) }
	t.Repeat(map[string]func(*rapid.T){
		"request": fresh, "another": fresh, "a third": fresh,
		"inner block": func(t *rapid.T) { w.ask(t, w.takeOpen(t)) },
		"end": func(t *rapid.T) {
			end := rapid.SampledFrom([]func(*request){(*request).release, (*request).confirm}).Draw(t, "end")
			for _, r := range w.takeOpen(t) {
				end(r)
			}
		},
		"settle": func(t *rapid.T) {
			charge := rapid.SampledFrom([]algo.Cost{0, 1, 2, 12}).Draw(t, "charge")
			for _, r := range w.takeOpen(t) {
				r.adjust(charge)
				r.release()
			}
		},
		"grant": func(t *rapid.T) {
			z, amount := rapid.SampledFrom(w.zones[1:6]).Draw(t, "zone"), rapid.SampledFrom([]algo.Cost{-2, 1, 3}).Draw(t, "amount")
			for _, n := range w.nodes {
				if err := n.Grant(w.fake.Load(), n.zone(z), keyOf(""), amount); err != nil {
					t.Fatal(err)
				}
			}
		},
		"wait": func(t *rapid.T) {
			w.fake.Add(rapid.SampledFrom([]clock.Duration{1, 333, milli, 142_857, 900 * milli, second, 3 * second, 9 * hour}).Draw(t, "time"))
		},
		"": w.compare,
	})
	for _, pair := range w.open {
		pair[1].release()
	}
}

// compare checks what both have counted. It also makes the node forget its refusals, which would
// spare the store questions that this test is here to ask.
func (w *twins) compare(t *rapid.T) {
	memory, shared := w.nodes[0], w.nodes[1]
	shared.rest()
	for _, z := range w.zones {
		for _, text := range twinKeys {
			key := keyOf(text)
			shared.link.refusals.forget(shared.zone(z), &key)
		}
		want, got := memory.zone(z).Stats(), shared.zone(z).Stats()
		if want.Results != got.Results || want.Delayed != got.Delayed || want.InFlight != got.InFlight {
			t.Fatalf("%s: memory counts %+v, the store %+v", z.id, want, got)
		}
	}
}

func draw[N ~int64](t *rapid.T, label string, least, most N) N {
	return N(rapid.Int64Range(int64(least), int64(most)).Draw(t, label))
}
