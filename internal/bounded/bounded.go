// Package bounded is a map that never outgrows a number of entries, for state whose keys a
// client can choose.
package bounded

import (
	"maps"
	"sync"
)

// Map holds pointers to values that do their own locking. It is safe for concurrent use.
type Map[K comparable, V any] struct {
	most  int
	worth func(*V) int64

	mu      sync.RWMutex
	entries map[K]*V
}

// New returns a map of at most so many entries. A full map makes room by dropping an entry of
// little worth. worth must not call the map.
func New[K comparable, V any](most int, worth func(*V) int64) *Map[K, V] {
	return &Map[K, V]{most: most, worth: worth, entries: map[K]*V{}}
}

// Find returns the key's value, or nil.
func (m *Map[K, V]) Find(key K) *V {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return m.entries[key]
}

// Obtain returns the key's value, which fresh makes if there is none.
func (m *Map[K, V]) Obtain(key K, fresh func() *V) *V {
	if value := m.Find(key); value != nil {
		return value
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.entries[key] == nil {
		if len(m.entries) >= m.most {
			m.dropOne()
		}
		m.entries[key] = fresh()
	}
	return m.entries[key]
}

// dropOne compares only a few entries, so that a flood of new keys costs little. Go starts each
// walk through a map at a random place.
func (m *Map[K, V]) dropOne() {
	const sample = 16
	var poorest K
	var least int64
	seen := 0
	for key, value := range m.entries {
		if worth := m.worth(value); seen == 0 || worth < least {
			poorest, least = key, worth
		}
		seen++
		if seen == sample {
			break
		}
	}
	delete(m.entries, poorest)
}

// Snapshot returns the entries as they are now.
func (m *Map[K, V]) Snapshot() map[K]*V {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return maps.Clone(m.entries)
}
