package outbound

import (
	"fmt"
	"net/http"
	"testing"

	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/table"
)

const second = 1_000_000 // untyped, for both times and durations

func expect[V comparable](t *testing.T, what string, got, want V) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func newUpstream() *Upstream {
	return NewUpstreams(1).Of(ID{Breaker: Breaker{Failures: 3, Cooldown: 30 * second}}, 0)
}

// send makes a request that must get through and is answered at once.
func send(t *testing.T, u *Upstream, now clock.Time, status int) Change {
	t.Helper()
	ticket, wait := u.Begin(now)
	expect(t, "the wait", wait, 0)
	return u.End(now, ticket, status)
}

func trip(t *testing.T, u *Upstream) *Upstream {
	t.Helper()
	send(t, u, 0, 500)
	send(t, u, 0, 503)
	expect(t, "the third failure", send(t, u, 0, 502), Opened)
	return u
}

func TestBreakerCountsOnlyFailuresInARow(t *testing.T) {
	u := newUpstream()
	for _, status := range []int{500, 500, 429, 429, 429, 500, 500, 404, 500, 500, 200, 500, NoAnswer, NoAnswer, 500} {
		expect(t, fmt.Sprint("status ", status), send(t, u, 0, status), Unchanged)
	}
	expect(t, "the third in a row", send(t, u, 0, 500), Opened)
	expect(t, "the wait", u.Wait(10*second), 20*second)
	expect(t, "the state", u.State(10*second), StateOpen)
}

func TestBreakerProbesOneAtATime(t *testing.T) {
	u := trip(t, newUpstream())
	expect(t, "the state after the cooldown", u.State(30*second), StateHalfOpen)
	probe, _ := u.Begin(30 * second)
	_, wait := u.Begin(30 * second)
	expect(t, "the wait beside a probe", wait, second)
	expect(t, "a failed probe", u.End(31*second, probe, 503), Unchanged)
	expect(t, "the wait after it", u.Wait(31*second), 30*second)
	expect(t, "a probe whose client left", send(t, u, 61*second, NoAnswer), Unchanged)
	expect(t, "a good probe", send(t, u, 61*second, 200), Closed)
	trip(t, u)
}

func TestSlowProbeBlocksNothingAndStillCounts(t *testing.T) {
	u := trip(t, newUpstream())
	slow, _ := u.Begin(30 * second)
	_, wait := u.Begin(60 * second)
	expect(t, "the wait of the next probe", wait, 0)
	expect(t, "the slow probe's answer", u.End(70*second, slow, 200), Closed)
}

func TestAnswersFromBeforeTheBreakerOpenedDoNotCount(t *testing.T) {
	u := newUpstream()
	early, _ := u.Begin(0)
	trip(t, u)
	for _, status := range []int{200, 500, NoAnswer} {
		expect(t, "a late answer", u.End(10*second, early, status), Unchanged)
		expect(t, "the wait", u.Wait(10*second), 20*second)
	}
}

func TestFloodOfUpstreamsClosesNoBreaker(t *testing.T) {
	all, id := NewUpstreams(50), ID{"down:80", Breaker{3, 30 * second}}
	trip(t, all.Of(id, 0))
	for i := range 5000 {
		all.Of(ID{Address: fmt.Sprint(i)}, second)
	}
	expect(t, "the state", all.Of(id, second).State(second), StateOpen)
	expect(t, "the number kept", len(all.Snapshot()), 50)
}

func TestBackoffIsFullJitter(t *testing.T) {
	for retry, ceiling := range map[int64]clock.Duration{0: 1000, 1: 2000, 3: 8000, 4: 10_000, 63: 10_000, 99: 10_000} {
		least, most := clock.Never, clock.Duration(0)
		for range 2000 {
			wait := Backoff(retry, 1000, 10_000)
			least, most = min(least, wait), max(most, wait)
		}
		if least < 0 || least > ceiling/10 || most < ceiling*9/10 || most > ceiling {
			t.Errorf("retry %d waits from %d to %d, want all of 0 to %d", retry, least, most, ceiling)
		}
	}
}

func TestRetryBudget(t *testing.T) {
	u := newUpstream()
	spendAll := func(now clock.Time) (retries int) {
		for u.Spend(now, 20) {
			retries++
		}
		return retries
	}
	expect(t, "with no traffic", spendAll(0), 10)
	for range 100 {
		u.Earn(second)
	}
	expect(t, "after 100 requests", spendAll(2*second), 20)
	expect(t, "in the next window", spendAll(12*second), 0)
	expect(t, "later", spendAll(22*second), 10)
}

func TestIdempotent(t *testing.T) {
	for method, want := range map[string]bool{"GET": true, "PUT": true, "DELETE": true, "POST": false, "PATCH": false, "get": false} {
		expect(t, method, Idempotent(&http.Request{Method: method}), want)
		expect(t, method+" with a key", Idempotent(&http.Request{Method: method, Header: http.Header{"Idempotency-Key": {"k"}}}), true)
	}
}

func TestPauses(t *testing.T) {
	const most = 60 * second
	all, one, other := NewPauses(50), Target{Tenant: table.Key{1}}, Target{Tenant: table.Key{2}}
	expect(t, "any at first", all.Any(0), false)
	expect(t, "a pause begins", all.Add(one, "a:80", 0, 3600*second, most), true)
	expect(t, "a shorter one begins", all.Add(one, "a:80", second, second, most), false)
	expect(t, "left", all.Left(one, 10*second, most), 50*second)
	expect(t, "left under a lowered cap", all.Left(one, 10*second, 15*second), 5*second)
	expect(t, "left for another tenant", all.Left(other, 10*second, most), 0)
	all.Add(other, "a:80", 0, 20*second, most)
	expect(t, "the sum", all.ByAddress(10*second, most)["a:80"], Paused{2, 50 * second})

	for i := range 5000 {
		all.Add(Target{Tenant: table.TextKey(fmt.Append(nil, i), true)}, "b:80", 10*second, second, most)
	}
	expect(t, "left after a flood", all.Left(one, 10*second, most), 50*second)
	expect(t, "the flood's share", all.ByAddress(10*second, most)["b:80"].Count, 48)
	expect(t, "any at the end", all.Any(most), false)
}

func TestAPauseWidensOnlyOnTheSameAnswer(t *testing.T) {
	const most = 600 * second
	at := func(tenant, endpoint byte) Target { return Target{table.Key{tenant}, table.Key{endpoint}} }
	for name, c := range map[string]struct {
		next  Target
		later clock.Time
		wait  clock.Duration
		want  clock.Duration // for a third endpoint
	}{
		"the same end":        {at(1, 2), 10 * second, 50 * second, 50 * second},
		"the same wait":       {at(1, 2), 10 * second, 60 * second, 50 * second},
		"another limit":       {at(1, 2), 10 * second, 300 * second, 0},
		"the same endpoint":   {at(1, 1), 10 * second, 50 * second, 0},
		"another tenant":      {at(2, 2), 10 * second, 50 * second, 0},
		"once the first ends": {at(1, 2), 60 * second, 60 * second, 0},
	} {
		all := NewPauses(50)
		all.Add(at(1, 1), "a:80", 0, 60*second, most)
		expect(t, name+": before", all.Left(at(1, 3), 0, most), 0)
		all.Add(c.next, "a:80", c.later, c.wait, most)
		expect(t, name, all.Left(at(1, 3), c.later, most), c.want)
		expect(t, name+": its own", all.Left(c.next, c.later, most), c.wait)
		expect(t, name+": a third tenant", all.Left(at(3, 1), c.later, most), 0)
	}
}
