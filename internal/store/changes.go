package store

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"

	"github.com/redis/rueidis"

	"github.com/caddylimits/caddy-limits/internal/table"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// A change is a random number, the digest of a zone's ID, and a key. The store keeps the latest 1,024.
const (
	idSize, zoneDigestSize = 8, 8
	changeSize             = idSize + zoneDigestSize + len(table.Key{})
	mostChanges            = 1024
)

// changesScript appends ARGV[1] to the changes and keeps the last ARGV[3] bytes. It returns the changes
// from the one whose random number is ARGV[2], or all if that one is gone.
var changesScript = rueidis.NewLuaScript(`
local text = redis.call('MGET', KEYS[1])[1] or ''
if ARGV[1] ~= '' then
	text = string.sub(text .. ARGV[1], -ARGV[3])
	redis.call('SET', KEYS[1], text, 'EX', '86400')
end
return string.sub(text, string.find(text, ARGV[2], 1, true) or 1)`)

// changes tells the other nodes which keys an operator has reset, banned, unbanned or granted to.
// A node that heard only with the key's next request would limit by the old state in an outage,
// and bring it back to a store that has lost its data.
type changes struct {
	mu          sync.Mutex
	unpublished []byte
	// latest is the number of the last change that this node has seen.
	latest string
}

func zoneDigest(z *zone.Zone) string {
	digest := sha256.Sum256([]byte(z.ID))
	return string(digest[:zoneDigestSize])
}

func (c *changes) publish(z *zone.Zone, key *table.Key) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.unpublished) < mostChanges*changeSize {
		c.unpublished = binary.LittleEndian.AppendUint64(c.unpublished, rand.Uint64())
		c.unpublished = append(append(c.unpublished, zoneDigest(z)...), key[:]...)
	}
}

// exchangeChanges publishes this node's changes, and refreshes the keys of those that are new to it.
func (l *Link) exchangeChanges() {
	c := &l.changes
	c.mu.Lock()
	own, latest := string(c.unpublished), c.latest
	c.mu.Unlock()
	keys, args := []string{l.keyName(0, "changes", "all")}, []string{own, latest, strconv.Itoa(mostChanges * changeSize)}
	var list []byte
	err := l.do(context.Background(), func(ctx context.Context, client rueidis.Client) (err error) {
		list, err = changesScript.Exec(ctx, client, keys, args).AsBytes()
		return err
	})
	if err != nil || len(list)%changeSize != 0 {
		return
	}
	c.mu.Lock()
	c.unpublished = c.unpublished[len(own):]
	if len(list) > 0 {
		c.latest = string(list[len(list)-changeSize:][:idSize])
	}
	c.mu.Unlock()

	var zones map[string]*zone.Zone
	for change := range slices.Chunk(list, changeSize) {
		if string(change[:idSize]) == latest {
			continue
		}
		if zones == nil {
			zones = l.zonesByDigest()
		}
		if z := zones[string(change[idSize:][:zoneDigestSize])]; z != nil {
			l.refresh(z, table.Key(change[idSize+zoneDigestSize:]))
		}
	}
}

func (l *Link) zonesByDigest() map[string]*zone.Zone {
	zones := map[string]*zone.Zone{}
	for z := range l.zones.mirrors {
		zones[zoneDigest(z)] = z
	}
	return zones
}

// refresh has the node's mirror of a key read again from the store.
func (l *Link) refresh(z *zone.Zone, key table.Key) {
	stripe := l.tallies.stripe(&key)
	stripe.Lock()
	defer stripe.Unlock()
	l.tallies.touch(z, &key, l.now())
}
