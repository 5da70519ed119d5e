package replay

import (
	"net/netip"
	"testing"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/table"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

func TestManyKeysAreSampledAndTheWorstKept(t *testing.T) {
	const clients = 5 * maxKeys
	z := &zone.Zone{State: zone.NewState(zone.Req, 1<<20)}
	tally := NewTally()
	for i := range clients {
		requests := 1
		switch {
		case i == 0:
			requests = 50
		case i%200 == 0: // half a percent of them
			requests = 8
		}
		c := zone.Claim{Zone: z, Rate: algo.PerPeriod(1, 1), Cost: 1, Verdict: zone.Verdict{Outcome: zone.Refused}}
		c.Key = table.AddressKey(netip.AddrFrom4([4]byte{10, byte(i >> 16), byte(i >> 8), byte(i)}))
		for range requests {
			tally.Add(&c, zone.Rejected)
		}
	}
	report := tally.Report(z, table.Key.String)
	if b := report.Bursts; b.For99 != 0 || b.For999 != 7 || !b.Estimate || b.Clients < clients*95/100 || b.Clients > clients*105/100 {
		t.Errorf("%+v", b)
	}
	if worst := report.MostLimited[0]; worst != (Limited{Key: "10.0.0.0", Rejected: 50}) || max(len(tally.limited), len(tally.demands)) > maxKeys {
		t.Errorf("%+v, of %d and %d keys held", worst, len(tally.limited), len(tally.demands))
	}
}
