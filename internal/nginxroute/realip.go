package nginxroute

import (
	"context"
	"net"
	"net/http"
	"net/netip"
	"strconv"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddylimits/caddy-limits/internal/addrlist"
	"github.com/caddylimits/caddy-limits/internal/forwarded"
)

// proxies are the peers whose header is believed.
type proxies struct {
	ranges []netip.Prefix
	unix   bool
}

var (
	realIPFrom      = define("set_real_ip_from", 1, many, proxies{}, addProxies)
	realIPHeader    = defineValue("real_ip_header", "X-Real-Ip", func(_ *compiler, name string) string { return http.CanonicalHeaderKey(name) })
	realIPRecursive = defineFlag("real_ip_recursive", false)
)

func addProxies(c *compiler, list proxies, args []string) proxies {
	for _, arg := range args {
		prefix, _, err := addrlist.ParseRange(arg)
		switch {
		case arg == "unix:":
			list.unix = true
		case err == nil:
			list.ranges = append(list.ranges, prefix)
		case strings.Trim(arg, "0123456789.") == "" || strings.ContainsAny(arg, ":/$"):
			c.check(err)
		case c.knows != nil: // as in nginx, a name is looked up once, when the config loads
			addresses, err := net.DefaultResolver.LookupNetIP(context.Background(), "ip", arg)
			c.check(err)
			for _, address := range addresses {
				address = address.Unmap()
				list.ranges = append(list.ranges, netip.PrefixFrom(address, address.BitLen()))
			}
		}
	}
	return list
}

func (p proxies) contain(address netip.Addr) bool {
	for _, prefix := range p.ranges {
		if prefix.Contains(address) {
			return true
		}
	}
	return false
}

// findRealIP takes the client's address from a trusted proxy's header. As in nginx the server's
// settings are tried first, then the location's, and the first that finds one counts.
func (req *request) findRealIP() {
	trusted := realIPFrom.of(req)
	if req.hasRealIP || len(trusted.ranges) == 0 && !trusted.unix {
		return
	}
	req.limits.Point(req.http, req.vars)
	if isUnix := req.limits.OverUnixSocket() && !req.limits.Client().IsValid(); !trusted.contain(req.limits.Client()) && (!isUnix || !trusted.unix) {
		return
	}
	if tls := req.http.TLS; tls != nil && !tls.HandshakeComplete {
		return // in early data anyone may claim a proxy's address
	}
	req.vars[caddyhttp.TrustedProxyVarKey] = true
	name := realIPHeader.of(req)
	lines := req.http.Header[name]
	if name != "X-Forwarded-For" && len(lines) > 1 {
		lines = lines[:1]
	}
	for hop := range forwarded.Hops(lines) {
		if !hop.Addr().IsValid() {
			break
		}
		req.hasRealIP, req.realPort = true, ""
		req.vars[caddyhttp.ClientIPVarKey] = hop.Addr().String()
		if hop.Port() != 0 {
			req.realPort = strconv.Itoa(int(hop.Port()))
		}
		if !realIPRecursive.of(req) || !trusted.contain(hop.Addr()) {
			break
		}
	}
}
