package zone

import (
	"cmp"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
)

// Peek fills in the verdict that the claim would get now. It charges, counts and bans nothing.
// If a store fails, it returns the error, and the verdict is by what this node knows.
func (c *Claim) Peek(ledger Ledger, now clock.Time) (err error) {
	if c.Zone.Shared && (c.Zone.SyncEvery == 0 || c.Zone.Kind == Conn || c.Cost == 0) {
		atOwnRate := *c.Zone // where the rate is a variable, Inspect would assume the slowest
		atOwnRate.Rate = c.Rate
		var usage Usage
		if usage, err = ledger.Inspect(now, &atOwnRate, c.Key); err == nil {
			c.estimate(usage, now)
			return nil
		}
	}
	c.position = c.Zone.lock(&c.Key)
	defer c.position.shard.Unlock()
	c.judge(now)
	c.findReset(now)
	return err
}

// estimate judges the claim by a store's summary.
func (c *Claim) estimate(usage Usage, now clock.Time) {
	c.Verdict = Verdict{At: now, Granted: usage.Granted, Reset: usage.Reset}
	if c.Zone.Kind == Req {
		c.JudgeBucket(algo.Level(usage.Used * float64(algo.Request)))
	} else {
		c.Level = (algo.Cost(usage.Used) + c.Cost).Level()
		if c.Level > c.Allowance().Level() && c.Cost > 0 {
			c.Outcome, c.Wait = Refused, cmp.Or(usage.Reset, clock.Never)
		}
	}
	if usage.BanLeft > 0 {
		c.Overrule(usage.BanLeft)
	}
}
