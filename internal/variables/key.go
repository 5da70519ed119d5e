package variables

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddylimits/caddy-limits/internal/addrlist"
	"github.com/caddylimits/caddy-limits/internal/table"
)

// Grouping is how many leading bits of an address make a key; 0 keeps them all.
type Grouping struct{ IPv4, IPv6 int }

// DefaultGrouping keeps together the addresses that one IPv6 subscriber can choose from.
var DefaultGrouping = Grouping{IPv6: 64}

// bits returns how much of the address is kept.
func (g Grouping) bits(address netip.Addr) int {
	bits := g.IPv6
	if address.Is4() {
		bits = g.IPv4
	}
	if bits == 0 {
		return address.BitLen()
	}
	return bits
}

// orDefault groups IPv6 addresses by subscriber unless another prefix was asked for.
func (g Grouping) orDefault() Grouping { return Grouping{g.IPv4, cmp.Or(g.IPv6, DefaultGrouping.IPv6)} }

func (g Grouping) apply(address netip.Addr) netip.Addr {
	bits := g.bits(address)
	if bits == address.BitLen() {
		return address
	}
	prefix, _ := address.Prefix(bits)
	return prefix.Addr()
}

// keyState is shared by the parts of a key while it is evaluated.
type keyState struct {
	building bool // false while text that is not a key is evaluated
	grouping Grouping
	secret   bool // some part may be a credential
	// The last address appended, and its length in bytes. If that is the whole key, it is stored as an address.
	address netip.Addr
	length  int
}

// Upstream is $upstream_addr. Its key is often a digest, so it is computed only once.
type Upstream struct {
	Address string
	Key     table.Key
}

// NewUpstream returns the upstream at an address.
func NewUpstream(address string) Upstream {
	return Upstream{address, table.TextKey([]byte(address), false)}
}

// Key is a zone's compiled key.
type Key struct {
	*Template
	set      *Set
	grouping Grouping
	// readsAddresses is set if a prefix was asked for. Text such as a CDN's header is then read as an
	// address if it is one.
	readsAddresses bool
	// missingByAddress is set by CountMissingByAddress.
	missingByAddress     bool
	isClient, isUpstream bool
}

// CompileKey compiles a zone's key.
func (s *Set) CompileKey(text string, grouping Grouping) (*Key, error) {
	if name := strings.ToLower(text); !strings.ContainsAny(name, "${") {
		// Either mistake would put all clients under one key.
		if isReserved(name) || isRequestField(name) || s.defined[name] != nil {
			return nil, fmt.Errorf("the key %q is the same for every request; write $%[1]s, or for one shared key a word such as all", text)
		} else if slices.Contains(Shorthands, name) {
			return nil, fmt.Errorf("the key %q is the same for every request; write {%[1]s}, or for one shared key a word such as all", text)
		}
	}
	if err := checkHyphens(text, true); err != nil {
		return nil, err
	}
	template, err := s.Compile(text)
	key := &Key{Template: template, set: s, grouping: grouping, readsAddresses: grouping != Grouping{}}
	switch ExpandShorthands(text) {
	case "$binary_remote_addr", "$remote_addr", "{http.vars.client_ip}":
		key.isClient = true
	case "$upstream_addr":
		key.isUpstream = true
	}
	return key, err
}

// CountMissingByAddress makes a request without the key count by its client address, if the key is
// read straight from headers, cookies or arguments. Otherwise leaving one out would lift the limit.
func (k *Key) CountMissingByAddress() {
	if !k.sentByClient {
		return
	}
	k.missingByAddress = true
	k.Needs |= NeedsClient
	if !k.readsAddresses {
		k.grouping = DefaultGrouping // the only addresses among its keys are those of this fallback
	}
}

// IsClient reports whether the key is just the client address.
func (k *Key) IsClient() bool { return k.isClient }

// CountsMissingByAddress reports whether CountMissingByAddress had an effect.
func (k *Key) CountsMissingByAddress() bool { return k.missingByAddress }

// IsMissing reports whether the request is counted by its address because it lacks the key.
func (k *Key) IsMissing(r *Request) bool {
	r.key = keyState{building: true}
	defer func() { r.key = keyState{} }()
	return k.missingByAddress && len(k.Value(r)) == 0
}

// ofMissing is Of for a request that lacks the key.
func (k *Key) ofMissing(r *Request, key *table.Key) bool {
	for _, input := range k.Inputs {
		if k.set.Unrecorded != nil && input.Kind == HeaderInput && k.set.Unrecorded(input.Name) {
			return false
		}
	}
	if client := r.Client(); client.IsValid() {
		*key = table.AddressKey(k.grouping.orDefault().apply(client))
	} else {
		*key = table.TextKey([]byte(unixClient), false)
	}
	return true
}

// ofClient is Of for a key that is just the client address. It reports false if Caddy's client_ip holds no address.
func (k *Key) ofClient(vars map[string]any, key *table.Key) bool {
	text, _ := vars[caddyhttp.ClientIPVarKey].(string)
	if number, ok := addrlist.ParseIPv4(text); ok && k.grouping.IPv4 == 0 {
		key.SetIPv4(number)
		return true
	}
	client, ok := addrlist.ParseAddr(text)
	key.SetAddress(k.grouping.apply(client))
	return ok
}

// Of evaluates the request's key. It reports false if the key is empty, and so not counted.
func (k *Key) Of(r *Request, key *table.Key) bool {
	if k.isClient && k.ofClient(r.Vars, key) {
		return true
	}
	if k.isUpstream {
		*key = r.Upstream.Key
		return r.Upstream.Address != ""
	}
	r.key = keyState{building: true, grouping: k.grouping}
	return k.ofText(k.Value(r), r, key)
}

// ofText makes the key of its text. It is apart from Of to keep the stack small under variables.
func (k *Key) ofText(text []byte, r *Request, key *table.Key) bool {
	state := r.key
	r.key = keyState{}
	if len(text) == 0 {
		return k.missingByAddress && k.ofMissing(r, key)
	}
	if len(text) == state.length {
		*key = table.AddressKey(state.address)
		return true
	}
	if k.readsAddresses && mayBeAddress(View(text)) {
		if address, err := netip.ParseAddr(View(text)); err == nil {
			*key = table.AddressKey(k.grouping.apply(canonical(address)))
			return true
		}
	}
	*key = table.TextKey(text, state.secret)
	return true
}

// mayBeAddress rules out most other text, for which netip.ParseAddr would allocate an error.
func mayBeAddress(text string) bool {
	text, _, _ = strings.Cut(text, "%")
	return strings.ContainsAny(text, ".:") && strings.Trim(text, "0123456789abcdefABCDEF.:") == ""
}

// unixClient is the address of a client on a Unix socket, as in nginx.
const unixClient = "unix:"

// appendAddress appends an address, cut to the key's prefix if it is part of a key.
func (r *Request) appendAddress(dst []byte, address netip.Addr, grouping Grouping, binary bool) []byte {
	if !address.IsValid() {
		return append(dst, unixClient...)
	}
	before := len(dst)
	address = grouping.apply(address)
	if binary {
		dst, _ = address.AppendBinary(dst) // it cannot fail
	} else {
		dst = address.AppendTo(dst)
	}
	r.key.address, r.key.length = address, len(dst)-before
	return dst
}
