package addrlist

import (
	"net/netip"
	"sync"

	"github.com/gaissmai/bart"
)

// Ordered finds the first added range that holds an address. The zero value is an empty list.
// Every Add must come before the first Match, which is safe for concurrent use.
//
// A range that an earlier one covers can never be first and is dropped. Among
// those that remain, the longest match is the first.
type Ordered struct {
	ranges bart.Table[int32]

	// Single IPv4 addresses are the bulk of long lists. Kept apart, with their ids, they give
	// the garbage collector nothing to trace.
	added   blocks[uint64]
	singles ipv4Index
	sealing sync.Once
}

// Add appends a range, for which Match is to return id. An id is not negative, nor less than the one before.
func (o *Ordered) Add(p netip.Prefix, id int32) {
	if o.singles.starts != nil {
		panic("addrlist: Add after Seal or Match")
	}
	p = unmapPrefix(p)
	if p.Addr().Is4() && p.IsSingleIP() {
		if !o.ranges.Contains(p.Addr()) {
			o.added.add(uint64(IPv4Number(p.Addr()))<<32 | uint64(id))
		}
	} else if _, covered := o.ranges.LookupPrefix(p); !covered {
		o.ranges.Insert(p, id)
	}
}

// Seal sorts what was added. The first Match does it otherwise, which for a long list takes a while.
func (o *Ordered) Seal() {
	o.sealing.Do(func() { o.singles = newIPv4Index(o.added.take()...) })
}

// Match returns the id of the first range that holds a.
func (o *Ordered) Match(a netip.Addr) (id int32, ok bool) {
	a = a.Unmap()
	if !a.Is4() {
		return o.ranges.Lookup(a.WithZone(""))
	}
	o.Seal()
	address, singles := IPv4Number(a), o.singles.items
	if i, _ := o.singles.search(address, 0); i < len(singles) && singles[i]>>32 == uint64(address) {
		return int32(singles[i] & lowHalf), true
	}
	return o.ranges.Lookup(a)
}
