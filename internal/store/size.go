package store

import (
	"time"

	"go.uber.org/zap"

	"github.com/caddylimits/caddy-limits/internal/zone"
)

const (
	// smallestSize keeps the slots of a sharded store from having room for only a few keys each.
	smallestSize = 1 << 20
	// quotaSize holds in the store the two million keys that config.DefaultQuotaSize holds on a node.
	// A log of several requests takes two members of the index.
	quotaSize = 3 << 30
)

// storeSize returns how many bytes a zone may take in the store. A key takes several times as much
// there as on a node, so a quota with no written size gets more room.
func storeSize(z *zone.Zone) int64 {
	if z.IsQuota() && z.SizeIsDefault {
		return quotaSize
	}
	return max(z.Size, smallestSize)
}

// capacity returns how many members a zone's indexes may have. The bytes that one stands for were
// measured with BenchmarkStoreMemory.
func capacity(kind zone.Kind, size int64) int64 {
	const bucketBytes, windowBytes = 500, 700
	if kind == zone.Window {
		return size / windowBytes
	}
	return size / bucketBytes
}

// Evicted returns how many keys that still counted the store has dropped from a zone, to make room
// for this node's.
func (l *Ledger) Evicted(z *zone.Zone) uint64 {
	if entry := l.link.zones.find(z); entry != nil {
		return entry.evicted.Load()
	}
	return 0
}

func (s *sharedZones) noteEvictions(z *zone.Zone, count uint64) {
	if entry := s.find(z); entry != nil {
		entry.full.Store(true)
		entry.evicted.Add(count)
	}
}

// logEvictions tells of a zone's new evictions, at most once a minute.
func (l *Link) logEvictions(entry *sharedZone, z *zone.Zone) {
	dropped := entry.evicted.Load() - entry.logged
	if dropped == 0 || time.Since(entry.loggedAt) < time.Minute {
		return
	}
	entry.logged, entry.loggedAt = entry.logged+dropped, time.Now()
	logger := l.logger.Load().With(zap.String("zone", z.Name), zap.Int64("size", storeSize(z)), zap.Uint64("dropped", dropped))
	if !z.IsQuota() {
		logger.Warn("the zone is full in the store, and its least used keys were dropped; give it a larger size")
		return
	}
	logger.Error("counts were lost because the zone is full in the store; give it a larger size")
	if z.OnLoss != nil {
		z.OnLoss(dropped)
	}
}
