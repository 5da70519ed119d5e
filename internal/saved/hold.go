package saved

import (
	"errors"
	"maps"
	"os"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/caddylimits/caddy-limits/internal/zone"
)

// Hold is one config's zones, which are saved until Close.
type Hold struct {
	keeper      *Keeper
	zones       map[string]*zone.Zone
	needsFile   bool
	allOptional bool
	logger      *zap.Logger
}

// Open starts to save a config's zones, which must be open, and loads those that no other hold
// has. longBans says that the config has a line for which KeepsBan holds.
func (k *Keeper) Open(zones []*zone.Zone, longBans bool, logger *zap.Logger) (*Hold, error) {
	h := &Hold{keeper: k, zones: map[string]*zone.Zone{}, needsFile: longBans, allOptional: true, logger: logger}
	for _, z := range zones {
		h.zones[z.ID] = z
		h.needsFile = h.needsFile || z.IsQuota() && !isOptional(z)
		h.allOptional = h.allOptional && isOptional(z)
	}
	if len(h.zones) == 0 || k.join(h) {
		return h, nil
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	if err := k.loadHold(h); err != nil {
		k.closeIfIdle()
		return nil, explain(k.path, err)
	}
	k.holdsMu.Lock()
	k.holds = append(k.holds, h)
	k.holdsMu.Unlock()
	now := k.clock().now
	k.updateJournals(now)
	for id := range h.zones {
		k.journals[id].reportLoss(logger, now)
	}
	if !k.running {
		k.running = true
		go k.run()
	}
	return h, nil
}

// join adds a hold that brings nothing new, as after most reloads, and reports whether it did.
func (k *Keeper) join(h *Hold) bool {
	k.holdsMu.Lock()
	defer k.holdsMu.Unlock()
	covered := slices.ContainsFunc(k.holds, func(other *Hold) bool {
		for id, z := range h.zones {
			if known := other.zones[id]; known == nil || z.IsQuota() && !known.IsQuota() {
				return false
			}
		}
		return other.needsFile || !h.needsFile
	})
	if covered {
		k.holds = append(k.holds, h)
	}
	return covered
}

// loadHold loads a new hold's zones. If it fails, the keeper has taken on none of them.
func (k *Keeper) loadHold(h *Hold) error {
	_, statErr := os.Stat(k.path)
	if k.file == nil && (h.needsFile || statErr == nil) {
		var wait time.Duration
		if len(k.journals) == 0 { // otherwise requests are being served, and may wait with us
			wait = k.lockWait
		}
		switch err := k.open(wait); {
		case err == nil, h.allOptional:
		case errors.Is(err, errInUse) && !h.needsFile:
			h.logger.Warn("bans that operators set will not be loaded or saved", zap.Error(explain(k.path, err)))
		default:
			return err
		}
	}
	at, loaded := k.clock(), map[string]*journal{}
	for id, z := range h.zones {
		j := k.journals[id]
		if j == nil {
			j = &journal{zone: z, checkedAt: at.now, evicted: z.Stats().Evicted}
			if k.file != nil {
				restoreOrigin(z, k.file.index[id])
			}
		} else if j.closing || remembersMore(z, j.zone, at.now) {
			j.follow(z, at.now)
		}
		if err := k.load(j, at); err != nil {
			return err
		}
		loaded[id] = j
	}
	maps.Copy(k.journals, loaded)
	return nil
}

// Close ends the hold, and writes all that is left of the zones that no other hold has. If that
// fails, the keeper goes on trying for as long as the process lives.
func (h *Hold) Close() error {
	k := h.keeper
	k.mu.Lock()
	defer k.mu.Unlock()
	k.holdsMu.Lock()
	before := len(k.holds)
	k.holds = slices.DeleteFunc(k.holds, func(other *Hold) bool { return other == h })
	wasHeld := len(k.holds) < before
	k.holdsMu.Unlock()
	if !wasHeld {
		return nil
	}
	if k.yielded != nil && !k.reclaim() {
		return nil
	}
	return explain(k.path, k.save())
}
