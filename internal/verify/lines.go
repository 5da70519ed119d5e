package verify

import (
	"fmt"
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/textfile"
	"github.com/caddylimits/caddy-limits/internal/verify/nginxconf"
	"github.com/caddylimits/caddy-limits/internal/verify/probe"
)

// scope returns the last block that nginx took the request into.
func (f finding) scope() *nginxconf.Node {
	if len(f.blocks) == 0 {
		return f.request.Scope.Enclosing("server")
	}
	return f.blocks[len(f.blocks)-1]
}

// relatedDirectives says which lines may cause a mismatch: nginx's directives, the Caddyfile's, and a name that
// such a line may hold.
func relatedDirectives(f finding) (nginx, caddy []string, name string) {
	aspect := strings.TrimSuffix(f.baseAspect(), ofRefusal)
	words := strings.Fields
	name = aspect[strings.LastIndex(aspect, " ")+1:]
	switch {
	case aspect == aspectLimitReq:
		return words("limit_req limit_req_status limit_req_dry_run"), words("limit_req limit_window"), ""
	case aspect == aspectLimitConn:
		return words("limit_conn limit_conn_status"), words("limit_conn"), ""
	case aspect == aspectLimitRate:
		return words("limit_rate limit_rate_after proxy_limit_rate"), words("limit_rate limit_rate_after"), ""
	case aspect == aspectDelay:
		return words("auth_delay"), words("basic_auth"), ""
	case aspect == aspectHeader+"Content-Type":
		return words("default_type charset"), nil, name
	case aspect == aspectHeader+"Location":
		return words("return rewrite proxy_redirect"), words("redir"), name
	case aspect == aspectHeader+"Cache-Control":
		return words("expires"), nil, name
	case strings.HasPrefix(aspect, aspectHeader):
		return nil, nil, name
	case strings.HasPrefix(aspect, aspectBackendHeader), strings.HasPrefix(aspect, aspectParam):
		return words("proxy_pass fastcgi_pass"), nil, name
	case strings.HasPrefix(aspect, aspectBackend):
		return words("proxy_pass fastcgi_pass grpc_pass rewrite"), words("reverse_proxy php_fastcgi rewrite uri"), ""
	case aspect == aspectBody:
		return words("return root alias try_files index"), words("respond root try_files"), ""
	}
	return words("return rewrite deny auth_basic auth_request internal try_files proxy_pass fastcgi_pass"),
		words("respond redir error abort allow deny basic_auth try_files reverse_proxy file_server"), ""
}

// maxLines bounds the lines given for one difference, in each configuration.
const maxLines = 6

// nginxLines returns the blocks that the request entered, the line that it was made for, and the
// lines in force there that bear on the aspect.
func (c *comparison) nginxLines(f finding) (lines []Line) {
	add := func(n *nginxconf.Node) {
		if line := lineOf(n); !slices.Contains(lines, line) && len(lines) < maxLines {
			lines = append(lines, line)
		}
	}
	directives, _, name := relatedDirectives(f)
	for _, block := range f.blocks {
		if block.Name != "server" {
			add(block)
		}
	}
	if lines == nil {
		add(f.scope())
	}
	if made := c.lineAt(f.request); made != nil && !made.IsContext() {
		add(made)
	}
	for _, directive := range []string{"add_header", "proxy_set_header", "fastcgi_param", "proxy_hide_header", "fastcgi_hide_header", "more_set_headers"} {
		for _, line := range f.scope().Inherited(directive) {
			if named, _, _ := strings.Cut(line.Arg(0), ":"); name != "" && strings.EqualFold(named, name) {
				add(line)
			}
		}
	}
	for _, directive := range directives {
		for _, block := range slices.Backward(append([]*nginxconf.Node{f.scope()}, f.blocks...)) {
			own := block.Inherited(directive)
			if len(own) == 0 || block.Name == "server" && block != f.scope() {
				continue
			}
			for _, line := range own[max(0, len(own)-2):] {
				add(line)
				if zone := c.config.Zone(line); zone != nil {
					add(zone)
				}
			}
		}
	}
	return lines
}

// caddyfile is the text of the Caddyfile. Its JSON says where only our own rules came from, so the
// lines of a difference are found by searching for their words.
type caddyfile struct {
	name string
	text []string
}

func readCaddyfile(name string) caddyfile {
	text, _ := textfile.Read(name) // without it, a difference has only nginx's lines
	return caddyfile{name, strings.Split(text, "\n")}
}

// find returns the first line from start on that has the word, or -1.
func (c caddyfile) find(start int, word string) int {
	for i := start; i < len(c.text); i++ {
		for _, field := range strings.Fields(c.text[i]) {
			if field = strings.Trim(field, "\"`,"); field == word || strings.HasSuffix(field, "://"+word) {
				return i
			}
		}
	}
	return -1
}

// lines returns the related lines that follow each mention of the request's location in its site,
// or else the first in the site or the file.
func (c caddyfile) lines(f finding) (lines []Line) {
	_, directives, name := relatedDirectives(f)
	isRelated := func(text string) bool {
		fields := strings.Fields(text)
		return len(fields) > 0 && slices.Contains(directives, fields[0]) ||
			name != "" && slices.ContainsFunc(fields, func(field string) bool { return strings.EqualFold(strings.Trim(field, "+->?"), name) })
	}
	add := func(i int) {
		if line := (Line{fmt.Sprint(c.name, ":", i+1), strings.TrimSpace(c.text[i])}); !slices.Contains(lines, line) && len(lines) < maxLines {
			lines = append(lines, line)
		}
	}
	site := max(0, c.find(0, f.request.Host), c.find(0, f.request.HostHeader()))
	if location := f.scope().Enclosing("location"); location != nil {
		_, pattern := location.Pattern()
		for at := c.find(site, pattern); at >= 0 && lines == nil; at = c.find(at+1, pattern) {
			for i := at; i < c.endOfBlock(at); i++ {
				if isRelated(c.text[i]) {
					add(i)
				}
			}
		}
	}
	for _, start := range []int{site, 0} {
		if i := slices.IndexFunc(c.text[start:], isRelated); i >= 0 && lines == nil && (name != "" || f.isOfLimit()) {
			add(start + i)
		}
	}
	return lines
}

// endOfBlock returns the line that closes the first block to open at or after a line.
func (c caddyfile) endOfBlock(start int) int {
	depth := 0
	for i := start; i < len(c.text); i++ {
		switch text := strings.TrimSpace(c.text[i]); {
		case strings.HasSuffix(text, " {"):
			depth++
		case text == "}" && depth <= 1:
			return i
		case text == "}":
			depth--
		}
	}
	return len(c.text)
}

// lineAt returns the line, or the table's entry, that a request was made for.
func (c *comparison) lineAt(r probe.Request) *nginxconf.Node {
	for _, n := range c.config.Nodes {
		if n.At == r.For && n.Name != "http" {
			return n
		}
		if n.Name == "map" || n.Name == "geo" {
			for _, entry := range n.Block {
				if entry.At == r.For {
					return &nginxconf.Node{Statement: entry}
				}
			}
		}
	}
	return nil
}
