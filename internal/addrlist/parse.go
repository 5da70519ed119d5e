// Package addrlist holds lists of client addresses: nginx's allow and deny
// lines in their order, and the list files that file= names.
//
// Throughout, an IPv4-mapped address is IPv4 and an IPv6 zone does not count.
package addrlist

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"strconv"
	"strings"
)

// ParseRange reads an address or CIDR range as nginx's allow and deny do.
// hostBits reports that bits beyond the mask were set; they are cleared.
func ParseRange(text string) (prefix netip.Prefix, hostBits bool, err error) {
	written, ok := parsePrefix(text)
	if !ok {
		return netip.Prefix{}, false, notARange(text)
	}
	prefix = written.Masked()
	return prefix, prefix != written, nil
}

// HostBitsWarning words the warning for a range in which ParseRange found host bits.
func HostBitsWarning(text string, prefix netip.Prefix) string {
	return fmt.Sprintf("low address bits of %s are meaningless; it is read as %s", text, prefix)
}

func notARange(text string) error {
	return fmt.Errorf("%s is not an address or CIDR range", quote(text))
}

// quote shows text in a message, cut short if a file turns out to be no list.
func quote(text string) string {
	const longest = 100
	if len(text) > longest {
		return strconv.Quote(text[:longest]) + "..."
	}
	return strconv.Quote(text)
}

func parsePrefix(text string) (netip.Prefix, bool) {
	address, mask, hasMask := strings.Cut(text, "/")
	addr, ok := parseAddr(address)
	if !ok {
		return netip.Prefix{}, false
	}
	bits := addr.BitLen()
	if hasMask {
		number, err := strconv.ParseUint(mask, 10, 8)
		if err != nil || int(number) > bits {
			return netip.Prefix{}, false
		}
		bits = int(number)
	}
	return unmapPrefix(netip.PrefixFrom(addr, bits)), true
}

func unmapPrefix(p netip.Prefix) netip.Prefix {
	const mappedBits = 96
	if p.Addr().Is4In6() && p.Bits() >= mappedBits {
		return netip.PrefixFrom(p.Addr().Unmap(), p.Bits()-mappedBits)
	}
	return p
}

// ParseAddr reads one address. As in nginx, leading zeros are decimal.
func ParseAddr(text string) (addr netip.Addr, ok bool) {
	addr, ok = parseAddr(text)
	return addr.Unmap(), ok
}

func parseAddr(text string) (netip.Addr, bool) {
	if number, ok := ParseIPv4(text); ok {
		var octets [4]byte
		binary.BigEndian.PutUint32(octets[:], number)
		return netip.AddrFrom4(octets), true
	}
	if !strings.Contains(text, ":") {
		return netip.Addr{}, false
	}
	addr, err := netip.ParseAddr(text)
	return addr, err == nil && addr.Zone() == ""
}

// ParseIPv4 reads an IPv4 address as a number.
func ParseIPv4(text string) (number uint32, ok bool) {
	i := 0
	for part := 1; i < len(text); part++ {
		octet := uint32(text[i] - '0')
		if octet > 9 {
			break
		}
		for i++; i < len(text) && text[i]-'0' <= 9 && octet <= 255; i++ {
			octet = octet*10 + uint32(text[i]-'0')
		}
		number = number<<8 | octet
		if octet > 255 {
			break
		}
		if part == 4 {
			return number, i == len(text)
		}
		if i == len(text) || text[i] != '.' {
			break
		}
		i++
	}
	return 0, false
}

// IPv4Number returns an IPv4 address as a number.
func IPv4Number(a netip.Addr) uint32 {
	octets := a.As4()
	return binary.BigEndian.Uint32(octets[:])
}

func lastAddr(p netip.Prefix) netip.Addr {
	if p.IsSingleIP() {
		return p.Addr()
	}
	octets := p.Addr().As16()
	for i, hostBits := 15, p.Addr().BitLen()-p.Bits(); hostBits > 0; i, hostBits = i-1, hostBits-8 {
		octets[i] |= 0xFF >> max(8-hostBits, 0)
	}
	if p.Addr().Is4() {
		return netip.AddrFrom16(octets).Unmap()
	}
	return netip.AddrFrom16(octets)
}
