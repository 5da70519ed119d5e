package fairqueue

import (
	"container/heap"
	"container/list"
)

// Groups holds items by the key of their group, and knows the largest group. The zero value is
// empty. It is not safe for concurrent use.
type Groups[K comparable, V any] struct {
	byKey  map[K]*group[K, V]
	bySize bySize[K, V]
	length int
	added  uint64
}

// Item is a value that was added to Groups or to a Queue.
type Item[K comparable, V any] struct {
	Value V

	number   uint64 // later items have higher numbers
	priority int64
	group    *group[K, V] // nil once the item is removed
	element  *list.Element
}

// Removed reports whether the item has been removed.
func (i *Item[K, V]) Removed() bool { return i.group == nil }

type group[K comparable, V any] struct {
	key       K
	items     list.List // oldest first
	heapIndex int

	// turn is the group's place in turns, one of a Queue's lists.
	turn  *list.Element
	turns *list.List
}

func (g *group[K, V]) oldest() *Item[K, V] { return g.items.Front().Value.(*Item[K, V]) }
func (g *group[K, V]) newest() *Item[K, V] { return g.items.Back().Value.(*Item[K, V]) }

// Len returns the number of items.
func (g *Groups[K, V]) Len() int { return g.length }

// Count returns the number of items in a group.
func (g *Groups[K, V]) Count(key K) int {
	if found := g.byKey[key]; found != nil {
		return found.items.Len()
	}
	return 0
}

// Add puts a value at the end of its group.
func (g *Groups[K, V]) Add(key K, value V) *Item[K, V] {
	if g.byKey == nil {
		g.byKey = map[K]*group[K, V]{}
	}
	into, exists := g.byKey[key]
	if !exists {
		into = &group[K, V]{key: key}
		g.byKey[key] = into
	}
	g.length++
	g.added++
	item := &Item[K, V]{Value: value, number: g.added, group: into}
	item.element = into.items.PushBack(item)
	if exists {
		heap.Fix(&g.bySize, into.heapIndex)
	} else {
		heap.Push(&g.bySize, into)
	}
	return item
}

// Remove takes an item out, unless it has been removed already.
func (g *Groups[K, V]) Remove(item *Item[K, V]) {
	from := item.group
	if from == nil {
		return
	}
	g.length--
	item.group = nil
	if from.items.Len() == 1 {
		heap.Remove(&g.bySize, from.heapIndex)
		delete(g.byKey, from.key)
	}
	from.items.Remove(item.element)
	if from.items.Len() > 0 {
		heap.Fix(&g.bySize, from.heapIndex)
	}
}

// NewestOfLargest returns the newest item of the largest group, or nil if there are no items.
// Of equally large groups it takes the one with the newest item.
func (g *Groups[K, V]) NewestOfLargest() *Item[K, V] {
	if g.length == 0 {
		return nil
	}
	return g.bySize[0].newest()
}

// bySize is a heap with the largest group on top.
type bySize[K comparable, V any] []*group[K, V]

func (h *bySize[K, V]) Len() int { return len(*h) }

func (h *bySize[K, V]) Less(i, j int) bool {
	a, b := (*h)[i], (*h)[j]
	if a.items.Len() != b.items.Len() {
		return a.items.Len() > b.items.Len()
	}
	return a.newest().number > b.newest().number
}

func (h *bySize[K, V]) Swap(i, j int) {
	groups := *h
	groups[i], groups[j] = groups[j], groups[i]
	groups[i].heapIndex, groups[j].heapIndex = i, j
}

func (h *bySize[K, V]) Push(value any) {
	added := value.(*group[K, V])
	added.heapIndex = len(*h)
	*h = append(*h, added)
}

func (h *bySize[K, V]) Pop() any {
	last := len(*h) - 1
	removed := (*h)[last]
	(*h)[last], *h = nil, (*h)[:last]
	return removed
}
