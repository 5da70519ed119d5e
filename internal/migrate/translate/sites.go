package translate

import (
	"cmp"
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/migrate/emit"
	"github.com/caddylimits/caddy-limits/internal/migrate/model"
	"github.com/caddylimits/caddy-limits/internal/migrate/report"
	"github.com/caddylimits/caddy-limits/internal/nginx"
)

func (w *writer) sites() []*site {
	var sites []*site
	taken := emit.Names{}
	for _, server := range w.Servers {
		hint := strings.Join(hintWords.FindAllString(regexNoise.ReplaceAllString(model.ServerNames(server)[0], " "), -1), " ")
		sites = append(sites, w.newSite(server, taken.Fresh(cmp.Or(hint, "site"))))
	}
	return sites
}

// A siteBlock is one of the Caddyfile's sites. A server needs several if its listeners differ.
type siteBlock struct {
	site      *site
	addresses []string
	binds     []string
	tls       bool
	// standsAlone is set if the address has no name and must not share a site with one that has:
	// Caddy would give that site's client_auth only to the names.
	standsAlone bool
	// In a default server's site, these serve the names of other servers that cannot be addresses.
	otherRoutes []*emit.Node
	otherSites  []*site
	dispatches  bool
}

// wholeCaddyfile returns the global options, and the snippets and sites.
func (w *writer) wholeCaddyfile() (options, rest []*emit.Node) {
	w.findLogs()
	sites := w.sites()
	listeners := w.listeners(sites)
	for _, s := range sites {
		s.carryClientAuth(listeners)
	}
	serverOptions := w.serverOptions(listeners, false)
	for _, l := range listeners {
		l.defaultSite.sharesErrors = l.defaultSite.sharesErrors || len(l.sites) > 1
		for _, c := range l.patterns {
			c.site.sharesErrors = true
		}
	}
	withHTTP := w.HTTP.HasRules() && !hasNamePatterns(listeners)
	for _, s := range sites {
		s.plan()
		withHTTP = withHTTP && s.inheritsHTTP()
	}
	routes, errorPages := map[*site][]*emit.Node{}, map[*site][]*emit.Node{}
	for _, s := range sites {
		routes[s], errorPages[s] = s.body(withHTTP)
	}
	for _, s := range sites {
		blocks := s.blocks(listeners, routes)
		if len(blocks) == 0 && !s.server.IsOn("ssl_reject_handshake") && !s.isReachedByPattern(listeners) {
			w.Report.Add(report.Trap, s.server.Statement, "no request can reach this server, so it is left out")
		}
		for _, b := range blocks {
			rest = append(rest, b.write(listeners, routes[s], errorPages))
		}
	}
	if slices.ContainsFunc(listeners, func(l *listener) bool { return l.tls }) {
		advice := "Delete this line and the tls lines to have Caddy get certificates itself."
		if slices.ContainsFunc(sites, func(s *site) bool { return s.clientAuth != nil }) {
			advice = "Delete this line and the two files after each tls to have Caddy get certificates itself. Keep client_auth."
		}
		options = emit.Nodes(emit.Comment(advice), emit.Line("auto_https", "off"))
	}
	return slices.Concat(options, serverOptions, w.logOptions(), w.limitsBlock(withHTTP)), emit.WithSnippets(rest)
}

// hasNamePatterns reports whether some server has a name that cannot be a site's address.
func hasNamePatterns(listeners []*listener) bool {
	return slices.ContainsFunc(listeners, func(l *listener) bool { return len(l.patterns) > 0 })
}

func (s *site) isReachedByPattern(listeners []*listener) bool {
	return slices.ContainsFunc(listeners, func(l *listener) bool {
		return slices.ContainsFunc(l.patterns, func(c siteName) bool { return c.site == s })
	})
}

// write puts a server's routes and error pages under the block's addresses.
func (b siteBlock) write(listeners []*listener, routes []*emit.Node, errorPages map[*site][]*emit.Node) *emit.Node {
	s := b.site
	var body []*emit.Node
	if b.binds[0] != "" {
		body = emit.Nodes(emit.Line(append([]string{"bind"}, b.binds...)...))
	}
	if b.tls {
		body = append(body, s.certificate(listeners))
	}
	if len(s.logs) > 0 {
		body = append(body, emit.Line("log"))
	}
	if b.dispatches { // or Caddy would sort some of these lines before the other servers' routes
		routes = emit.Nodes(emit.Block(routes, "handle"))
	}
	body = slices.Concat(body, b.otherRoutes, routes, errorPages[s])
	for _, other := range b.otherSites {
		body = append(body, errorPages[other]...)
	}
	for i := range b.addresses[:len(b.addresses)-1] {
		b.addresses[i] += ","
	}
	n := emit.Block(append(defineShared(body), body...), b.addresses...).From(s.server.At)
	for _, st := range slices.Concat(s.server.Own["listen"], s.server.Own["server_name"]) {
		n.From(st.At)
	}
	return n
}

// blocks returns the sites that serve s, with as many addresses on each as can share it.
func (s *site) blocks(listeners []*listener, routes map[*site][]*emit.Node) []siteBlock {
	var list []siteBlock
	for _, l := range listeners {
		if !slices.Contains(l.sites, s) || l.tls && s.server.IsOn("ssl_reject_handshake") {
			continue // Caddy too rejects a handshake for a name that has no site
		}
		own := siteBlock{site: s, binds: []string{l.Host}, tls: l.tls}
		hasWildcard := false
		for _, c := range l.names {
			hasWildcard = hasWildcard || c.site != s && strings.HasPrefix(c.name, "*")
			if c.site == s && c.isAddress() {
				own.addresses = append(own.addresses, l.address(c.name))
			}
		}
		rest := siteBlock{site: s, binds: own.binds, tls: l.tls, standsAlone: l.tls && s.clientAuth != nil}
		if l.defaultSite == s {
			rest.addresses = []string{l.address("")}
			rest.otherRoutes, rest.otherSites = l.otherNames(routes)
			rest.dispatches = len(l.patterns) > 0
			// Caddy would try a site with both kinds of address before another's wildcard.
			if !hasWildcard && len(l.patterns) == 0 && !rest.standsAlone {
				rest.addresses, own.addresses = append(own.addresses, rest.addresses...), nil
			}
		}
		for _, b := range []siteBlock{own, rest} {
			if len(b.addresses) > 0 {
				list = append(list, b)
			}
		}
	}
	list = joinBlocks(list, func(a *siteBlock, b siteBlock) bool {
		same := slices.Equal(a.binds, b.binds) && !hasNamePatterns(listeners)
		if same {
			a.addresses = append(a.addresses, b.addresses...)
		}
		return same
	})
	return joinBlocks(list, func(a *siteBlock, b siteBlock) bool {
		same := slices.Equal(a.addresses, b.addresses) && a.binds[0] != "" && b.binds[0] != ""
		if same {
			a.binds = slices.Concat(a.binds, b.binds)
		}
		return same
	})
}

func joinBlocks(list []siteBlock, join func(*siteBlock, siteBlock) bool) []siteBlock {
	var out []siteBlock
next:
	for _, b := range list {
		for i := range out {
			if out[i].tls == b.tls && out[i].standsAlone == b.standsAlone && emit.Text(out[i].otherRoutes) == emit.Text(b.otherRoutes) && join(&out[i], b) {
				continue next
			}
		}
		out = append(out, b)
	}
	return out
}

// otherNames writes what the listener's default server does with the requests that nginx would have
// given to another server.
func (l *listener) otherNames(routes map[*site][]*emit.Node) (otherRoutes []*emit.Node, otherSites []*site) {
	taken := emit.Names{}
	for _, c := range l.patterns {
		test := emit.Line("limit_var", "$host", "~*"+strings.TrimPrefix(c.name, "~"))
		if c.name == "" {
			test = emit.Line("limit_var", "$http_host", "")
		} else if !strings.HasPrefix(c.name, "~") {
			test = emit.Line("limit_var", "$host", "~^"+hostRegex(c.name)+"$")
		}
		name := taken.Matcher("host " + c.site.name)
		if l.tls && c.site != l.defaultSite && !c.isAddress() && c.name != "" {
			c.site.Report.Add(report.Differs, c.site.server.Own["server_name"][0], "%s is served with the default server's certificate, unless another loaded one covers it", nginx.Excerpt(c.name))
		}
		otherRoutes = append(otherRoutes, emit.Matcher(name, test), emit.Block(routes[c.site], "handle", name))
		if c.site != l.defaultSite && !slices.Contains(otherSites, c.site) {
			otherSites = append(otherSites, c.site)
		}
	}
	return otherRoutes, otherSites
}

// keyPairs returns the server's certificates and keys, or else its default server's, and whether
// the first pair can be carried.
func (s *site) keyPairs(listeners []*listener) (certificates, keys []nginx.Statement, fixed bool) {
	from := s.server
	for _, l := range listeners {
		if len(from.All("ssl_certificate")) == 0 && l.tls && slices.Contains(l.sites, s) {
			from = l.defaultSite.server
		}
	}
	certificates, keys = from.All("ssl_certificate"), from.All("ssl_certificate_key")
	return certificates, keys, len(certificates) > 0 && len(keys) > 0 && model.IsConstant(certificates[0].Args[0]+keys[0].Args[0])
}

func (s *site) tlsFile(st nginx.Statement) string {
	return escape(s.Source.Absolute(st.Args[0]), asText)
}

// certificate writes the tls directive.
func (s *site) certificate(listeners []*listener) *emit.Node {
	certificates, keys, fixed := s.keyPairs(listeners)
	if !fixed {
		s.Report.Add(report.Action, s.server.Statement, "it has no fixed ssl_certificate and key; add a tls line, or delete auto_https off")
		return emit.Comment(todo + "name a certificate: tls CERTIFICATE KEY")
	}
	for _, st := range certificates[1:] {
		s.Report.Add(report.Differs, st, "only a server's first certificate is carried")
	}
	var options []*emit.Node
	if protocols, ok := s.server.Last("ssl_protocols"); ok && slices.Equal(protocols.Args, []string{"TLSv1.3"}) {
		options = emit.Nodes(emit.Line("protocols", "tls1.3"))
	} else if ok && !slices.Equal(slices.Sorted(slices.Values(protocols.Args)), []string{"TLSv1.2", "TLSv1.3"}) {
		s.Report.Add(report.Differs, protocols, "Caddy speaks TLS 1.2 and 1.3")
	}
	if s.clientAuth != nil {
		options = append(options, s.clientAuth)
	}
	return emit.LineOrBlock(options, "tls", s.tlsFile(certificates[0]), s.tlsFile(keys[0])).From(certificates[0].At, keys[0].At)
}
