package translate

import (
	"slices"
	"strconv"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/migrate/emit"
	"github.com/caddylimits/caddy-limits/internal/migrate/model"
	"github.com/caddylimits/caddy-limits/internal/migrate/report"
	"github.com/caddylimits/caddy-limits/internal/nginx"
)

const verifyClient = "ssl_verify_client"

var clientAuthModes = map[string]string{"on": "require_and_verify", "optional": "verify_if_given"}

// carryClientAuth opens a server that ssl_verify_client has closed, if Caddy can refuse every client
// that nginx does. If not, it says why the server stays closed.
func (s *site) carryClientAuth(listeners []*listener) {
	i := slices.IndexFunc(s.refusals, func(o model.Obstacle) bool { return o.Name == verifyClient })
	st, written := s.server.Last(verifyClient)
	if i < 0 || !written {
		return
	}
	own := slices.DeleteFunc(slices.Clone(listeners), func(l *listener) bool { return !slices.Contains(l.sites, s) })
	secure := slices.DeleteFunc(slices.Clone(own), func(l *listener) bool { return !l.tls })
	if why := s.clientAuthFault(secure); why != "" {
		s.refusals[i].Why = "it is not carried, because " + why + "; " + model.AdviceOn(verifyClient)
		for _, unused := range slices.Concat(s.server.All("ssl_client_certificate"), s.server.All("ssl_verify_depth")) {
			s.Report.Add(report.Left, unused, "it is not carried without %s", verifyClient)
		}
		return
	}
	s.refusals = slices.Delete(s.refusals, i, i+1)
	s.server.ObstacleOf[verifyClient] = model.Obstacle{Statement: st}
	if _, leaves := s.server.AlwaysLeaves(); len(secure) < len(own) && !leaves {
		s.Report.Add(report.Trap, st, "a server that also listens without TLS asks for no certificate there")
	}
	if len(secure) > 0 {
		s.clientAuth = s.clientAuthBlock(st)
	}
}

// clientAuthFault says why ssl_verify_client cannot be carried on these TLS listeners, or is empty.
func (s *site) clientAuthFault(secure []*listener) string {
	if len(secure) == 0 {
		return ""
	}
	mode := s.server.Value(verifyClient, "")
	_, badDepth := strconv.ParseUint(s.server.Value("ssl_verify_depth", "1"), 10, 31)
	_, _, hasCertificate := s.keyPairs(secure)
	switch {
	case clientAuthModes[strings.ToLower(mode)] == "":
		return "Caddy has no equal of " + nginx.Excerpt(mode)
	case s.server.Value("ssl_client_certificate", "") == "":
		return "there is no ssl_client_certificate"
	case badDepth != nil:
		return "ssl_verify_depth is not a whole number"
	case s.server.Value("ssl_crl", "") != "" || !strings.EqualFold(s.server.Value("ssl_ocsp", "off"), "off"):
		return "Caddy would admit the revoked certificates that ssl_crl or ssl_ocsp refuses"
	case !hasCertificate:
		return "the server has no fixed certificate of its own"
	case slices.ContainsFunc(s.server.All("error_page"), func(st nginx.Statement) bool { return slices.Contains(model.PageOf(st).Codes, "421") }):
		return "a client with no certificate could reach the error page for 421"
	}
	for _, l := range secure {
		if tunesVerification(s.server) || tunesVerification(l.defaultSite.server) {
			return "ssl_conf_command or a security level in ssl_ciphers may refuse more certificates"
		}
		if !l.handshakeFinds(s) {
			return "with the wildcard, regex or empty names on " + l.ListenAddress() + " Caddy could ask for another server's certificates"
		}
	}
	return ""
}

// tunesVerification reports whether a server gives OpenSSL options that may bear on clients' certificates.
func tunesVerification(server *model.Scope) bool {
	return strings.Contains(server.Value("ssl_ciphers", ""), "@SECLEVEL") ||
		slices.ContainsFunc(server.All("ssl_conf_command"), func(st nginx.Statement) bool {
			return st.Args[0] != "Options" && st.Args[0] != "Ciphersuites"
		})
}

// handshakeFinds reports whether the names that bring a request to s, and no others, choose its TLS
// settings. Caddy's handshake knows only the sites' addresses, and takes the first that matches.
func (l *listener) handshakeFinds(s *site) bool {
	if len(l.sites) == 1 {
		return true
	}
	if l.defaultSite == s && len(l.patterns) > 0 {
		return false
	}
	for _, own := range l.names {
		covers := func(c siteName) bool {
			return c.site != s && strings.HasPrefix(c.name, "*") && strings.HasSuffix(own.name, c.name[1:])
		}
		isPattern := strings.ContainsAny(own.name, "*~") || own.name == "" && l.defaultSite != s
		if own.site == s && (isPattern || slices.ContainsFunc(l.names, covers)) {
			return false
		}
	}
	return true
}

// clientAuthBlock writes the option of the tls directive, and reports how it differs from nginx.
func (s *site) clientAuthBlock(st nginx.Statement) *emit.Node {
	s.Report.Add(report.Differs, st, "a client that nginx refuses with 400 fails the TLS handshake instead, and is in no access log. "+
		"So does one whose chain has SHA-1, an RSA key under 2048 bits or name constraints")
	s.Report.Add(report.Differs, st, "every site on the same port answers 421 unless the Host is the name in the TLS handshake, so none can be reached by its IP address")
	authorities, _ := s.server.Last("ssl_client_certificate")
	files := []string{s.tlsFile(authorities)}
	if more, ok := s.server.Last("ssl_trusted_certificate"); ok && more.Args[0] != "" && more.Args[0] != authorities.Args[0] {
		s.Report.Add(report.Trap, more, "its authorities can issue client certificates too, and Caddy names them to clients")
		files = append(files, s.tlsFile(more))
	}
	depth, _ := s.server.Last("ssl_verify_depth")
	return emit.Block(emit.Nodes(
		emit.Line("mode", clientAuthModes[strings.ToLower(st.Args[0])]),
		emit.Line(append([]string{"trust_pool", "file"}, files...)...).From(authorities.At),
		emit.Line(append([]string{"verifier", "nginx", s.server.Value("ssl_verify_depth", "1")}, files...)...).From(depth.At),
	), "client_auth").From(st.At)
}
