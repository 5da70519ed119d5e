package store

import (
	"context"
	"encoding/hex"
	"regexp"
	"sync"
	"time"

	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/table"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

const (
	// Finding a zone's records, and reading them, may each take this long.
	listingTime = 2 * time.Second
	// So many are read at once: enough to share calls, too few to hold up requests.
	listingReaders = 16
)

var globSyntax = regexp.MustCompile(`[*?\[\]\\]`)

// Link returns the link that the ledger is on.
func (l *Ledger) Link() *Link { return l.link }

// Usages calls each for the keys of a shared zone that have used something or are banned, on any
// node. It reads no more than most, and reports whether that and its time sufficed for all.
func (l *Ledger) Usages(now clock.Time, z *zone.Zone, most int, each func(zone.Usage)) (complete bool, err error) {
	keys, complete, err := l.link.keysOf(z, most)
	if err != nil {
		err = l.link.withoutSecrets(err)
	}
	queue := make(chan table.Key, len(keys))
	for key := range keys {
		queue <- key
	}
	close(queue)

	var mu sync.Mutex
	var readers sync.WaitGroup
	deadline := time.Now().Add(listingTime)
	for range listingReaders {
		readers.Go(func() {
			for key := range queue {
				usage, failure := l.Inspect(now, z, key)
				mu.Lock()
				if failure != nil {
					err = failure
				} else if usage.Used > 0 || usage.BanLeft > 0 {
					each(usage)
				}
				mu.Unlock()
				if failure != nil || time.Now().After(deadline) {
					return
				}
			}
		})
	}
	readers.Wait()
	return complete && err == nil && len(queue) == 0, err
}

// keysOf finds the keys that a zone has records for, on every server of a Cluster. With an
// error come those on the servers that answer.
func (l *Link) keysOf(z *zone.Zone, most int) (keys map[table.Key]bool, complete bool, failure error) {
	l.awaitFirstTry()
	client := l.client.Load()
	if _, err := l.status(); err != nil || client == nil {
		return nil, false, errDown
	}
	deadline := time.Now().Add(listingTime)
	ctx, cancel := context.WithDeadline(context.Background(), deadline.Add(l.callTimeout()))
	defer cancel()

	quote := func(text string) string { return globSyntax.ReplaceAllString(text, `\$0`) }
	pattern := quote(l.prefix) + ":" + formatVersion + ":{??}:" + quote(z.ID) + ":*"
	keys = map[table.Key]bool{} // a scan may repeat a name, and so does a replica
	for _, server := range (*client).Nodes() {
		for cursor, first := uint64(0), true; first || cursor != 0; first = false {
			page, err := server.Do(ctx, server.B().Scan().Cursor(cursor).Match(pattern).Count(500).Build()).AsScanEntry()
			if err != nil {
				failure = err
				break
			}
			for _, name := range page.Elements {
				var key table.Key
				if _, err := hex.Decode(key[:], []byte(name[max(0, len(name)-2*len(key)):])); err == nil && !keys[key] {
					if len(keys) == most {
						return keys, false, failure
					}
					keys[key] = true
				}
			}
			if cursor = page.Cursor; time.Now().After(deadline) {
				return keys, false, failure
			}
		}
	}
	return keys, failure == nil, failure
}
