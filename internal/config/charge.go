package config

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/algo"
)

func (c *Charge) params() Params {
	return Params{"cost=": TextParam(&c.Cost), "ban=": DurationParam(&c.Ban), "settle=": TextParam(&c.Settle), "refund=": c.readRefund}
}

func (c *Charge) readRefund(value string) error {
	for word := range strings.SplitSeq(value, ",") {
		c.Refund = append(c.Refund, Value(word))
	}
	return nil
}

func (c *Charge) check() error {
	if c.Settle != "" && !c.Settle.Varies() {
		return fmt.Errorf("settle takes a variable of the response, such as $upstream_http_x_tokens, not %q", string(c.Settle))
	}
	_, err := c.RefundedStatuses()
	return cmp.Or(checkCount("cost", cmp.Or(c.Cost, "1"), algo.MaxLimit), CheckDuration("ban", c.Ban), err)
}

// RefundedStatuses returns the statuses that refund= names, with each class such as 5xx written out.
func (c *Charge) RefundedStatuses() (map[int]bool, error) {
	statuses := map[int]bool{}
	for _, word := range c.Refund {
		first, last, ok := statusRange(string(word))
		if !ok || first < 100 || last > 599 {
			return nil, fmt.Errorf("refund: %q is not a status or a class of them; write a list such as 401,5xx", string(word))
		}
		for status := first; status <= last; status++ {
			statuses[status] = true
		}
	}
	return statuses, nil
}
