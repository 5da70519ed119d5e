package addrlist

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math/bits"
	"net/netip"
	"slices"
)

// Set is the addresses of a list file, as sorted ranges that do not overlap.
// It holds no pointer per entry and is safe for concurrent use. The zero value
// is empty.
type Set struct {
	ipv4 []uint64 // the first address in the high half, the last in the low
	ipv6 []ipv6Range

	// starts[a>>shift] is how many of ipv4 begin before that slice of the
	// address space, which leaves only a few to search.
	starts []int32
	shift  int

	entries  int
	warnings []string
}

type ipv6Range struct{ first, last [16]byte }

// Len returns the number of entries in the file, overlapping or not.
func (s *Set) Len() int { return s.entries }

// Warnings returns what was odd in the list, but could be read.
func (s *Set) Warnings() []string { return s.warnings }

// Contains reports whether the list holds a.
func (s *Set) Contains(a netip.Addr) bool {
	a = a.Unmap()
	if a.Is4() {
		return s.containsIPv4(IPv4Number(a))
	}
	address := a.As16()
	i, found := slices.BinarySearchFunc(s.ipv6, address, func(r ipv6Range, address [16]byte) int {
		return compareIPv6(r.first, address)
	})
	return a.IsValid() && (found || i > 0 && compareIPv6(address, s.ipv6[i-1].last) <= 0)
}

func (s *Set) containsIPv4(address uint32) bool {
	if len(s.ipv4) == 0 {
		return false
	}
	slice := address >> s.shift
	low, high := int(s.starts[slice]), int(s.starts[slice+1])
	i, found := slices.BinarySearch(s.ipv4[low:high], uint64(address)<<32|lowHalf)
	i += low
	return found || i > 0 && uint64(address) <= s.ipv4[i-1]&lowHalf
}

const lowHalf = 1<<32 - 1

func compareIPv6(a, b [16]byte) int { return bytes.Compare(a[:], b[:]) }

// Width returns how many IPv4 addresses and how many IPv6 /64 networks the list holds.
func (s *Set) Width() (ipv4, ipv6 float64) {
	for _, r := range s.ipv4 {
		ipv4 += float64(r&lowHalf-r>>32) + 1
	}
	for _, r := range s.ipv6 {
		ipv6 += float64(binary.BigEndian.Uint64(r.last[:])-binary.BigEndian.Uint64(r.first[:])) + 1
	}
	return ipv4, ipv6
}

// blocks is a list that grows without being copied, so that a long one leaves little garbage.
type blocks[T any] struct {
	full [][]T
	last []T
}

func (b *blocks[T]) add(item T) {
	const blockLength = 1 << 16
	if len(b.last) == blockLength {
		b.full, b.last = append(b.full, b.last), make([]T, 0, blockLength)
	}
	b.last = append(b.last, item)
}

// take returns the items and empties the list.
func (b *blocks[T]) take() []T {
	all := slices.Concat(append(b.full, b.last)...)
	*b = blocks[T]{}
	return all
}

// setBuilder collects the ranges of a Set.
type setBuilder struct {
	ipv4                 blocks[uint64]
	ipv6                 blocks[ipv6Range]
	entries, ipv6Entries int
}

// add takes two addresses of one family, in order.
func (b *setBuilder) add(first, last netip.Addr) error {
	b.entries++
	if first.Is4() {
		b.ipv4.add(uint64(IPv4Number(first))<<32 | uint64(IPv4Number(last)))
		return nil
	}
	if b.ipv6Entries++; b.ipv6Entries > maxIPv6Entries {
		return fmt.Errorf("more than %d IPv6 entries", maxIPv6Entries)
	}
	b.ipv6.add(ipv6Range{first.As16(), last.As16()})
	return nil
}

func (b *setBuilder) build() *Set {
	s := &Set{ipv4: mergeIPv4(b.ipv4.take()), ipv6: mergeIPv6(b.ipv6.take()), entries: b.entries}
	indexBits := min(bits.Len(uint(len(s.ipv4))), 18)
	s.starts, s.shift = make([]int32, 1<<indexBits+1), 32-indexBits
	for _, r := range s.ipv4 {
		s.starts[r>>32>>s.shift+1]++
	}
	for i := 1; i < len(s.starts); i++ {
		s.starts[i] += s.starts[i-1]
	}
	return s
}

func mergeIPv4(ranges []uint64) []uint64 {
	slices.Sort(ranges)
	merged := ranges[:0]
	for _, r := range ranges {
		if n := len(merged) - 1; n >= 0 && r>>32 <= merged[n]&lowHalf+1 {
			merged[n] = max(merged[n], merged[n]&^lowHalf|r&lowHalf)
		} else {
			merged = append(merged, r)
		}
	}
	return fitted(merged)
}

func mergeIPv6(ranges []ipv6Range) []ipv6Range {
	slices.SortFunc(ranges, func(a, b ipv6Range) int { return compareIPv6(a.first, b.first) })
	merged := ranges[:0]
	for _, r := range ranges {
		if n := len(merged) - 1; n < 0 || compareIPv6(r.first, merged[n].last) > 0 {
			merged = append(merged, r)
		} else if compareIPv6(r.last, merged[n].last) > 0 {
			merged[n].last = r.last
		}
	}
	return fitted(merged)
}

// fitted gives back the room that merging has freed, if that is worth a copy.
func fitted[T any](merged []T) []T {
	if len(merged) < cap(merged)/2 {
		return slices.Clone(merged)
	}
	return merged
}
