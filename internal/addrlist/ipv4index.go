package addrlist

import (
	"math/bits"
	"slices"
)

// ipv4Index is a sorted table of items, each an IPv4 address in its high half and a value in its low half.
type ipv4Index struct {
	items []uint64
	// starts[a>>shift] is how many items come before that slice of the
	// address space, which leaves only a few to search.
	starts []int32
	shift  int
}

const lowHalf = 1<<32 - 1

// newIPv4Index deals the items out to their slices and sorts each, which is several times
// as fast as sorting them all together.
func newIPv4Index(blocks ...[]uint64) ipv4Index {
	count := 0
	for _, block := range blocks {
		count += len(block)
	}
	indexBits := min(bits.Len(uint(count)), 18)
	x := ipv4Index{items: make([]uint64, count), starts: make([]int32, 1<<indexBits+1), shift: 32 - indexBits}
	for _, block := range blocks {
		for _, item := range block {
			x.starts[item>>32>>x.shift]++
		}
	}
	for i := 1; i < len(x.starts); i++ {
		x.starts[i] += x.starts[i-1]
	}
	// Each slice is filled from its end, which leaves starts at its start.
	for _, block := range blocks {
		for _, item := range block {
			end := &x.starts[item>>32>>x.shift]
			*end--
			x.items[*end] = item
		}
	}
	for i := range len(x.starts) - 1 {
		slices.Sort(x.items[x.starts[i]:x.starts[i+1]])
	}
	return x
}

// search returns the position of the first item that is not less than the address and value.
func (x *ipv4Index) search(address, value uint32) (i int, found bool) {
	if len(x.items) == 0 {
		return 0, false
	}
	slice := address >> x.shift
	low, high := int(x.starts[slice]), int(x.starts[slice+1])
	i, found = slices.BinarySearch(x.items[low:high], uint64(address)<<32|uint64(value))
	return low + i, found
}
