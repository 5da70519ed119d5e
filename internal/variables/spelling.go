package variables

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/table"
)

// Plain returns a client's text as it is if that is harmless in a terminal and cannot be taken for
// anything else, and otherwise in quotes with Go's escapes.
func Plain(text string) string {
	quoted := strconv.Quote(text)
	if len(quoted) == len(text)+2 && !strings.Contains(text, " ") && !strings.HasPrefix(text, "sha256:") && text != "-" {
		return text
	}
	return quoted
}

// Spell writes a key for operators, in a form that Meant reads back.
func (k *Key) Spell(key table.Key) string {
	if address, ok := key.Address(); ok {
		if bits := k.grouping.bits(address); bits < address.BitLen() {
			return netip.PrefixFrom(address, bits).String()
		}
		return address.String()
	}
	if key.IsDigest() {
		return key.String()
	}
	return Plain(key.String())
}

// Reveal returns the text that the request's key is the digest of, or nil if it is no digest or the
// text may be secret. The text is valid until the request's next evaluation.
func (k *Key) Reveal(r *Request, key table.Key) []byte {
	if !key.IsDigest() || k.Needs&NeedsSecrecy != 0 {
		return nil
	}
	err := r.Err
	r.key = keyState{building: true, grouping: k.grouping}
	text := k.Value(r)
	secret := r.key.secret
	r.key, r.Err = keyState{}, err
	if secret || table.TextKey(text, false) != key { // a variable such as $msec may have changed since
		return nil
	}
	return text
}

// Meant parses a key that an operator typed, and returns the keys that it may be, the likeliest
// first. If the zone's key may be secret, the first is a digest. No error repeats the text.
func (k *Key) Meant(text string) ([]table.Key, error) {
	if key, ok := table.ParseDigest(text); ok {
		return []table.Key{key}, nil
	}
	if strings.HasPrefix(text, "sha256:") {
		return nil, errors.New("that digest is cut short or mistyped: it is sha256: and 28 hexadecimal digits")
	}
	if unquoted, err := strconv.Unquote(text); err == nil && text[0] == '"' {
		text = unquoted
	}
	if text == "" {
		return nil, errors.New("the key is empty, and an empty key is never counted")
	}
	holdsAddresses := k.Needs&(NeedsClient|NeedsPeer) != 0 || k.readsAddresses
	if network, err := netip.ParsePrefix(text); err == nil && holdsAddresses {
		if bits := k.grouping.bits(network.Addr()); bits != network.Bits() {
			return nil, fmt.Errorf("this zone counts each /%d by itself; to shut out a /%d, use a deny line", bits, network.Bits())
		}
		text = network.Addr().String()
	}
	address, err := netip.ParseAddr(text)
	if k.isClient && err != nil && text != unixClient {
		return nil, errors.New("this zone's keys are client addresses, such as 192.0.2.7")
	}
	var keys []table.Key
	if err == nil && holdsAddresses {
		keys = append(keys, table.AddressKey(k.grouping.apply(canonical(address))))
		if k.isClient {
			return keys, nil
		}
	}
	// Short text has two forms, by whether it came from a part that may be secret.
	forms := []table.Key{table.TextKey([]byte(text), false), table.TextKey([]byte(text), true)}
	if k.Needs&NeedsSecrecy != 0 {
		slices.Reverse(forms)
	}
	keys = append(keys, slices.Compact(forms)...)
	if canonical(address).Is6() && k.grouping.IPv6 == 0 && k.Needs&NeedsClient != 0 { // a missing key falls back to the /64
		keys = append(keys, table.AddressKey(DefaultGrouping.apply(canonical(address))))
	}
	return keys, nil
}
