package offline

import (
	"encoding/json"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

// proxiesOf reads a server's trusted ranges from the config, as Caddy keeps them to itself once loaded.
func proxiesOf(config []byte, server string) (proxies []netip.Prefix, _ error) {
	var whole struct {
		Apps struct {
			HTTP struct {
				Servers map[string]struct {
					Trusted caddyhttp.StaticIPRange `json:"trusted_proxies"`
				}
			}
		}
	}
	if err := json.Unmarshal(config, &whole); err != nil {
		return nil, err
	}
	for _, text := range whole.Apps.HTTP.Servers[server].Trusted.Ranges {
		prefix, err := caddyhttp.CIDRExpressionToPrefix(text)
		if err != nil {
			return nil, err
		}
		proxies = append(proxies, prefix)
	}
	return proxies, nil
}

// IsProxy reports whether an address is one of the server's trusted proxies.
func (s *Server) IsProxy(address string) bool {
	if len(s.Proxies) == 0 {
		return false
	}
	parsed, err := netip.ParseAddr(address)
	return err == nil && s.trusts(parsed)
}

func (s *Server) trusts(address netip.Addr) bool {
	return slices.ContainsFunc(s.Proxies, func(proxies netip.Prefix) bool { return proxies.Contains(address) })
}

// clientOf returns the request's client, or else the one that Caddy finds from its peer and headers.
// viaProxy reports that Caddy would have read those headers, because it trusts the peer.
func (s *Server) clientOf(request *Request) (client string, viaProxy bool) {
	if request.Client != "" {
		return request.Client, false
	}
	if client, found := s.lastUntrustedHop(request); found {
		return client, true
	}
	return s.askCaddy(request)
}

// lastUntrustedHop finds the client behind strictly trusted proxies that forward plain addresses.
// To ask Caddy takes longer than all the rest of a request's replay.
func (s *Server) lastUntrustedHop(request *Request) (client string, found bool) {
	peer, err := netip.ParseAddrPort(request.Peer)
	if err != nil || !s.trusts(peer.Addr()) || s.TrustedProxiesStrict <= 0 || len(s.ClientIPHeaders) == 0 {
		return "", false
	}
	for _, list := range slices.Backward(request.Header.Values(s.ClientIPHeaders[0])) {
		for end := len(list); end >= 0; {
			comma := strings.LastIndexByte(list[:end], ',')
			hop, err := netip.ParseAddr(strings.TrimSpace(list[comma+1 : end]))
			if err != nil || hop.Zone() != "" {
				return "", false
			}
			if !s.trusts(hop) {
				return hop.String(), true
			}
			end = comma
		}
	}
	return "", false
}

func (s *Server) askCaddy(request *Request) (client string, viaProxy bool) {
	probe := &http.Request{RemoteAddr: request.Peer, Header: request.Header, URL: new(url.URL)}
	prepared := caddyhttp.PrepareRequest(probe, caddy.NewEmptyReplacer(), nil, s.Server)
	client, _ = caddyhttp.GetVar(prepared.Context(), caddyhttp.ClientIPVarKey).(string)
	return client, caddyhttp.GetVar(prepared.Context(), caddyhttp.TrustedProxyVarKey) == true
}
