package probe

import (
	"fmt"
	"net/netip"
	"net/url"
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/verify/nginxconf"
	"github.com/caddylimits/caddy-limits/internal/verify/sandbox"
)

// assign changes a request so that text, with its variables filled in, comes out as value.
func (p *Plan) assign(r Request, text, value string, depth int) (_ Request, ok bool) {
	variables := nginxconf.Variables(text)
	if len(variables) == 0 || depth > 8 {
		return r, text == value
	}
	literals := nginxconf.VariablePattern.Split(text, -1)
	value = strings.TrimPrefix(value, literals[0])
	for i, name := range variables {
		part := value
		if separator := literals[i+1]; separator != "" {
			part, value, _ = strings.Cut(value, separator)
		} else if i+1 < len(variables) {
			// With nothing between two variables, a path starts at its slash and a flag is one character.
			cut := strings.Index(value, "/")
			if cut < 0 {
				cut = min(1, len(value))
			}
			part, value = value[:cut], value[cut:]
		}
		var done bool
		r, done = p.assignVariable(r, name, part, depth)
		ok = ok || done
	}
	return r, ok
}

func (p *Plan) assignVariable(r Request, name, value string, depth int) (_ Request, ok bool) {
	if table := p.config.Tables[name]; table != nil {
		for _, entry := range Entries(table) {
			if keys := keysOf(table, entry, false); len(keys) > 0 && entry.Args[0] == value {
				return p.assign(r, table.Source(), keys[0], depth+1)
			}
		}
		return r, slices.ContainsFunc(table.Block, func(s nginx.Statement) bool { return s.Name == "default" && slices.Equal(s.Args, []string{value}) })
	}
	for _, set := range p.config.Sets(name) {
		if changed, ok := p.assign(r, set.Arg(1), value, depth+1); ok && strings.Contains(set.Arg(1), "$") {
			return changed, true
		}
	}
	return assignBuiltin(r, name, value)
}

func assignBuiltin(r Request, name, value string) (_ Request, ok bool) {
	kind, field, _ := strings.Cut(name, "_")
	switch {
	case name == "host" || name == "http_host":
		r.Host = value
	case name == "content_type":
		r = r.WithHeader("Content-Type", value)
	case name == "http_upgrade" && strings.HasPrefix(value, inputValue):
		r = r.WithHeader("Upgrade", "websocket").WithHeader("Connection", "Upgrade")
	case kind == "http":
		// The client writes these itself.
		if slices.Contains([]string{"content_length", "transfer_encoding", "connection", "expect"}, field) {
			return r, false
		}
		r = r.WithHeader(strings.ReplaceAll(field, "_", "-"), strings.TrimSpace(value))
	case kind == "cookie":
		others := slices.DeleteFunc(strings.Split(r.Get("Cookie"), "; "), func(c string) bool { return c == "" || strings.HasPrefix(c, field+"=") })
		r = r.WithHeader("Cookie", strings.Join(append(others, field+"="+value), "; "))
	case kind == "arg":
		_, query, _ := strings.Cut(r.Target, "?")
		others := slices.DeleteFunc(strings.Split(query, "&"), func(a string) bool { return a == "" || strings.HasPrefix(a, field+"=") })
		r.Target = r.Path() + "?" + strings.Join(append(others, field+"="+value), "&")
	case name == "args" || name == "query_string":
		r.Target = strings.TrimSuffix(r.Path()+"?"+value, "?")
	case name == "uri" || name == "document_uri" || name == "request_filename" || name == "request_uri":
		r = r.withNewPath(value, name == "request_uri")
	case name == "request_method":
		r = r.withMethod(value)
		r.Odd = r.Odd || value != strings.ToUpper(value) || value == "TRACE" || value == "CONNECT"
	case name == "remote_user":
		r = r.withUser(value, sandbox.Password)
	case name == "remote_addr" || name == "realip_remote_addr":
		client, err := netip.ParseAddr(value)
		if err != nil {
			return r, false
		}
		r = r.WithClient(client)
		r.FixedClient = true
	default:
		return r, false
	}
	return r, true
}

// withNewPath keeps a piece of a path inside the request's scope.
func (r Request) withNewPath(value string, escaped bool) Request {
	if !strings.HasPrefix(value, "/") {
		value = folderOf(r.Scope) + "verify" + value
	}
	if escaped {
		r.Target = value
	} else {
		r = r.withPath(value)
	}
	r.Odd = r.Odd || isOdd(r.Path())
	return r
}

func isInput(name string) bool {
	return strings.HasPrefix(name, "arg_") || strings.HasPrefix(name, "cookie_") || strings.HasPrefix(name, "http_") && name != "http_host"
}

// linesInForce returns the lines that can act on a scope's requests.
func linesInForce(scope *nginxconf.Node) (lines []*nginxconf.Node) {
	overridden := map[string]bool{"location": true, "server": true, "map": true, "geo": true, "log_format": true, "access_log": true, "limit_req_zone": true, "limit_conn_zone": true}
	for block := scope; block != nil; block = block.Parent {
		own := slices.DeleteFunc(slices.Clone(block.Children), func(line *nginxconf.Node) bool { return overridden[line.Name] })
		for _, line := range own {
			overridden[line.Name] = line.Name != "if" && line.Name != "set"
			if line.Name != "allow" && line.Name != "deny" {
				lines = append(append(lines, line), line.Children...)
			}
		}
	}
	return lines
}

// withInputs gives a value to each header, cookie and argument that a scope's limits and headers read.
func (p *Plan) withInputs(r Request) Request {
	for _, line := range linesInForce(r.Scope) {
		if line.Name == "if" || line.Name == "set" {
			continue
		}
		for _, name := range p.config.Reads(line) {
			taken := name == "http_authorization" && r.Get("Authorization") != "" ||
				strings.EqualFold(strings.ReplaceAll(name, "_", "-"), "http-"+realIPHeader(r.Scope))
			if isInput(name) && !taken {
				r, _ = assignBuiltin(r, name, inputValue)
			}
		}
	}
	return r
}

const inputValue = "verify-input"

// KeyInputs returns the headers, cookies and arguments of a request that its scope's zones read,
// where withInputs chose their values.
func (p *Plan) KeyInputs(r Request) (names []string) {
	for _, line := range r.Scope.Inherited("limit_req") {
		for _, name := range p.config.Reads(line) {
			if isInput(name) && name != "http_upgrade" && hasInputValue(r, name) && !slices.Contains(names, name) {
				names = append(names, name)
			}
		}
	}
	return names
}

// hasInputValue reports whether the variable holds inputValue already, so that assigning it adds none.
func hasInputValue(r Request, name string) bool {
	count := func(r Request) int { return strings.Count(fmt.Sprint(r.Target, r.Header), inputValue) }
	assigned, _ := assignBuiltin(r, name, inputValue)
	return count(assigned) == count(r)
}

// WithFreshInput gives one of KeyInputs a value that no earlier request had.
func (p *Plan) WithFreshInput(r Request, name string) Request {
	r, _ = assignBuiltin(r, name, inputValue+"-"+p.FreshClient().String())
	return r
}

// Entries returns the lines of a map or geo that have a key.
func Entries(table *nginxconf.Node) []nginx.Statement {
	return slices.DeleteFunc(slices.Clone(table.Block), func(entry nginx.Statement) bool {
		return len(entry.Args) != 1 || entry.Name == "default" || table.Name == "geo" && (entry.Name == "proxy" || entry.Name == "delete")
	})
}

// keysOf returns texts that an entry matches. With near set it adds some that it just misses.
func keysOf(table *nginxconf.Node, entry nginx.Statement, near bool) (keys []string) {
	if table.Name == "geo" {
		for _, addr := range edges(entry.Name, near) {
			keys = append(keys, addr.String())
		}
		return keys
	}
	expr, isRegex := strings.CutPrefix(entry.Name, "~")
	switch {
	case isRegex:
		keys = samples(strings.TrimPrefix(expr, "*"))
	case len(table.Block) > 0 && slices.ContainsFunc(table.Block[:min(5, len(table.Block))], func(s nginx.Statement) bool { return s.Name == "hostnames" }):
		keys = hostsMatching(entry.Name)
	default:
		keys = []string{strings.TrimPrefix(entry.Name, `\`)}
	}
	if len(keys) > 0 && near {
		return append(keys, strings.ToUpper(keys[0]), keys[0]+"x")
	}
	return keys[:min(1, len(keys))]
}

// tables tries each entry of a map or geo at scopes that read it: a short table at several, and a
// long one at one.
func (p *Plan) tables(server *nginxconf.Node) {
	type reader struct {
		base      Request
		forLimits bool
	}
	readers := map[string][]reader{}
	reads := map[*nginxconf.Node][]string{}
	for _, scope := range scopes(server) {
		base, ok := p.base[scope]
		if !ok {
			continue
		}
		for _, line := range linesInForce(scope) {
			_, known := reads[line]
			if known { // the first scope that a line acts on stands for the others
				continue
			}
			reads[line] = p.config.Reads(line)
			for _, name := range reads[line] {
				readers[name] = append(readers[name], reader{base, strings.HasPrefix(line.Name, "limit_")})
			}
		}
	}
	for _, table := range p.config.HTTP.Own("map", "geo") {
		entries, readBy := Entries(table), readers[table.Variable()]
		isShort := len(entries) <= 200
		if p.covered[table.At] && !isShort { // an earlier server has tried them all
			entries = pickEvenly(entries, 20)
		}
		for _, reader := range pickEvenly(readBy, max(1, min(8, 400/max(1, len(entries))))) {
			p.covered[table.At] = true
			for i, entry := range append(p.hintedEntries(table), pickEvenly(entries, maxEntries)...) {
				for j, key := range keysOf(table, entry, isShort || table.Name == "geo" && strings.ContainsAny(entry.Name, "/-")) {
					r := reader.base
					r.For, r.ForLimits = entry.At, reader.forLimits && i < 50 && (j == 0 || table.Name == "geo")
					p.addAssigned(r, table.Source(), key)
				}
			}
		}
	}
}

// addAssigned adds the request in which text comes out as value, if there is one.
func (p *Plan) addAssigned(base Request, text, value string) {
	r, ok := p.assign(base, text, value, 0)
	if !ok {
		return
	}
	p.add(r)
	if path, err := url.PathUnescape(r.Path()); err == nil && r.Path() != base.Path() {
		p.addFile(r.Scope, path, r.Host)
	}
}

// conditionValues returns values of an if's variable on both sides of its test, a true one first.
func conditionValues(words []string) (values []string) {
	switch {
	case len(words) == 1:
		return []string{"1", "0", ""}
	case len(words) != 3:
		return nil
	case strings.Contains(words[1], "~"):
		values = samples(words[2])
	default:
		values = []string{words[2]}
	}
	if len(values) == 0 {
		return nil
	}
	values = append(values, strings.ToUpper(values[0]), values[0]+"x", "OTHER")
	if strings.HasPrefix(words[1], "!") {
		slices.Reverse(values)
	}
	return values
}

// conditionsAndRewrites tries each if, each two neighbouring ifs together, each rewrite and each valid referer.
func (p *Plan) conditionsAndRewrites(server *nginxconf.Node) {
	var previous []string
	for line := range server.All("if", "rewrite", "valid_referers") {
		scope := line.Enclosing("location", "server")
		base, ok := p.base[scope]
		if !ok {
			base = p.base[server]
		}
		base.For = line.At
		switch words := line.Condition(); line.Name {
		case "if":
			values := conditionValues(words)
			for _, value := range values {
				p.addAssigned(base, words[0], value)
			}
			if earlier := conditionValues(previous); earlier != nil && values != nil {
				both, _ := p.assign(base, previous[0], earlier[0], 0)
				p.addAssigned(both, words[0], values[0])
			}
			previous = words
		case "rewrite":
			for _, path := range pathsMatching(line.Arg(0), false, folderOf(scope)) {
				p.addPath(base, path)
				p.add(base.withTarget(base.withPath(path).Target + "?a=1"))
			}
		case "valid_referers":
			for _, name := range append([]string{base.Host, "elsewhere.test"}, line.Args...) {
				hosts := hostsMatching(name)
				if expr, ok := strings.CutPrefix(name, "~"); ok {
					hosts = samples(expr)
				}
				for _, host := range hosts {
					p.add(base.WithHeader("Referer", "http://"+host))
				}
			}
		}
	}
}
