package blocklist

import (
	"net/netip"
	"sync"

	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/table"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// archiveSize leaves room for a full list, since bans may take only half of a zone.
const archiveSize = 32 << 20

// Archive copies a list's blocks into a zone as bans, so that they are saved with all other bans.
// It is safe for concurrent use.
type Archive struct {
	// own keeps the zone's state open while no config does.
	own *zone.Zone

	mu sync.Mutex
	// offences has the count under which each block in the zone is filed.
	offences map[netip.Prefix]uint8
}

// NewArchive returns an empty archive.
func NewArchive(now clock.Time) *Archive {
	// The ID is part of the saved file's format. No declared zone's has this form.
	own := &zone.Zone{State: zone.NewState(zone.Req, archiveSize), Name: "blocks", ID: "blocks", Size: archiveSize, Rate: 1}
	own.Open(now)
	return &Archive{own: own, offences: map[netip.Prefix]uint8{}}
}

// Zone returns the zone for one config to save. If it is optional, a file that cannot be had is no fault.
func (a *Archive) Zone(optional bool) *zone.Zone {
	z := *a.own
	z.SavingIsOptional = optional
	return &z
}

// Record files a network's new state.
func (a *Archive) Record(now clock.Time, b Block) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if offences, filed := a.offences[b.Network]; filed {
		_ = zone.Local{}.Ban(now, a.own, keyOf(b.Network, offences), 0) // lifting needs no room
		delete(a.offences, b.Network)
	}
	if b.Until > now && (zone.Local{}).Ban(now, a.own, keyOf(b.Network, b.Offences), b.Until.Sub(now)) == nil {
		a.offences[b.Network] = b.Offences
	}
}

// Restore gives the list the blocks that were loaded into the zone, except for networks that it knows.
func (a *Archive) Restore(now clock.Time, l *List) {
	var loaded []Block
	_ = zone.Local{}.Export(now, a.own, func(u zone.Usage) bool { // only a store can fail
		if b, ok := blockOf(u.Key); ok && u.BanLeft > 0 {
			b.Until = now.Add(u.BanLeft)
			b.Forget = b.Until.Add(Memory)
			loaded = append(loaded, b)
		}
		return true
	})
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, b := range loaded {
		if _, known := l.blocks[b.Network]; !known {
			l.put(now, b)
		}
	}
}

// keyOf spells a block as short text: its offences, its network's length, and then 4 bytes of
// an IPv4 address or the first 8 of an IPv6 address.
func keyOf(network netip.Prefix, offences uint8) table.Key {
	address := network.Addr().AsSlice()
	return table.TextKey(append([]byte{offences, byte(network.Bits())}, address[:min(len(address), subscriberBits/8)]...), false)
}

func blockOf(key table.Key) (_ Block, ok bool) {
	text := []byte(key.String())
	if len(text) == 2+subscriberBits/8 {
		text = append(text, make([]byte, 8)...)
	}
	if len(text) < 2 {
		return Block{}, false
	}
	address, _ := netip.AddrFromSlice(text[2:])
	network := netip.PrefixFrom(address, int(text[1]))
	return Block{Network: network, Offences: text[0]}, network.IsValid()
}
