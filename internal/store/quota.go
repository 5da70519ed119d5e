package store

import (
	"fmt"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/table"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// Inspect implements zone.Ledger.
func (l *Ledger) Inspect(now clock.Time, z *zone.Zone, key table.Key) (zone.Usage, error) {
	local, err := zone.Local{}.Inspect(now, z, key)
	if !z.Shared {
		return local, err
	}
	j, err := l.perform(op{verb: describe, zone: z, key: key, limit: z.Limit})
	if err != nil {
		return local, err
	}
	defer j.recycle()
	usage := l.link.usage(j, &j.ops[0])
	usage.Refused = local.Refused && usage.Used > 0
	if usage.Name == "" {
		usage.Name = local.Name
	}
	return usage, nil
}

// Reset implements zone.Ledger.
func (l *Ledger) Reset(now clock.Time, z *zone.Zone, key table.Key) error {
	return l.administer(now, op{verb: reset, zone: z, key: key}, func() error { return zone.Local{}.Reset(now, z, key) })
}

// Ban implements zone.Ledger.
func (l *Ledger) Ban(now clock.Time, z *zone.Zone, key table.Key, duration clock.Duration) error {
	return l.administer(now, op{verb: ban, zone: z, key: key, ban: duration}, func() error { return zone.Local{}.Ban(now, z, key, duration) })
}

// administer resets or bans a key in the store, and then on this node. While the store is down it
// acts on this node, says so, and tells the store later.
func (l *Ledger) administer(now clock.Time, o op, locally func() error) error {
	if !o.zone.Shared {
		return locally()
	}
	j, storeErr := l.perform(o)
	l.link.refusals.forget(o.zone, &o.key)
	stripe := l.link.tallies.stripe(&o.key)
	stripe.Lock()
	defer stripe.Unlock()
	localErr := locally()
	if storeErr == nil {
		j.recycle()
		if o.zone.SyncEvery > 0 {
			return localErr
		}
		return nil
	}
	if localErr != nil {
		return localErr
	}
	t := l.link.tallies.touch(o.zone, &o.key, now)
	t.banReplaced, t.bannedUntil = true, now.Add(o.ban)
	if o.verb == reset {
		t.reset, t.sum, t.charges, t.refunds = true, 0, nil, nil
	}
	return fmt.Errorf("%w; this was done on this node only, and the others will follow when the store is back", storeErr)
}

// Grant implements zone.Ledger. It needs the store, so that a grant is never made twice unnoticed.
func (l *Ledger) Grant(now clock.Time, z *zone.Zone, key table.Key, amount algo.Cost) error {
	if !z.Shared || z.Kind != zone.Window {
		return zone.Local{}.Grant(now, z, key, amount)
	}
	j, err := l.perform(op{verb: grant, zone: z, key: key, charge: amount})
	if err != nil {
		return fmt.Errorf("%w; once it is back, look whether the key has the grant before you repeat it", err)
	}
	defer j.recycle()
	a := &j.ops[0].answer
	z.SetGrant(now, key, a.granted, j.sent.Add(a.grantLeft))
	l.link.refusals.forget(z, &key)
	return nil
}

// perform runs an operator's op. The caller recycles the job.
func (l *Ledger) perform(o op) (*job, error) {
	l.link.awaitFirstTry()
	l.link.share(o.zone)
	j, b := awaitedJob(o), newBudget(l.timeout)
	if err := l.link.pipeline(&o.key).await(j, &b); err != nil {
		return nil, l.link.withoutSecrets(err)
	}
	return j, nil
}

// Name implements zone.Ledger. A zone with an interval sends the name after the key's charges.
func (l *Ledger) Name(now clock.Time, z *zone.Zone, key table.Key, name string) {
	zone.Local{}.Name(now, z, key, name)
	if p := l.link.pipeline(&key); z.Shared && z.Named && z.SyncEvery == 0 && name != "" && p.up.Load() {
		p.enqueue(nameOp(z, key, name))
	}
}

// sendName gives a record the name that it lacks, if this node knows it.
func (l *Link) sendName(z *zone.Zone, key table.Key, a *answer) {
	if !z.Named || a.named || !key.IsDigest() || a.total == 0 {
		return
	}
	if name := z.KeyState(l.now(), key).Name; name != "" {
		l.pipeline(&key).enqueue(nameOp(z, key, name))
	}
}

func nameOp(z *zone.Zone, key table.Key, name string) op {
	return op{verb: setName, zone: z, key: key, data: []byte(name)}
}
