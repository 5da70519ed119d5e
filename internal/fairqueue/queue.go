// Package fairqueue orders waiting requests so that no group of clients can crowd out another.
package fairqueue

import (
	"cmp"
	"container/list"
	"slices"
)

// Queue serves higher priorities first. Within a priority the groups take turns, and within a
// group the oldest item goes first. The zero value is empty. It is not safe for concurrent use.
type Queue[K comparable, V any] struct {
	levels []*level[K, V] // lowest priority first, and none is empty
	length int
}

// level is the items of one priority. Groups that have just arrived alternate with those that have
// had a turn. So a lone visitor does not wait for every busy group, and no busy group starves.
type level[K comparable, V any] struct {
	Groups[K, V]
	priority           int64
	newcomers, regular list.List
	servedNewcomer     bool
}

// Len returns the number of items.
func (q *Queue[K, V]) Len() int { return q.length }

func (q *Queue[K, V]) findLevel(priority int64) (index int, found bool) {
	return slices.BinarySearchFunc(q.levels, priority, func(l *level[K, V], p int64) int { return cmp.Compare(l.priority, p) })
}

// Add puts a value in the queue.
func (q *Queue[K, V]) Add(priority int64, key K, value V) *Item[K, V] {
	index, found := q.findLevel(priority)
	if !found {
		q.levels = slices.Insert(q.levels, index, &level[K, V]{priority: priority})
	}
	l := q.levels[index]
	item := l.Add(key, value)
	item.priority = priority
	if item.group.turn == nil {
		item.group.lineUp(&l.newcomers)
	}
	q.length++
	return item
}

func (g *group[K, V]) lineUp(turns *list.List) { g.turns, g.turn = turns, turns.PushBack(g) }

// Next returns the item whose turn it is, or nil if the queue is empty.
func (q *Queue[K, V]) Next() *Item[K, V] {
	if q.length == 0 {
		return nil
	}
	l := q.levels[len(q.levels)-1]
	turns := &l.newcomers
	if turns.Len() == 0 || (l.servedNewcomer && l.regular.Len() > 0) {
		turns = &l.regular
	}
	return turns.Front().Value.(*group[K, V]).oldest()
}

// Victim returns the item that a full queue drops: the newest of the largest group of the lowest
// priority. The queue must not be empty.
func (q *Queue[K, V]) Victim() *Item[K, V] { return q.levels[0].NewestOfLargest() }

// Remove takes an item out, unless it has been removed already. If it was served, its group has
// had its turn.
func (q *Queue[K, V]) Remove(item *Item[K, V], served bool) {
	from := item.group
	if from == nil {
		return
	}
	index, _ := q.findLevel(item.priority)
	l := q.levels[index]
	l.Remove(item)
	q.length--
	if served {
		l.servedNewcomer = from.turns == &l.newcomers
	}
	if served || from.items.Len() == 0 {
		from.turns.Remove(from.turn)
	}
	if served && from.items.Len() > 0 {
		l.servedNewcomer = l.servedNewcomer && l.regular.Len() > 0 // or it would have two turns in a row
		from.lineUp(&l.regular)
	}
	if l.Len() == 0 {
		q.levels = slices.Delete(q.levels, index, index+1)
	}
}
