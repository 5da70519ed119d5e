package translate

import (
	"cmp"
	"slices"
	"strconv"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/addrlist"
	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/migrate/emit"
	"github.com/caddylimits/caddy-limits/internal/migrate/model"
	"github.com/caddylimits/caddy-limits/internal/migrate/report"
	"github.com/caddylimits/caddy-limits/internal/migrate/source"
	"github.com/caddylimits/caddy-limits/internal/nginx"
)

var realIPDirectives = []string{"set_real_ip_from", "real_ip_header", "real_ip_recursive"}

// serverOptions writes what Caddy sets for a listener. With limitsOnly that is just the PROXY protocol.
func (w *writer) serverOptions(listeners []*listener, limitsOnly bool) []*emit.Node {
	if len(listeners) == 0 {
		return w.trustedProxies()
	}
	var blocks []*emit.Node
	alike := true
	for _, l := range listeners {
		options := w.proxyProtocol(l)
		if !limitsOnly {
			options = append(options, w.headOptions(l)...)
		}
		blocks = append(blocks, emit.Block(options, "servers", l.ListenAddress()))
		alike = alike && emit.Text(options) == emit.Text(blocks[0].Children)
	}
	if alike {
		blocks = emit.Nodes(emit.Block(blocks[0].Children, "servers"))
	}
	return slices.DeleteFunc(blocks, func(n *emit.Node) bool { return len(n.Children) == 0 })
}

// headOptions writes the bounds on reading a request's head, which the default server sets.
func (w *writer) headOptions(l *listener) []*emit.Node {
	// The nginx block holds each site to its own sizes, so Caddy's bound only has to be above them.
	const kiB = 1 << 10
	var largest int64 = 64 * kiB
	for _, s := range l.sites {
		if st, ok := s.server.Last("large_client_header_buffers"); ok {
			count, _ := config.Size(st.Args[0]) // both were checked when they were read
			size, _ := config.Size(st.Args[1])
			largest = max(largest, 2*min(count, kiB)*min(size, kiB*kiB))
		}
	}
	options := emit.Nodes(emit.Comment("Leaves room for the headers that nginx took."), emit.Line("max_header_size", strconv.FormatInt(largest/kiB, 10)+"KiB"))
	if st, ok := l.defaultSite.server.Last("client_header_timeout"); ok {
		options = append(options, emit.Block(emit.Nodes(emit.Line("read_header", duration(st.Args[0])).From(st.At)), "timeouts"))
	}
	if l.http2 && !l.tls {
		options = append(options, emit.Line("protocols", "h1", "h2c"))
	}
	return options
}

// proxyProtocol writes the listener wrapper. Caddy has one list of proxies for a port, so a level
// with another list is closed if it judges clients by their address.
func (w *writer) proxyProtocol(l *listener) []*emit.Node {
	if !l.proxyProtocol {
		return nil
	}
	wrappers := emit.Nodes(emit.Block(emit.Nodes(emit.Line("fallback_policy", "ignore")), "proxy_protocol"))
	var trusted *model.Scope // the first server that reads the header
	if i := slices.IndexFunc(l.sites, func(s *site) bool { return s.server.ReadsProxyProtocol() }); i >= 0 {
		trusted = l.sites[i].server
		if ranges := w.proxyRanges(trusted); len(ranges) > 0 {
			wrappers[0].Children = emit.Nodes(emit.Line(append([]string{"allow"}, ranges...)...))
		}
	}
	for _, s := range l.sites {
		s.checkProxies(cmp.Or(trusted, s.server))
	}
	if l.tls {
		wrappers = append(wrappers, emit.Line("tls"))
	}
	return emit.Nodes(emit.Block(wrappers, "listener_wrappers"))
}

// proxyRanges returns set_real_ip_from for those of Caddy's options that take only ranges.
func (w *writer) proxyRanges(sc *model.Scope) (ranges []string) {
	for _, st := range sc.All("set_real_ip_from") {
		prefix, _, err := addrlist.ParseRange(st.Args[0])
		if err == nil {
			ranges = append(ranges, prefix.String())
		} else if st.Args[0] == "localhost" {
			ranges = append(ranges, "127.0.0.1/32", "::1/128")
		} else if st.Args[0] != "unix:" {
			w.Report.Add(report.Action, st, "Caddy trusts these proxies by address; write the addresses of %s and migrate again", nginx.Excerpt(st.Args[0]))
		}
	}
	return ranges
}

// trustedProxies carries real_ip where there is no site to hold it.
func (w *writer) trustedProxies() []*emit.Node {
	ranges, header := w.proxyRanges(w.HTTP), w.HTTP.Value("real_ip_header", "X-Real-IP")
	if len(ranges) == 0 {
		return nil
	}
	st := w.HTTP.All("set_real_ip_from")[0]
	if w.HTTP.ReadsProxyProtocol() || slices.ContainsFunc(ranges, func(r string) bool { return strings.HasSuffix(r, "/0") }) {
		w.Report.Add(report.Action, st, "this is not carried without its servers; migrate the whole nginx.conf")
		return nil
	}
	w.Report.Add(report.Differs, st, "with no server here it is carried as trusted_proxies, which never takes a trusted address for the client's")
	return emit.Nodes(emit.Block(emit.Nodes(emit.Line(append([]string{"trusted_proxies", "static"}, ranges...)...).From(st.At),
		emit.Line("trusted_proxies_strict"), emit.Line("client_ip_headers", header)), "servers"))
}

// checkProxies finds the levels whose PROXY header is not read as trusted's is.
func (s *site) checkProxies(trusted *model.Scope) {
	for _, sc := range s.scopes {
		if sc.ReadsProxyProtocol() == trusted.ReadsProxyProtocol() && (!sc.ReadsProxyProtocol() || model.SameStatements(sc.All("set_real_ip_from"), trusted.All("set_real_ip_from"))) {
			continue
		}
		st, _ := trusted.Last("real_ip_header")
		if sc.ReadsProxyProtocol() {
			st, _ = sc.Last("real_ip_header")
		}
		o := model.Obstacle{Statement: st, Why: "servers and locations on one port must trust the same proxies for the PROXY protocol in Caddy, and these differ; settle on one list"}
		switch {
		case s.judgesAddress(sc) && sc.Context == model.InServer:
			s.refusals = append(s.refusals, o)
		case s.judgesAddress(sc):
			sc.ObstacleOf["set_real_ip_from"] = o
		case sc.HasRules():
			s.Report.Add(report.Action, o.Statement, "%s", o.Why)
		default:
			s.Report.Add(report.Differs, o.Statement, "%s", o.Why)
		}
	}
}

// judgesAddress reports whether sc lets a request in or not by the client's address.
func (s *site) judgesAddress(sc *model.Scope) bool {
	if slices.ContainsFunc(source.Flatten(sc.All(model.Access)), func(st nginx.Statement) bool { return st.Args[0] != "all" }) {
		return true
	}
	texts := []string{sc.Value("auth_basic", "")}
	for _, st := range sc.Script {
		if st.Then != nil {
			texts = append(texts, st.Args...)
		}
	}
	for name := range s.Variables.Reads(append(texts, s.Keys(sc)...)...) {
		if strings.HasPrefix(s.Variables.Tables[name].Name, "geo") {
			return true
		}
	}
	return s.Variables.Reads(texts...)["remote_addr"]
}
