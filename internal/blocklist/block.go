// Package blocklist keeps blocks: the addresses and ranges that are shut out of every site. It
// imports nothing of Caddy or net/http, and takes the time as a parameter.
package blocklist

import (
	"net/netip"

	"github.com/caddylimits/caddy-limits/internal/clock"
)

const (
	// Capacity is how many blocks a list holds, with those that have ended but are remembered.
	Capacity = 100_000
	// Memory is how long after its block ends a client still counts as a repeat offender.
	Memory = 24 * 3600 * clock.Second

	subscriberBits = 64
)

// Block is what is known of one network.
type Block struct {
	Network netip.Prefix
	// Changed is when the block began or was lifted. It is 0 for one that was read from the file.
	Changed clock.Time
	Until   clock.Time
	// Forget is when the record no longer matters. A lifted block is remembered for as long as it
	// would have been, so that a node which missed the lifting cannot bring it back.
	Forget clock.Time
	// Offences counts the blocks that rules have begun in a row. It is 0 for an operator's block.
	Offences uint8
	// Rule is the position of the line that began the block, where that is known.
	Rule string
}

// Manual reports whether an operator made the block.
func (b Block) Manual() bool { return b.Offences == 0 }

// NetworkOf returns what a block of the address covers: the address itself, or its IPv6 /64.
func NetworkOf(address netip.Addr) netip.Prefix {
	address = address.Unmap()
	return Widen(netip.PrefixFrom(address, address.BitLen()))
}

// Widen returns what a block of the range covers.
func Widen(network netip.Prefix) netip.Prefix {
	return netip.PrefixFrom(network.Addr(), min(network.Bits(), subscriberBits)).Masked()
}

// Spell writes a network as operators do: a single address has no length after it.
func Spell(network netip.Prefix) string {
	if network.IsSingleIP() {
		return network.Addr().String()
	}
	return network.String()
}
