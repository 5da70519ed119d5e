package cli

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/engine"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// describeCharge says what a request costs, unless that is simply 1.
func describeCharge(l *engine.Line, c *zone.Claim) (text string) {
	switch {
	case c.Cost == 0:
		return "; this request is free"
	case l.Settle != nil:
		text = fmt.Sprintf("; it reserves %d, and the response settles the cost", c.Cost)
	case c.Cost > 1:
		text = fmt.Sprintf("; it costs %d", c.Cost)
	}
	var refunded []string
	for status := 100; status < 600; status++ {
		if wholeClass(l.Refunded, status) {
			refunded = append(refunded, fmt.Sprint(status/100, "xx"))
			status += 99
		} else if l.Refunded[status] {
			refunded = append(refunded, strconv.Itoa(status))
		}
	}
	if len(refunded) > 0 {
		text += "; it is refunded on " + strings.Join(refunded, ", ")
	}
	return text
}

// wholeClass reports whether first begins a hundred statuses that are all in the set.
func wholeClass(set map[int]bool, first int) bool {
	for status := first; status < first+100; status++ {
		if !set[status] {
			return false
		}
	}
	return first%100 == 0
}
