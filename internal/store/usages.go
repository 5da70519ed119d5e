package store

import (
	"context"
	"encoding/hex"
	"maps"
	"regexp"
	"slices"
	"time"

	"github.com/redis/rueidis"

	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/table"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// listingTime bounds Usages, which a page or a command waits for.
const listingTime = 4 * time.Second

var globSyntax = regexp.MustCompile(`[*?\[\]\\]`)

// Usages calls each for the keys of a shared zone whose usage is not empty, on any node. It reads
// no more than most, and reports whether that and its time sufficed for all.
func (l *Ledger) Usages(_ clock.Time, z *zone.Zone, most int, each func(zone.Usage)) (complete bool, err error) {
	deadline, complete := time.Now().Add(listingTime), true
	err = l.link.scanUntil(deadline, z, describe, func(j *job, o *op) bool {
		complete = most > 0
		most--
		if usage := l.link.usage(j, o); complete && !usage.IsEmpty() {
			each(usage)
		}
		return complete
	})
	return complete && err == nil && time.Now().Before(deadline), err
}

// Export implements zone.Ledger.
func (l *Ledger) Export(now clock.Time, z *zone.Zone, each func(zone.Usage) bool) error {
	if !z.Shared {
		return zone.Local{}.Export(now, z, each)
	}
	l.link.awaitFirstTry()
	l.link.share(z)
	return l.link.scan(z, describe, func(j *job, o *op) bool {
		usage := l.link.usage(j, o)
		return usage.IsEmpty() || each(usage)
	})
}

// scan does an op to each of a zone's records, once, and calls visit with it until that returns false.
// It first sends all that this node has yet to report. Requests' jobs go ahead of its own.
func (l *Link) scan(z *zone.Zone, v verb, visit func(*job, *op) bool) error {
	if !l.drain(time.Minute) {
		return errDown
	}
	return l.scanUntil(time.Time{}, z, v, visit)
}

// scanUntil is scan for the records as they are. It stops at a deadline, unless that is zero.
func (l *Link) scanUntil(deadline time.Time, z *zone.Zone, v verb, visit func(*job, *op) bool) error {
	if err := l.checkUp(); err != nil {
		return err
	}
	quote := func(text string) string { return globSyntax.ReplaceAllString(text, `\$0`) }
	pattern := quote(l.prefix) + ":" + formatVersion + ":{??}:" + quote(z.ID) + ":*"
	seen := map[table.Key]struct{}{} // a scan may repeat a name, and so does a replica
	for _, server := range l.scanServers() {
		for cursor, first := uint64(0), true; first || cursor != 0; first = false {
			var page rueidis.ScanEntry
			err := l.do(context.Background(), func(ctx context.Context, _ rueidis.Client) (err error) {
				page, err = server.Do(ctx, server.B().Scan().Cursor(cursor).Match(pattern).Count(500).Build()).AsScanEntry()
				return err
			})
			if err != nil {
				return err
			}
			more, err := l.visitKeys(z, v, unseenKeys(page.Elements, seen), visit)
			if !more || (!deadline.IsZero() && time.Now().After(deadline)) {
				return err
			}
			cursor = page.Cursor
		}
	}
	return nil
}

// scanServers returns a client for each server that may hold keys.
func (l *Link) scanServers() []rueidis.Client {
	client := l.clients.Load().background
	if client.Mode() != rueidis.ClientModeCluster {
		return []rueidis.Client{client}
	}
	return slices.Collect(maps.Values(client.Nodes()))
}

func unseenKeys(names []string, seen map[table.Key]struct{}) (keys []table.Key) {
	for _, name := range names {
		var key table.Key
		_, err := hex.Decode(key[:], []byte(name[max(0, len(name)-2*len(key)):]))
		if _, repeated := seen[key]; err == nil && !repeated {
			seen[key], keys = struct{}{}, append(keys, key)
		}
	}
	return keys
}

// visitKeys reads a few keys at a time, which keeps the calls that requests share short.
func (l *Link) visitKeys(z *zone.Zone, v verb, keys []table.Key, visit func(*job, *op) bool) (more bool, err error) {
	for chunk := range slices.Chunk(keys, mostInBatch/2) {
		jobs := map[*pipeline]*job{}
		for _, key := range chunk {
			p := l.pipeline(&key)
			if jobs[p] == nil {
				jobs[p] = awaitedJob()
			}
			jobs[p].ops = append(jobs[p].ops, op{verb: v, zone: z, key: key, limit: z.Limit})
		}
		for p, j := range jobs {
			p.submit(&p.bulk, j)
		}
		for _, j := range jobs {
			<-j.done
			if j.state.Load() != finished {
				return false, errDown
			}
			for i := range j.ops {
				if !visit(j, &j.ops[i]) {
					return false, nil
				}
			}
		}
	}
	return true, nil
}
