package translate

import (
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/migrate/emit"
	"github.com/caddylimits/caddy-limits/internal/migrate/model"
	"github.com/caddylimits/caddy-limits/internal/migrate/report"
	"github.com/caddylimits/caddy-limits/internal/nginx"
)

// proxy writes proxy_pass, or one of its like.
func (s *site) proxy(sc *model.Scope, directive nginx.Statement, p routePoint) []*emit.Node {
	protocol := model.ProtocolOf(directive.Name)
	return s.eachTarget(sc, directive, directive.Args[0], p, func(t model.Target) []*emit.Node {
		prepare, refusal := s.prepareLine(sc, directive, t, p)
		if refusal != nil {
			return refusal
		}
		servers := s.upstream(sc, directive, t)
		options := slices.Concat(servers.options, s.hostOverTLS(sc, protocol, t), s.responseOptions(sc, protocol, p), s.transport(sc, directive, t, servers))
		proxy := emit.LineOrBlock(options, append([]string{"reverse_proxy"}, servers.addresses...)...).From(servers.sources...)
		name, _, _ := strings.Cut(strings.TrimSuffix(path.Base(t.Host), ".sock"), ":")
		if strings.Trim(name, "0123456789.[]") == "" || !model.IsConstant(name) {
			name = hintOf(sc) + " backend"
		}
		return append(emit.Nodes(prepare.From(directive.At)), emit.Group(name, emit.Nodes(proxy))...)
	})
}

// eachTarget writes the lines for a directive's target. Caddy must know an upstream's scheme and
// servers in advance, so a variable that holds them gets a route for each value that it can have.
func (s *site) eachTarget(sc *model.Scope, directive nginx.Statement, address string, p routePoint, write func(model.Target) []*emit.Node) []*emit.Node {
	t := model.SplitUpstream(address)
	if why := s.Variables.Fault(address); why != "" {
		return s.refuse(directive, why)
	}
	if model.IsConstant(t.Scheme + " " + t.Host) {
		if _, declared := s.Upstreams[strings.ToLower(t.Host)]; !declared && !model.IsAddress(t.Host) {
			return s.refuse(directive, nginx.Excerpt(t.Host)+" is neither an address nor an upstream's name")
		}
		return write(t)
	}
	if s.hasTooManyRoutes(sc) {
		return emit.Nodes(emit.Line("respond", "500"))
	}
	use := model.VariableUse.FindString(address)
	with := func(value string) []*emit.Node {
		return s.eachTarget(sc, directive, strings.Replace(address, use, value, 1), p, write)
	}
	if value, ok := settledValue(sc, model.VariableName(use)); ok {
		return with(model.WithBraces(value))
	}
	values, known := s.Variables.Values(model.VariableName(use))
	if use == "$scheme" {
		values, known = []string{"http", "https"}, true
	}
	if !known {
		return s.anyHost(directive, t, p, write)
	}
	var lines []*emit.Node
	for _, value := range values {
		name := p.names.Matcher("to " + value)
		lines = append(lines, emit.Matcher(name, emit.Line("limit_var", s.forLimits(use, nil), literalValue(value))), emit.Block(with(value), "route", name))
	}
	status := "502"
	if t.Scheme == "" && directive.Name == "proxy_pass" || t.Host == use { // the empty value leaves no URL
		status = "500"
	}
	return append(lines, s.fail(sc, status, p)...)
}

// anyHost writes a target whose host is known only for a request. As in nginx, an upstream's name
// comes before a host's.
func (s *site) anyHost(directive nginx.Statement, t model.Target, p routePoint, write func(model.Target) []*emit.Node) (lines []*emit.Node) {
	if !model.IsConstant(t.Scheme) || t.Scheme == "" && directive.Name == "proxy_pass" || strings.HasPrefix(t.Host, "unix:") {
		return s.refuse(directive, "Caddy needs to know the upstream's scheme, or its socket, in advance; write its reverse_proxy line")
	}
	if slices.ContainsFunc(model.VariablesIn(t.Host), func(name string) bool { return model.RequestParts.Has(name) || name == "host" }) {
		s.Report.Add(report.Trap, directive, "a client can choose where this sends its request")
	}
	for _, upstream := range slices.Sorted(maps.Keys(s.Upstreams)) {
		if fixed := model.VariableUse.Split(strings.ToLower(t.Host), -1); !slices.ContainsFunc(fixed, func(part string) bool { return !strings.Contains(upstream, part) }) {
			name := p.names.Matcher("to " + upstream)
			lines = append(lines, emit.Matcher(name, emit.Line("limit_var", s.forLimits(t.Host, nil), literalValue(upstream))),
				emit.Block(write(model.Target{Scheme: t.Scheme, Host: upstream, URI: t.URI}), "route", name))
		}
	}
	return append(lines, write(t)...)
}

// settledValue returns the text that a set has surely given a variable by the time sc is served,
// if nothing in that text can have changed since.
func settledValue(sc *model.Scope, name string) (string, bool) {
	server := sc
	for server.Context != model.InServer {
		server = server.Parent
	}
	for _, level := range []*model.Scope{sc.Location(), server} {
		var sets []model.Step
		for _, st := range level.Steps() {
			if st.Name == "set" && model.VariableName(st.Args[0]) == name {
				sets = append(sets, st)
			}
		}
		if len(sets) > 0 {
			always := slices.ContainsFunc(level.Script, func(st model.Step) bool { return st.Name == "set" && st.At == sets[0].At })
			steady := !slices.ContainsFunc(model.VariablesIn(sets[0].Args[1]), func(used string) bool {
				return used == name || model.IsGroupNumber(used) || strings.HasPrefix(used, "arg") || strings.HasSuffix(used, "uri") && used != "request_uri"
			})
			return sets[0].Args[1], len(sets) == 1 && always && steady
		}
	}
	return "", false
}

// prepareLine writes nginx_proxy or its like. The path of a proxy_pass takes the place of the
// location's prefix, or with variables of the whole URI.
func (s *site) prepareLine(sc *model.Scope, directive nginx.Statement, t model.Target, p routePoint) (n *emit.Node, refusal []*emit.Node) {
	protocol, loc := model.ProtocolOf(directive.Name), sc.Location()
	n = emit.Line("nginx_" + protocol)
	_, isNamed := s.Upstreams[strings.ToLower(t.Host)]
	needsHost := !model.IsGateway(&directive) && (!setsHost(sc, protocol) || s.Needed["proxy_host"] || s.Needed["proxy_port"] ||
		protocol == "proxy" && sc.Value("proxy_redirect", "") != "off" && (isNamed || model.WithPort(t.Host, "") != t.Host))
	if strings.HasPrefix(t.Host, "unix:") && needsHost {
		n.Words = append(n.Words, "host=localhost")
	} else if needsHost || !model.IsConstant(t.Host) {
		n.Words = append(n.Words, "host="+strings.TrimSuffix(s.forSettings(t.Host), ":"+t.DefaultPort()))
	}
	switch {
	case t.URI == "" || protocol != "proxy":
	case !model.IsConstant(directive.Args[0]):
		path, query, hasQuery := strings.Cut(t.URI, "?")
		uri := s.expand(path, asURL)
		if hasQuery {
			uri += "?" + s.expand(query, asText)
		}
		n.Words = append(n.Words, "uri="+uri)
	case p.rewritten:
	case loc.IsRegex() || loc.IsNamed():
		return nil, s.refuse(directive, "nginx rejects a path in proxy_pass in a regex or named location; remove it")
	default:
		n.Words = append(n.Words, "strip="+loc.Pattern, "uri="+escape(t.URI, asText))
	}
	return n, nil
}

func hostHeader(sc *model.Scope, protocol string) (nginx.Statement, bool) {
	list := sc.All(protocol + "_set_header")
	i := slices.IndexFunc(list, func(st nginx.Statement) bool { return strings.EqualFold(st.Args[0], "Host") })
	if i < 0 {
		return nginx.Statement{}, false
	}
	return list[i], true
}

func setsHost(sc *model.Scope, protocol string) bool {
	st, ok := hostHeader(sc, protocol)
	return ok && st.Args[1] != ""
}

// hostOverTLS keeps reverse_proxy from putting the upstream's address in the Host header.
func (s *site) hostOverTLS(sc *model.Scope, protocol string, t model.Target) []*emit.Node {
	if !t.IsTLS() {
		return nil
	}
	value := "$proxy_host"
	if st, _ := hostHeader(sc, protocol); setsHost(sc, protocol) && s.Variables.Fault(st.Args[1]) == "" {
		value = st.Args[1]
	}
	return emit.Nodes(emit.Line("header_up", "Host", s.expand(value, asText)))
}

func (s *site) responseOptions(sc *model.Scope, protocol string, p routePoint) []*emit.Node {
	if p.status != "" {
		return emit.Nodes(emit.Line("replace_status", p.status))
	}
	if codes := model.PageCodes(sc); len(codes) > 0 && sc.IsOn(protocol+"_intercept_errors") && !p.inError {
		st, _ := sc.Last(protocol + "_intercept_errors")
		return emit.Nodes(emit.Line(append([]string{"@error_page", "status"}, codes...)...).From(st.At),
			emit.Block(emit.Nodes(emit.Line("error", "intercepted", "{rp.status_code}")), "handle_response", "@error_page"))
	}
	return nil
}

func (s *site) transport(sc *model.Scope, directive nginx.Statement, t model.Target, servers upstreamServers) []*emit.Node {
	if model.IsGateway(&directive) {
		return emit.Nodes(emit.Line("transport", "nginx_cgi"))
	}
	protocol := model.ProtocolOf(directive.Name)
	var options []*emit.Node
	for _, pair := range [][2]string{{"_connect_timeout", "dial_timeout"}, {"_send_timeout", "write_timeout"}} {
		if st, ok := sc.Last(protocol + pair[0]); ok {
			options = append(options, emit.Line(pair[1], duration(st.Args[0])).From(st.At))
		}
	}
	if servers.retries { // so that a server that is silent is passed over
		options = append(options, emit.Line("response_header_timeout", duration(sc.Value(protocol+"_read_timeout", "60s"))))
	}
	if protocol == "grpc" && !t.IsTLS() {
		options = append(options, emit.Line("versions", "h2c"))
	}
	if t.IsTLS() {
		options = append(options, s.upstreamTLS(sc, directive, t)...)
	}
	if options == nil {
		return nil
	}
	return emit.Group(hintOf(sc)+" transport", emit.Nodes(emit.Block(options, "transport", "http")))
}

func (s *site) upstreamTLS(sc *model.Scope, directive nginx.Statement, t model.Target) []*emit.Node {
	prefix := model.ProtocolOf(directive.Name) + "_ssl_"
	options := emit.Nodes(emit.Line("tls"))
	if name := sc.Value(prefix+"name", "$proxy_host"); name != "$proxy_host" && s.Variables.Fault(name) == "" {
		options = append(options, emit.Line("tls_server_name", s.expand(name, asValue)))
	} else if _, isNamed := s.Upstreams[strings.ToLower(t.Host)]; isNamed && sc.IsOn(prefix+"verify") {
		options = append(options, emit.Line("tls_server_name", t.Host))
	}
	if !sc.IsOn(prefix + "verify") {
		s.Report.Add(report.Trap, directive, "nginx does not check the upstream's certificate; to have it checked, delete tls_insecure_skip_verify")
		options = append(options, emit.Line("tls_insecure_skip_verify"))
	} else if file := sc.Value(prefix+"trusted_certificate", ""); file != "" {
		options = append(options, emit.Line("tls_trust_pool", "file", s.Source.Absolute(file)))
	}
	if st, ok := sc.Last(prefix + "certificate"); ok {
		if key := sc.Value(prefix+"certificate_key", ""); key != "" && model.IsConstant(st.Args[0]+" "+key) {
			return append(options, emit.Line("tls_client_auth", s.Source.Absolute(st.Args[0]), s.Source.Absolute(key)))
		}
		s.Report.Add(report.Action, st, "Caddy needs a fixed certificate and key for the upstream; add tls_client_auth")
	}
	return options
}
