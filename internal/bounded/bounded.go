// Package bounded is a map that never outgrows a number of entries, for state whose keys a
// client can choose.
package bounded

import (
	"maps"
	"sync"
)

// Map holds pointers to values that do their own locking. It is safe for concurrent use.
type Map[K comparable, V any] struct {
	capacity int
	priority func(*V) int64

	mu      sync.RWMutex
	entries map[K]*V
}

// New returns a map of at most capacity entries. A full map makes room by dropping an entry of
// low priority. priority must not call the map.
func New[K comparable, V any](capacity int, priority func(*V) int64) *Map[K, V] {
	return &Map[K, V]{capacity: capacity, priority: priority, entries: map[K]*V{}}
}

// Find returns the key's value, or nil.
func (m *Map[K, V]) Find(key K) *V {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return m.entries[key]
}

// Obtain returns the key's value, which create makes if there is none.
func (m *Map[K, V]) Obtain(key K, create func() *V) *V {
	if value := m.Find(key); value != nil {
		return value
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.entries[key] == nil {
		if len(m.entries) >= m.capacity {
			m.dropOne()
		}
		m.entries[key] = create()
	}
	return m.entries[key]
}

// dropOne compares only a few entries, so that a flood of new keys costs little. Go starts each
// walk through a map at a random place.
func (m *Map[K, V]) dropOne() {
	const sample = 16
	var victim K
	var lowest int64
	seen := 0
	for key, value := range m.entries {
		if priority := m.priority(value); seen == 0 || priority < lowest {
			victim, lowest = key, priority
		}
		seen++
		if seen == sample {
			break
		}
	}
	delete(m.entries, victim)
}

// Snapshot returns the entries as they are now.
func (m *Map[K, V]) Snapshot() map[K]*V {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return maps.Clone(m.entries)
}
