package blocklist

import (
	"errors"
	"math"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/caddylimits/caddy-limits/internal/clock"
)

// ErrFull is the error of a block that does not fit.
var ErrFull = errors.New("the list of blocks is full; block wider ranges, or lift some")

// List is a set of blocks. The zero value is empty, and it is safe for concurrent use.
type List struct {
	// Changed, if set before the first use, is told of each new state of a network. It runs under
	// the list's lock, so it must not call the list.
	Changed func(now clock.Time, b Block)
	// Begun counts the blocks that began in this process.
	Begun atomic.Uint64

	// lastEnd is a time that no block outlasts, or 0 once that has passed.
	lastEnd clock.AtomicTime

	mu     sync.RWMutex
	blocks map[netip.Prefix]Block
	// lengths are those of the networks that have been blocked, for IPv4 and for IPv6.
	lengths [2][]int
	// unsent has the networks whose state a store has not been told.
	unsent    map[netip.Prefix]struct{}
	nextSweep clock.Time
}

// Idle reports, without reading the clock, that no block is in force. Once the last block has
// ended, it stays false until the next Find.
func (l *List) Idle() bool { return l.lastEnd.Load() == 0 }

// Find returns the block that shuts out the address for longest.
func (l *List) Find(now clock.Time, address netip.Addr) (found Block, blocked bool) {
	if end := l.lastEnd.Load(); end <= now {
		l.lastEnd.CompareAndSwap(end, 0)
		return Block{}, false
	}
	address = address.Unmap()
	if !address.IsValid() {
		return Block{}, false
	}
	l.mu.RLock()
	defer l.mu.RUnlock()
	for _, bits := range l.lengths[family(address)] {
		network, _ := address.Prefix(bits) // the length fits the family
		if b := l.blocks[network]; b.Until > found.Until {
			found = b
		}
	}
	return found, found.Until > now
}

func family(address netip.Addr) int {
	if address.Is4() {
		return 0
	}
	return 1
}

// Punish blocks a client for the first of the durations, or for the next if it has been blocked
// before. It reports false if the client is blocked already, or if there is no room.
func (l *List) Punish(now clock.Time, client netip.Addr, durations []clock.Duration, rule string) (_ Block, begun bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	b := Block{Network: NetworkOf(client), Changed: now, Offences: 1, Rule: rule}
	if earlier := l.blocks[b.Network]; earlier.Until > now {
		return earlier, false
	} else if earlier.Forget > now {
		b.Offences = min(earlier.Offences, math.MaxUint8-1) + 1
	}
	b.Until = now.Add(durations[min(int(b.Offences), len(durations))-1])
	b.Forget = b.Until.Add(Memory)
	return b, l.begin(now, b)
}

// Add makes an operator's block, in place of any that the network has.
func (l *List) Add(now clock.Time, network netip.Prefix, duration clock.Duration) (Block, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	b := Block{Network: Widen(network), Changed: now, Until: now.Add(duration)}
	b.Forget = max(b.Until, l.blocks[b.Network].Forget)
	if !l.begin(now, b) {
		return b, ErrFull
	}
	return b, nil
}

func (l *List) begin(now clock.Time, b Block) bool {
	if !l.put(now, b) {
		return false
	}
	l.unsent[b.Network] = struct{}{}
	l.Begun.Add(1)
	return true
}

// Lift ends all blocks within a network and forgets their offences. It returns those that were in force.
func (l *List) Lift(now clock.Time, network netip.Prefix) (lifted []Block) {
	l.mu.Lock()
	defer l.mu.Unlock()
	network = Widen(network)
	lastEnd := now
	for _, b := range l.blocks {
		if b.Network.Bits() < network.Bits() || !network.Contains(b.Network.Addr()) {
			lastEnd = max(lastEnd, b.Until)
			continue
		}
		if b.Until > now {
			lifted = append(lifted, b)
		}
		l.put(now, Block{Network: b.Network, Changed: now, Until: now, Forget: b.Forget})
		l.unsent[b.Network] = struct{}{}
	}
	l.lastEnd.Store(lastEnd)
	return lifted
}

// InForce calls each with every block that is in force, in no order. each must not call the list.
func (l *List) InForce(now clock.Time, each func(Block)) {
	l.mu.RLock()
	defer l.mu.RUnlock()
	for _, b := range l.blocks {
		if b.Until > now {
			each(b)
		}
	}
}

// put stores a network's new state, and reports whether there was room.
func (l *List) put(now clock.Time, b Block) bool {
	if l.blocks == nil {
		l.blocks, l.unsent = map[netip.Prefix]Block{}, map[netip.Prefix]struct{}{}
	}
	if _, known := l.blocks[b.Network]; !known && !l.makeRoom(now) {
		return false
	}
	l.blocks[b.Network] = b
	if lengths := &l.lengths[family(b.Network.Addr())]; !slices.Contains(*lengths, b.Network.Bits()) {
		*lengths = append(*lengths, b.Network.Bits())
	}
	l.lastEnd.Raise(b.Until)
	l.tell(now, b)
	return true
}

func (l *List) tell(now clock.Time, b Block) {
	if l.Changed != nil {
		l.Changed(now, b)
	}
}

// makeRoom drops, from a full list, the block that ends first among a sample. So a flood of new
// addresses pushes out ended and short blocks before long ones, and never an operator's.
func (l *List) makeRoom(now clock.Time) bool {
	const sweepEvery, sample = 3600 * clock.Second, 32
	if now >= l.nextSweep {
		l.nextSweep = now.Add(sweepEvery)
		for network, b := range l.blocks {
			if b.Forget <= now {
				l.drop(now, network)
			}
		}
	}
	if len(l.blocks) < Capacity {
		return true
	}
	first, seen := Block{Until: math.MaxInt64}, 0
	for _, b := range l.blocks {
		if b.Until < first.Until && (b.Until <= now || !b.Manual()) {
			first = b
		}
		seen++
		if seen == sample {
			break
		}
	}
	if !first.Network.IsValid() {
		return false
	}
	l.drop(now, first.Network)
	return true
}

func (l *List) drop(now clock.Time, network netip.Prefix) {
	l.tell(now, Block{Network: network, Changed: now, Until: now})
	delete(l.blocks, network)
	delete(l.unsent, network)
}
