package model

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/nginxroute"
)

// Content returns the directive that answers sc's requests, or nil if files do.
func (sc *Scope) Content() *nginx.Statement {
	if sc.Handler != nil {
		return sc.Handler
	}
	return sc.Location().Handler
}

// ServesFiles reports whether some request may get as far as a file in sc.
func (sc *Scope) ServesFiles() bool {
	_, leaves := sc.AlwaysLeaves()
	return sc.Context&(InHTTP|InServer|InServerIf) == 0 && sc.Content() == nil && !leaves && !sc.DeniesAll()
}

// IsUpstream reports whether a handler passes requests to a backend.
func IsUpstream(handler *nginx.Statement) bool {
	return handler != nil && strings.HasSuffix(handler.Name, "_pass")
}

// IsGateway reports whether a handler gives its backend CGI variables.
func IsGateway(handler *nginx.Statement) bool {
	protocol := ProtocolOf(handler.Name)
	return IsUpstream(handler) && protocol != "" && protocol != "proxy" && protocol != "grpc"
}

// HasBody reports whether a step is a return that has a media type.
func HasBody(st Step) bool {
	return st.Name == "return" && IsStatus(st.Args[0]) && st.Args[0] != "204" && st.Args[0] != "304" &&
		(st.Args[0] < "300" || len(st.Args) == 2 && st.Args[1] != "" && !IsRedirectStatus(st.Args[0]))
}

// IsRedirectStatus reports whether return takes a URL after the status.
func IsRedirectStatus(code string) bool {
	return slices.Contains([]string{"301", "302", "303", "307", "308"}, code)
}

// A DocumentRoot says where a location's files are.
type DocumentRoot struct {
	nginx.Statement // the root or alias; it has no name where nginx's default is in force
	Folder          string
	// Prefix is the part of the path that an alias stands for.
	Prefix string
}

// RootOf returns the root or alias in force.
func RootOf(sc *Scope) DocumentRoot {
	st, ok := sc.Last("root")
	switch owner := sc.Owner("root"); {
	case !ok:
		return DocumentRoot{Folder: "html"}
	case st.Name == "root":
		return DocumentRoot{Statement: st, Folder: cmp.Or(strings.TrimSuffix(st.Args[0], "/"), "/")}
	case owner.IsRegex():
		return DocumentRoot{st, st.Args[0], nginxroute.WholePath}
	default:
		return DocumentRoot{st, st.Args[0], owner.Pattern}
	}
}

// MediaTypes returns the table in force, by extension.
func (sc *Scope) MediaTypes() map[string]string {
	if sc.Owner("types") == nil {
		return nginxroute.StandardTypes()
	}
	table := map[string]string{}
	for _, st := range sc.All("types") {
		for _, entry := range st.Block {
			if entry.Name == "standard" {
				maps.Copy(table, nginxroute.StandardTypes())
			}
			for _, extension := range entry.Args {
				table[strings.ToLower(extension)] = entry.Name
			}
		}
	}
	return table
}

// assumeTypes gives the http level the media types that it has not stated: nginx's own three in a
// whole configuration, and around a fragment those of the usual nginx.conf.
func (cfg *Config) assumeTypes() {
	assume := func(s nginx.Statement) {
		if cfg.HTTP.Owner(s.Name) == nil && len(cfg.Servers) > 0 {
			cfg.HTTP.addOwn(s)
		}
	}
	if !cfg.Whole {
		assume(nginx.Statement{Name: "default_type", Args: []string{"application/octet-stream"}})
		return
	}
	assume(nginx.Statement{Name: "types", Block: []nginx.Statement{
		{Name: "text/html", Args: []string{"html"}}, {Name: "image/gif", Args: []string{"gif"}}, {Name: "image/jpeg", Args: []string{"jpg"}},
	}})
}

// AsksPassword reports whether auth_basic is in force.
func (sc *Scope) AsksPassword() bool {
	return sc.Value("auth_basic", "off") != "off" && len(sc.All("auth_basic_user_file")) > 0
}

// AsksService reports whether auth_request is in force.
func (sc *Scope) AsksService() bool { return sc.Value("auth_request", "off") != "off" }

// Authenticates reports whether either is.
func (sc *Scope) Authenticates() bool { return sc.AsksPassword() || sc.AsksService() }

// SatisfiesAny reports whether authentication lets in a client that the access rules do not.
func (sc *Scope) SatisfiesAny() bool {
	return sc.Value("satisfy", "all") == "any" && sc.Authenticates()
}

// Parameter returns the value of a statement's NAME=VALUE.
func Parameter(st nginx.Statement, name, otherwise string) string {
	for _, arg := range st.Args {
		if value, ok := strings.CutPrefix(arg, name+"="); ok {
			return value
		}
	}
	return otherwise
}

// FormatName returns the name of an access_log's format.
func FormatName(st nginx.Statement) string {
	if len(st.Args) > 1 && !strings.Contains(st.Args[1], "=") {
		return st.Args[1]
	}
	return "combined"
}
