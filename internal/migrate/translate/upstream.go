package translate

import (
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/migrate/emit"
	"github.com/caddylimits/caddy-limits/internal/migrate/model"
	"github.com/caddylimits/caddy-limits/internal/migrate/report"
	"github.com/caddylimits/caddy-limits/internal/nginx"
)

// upstreamServers are a target's servers, and reverse_proxy's options for choosing among them.
type upstreamServers struct {
	addresses []string
	options   []*emit.Node
	retries   bool
	sources   []nginx.Position
}

func (s *site) upstream(sc *model.Scope, directive nginx.Statement, t model.Target) (u upstreamServers) {
	declared, isNamed := s.Upstreams[strings.ToLower(t.Host)]
	if !isNamed {
		if !s.Whole && model.IsConstant(t.Host) && !strings.ContainsAny(t.Host, ".:") && t.Host != "localhost" {
			s.Report.Add(report.Differs, directive, "%s is taken for a host's name; if an upstream block elsewhere declares it, migrate the whole nginx.conf", t.Host)
		}
		return upstreamServers{addresses: []string{dialAddress(t)}}
	}
	u.sources = []nginx.Position{declared.At}
	servers, policy := s.readUpstream(declared)
	weights := []string{"weighted_round_robin"}
	for _, st := range servers {
		u.addresses, u.sources = append(u.addresses, dialAddress(model.Target{Host: st.Args[0]})), append(u.sources, st.At)
		weights = append(weights, model.Parameter(st, "weight", "1"))
	}
	if slices.ContainsFunc(weights[1:], func(weight string) bool { return weight != "1" }) && len(servers) > 1 && policy[0] != "first" {
		if policy[0] == "round_robin" {
			policy = weights
		} else {
			s.Report.Add(report.Differs, declared, "with %s the servers' weights are not carried", policy[0])
		}
	}
	if most := s.shared(servers, "max_conns", "0"); most != "0" {
		u.options = emit.Nodes(emit.Line("unhealthy_request_count", most))
	}
	if len(servers) < 2 {
		return u
	}
	u.options = append(u.options, emit.Line(append([]string{"lb_policy"}, policy...)...))
	if fails := s.shared(servers, "max_fails", "1"); fails != "0" {
		u.options = append(u.options, emit.Line("fail_duration", duration(s.shared(servers, "fail_timeout", "10s"))))
		if fails != "1" {
			u.options = append(u.options, emit.Line("max_fails", fails))
		}
	}
	retries := s.retryOptions(sc, model.ProtocolOf(directive.Name), len(servers))
	u.options, u.retries = append(u.options, retries...), len(retries) > 0
	return u
}

// readUpstream returns the servers that are in use, and the policy that chooses among them.
func (s *site) readUpstream(declared nginx.Statement) (servers []nginx.Statement, policy []string) {
	policy = []string{"round_robin"}
	var backups []nginx.Statement
	for _, st := range declared.Block {
		switch {
		case st.Name == "server" && slices.Contains(st.Args, "down"):
		case st.Name == "server" && slices.Contains(st.Args, "backup"):
			backups = append(backups, st)
		case st.Name == "server":
			servers = append(servers, st)
		case st.Name == "least_conn" || st.Name == "random":
			policy[0] = st.Name
		case st.Name == "ip_hash" || st.Name == "hash" && len(st.Args) > 0:
			policy = hashPolicy(st)
			s.Report.Add(report.Differs, st, "carried as lb_policy %s, which spreads the clients otherwise", strings.Join(policy, " "))
		case strings.Contains(st.Name, "lua"):
			s.Report.Add(report.Action, st, "Caddy does not run Lua; give reverse_proxy the servers that the script chooses from")
		case st.Name == "include":
			s.Report.Add(report.Action, st, "%s cannot be read; add its servers to reverse_proxy", st.Args[0])
		case st.Name == "zone" || strings.HasPrefix(st.Name, "keepalive"):
			s.Report.List(report.TuningList, st.Name)
		default:
			s.Report.Add(report.Differs, st, "this part of the upstream is not carried")
		}
	}
	if len(servers) <= 1 && len(backups) > 0 {
		return append(servers, backups...), []string{"first"}
	}
	for _, st := range backups {
		s.Report.Add(report.Differs, st, "a backup beside several servers is left out")
	}
	return servers, policy
}

func hashPolicy(st nginx.Statement) []string {
	var key string
	if used := model.VariablesIn(st.Args...); len(used) > 0 {
		key = used[0]
	}
	switch family, field, _ := strings.Cut(key, "_"); {
	case family == "http":
		return []string{"header", strings.ReplaceAll(field, "_", "-")}
	case family == "arg":
		return []string{"query", field}
	case strings.Contains(key, "uri"):
		return []string{"uri_hash"}
	}
	return []string{"client_ip_hash"}
}

// shared returns a parameter that Caddy has once for all of an upstream's servers.
func (s *site) shared(servers []nginx.Statement, name, otherwise string) string {
	value := otherwise
	if i := slices.IndexFunc(servers, func(st nginx.Statement) bool { return model.Parameter(st, name, "") != "" }); i >= 0 {
		value = model.Parameter(servers[i], name, "")
	}
	for _, st := range servers {
		if model.Parameter(st, name, otherwise) != value {
			s.Report.Add(report.Differs, st, "Caddy has one %s for all of an upstream's servers, which is %s", name, value)
		}
	}
	return value
}

// retryOptions writes proxy_next_upstream.
func (s *site) retryOptions(sc *model.Scope, protocol string, tries int) []*emit.Node {
	if most, _ := strconv.Atoi(sc.Value(protocol+"_next_upstream_tries", "0")); most > 0 {
		tries = min(tries, most)
	}
	cases := []string{"error", "timeout"}
	st, stated := sc.Last(protocol + "_next_upstream")
	if stated {
		cases = st.Args
	}
	if tries < 2 || slices.Contains(cases, "off") {
		return nil
	}
	if !slices.Contains(cases, "error") || !slices.Contains(cases, "timeout") || slices.ContainsFunc(cases, func(c string) bool { return strings.HasPrefix(c, "http_") }) {
		s.Report.Add(report.Differs, st, "the next server is tried after any error or time-out, and not for a status; see reverse_proxy's lb_retry_match")
	}
	// A request that no server has received is always tried again.
	safe := emit.Line("lb_retry_match", "not", "method", "POST", "LOCK", "PATCH")
	if slices.Contains(cases, "non_idempotent") {
		safe = emit.Line("lb_retry_match", "expression", "true")
	}
	return emit.Nodes(emit.Line("lb_retries", strconv.Itoa(tries-1)).From(st.At), safe)
}

// dialAddress writes a server's address for reverse_proxy. TLS is left to the transport, because
// Caddy refuses a scheme beside a placeholder or an unusual port.
func dialAddress(t model.Target) string {
	switch socket, isUnix := strings.CutPrefix(t.Host, "unix:"); {
	case isUnix:
		return "unix/" + escape(path.Clean(socket), asValue)
	case model.IsConstant(t.Host):
		return model.WithPort(t.Host, t.DefaultPort())
	case t.IsTLS():
		return "{nginx.proxy_tls_address}"
	}
	return "{nginx.proxy_address}"
}
