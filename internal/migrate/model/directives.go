package model

import (
	"path"
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/nginxroute"
)

// Context is a set of the kinds of block that a statement may stand in.
type Context uint8

// The kinds of block.
const (
	InHTTP Context = 1 << iota
	InServer
	InLocation
	InServerIf
	InLocationIf
	inLimitExcept

	anyLevel = InHTTP | InServer | InLocation
	inScript = InServer | InLocation | InServerIf | InLocationIf
)

// syntax is where nginx allows a directive and how many arguments it takes.
type syntax struct {
	where       Context
	least, most int
}

const many = 1 << 30

// contentDirectives are those that become Caddy's own lines, or whose place or form in nginx is
// not that of the other lines of the nginx block.
var contentDirectives = map[string]syntax{
	"server": {InHTTP, 0, 0}, "upstream": {InHTTP, 1, 1}, "location": {InServer | InLocation, 1, 2},
	"limit_except": {InLocation, 1, many}, "if": {InServer | InLocation, 1, many},
	"set": {inScript, 2, 2}, "return": {inScript, 1, 2}, "rewrite": {inScript, 2, 3}, "break": {inScript, 0, 0},

	"listen": {InServer, 1, many}, "server_name": {InServer, 1, many}, "ssl": {InHTTP | InServer, 1, 1}, "http2": {InHTTP | InServer, 1, 1},
	"ssl_certificate": {InHTTP | InServer, 1, 1}, "ssl_certificate_key": {InHTTP | InServer, 1, 1},
	"ssl_protocols": {InHTTP | InServer, 1, many}, "ssl_reject_handshake": {InHTTP | InServer, 1, 1},
	"client_header_timeout": {InHTTP | InServer, 1, 1}, "client_body_timeout": {anyLevel, 1, 1}, "send_timeout": {anyLevel, 1, 1},

	"satisfy": {anyLevel, 1, 1}, "internal": {InLocation, 0, 0}, "valid_referers": {InServer | InLocation, 1, many},
	"auth_basic": {anyLevel | inLimitExcept, 1, 1}, "auth_basic_user_file": {anyLevel | inLimitExcept, 1, 1},
	"auth_request": {anyLevel, 1, 1}, "auth_request_set": {anyLevel, 2, 2}, "auth_delay": {anyLevel, 1, 1},

	"root": {anyLevel | InLocationIf, 1, 1}, "alias": {InLocation, 1, 1}, "types": {anyLevel, 0, 0},
	"try_files": {InServer | InLocation, 2, many}, "gzip_static": {anyLevel, 1, 1}, "gzip": {anyLevel | InLocationIf, 1, 1},
	"error_page": {anyLevel | InLocationIf, 2, many},
	"access_log": {anyLevel | InLocationIf | inLimitExcept, 1, many}, "log_format": {InHTTP, 2, many},

	"proxy_pass": {InLocation | InLocationIf | inLimitExcept, 1, 1}, "grpc_pass": {InLocation | InLocationIf, 1, 1},
	"fastcgi_pass": {InLocation | InLocationIf, 1, 1}, "uwsgi_pass": {InLocation | InLocationIf, 1, 1}, "scgi_pass": {InLocation | InLocationIf, 1, 1},
}

// upstreamOptions become options of reverse_proxy, after the name of a protocol such as proxy_.
var upstreamOptions = NewGlobs(`*_intercept_errors *_next_upstream *_next_upstream_tries proxy_connect_timeout proxy_send_timeout
	grpc_connect_timeout grpc_send_timeout proxy_ssl_name grpc_ssl_name proxy_ssl_verify grpc_ssl_verify proxy_ssl_trusted_certificate
	grpc_ssl_trusted_certificate proxy_ssl_certificate grpc_ssl_certificate proxy_ssl_certificate_key grpc_ssl_certificate_key`)

// ProtocolOf returns the upstream module that a directive belongs to, such as "proxy", or "".
func ProtocolOf(directive string) string {
	if prefix, _, _ := strings.Cut(directive, "_"); slices.Contains([]string{"proxy", "grpc", "fastcgi", "uwsgi", "scgi"}, prefix) {
		return prefix
	}
	return ""
}

// isSetting reports whether nginx's directive is a line of the Caddyfile's nginx block.
func isSetting(directive string) bool {
	return directive != "root_for" && nginxroute.IsSetting(directive)
}

// syntaxOf returns the zero syntax for a directive that is not carried, or is the plugin's own.
func syntaxOf(directive string) syntax {
	switch known, listed := contentDirectives[directive]; {
	case listed:
		return known
	case slices.Contains([]string{"add_header", "expires", "charset", "override_charset", "more_set_headers", "more_clear_headers"}, directive):
		return syntax{anyLevel | InLocationIf, 1, many}
	case isSetting(directive) || ProtocolOf(directive) != "" && upstreamOptions.Has(directive):
		return syntax{anyLevel, 1, many}
	}
	return syntax{}
}

// firstWithVariables gives, by directive, the argument from which on nginx reads variables.
var firstWithVariables = map[string]int{
	"set": 1, "return": 0, "rewrite": 1, "root": 0, "alias": 0, "index": 0, "try_files": 0, "error_page": 0, "auth_basic": 0,
	"auth_request_set": 1, "add_header": 1, "proxy_pass": 0, "grpc_pass": 0, "fastcgi_pass": 0, "uwsgi_pass": 0, "scgi_pass": 0,
	"proxy_set_header": 1, "grpc_set_header": 1, "fastcgi_param": 1, "uwsgi_param": 1, "scgi_param": 1,
}

var blockDirectives = []string{"server", "upstream", "location", "limit_except", "if", "types"}

func checkSyntax(s nginx.Statement, want syntax, where Context) error {
	switch {
	case want.where&where == 0:
		return s.Errorf("nginx does not allow this directive here")
	case len(s.Args) < want.least || len(s.Args) > want.most:
		return s.Errorf("wrong number of arguments; is a \";\" missing?")
	case slices.Contains(blockDirectives, s.Name) != (s.Block != nil):
		return s.Errorf("braces are missing or out of place")
	}
	return nil
}

// Globs is a list of names, in which * stands for any text.
type Globs []string

// NewGlobs splits a list at its spaces.
func NewGlobs(list string) Globs { return strings.Fields(list) }

// Has reports whether a name is in the list.
func (g Globs) Has(name string) bool {
	return slices.ContainsFunc(g, func(glob string) bool {
		matched, _ := path.Match(glob, name)
		return matched
	})
}
