package observe

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"testing"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"go.uber.org/zap"

	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/engine"
	"github.com/caddylimits/caddy-limits/internal/history"
	"github.com/caddylimits/caddy-limits/internal/table"
	"github.com/caddylimits/caddy-limits/internal/testrig"
	"github.com/caddylimits/caddy-limits/internal/variables"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// refusal returns a started observer, and the first refusal of a client in a zone on the key.
func refusal(t testing.TB, key string) (*Observer, engine.Judgement) {
	t.Helper()
	var set variables.Set
	err := set.Define(nil, nil, nil)
	z := &engine.Zone{Zone: zone.Zone{State: zone.NewState(zone.Req, 1<<20), Name: "a", ID: "a"}}
	if err == nil {
		z.Key, err = set.CompileKey(key, variables.Grouping{})
	}
	if err != nil {
		t.Fatal(err)
	}
	j := engine.Judgement{Request: new(engine.RequestState), Line: &engine.Line{Zone: z}, LogLevel: engine.LevelError, Claim: &zone.Claim{
		Zone: &z.Zone, Limit: 1, Verdict: zone.Verdict{Outcome: zone.Refused, Onset: zone.OverLimit, At: clock.Now()},
	}}
	j.Request.Point(httptest.NewRequest(http.MethodGet, "/a/path/too/long/for/a/key", nil), map[string]any{caddyhttp.ClientIPVarKey: "192.0.2.1"})
	z.Key.Of(&j.Request.Request, &j.Claim.Key)
	o := New(t.Context(), NewRecords(), zap.NewNop())
	o.Start([]*engine.Zone{z})
	return o, j
}

func TestObservingARefusalAllocatesNothing(t *testing.T) {
	for key, want := range map[string]string{"$binary_remote_addr": "192.0.2.1", "$uri": "/a/path/too/long/for/a/key"} {
		o, j := refusal(t, key)
		o.Judged(j)
		c, own, n := j.Claim, j.Claim.Key, 0
		allocations := testing.AllocsPerRun(5000, func() {
			n++
			if n%2 == 0 {
				c.Key = own
			} else {
				c.Key[14], c.Key[15] = byte(n>>8), byte(n)
			}
			o.Judged(j)
		})
		_, top := o.History(j.Line.Zone).Read(clock.Now(), history.Hour)
		if allocations != 0 || cmp.Or(top[0].Text, j.Line.Zone.Key.Spell(top[0].Key)) != want {
			t.Errorf("%s: %v allocations a refusal, and the top is %+v", key, allocations, top[0])
		}
	}
}

// slowHandler takes an event only when the test does.
type slowHandler chan caddy.Event

func (h slowHandler) Handle(_ context.Context, event caddy.Event) error {
	h <- event
	return nil
}

func TestASlowHandlerHoldsUpNoRequest(t *testing.T) {
	t.Setenv("XDG_DATA_HOME", t.TempDir())
	ctx, err := caddy.ProvisionContext(new(caddy.Config))
	o, j := refusal(t, "$binary_remote_addr")
	if err == nil {
		err = o.Provision(ctx, nil)
	}
	if err != nil {
		t.Fatal(err)
	}
	o.Judged(j)
	c, events, keyEvents, handler := j.Claim, &o.events, o.events.queues.keys, make(slowHandler)
	if err := events.events.On(eventExceeded, handler); err != nil {
		t.Fatal(err)
	}
	events.events.Emit(ctx, "started", nil)
	first := <-handler
	if first.Origin().CaddyModule().ID != "limits.events" || first.Data["client_ip"] != "192.0.2.1" {
		t.Errorf("the event is %+v", first)
	}

	before := o.records.EventsDropped()
	c.Onset = zone.NearLimit // which nobody has subscribed to
	for range 2 * cap(keyEvents) {
		o.Judged(j)
	}
	if len(keyEvents) > 0 {
		t.Errorf("%d events that nobody wants are waiting", len(keyEvents))
	}
	c.Onset = zone.OverLimit
	for range 2 * cap(keyEvents) {
		o.Judged(j)
	}
	dropped := int(o.records.EventsDropped() - before)
	if dropped < cap(keyEvents)-1 {
		t.Fatalf("only %d events were dropped", dropped)
	}
	for range 2*cap(keyEvents) - dropped {
		<-handler
	}
	testrig.Eventually(t, "an empty queue", func() bool { return len(keyEvents) == 0 })
}

// BenchmarkObserveRefusal times all that is done for operators about a refusal, less its log line.
func BenchmarkObserveRefusal(b *testing.B) {
	for _, keys := range []int{1, 1_000_000} {
		b.Run(fmt.Sprint("keys=", keys), func(b *testing.B) {
			o, j := refusal(b, "$binary_remote_addr")
			c := j.Claim
			c.Onset = 0
			b.ReportAllocs()
			for n := 0; b.Loop(); n = (n + 1) % keys {
				c.Key = table.AddressKey(netip.AddrFrom4([4]byte{10, byte(n >> 16), byte(n >> 8), byte(n)}))
				o.Judged(j)
			}
		})
	}
}
