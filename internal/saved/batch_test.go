package saved

import (
	"testing"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

func TestALogWithMoreStampsThanATagCountsIsReadBack(t *testing.T) {
	stamps := make([]algo.Stamp, firstKindTag-1)
	for i := range stamps {
		stamps[i] = algo.NewStamp(clock.Time(i+1), 1)
	}
	out := encoder{at: moment{now: clock.Time(len(stamps))}}
	out.add(zone.Record{Kind: zone.UseRecord, Stamps: stamps})
	var requests algo.Cost
	err := decode(out.batches[0], out.at, func(record zone.Record) {
		for _, stamp := range record.Stamps {
			requests += stamp.Count()
		}
	})
	if err != nil || int(requests) != len(stamps) {
		t.Errorf("read %d of %d requests, with the error %v", requests, len(stamps), err)
	}
}
