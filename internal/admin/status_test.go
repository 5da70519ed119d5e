package admin

import (
	"testing"

	"github.com/caddylimits/caddy-limits/internal/status"
)

func TestTwoTransportsCountAnUpstreamsPausesOnce(t *testing.T) {
	seen := status.Upstream{Address: "localhost:8080", Pauses: 3}
	if got := mergeUpstreams([]status.Upstream{seen, seen}); len(got) != 1 || got[0].Pauses != 3 {
		t.Errorf("got %+v, want one upstream with 3 pauses", got)
	}
}
