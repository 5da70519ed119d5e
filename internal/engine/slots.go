package engine

import (
	"math"
	"strconv"
	"time"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/variables"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// QueueRules are the parameters of a limit_conn line's queue.
type QueueRules struct {
	Length  int
	Timeout time.Duration

	priority *variables.Template // nil for 0
	fair     *variables.Key      // nil for one group
}

// QueueOrder compiles a line's priority= and fair=, either of which may be empty.
func (c *Compiler) QueueOrder(l *Line, priority config.Value, fair string) (err error) {
	if priority != "" {
		if l.Queue.priority, err = c.Engine.Variables.Compile(string(priority)); err != nil {
			return err
		}
		l.needs |= l.Queue.priority.Needs
	}
	if fair != "" {
		if l.Queue.fair, err = c.Engine.Variables.CompileKey(fair, variables.DefaultGrouping); err != nil {
			return err
		}
		l.needs |= l.Queue.fair.Needs
	}
	return nil
}

// takeSlots takes a slot for the request under each limit_conn line.
func (s *RequestState) takeSlots(lines []*Line, settings *Settings) *Refusal {
	from := len(s.claims)
	for _, l := range lines {
		c, refused := s.addClaim(l, settings, len(s.claims))
		if refused != nil {
			return refused
		}
		if c == nil {
			continue
		}
		if s.takeSlot(l, c) {
			s.report(l, c, settings)
			continue
		}
		// As in nginx, a request that a dry run would refuse holds none of the block's slots either.
		s.releaseSlots(from)
		if l.Queue.Length > 0 && s.clientLeft() {
			return ClientLeft
		}
		c.Outcome, c.At = zone.Refused, max(c.At, s.now) // a full queue refuses without asking the ledger
		c.Count()
		s.report(l, c, settings)
		kind := &settings.Kinds[zone.Conn]
		refused = &Refusal{Status: kind.Status, Zone: l.Zone}
		if l.Queue.Length > 0 { // nobody knows when it has room, but a client that is told nothing asks again at once
			refused.Wait = clock.Second
		}
		return kind.unlessDryRun(refused)
	}
	return nil
}

// takeSlot reports whether the claim got a slot. It waits for one if the line has a queue.
func (s *RequestState) takeSlot(l *Line, c *zone.Claim) bool {
	most := c.Limit
	if c.Covered && l.Adapts() { // an outer block's slot serves only if it is within this line's cap
		c.Covered = c.Level <= s.capOf(l, c, most).Level()
	}
	if c.Covered {
		return true
	}
	if l.Queue.Length == 0 || c.DryRun || most == 0 {
		return s.acquire(l, c, most)
	}
	if !c.Zone.Queued(&c.Key) && s.acquire(l, c, most) {
		return true
	}
	s.releaseOuterSlots(c)
	return s.engine.Waiter.Queue(s.waitingRequest(l.Queue.Length), c, s.queueOptions(l), l.Queue.Timeout, func() bool {
		s.now = s.engine.Now()
		return s.acquire(l, c, most)
	})
}

// queueOptions works out where the request stands in a line's queue. A priority that is not a number
// is 0. A request whose place cannot be worked out goes last.
func (s *RequestState) queueOptions(l *Line) zone.QueueOptions {
	options := zone.QueueOptions{Length: l.Queue.Length}
	if l.Queue.priority != nil {
		options.Priority, _ = strconv.ParseInt(variables.View(l.Queue.priority.Value(&s.Request)), 10, 64)
	}
	if l.Queue.fair != nil {
		l.Queue.fair.Of(&s.Request, &options.Group) // requests with an empty key are one group
	}
	if s.Err != nil {
		s.Fault(l.At, s.Err, 0)
		options.Priority = math.MinInt64
	}
	return options
}

func (s *RequestState) acquire(l *Line, c *zone.Claim, most algo.Cost) bool {
	c.Limit = s.capOf(l, c, most)
	return s.engine.Ledger.Acquire(s.now, c) == zone.Admitted
}

// releaseOuterSlots gives back what outer blocks took on the key of a claim that is about to
// queue. Requests that kept those slots would wait for each other.
func (s *RequestState) releaseOuterSlots(c *zone.Claim) {
	for i := range s.claims {
		if outer := &s.claims[i]; outer.Held && outer.SameKey(c) {
			s.engine.Ledger.Release(s.engine.Now(), outer)
		}
	}
	c.Credit, c.Charge = 0, c.Cost
}

// releaseSlots gives back the slots of the claims from the given index on.
func (s *RequestState) releaseSlots(from int) { s.release(from, zone.Conn) }
