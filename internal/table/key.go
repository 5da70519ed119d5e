package table

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"hash/maphash"
	"net/netip"
	"strings"
)

// Key identifies a client in a zone. It is the same in every process, so it can be saved and
// shared, and it never holds a secret.
//
// An address is its 16 bytes. Text starts with 0xff, a multicast range that no client has;
// then come a length and up to 14 bytes of the text, or a zero and 14 bytes of its SHA-256.
type Key [16]byte

const (
	textMark     = 0xff
	digestPrefix = "sha256:"
)

// The seed is secret, so that clients cannot choose keys that collide.
var seed = maphash.MakeSeed()

// Hash returns the key's hash. The table uses the high half; the low half is free for choosing a table.
func (k *Key) Hash() uint64 { return maphash.Bytes(seed, k[:]) }

// AddressKey returns the key of a client address.
func AddressKey(address netip.Addr) (key Key) {
	key.SetAddress(address)
	return key
}

// SetAddress is AddressKey in place.
func (k *Key) SetAddress(address netip.Addr) {
	if address.Is4() {
		octets := address.As4()
		k.SetIPv4(binary.BigEndian.Uint32(octets[:]))
		return
	}
	*k = address.As16()
	if k[0] == textMark { // only a proxy's header can claim such an address
		*k = TextKey(address.AsSlice(), true)
	}
}

// SetIPv4 is SetAddress for an address as a number.
func (k *Key) SetIPv4(number uint32) {
	binary.BigEndian.PutUint64(k[:], 0)
	binary.BigEndian.PutUint64(k[8:], 0xffff<<32|uint64(number))
}

// TextKey returns the key of text that is not empty. Secret text is always digested.
func TextKey(text []byte, secret bool) Key {
	key := Key{textMark}
	if !secret && len(text) <= len(key)-2 {
		key[1] = byte(copy(key[2:], text))
	} else {
		digest := sha256.Sum256(text)
		copy(key[2:], digest[:])
	}
	return key
}

// ParseDigest reads a digest as String writes it.
func ParseDigest(text string) (key Key, ok bool) {
	digits, ok := strings.CutPrefix(text, digestPrefix)
	digest, err := hex.DecodeString(digits)
	if !ok || err != nil || len(digest) != len(key)-2 {
		return key, false
	}
	key[0] = textMark
	copy(key[2:], digest)
	return key, true
}

// Address returns the address that the key was made from, if it was.
func (k Key) Address() (netip.Addr, bool) { return netip.AddrFrom16(k).Unmap(), k[0] != textMark }

// IsDigest reports whether the key stands for text that it does not hold.
func (k Key) IsDigest() bool { return k[0] == textMark && k[1] == 0 }

// String returns the address, the short text as the client sent it, or the digest.
func (k Key) String() string {
	if address, ok := k.Address(); ok {
		return address.String()
	}
	if length := int(k[1]); length > 0 && length <= len(k)-2 {
		return string(k[2 : 2+length])
	}
	return digestPrefix + hex.EncodeToString(k[2:])
}
