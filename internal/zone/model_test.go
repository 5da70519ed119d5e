package zone

import (
	"math/big"
	"slices"
	"testing"

	"golang.org/x/time/rate"
	"pgregory.net/rapid"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
)

// These tests hold the zones against slow models that are plainly right.

func drawPause(t *rapid.T, scale clock.Duration) clock.Duration {
	return draw(t, "pause", 0, rapid.SampledFrom([]clock.Duration{0, scale/10 + 1, 2 * scale}).Draw(t, "longest"))
}

func TestBucketAgreesWithExactFractions(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		count, period := rapid.Int64Range(1, 200).Draw(t, "count"), rapid.SampledFrom([]int64{1, 60, 3600, 86400}).Draw(t, "period")
		burst := draw[algo.Cost](t, "burst", 0, 10)
		delay := draw[algo.Cost](t, "delay", 0, burst)
		z := open(&Zone{Rate: algo.PerPeriod(count, period)}, Req)
		perMicro := big.NewRat(count, period*int64(clock.Second))
		used, last, now := new(big.Rat), epoch, epoch
		for range 100 {
			// Whole multiples of the period drain whole millionths, so nothing is rounded.
			now = now.Add(drawPause(t, clock.Second/clock.Duration(count)) * clock.Duration(period))
			cost := draw[algo.Cost](t, "cost", 1, 3)
			level := new(big.Rat).Sub(used, new(big.Rat).Mul(perMicro, big.NewRat(int64(now.Sub(last)), 1)))
			if level.Sign() < 0 {
				level.SetInt64(0)
			}
			level.Add(level, big.NewRat(int64(cost), 1))
			untilDownTo := func(requests algo.Cost) clock.Duration {
				wait := new(big.Rat).Sub(level, big.NewRat(int64(requests), 1))
				wait.Quo(wait, perMicro)
				return clock.Duration(max(0, -new(big.Int).Div(new(big.Int).Neg(wait.Num()), wait.Denom()).Int64()))
			}
			want := Verdict{Outcome: Refused, Wait: untilDownTo(burst + 1)}
			if cost > burst+1 {
				want.Wait = clock.Never
			} else if want.Wait == 0 {
				want = Verdict{Outcome: Admitted, Wait: untilDownTo(delay + 1)}
				used, last = level, now
			}
			got := ask(now, Claim{Zone: z, Rate: z.Rate, Limit: burst + 1, DelayAbove: delay + 1, Cost: cost})
			if got.Outcome != want.Outcome || got.Wait != want.Wait {
				t.Fatalf("got %+v, want %+v", got.Verdict, want)
			}
		}
	})
}

func TestCapacityIsATokenBucket(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		// Powers of two keep the library's floating point exact.
		perSecond, capacity := int64(1)<<rapid.IntRange(0, 5).Draw(t, "rate"), draw[algo.Cost](t, "capacity", 1, 20)
		z := open(&Zone{Rate: algo.PerPeriod(perSecond, 1)}, Req)
		model, now := rate.NewLimiter(rate.Limit(perSecond), int(capacity)), epoch
		for range 200 {
			now = now.Add(draw[clock.Duration](t, "pause", 0, 64) * clock.Second / 64)
			cost := draw[algo.Cost](t, "cost", 1, capacity+1)
			got := ask(now, Claim{Zone: z, Rate: z.Rate, Limit: capacity, DelayAbove: capacity, Cost: cost})
			if want := model.AllowN(now.Std(), int(cost)); want != (got.Outcome == Admitted) {
				t.Fatalf("got %+v, want admitted: %t", got.Verdict, want)
			}
		}
	})
}

// admitted is a model's memory: a time for each unit of cost.
type admitted []clock.Time

func (a admitted) between(from, to clock.Time) (n algo.Cost) {
	for _, at := range a {
		if from <= at && at < to {
			n++
		}
	}
	return n
}

func (a admitted) fits(w algo.Window, now clock.Time, cost, limit algo.Cost) bool {
	start := now.Truncate(w.Length)
	switch w.Mode {
	case algo.ModeLog:
		return a.between(now.Add(-w.Length).Add(1), now.Add(1))+cost <= limit
	case algo.ModeFixed:
		return a.between(start, now.Add(1))+cost <= limit
	default:
		weighted := a.between(start.Add(-w.Length), start) * algo.Cost(w.Length-now.Sub(start))
		return weighted+(a.between(start, now.Add(1))+cost)*algo.Cost(w.Length) <= limit*algo.Cost(w.Length)
	}
}

func TestWindowsAgreeWithCountingEveryRequest(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		window := algo.Window{Mode: algo.Mode(rapid.IntRange(0, 2).Draw(t, "mode")), Length: draw[clock.Duration](t, "length", 10, 5*clock.Second)}
		z := open(&Zone{Window: window}, Window)
		var model admitted
		now := epoch
		for range 150 {
			now = now.Add(drawPause(t, window.Length/4))
			limit, cost := draw[algo.Cost](t, "tier", 8, 12), draw[algo.Cost](t, "cost", 1, 3)
			got := ask(now, Claim{Zone: z, Limit: limit, Cost: cost})
			if want := model.fits(window, now, cost, limit); want != (got.Outcome == Admitted) {
				t.Fatalf("got %+v, want admitted: %t", got.Verdict, want)
			}
			switch {
			case got.Outcome == Refused:
				if !model.fits(window, now.Add(got.Wait), cost, limit) || model.fits(window, now.Add(got.Wait).Add(-1), cost, limit) {
					t.Fatalf("a wait of %d is not just enough", got.Wait)
				}
			case rapid.IntRange(0, 5).Draw(t, "refund") == 0:
				Local{}.Release(now, &got)
			default:
				model = append(model, slices.Repeat([]clock.Time{now}, int(cost))...)
			}
		}
	})
}

func TestPrecisionRefusesAtMostOneSlotEarly(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		const length, limit = clock.Second, 20
		exact := algo.Window{Length: length}
		slot := draw[clock.Duration](t, "precision", 1000, length)
		z := open(&Zone{Window: algo.Window{Length: length, Precision: slot}}, Window)
		var model admitted
		now := epoch
		for range 300 {
			now = now.Add(drawPause(t, length/limit))
			if ask(now, Claim{Zone: z, Limit: limit}).Outcome == Refused {
				if model.fits(algo.Window{Length: length + slot}, now, 1, limit) {
					t.Fatal("refused more than a slot early")
				}
			} else if !model.fits(exact, now, 1, limit) {
				t.Fatal("admitted more than the limit")
			} else {
				model = append(model, now)
			}
		}
	})
}

func draw[N ~int64](t *rapid.T, label string, least, most N) N {
	return N(rapid.Int64Range(int64(least), int64(most)).Draw(t, label))
}
