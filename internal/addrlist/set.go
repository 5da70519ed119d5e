package addrlist

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"net/netip"
	"slices"
)

// Set is the addresses of a list file, as sorted ranges that do not overlap.
// It holds no pointer per entry and is safe for concurrent use. The zero value
// is empty.
type Set struct {
	ipv4 ipv4Index // each range's first address, with its last as the value
	ipv6 []ipv6Range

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
	i, found := s.ipv4.search(address, lowHalf)
	return found || i > 0 && uint64(address) <= s.ipv4.items[i-1]&lowHalf
}

func compareIPv6(a, b [16]byte) int { return bytes.Compare(a[:], b[:]) }

// Width returns how many IPv4 addresses and how many IPv6 /64 networks the list holds.
func (s *Set) Width() (ipv4, ipv6 float64) {
	for _, r := range s.ipv4.items {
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

// take returns the blocks and empties the list.
func (b *blocks[T]) take() [][]T {
	all := append(b.full, b.last)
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
	b.ipv6Entries++
	if b.ipv6Entries > maxIPv6Entries {
		return fmt.Errorf("more than %d IPv6 entries", maxIPv6Entries)
	}
	b.ipv6.add(ipv6Range{first.As16(), last.As16()})
	return nil
}

func (b *setBuilder) build() *Set {
	return &Set{
		ipv4:    newIPv4Index(mergeIPv4(newIPv4Index(b.ipv4.take()...).items)),
		ipv6:    mergeIPv6(slices.Concat(b.ipv6.take()...)),
		entries: b.entries,
	}
}

// mergeIPv4 takes sorted ranges.
func mergeIPv4(ranges []uint64) []uint64 {
	merged := ranges[:0]
	for _, r := range ranges {
		if n := len(merged) - 1; n >= 0 && r>>32 <= merged[n]&lowHalf+1 {
			merged[n] = max(merged[n], merged[n]&^lowHalf|r&lowHalf)
		} else {
			merged = append(merged, r)
		}
	}
	return merged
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
	if len(merged) < cap(merged)/2 { // giving back the room is worth a copy
		return slices.Clone(merged)
	}
	return merged
}
