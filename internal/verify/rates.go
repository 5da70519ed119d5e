package verify

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/caddylimits/caddy-limits/internal/verify/backend"
	"github.com/caddylimits/caddy-limits/internal/verify/nginxcopy"
	"github.com/caddylimits/caddy-limits/internal/verify/probe"
	"github.com/caddylimits/caddy-limits/internal/verify/sandbox"
)

// compareRates takes the rates one at a time; sandbox.Limits says why. For each it first finds
// which requests meet a limit of that rate and what it counts by, and then the size of each.
func (c *comparison) compareRates(ctx context.Context, seeds []seed) error {
	seeds = slices.DeleteFunc(slices.Clone(seeds), func(s seed) bool { return !s.agreed })
	for _, rate := range slices.Sorted(maps.Keys(c.sizes.LargestBurst)) {
		c.progress("Comparing the limits of %s", rate)
		limited, err := c.findLimits(ctx, rate, seeds)
		if err != nil {
			return err
		}
		if err := c.measureBursts(ctx, rate, onePerRoute(limited)); err != nil {
			return err
		}
	}
	return nil
}

// asNewClient returns the request with keys that no earlier one had, as far as it can.
func (c *comparison) asNewClient(r probe.Request) probe.Request {
	if !r.FixedClient {
		r = r.WithClient(c.plan.FreshClient())
	}
	for _, input := range c.plan.KeyInputs(r) {
		r = c.plan.WithFreshInput(r, input)
	}
	return r
}

// step is one request of a sequence, with a description of what came before it.
type step struct {
	probe.Request
	seed  int
	after string
	// repeats is set if the request before it was the same.
	repeats bool
}

// keySteps sends a request twice, and then changes one thing that a key could hold at a time.
func (c *comparison) keySteps(index int, s seed, isLimited bool) []step {
	r := c.asNewClient(s.Request)
	steps := []step{{r, index, "a first request", false}, {r, index, "a second request", true}}
	if !isLimited || r.FixedClient {
		return steps
	}
	steps = append(steps, step{r.WithClient(c.plan.FreshClient()), index, "a request after one from another address", false})
	for _, input := range c.plan.KeyInputs(r) {
		steps = append(steps, step{c.plan.WithFreshInput(r, input), index, "a request after one with another $" + input, false})
	}
	ipv6 := [16]byte{0x20, 0x01, 0x0d, 0xb8, 15: 1}
	copy(ipv6[4:], c.plan.FreshClient().AsSlice())
	first := netip.AddrFrom16(ipv6)
	return append(steps, step{r.WithClient(first), index, "a first request", false}, step{r.WithClient(first.Next()), index, "a request after one from the same /64", false})
}

// findLimits returns the seeds that both servers limit at a rate. With no burst, a limit refuses
// the second request of a key.
func (c *comparison) findLimits(ctx context.Context, rate sandbox.Rate, seeds []seed) (limited []seed, _ error) {
	var steps, sharedSteps []step
	sharedClient := c.plan.FreshClient()
	for i, s := range seeds {
		isLimited := c.burstOf(s, rate) >= 0
		steps = append(steps, c.keySteps(i, s, isLimited)...)
		if isLimited { // one client that visits every location shows which of them share a zone
			sharedSteps = append(sharedSteps, step{s.WithClient(sharedClient), i, "a request after one to each earlier location", false})
		}
	}
	steps = append(steps, sharedSteps...)
	var want, got []answer
	traces, err := c.withCopies(ctx, sandbox.Limits{Rate: rate, NoBurst: true}, func(p pair) {
		for part := range slices.Chunk(steps, 50) { // the two must keep pace, since the limits still drain a little
			requests := make([]probe.Request, len(part))
			for i := range part {
				requests[i] = part[i].Request
			}
			a, b := c.sendAll(p, requests, len(want))
			want, got = append(want, a...), append(got, b...)
		}
	})
	if err != nil {
		return nil, err
	}
	differs := map[int]bool{}
	for i, st := range steps {
		trace := traces[i]
		switch {
		case differs[st.seed]:
		case want[i].status != got[i].status || len(want[i].received) != len(got[i].received):
			differs[st.seed] = true
			setting := fmt.Sprintf("with only the limits of %s and no burst, %s gets ", rate, st.after)
			m := mismatch{aspectLimitReq, setting + want[i].summary(), setting + got[i].summary()}
			c.found = append(c.found, finding{mismatch: m, request: st.Request, blocks: c.blocks(trace)})
		case trace.Refused && st.repeats:
			for _, m := range mismatches(st.Request, want[i], got[i]) {
				c.note(observation{mismatch: m, request: st.Request, want: want[i], got: got[i], isLimited: true}, c.blocks(trace))
			}
			s := seeds[st.seed]
			s.refused = want[i]
			limited = append(limited, s)
		}
	}
	return limited, nil
}

// burstOf returns the largest burst that nginx has at a rate on the seed's way, or -1 if it has no such limit.
func (c *comparison) burstOf(s seed, rate sandbox.Rate) int {
	largest := -1
	for _, line := range s.inForce("limit_req") {
		if burst, _ := strconv.Atoi(line.Param("burst")); nginxcopy.RateOf(c.config, line) == rate {
			largest = max(largest, burst)
		}
	}
	return largest
}

// Bounds on one burst: all of its requests, and those that wait at one time.
const (
	maxBurst   = 20_000
	maxDelayed = 1000
)

func (c *comparison) measureBursts(ctx context.Context, rate sandbox.Rate, seeds []seed) error {
	// Where seeds share a key, a small burst after a large one would admit nothing.
	slices.SortStableFunc(seeds, func(a, b seed) int { return cmp.Compare(c.burstOf(a, rate), c.burstOf(b, rate)) })
	count := min(c.sizes.LargestBurst[rate], maxBurst) + 2
	for len(seeds) > 0 {
		_, err := c.withCopies(ctx, sandbox.Limits{Rate: rate}, func(p pair) {
			// The slowest rate admits one more request after a minute, so new copies take over well before that.
			for start := time.Now(); len(seeds) > 0 && time.Since(start) < 20*time.Second && ctx.Err() == nil; {
				s := seeds[0]
				seeds = seeds[1:]
				delayed := c.measureBurst(p, rate, s, count)
				if delayed && !c.hasOwnKeys(s) {
					return // the two servers differ in what a delayed request costs once its client has left
				}
			}
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// hasOwnKeys reports whether a new client of the seed surely shares no key with another.
func (c *comparison) hasOwnKeys(s seed) bool {
	for _, line := range s.inForce("limit_req") {
		if reads := c.config.Reads(line); s.FixedClient || !slices.Contains(reads, "binary_remote_addr") && !slices.Contains(reads, "remote_addr") {
			return false
		}
	}
	return true
}

// measureBurst reports whether any request was delayed.
func (c *comparison) measureBurst(p pair, rate sandbox.Rate, s seed, count int) (delayed bool) {
	r := c.asNewClient(s.Request)
	want, got := both(p, func(server *client) *burst { return sendBurst(server, r, s.refused, count) })
	defer want.close()
	defer got.close()
	// A request that is only slow is answered in the end, and a delayed one not for a minute.
	for deadline := time.Now().Add(3 * time.Second); want.String() != got.String() && want.delayed()+got.delayed() > 0 && time.Now().Before(deadline); {
		time.Sleep(20 * time.Millisecond)
	}
	c.sent += want.sent
	if a, b := want.String(), got.String(); a != b {
		m := mismatch{aspectLimitReq, fmt.Sprint("at ", rate, ", ", a), fmt.Sprint("at ", rate, ", ", b)}
		c.found = append(c.found, finding{mismatch: m, request: r, blocks: s.blocks})
	}
	return want.delayed()+got.delayed() > 0
}

// burst counts what became of one client's requests, while some may still wait.
type burst struct {
	refusal answer
	sent    int
	waiting []*connection

	mu               sync.Mutex
	passed, refusals int
}

// delayThreshold is how long a request may go unanswered before the next is sent beside it.
const delayThreshold = 100 * time.Millisecond

// sendBurst sends requests until one is refused. They go one at a time, so that nothing but the
// limit is measured, until one waits.
func sendBurst(server *client, r probe.Request, refusal answer, count int) *burst {
	b := &burst{refusal: refusal}
	server.backends.Expect(backend.Reply{})
	for b.sent < count && !b.isRefused() && len(b.waiting) < maxDelayed {
		conn := server.take(r)
		if conn == nil {
			break
		}
		conn.setTimeout(time.Minute)
		conn.send(r, unnumbered)
		b.sent++
		answered := make(chan bool, 1)
		go func() {
			a, reusable := conn.receive(r)
			b.count(server.restore(a, r))
			answered <- reusable
		}()
		wait := delayThreshold
		if b.delayed() > 1 {
			wait = time.Millisecond
		}
		select {
		case reusable := <-answered:
			server.putBack(conn, reusable)
		case <-time.After(wait):
			b.waiting = append(b.waiting, conn)
		}
	}
	if b.delayed() > 0 {
		time.Sleep(delayThreshold)
	}
	return b
}

func (b *burst) count(a answer) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if a.status == b.refusal.status && (a.status >= 400 && a.content() == "" || a.content() == b.refusal.content()) {
		b.refusals++
	} else {
		b.passed++
	}
}

func (b *burst) isRefused() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.refusals > 0
}

func (b *burst) delayed() int {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.sent - b.passed - b.refusals
}

func (b *burst) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	text := fmt.Sprintf("a burst has %d admitted at once and %d delayed", b.passed, b.sent-b.passed-b.refusals)
	if b.refusals == 0 {
		return text + ", and none refused"
	}
	return text
}

func (b *burst) close() {
	for _, conn := range b.waiting {
		conn.close()
	}
}
