package variables

import "slices"

// Needs is what some text depends on.
type Needs uint8

// What text may need.
const (
	// NeedsClient is the client address, which a proxy's header may have given.
	NeedsClient Needs = 1 << iota
	// NeedsPeer is the connection's own address.
	NeedsPeer
	NeedsUpstream
	// NeedsSecrecy marks text whose value may hold a credential.
	NeedsSecrecy
	// NeedsResponse marks text that has no value until the request has been answered.
	NeedsResponse
	// NeedsLookup marks text that a geo or map makes out of something else.
	NeedsLookup
	// NamesClient marks text whose value tells one client from all others, as an address or an API key does.
	NamesClient
)

// Input is something that text reads, and that has the right value only in some places in a config.
type Input struct {
	Kind InputKind
	// Name is the header's canonical name, the Caddy variable's name, or else the whole placeholder.
	Name string
}

// InputKind is a kind of Input.
type InputKind uint8

// The kinds of Input.
const (
	// HeaderInput is a request header, which forward_auth may replace.
	HeaderInput InputKind = iota
	// CaddyVarInput is {vars.NAME}.
	CaddyVarInput
	// UserInput is {http.auth.user.*}.
	UserInput
	// ProxyResponseInput is {rp.header.*} and the like, which a reverse_proxy sets once it has a response.
	ProxyResponseInput
	// InterceptedInput is {resp.header.*} and the like, which only an intercept block has.
	InterceptedInput
	// PeerInput is {remote_host}, which is a proxy's address behind a proxy.
	PeerInput
	// PeerAndPortInput is {remote}, which changes with every connection.
	PeerAndPortInput
)

// Uses is all that some text reads, directly or through a geo or map.
type Uses struct {
	Needs  Needs
	Inputs []Input
}

func reads(needs Needs, kind InputKind, name string) Uses { return Uses{needs, []Input{{kind, name}}} }

// Add adds what other text reads.
func (u *Uses) Add(other Uses) {
	u.Needs |= other.Needs
	for _, input := range other.Inputs {
		if !slices.Contains(u.Inputs, input) {
			u.Inputs = append(slices.Clip(u.Inputs), input) // a copy of u may share the array
		}
	}
}

// lookedUp returns the uses of a geo or map whose source has these. A secret source does not make
// the result secret, and many clients may get one result.
func (u Uses) lookedUp() Uses {
	return Uses{u.Needs&^(NeedsSecrecy|NamesClient) | NeedsLookup, u.Inputs}
}
