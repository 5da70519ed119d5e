package variables

import (
	"maps"
	"net/http"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddylimits/caddy-limits/internal/location"
)

// public is a variable that may be shown to operators.
func public(get func(*http.Request) string) part {
	return part{append: func(dst []byte, r *Request) []byte { return append(dst, get(r.HTTP)...) }}
}

// secret is a variable that may hold a credential.
func secret(get func(*http.Request) string) part {
	return part{Uses: Uses{Needs: NeedsSecrecy}, append: func(dst []byte, r *Request) []byte { return r.appendSecret(dst, get(r.HTTP)) }}
}

func (r *Request) appendSecret(dst []byte, value string) []byte {
	r.key.secret = r.key.secret || value != ""
	return append(dst, value...)
}

func choose(condition bool, yes, no string) string {
	if condition {
		return yes
	}
	return no
}

var (
	uri  = public(func(r *http.Request) string { return location.Normalize(r.URL.Path) })
	args = field(Uses{}, func(dst []byte, r *Request) []byte { return append(dst, r.HTTP.URL.RawQuery...) })

	hostname = func() string {
		name, _ := os.Hostname()
		return strings.ToLower(name)
	}()
)

var builtins = map[string]part{
	"binary_remote_addr":  address(NeedsClient, true, (*Request).Client),
	"remote_addr":         address(NeedsClient, false, (*Request).Client),
	"remote_port":         port(remotePort),
	"remote_user":         remoteUser,
	"realip_remote_addr":  address(NeedsPeer, false, socketPeerAddress),
	"proxy_protocol_addr": proxyProtocolAddress,
	"server_addr":         {append: appendServerAddress},
	"server_port":         port(serverPort),
	"server_protocol":     public(func(r *http.Request) string { return r.Proto }),
	"hostname":            public(func(*http.Request) string { return hostname }),
	"upstream_addr": {Uses: Uses{Needs: NeedsUpstream}, append: func(dst []byte, r *Request) []byte {
		return append(dst, r.Upstream.Address...)
	}},

	"uri":            uri,
	"document_uri":   uri,
	"args":           args,
	"query_string":   args,
	"is_args":        public(func(r *http.Request) string { return choose(r.URL.RawQuery != "", "?", "") }),
	"request_uri":    secret(requestURI),
	"request":        {Uses: Uses{Needs: NeedsSecrecy}, append: appendRequestLine},
	"request_method": public(func(r *http.Request) string { return r.Method }),
	"content_type":   header("content-type"),
	"content_length": public(func(r *http.Request) string { return r.Header.Get("Content-Length") }),

	"scheme": public(func(r *http.Request) string { return choose(r.TLS != nil, "https", "http") }),
	"https":  public(func(r *http.Request) string { return choose(r.TLS != nil, "on", "") }),
	"http2":  public(func(r *http.Request) string { return choose(r.ProtoMajor == 2, choose(r.TLS != nil, "h2", "h2c"), "") }),
	"http3":  public(func(r *http.Request) string { return choose(r.ProtoMajor == 3, "h3", "") }),

	"ssl_server_name":        sslServerName,
	"ssl_protocol":           sslProtocol,
	"ssl_client_verify":      sslClientVerify,
	"ssl_client_s_dn":        sslClientSubject,
	"ssl_client_i_dn":        sslClientIssuer,
	"ssl_client_serial":      sslClientSerial,
	"ssl_client_fingerprint": sslClientFingerprint,
}

// redefinable are the variables whose names a geo, a map or a regex group may take for itself.
// Configs often do, as in "map $plan $limit_rate".
var redefinable = map[string]part{
	"realip_remote_port":        port(socketPeerPort),
	"proxy_protocol_port":       port(proxyProtocolPort),
	"proxy_add_x_forwarded_for": proxyAddForwardedFor,
	"invalid_referer":           invalidReferer,

	"status":              status,
	"request_time":        requestTime,
	"limit_rate":          limitRate,
	"limit_req_status":    caddyVar("limit_req_status"),
	"limit_window_status": caddyVar("limit_window_status"),
	"limit_conn_status":   caddyVar("limit_conn_status"),
}

// setBuiltins are the variables that need the Set's help.
var setBuiltins = []string{"host", "server_name", "time_iso8601", "time_local", "msec"}

// Names lists the built-in variables, apart from families such as $http_NAME.
func Names() []string {
	return slices.Concat(slices.Collect(maps.Keys(builtins)), slices.Collect(maps.Keys(redefinable)), setBuiltins)
}

// isReserved reports whether a config may not define a variable of that name.
func isReserved(name string) bool {
	_, found := builtins[name]
	return found || slices.Contains(setBuiltins, name)
}

// isRequestField reports whether the name is that of a header, argument or cookie.
func isRequestField(name string) bool {
	family, field, _ := strings.Cut(name, "_")
	return field != "" && (family == "http" || family == "arg" || family == "cookie")
}

func (s *Set) builtin(name string) (part, bool) {
	clock := func(layout string) part {
		return part{append: func(dst []byte, _ *Request) []byte { return s.Now().AppendFormat(dst, layout) }}
	}
	switch name {
	case "host":
		return part{append: func(dst []byte, r *Request) []byte {
			if host := Host(r.HTTP); host != "" {
				return append(dst, host...)
			}
			return s.appendServerName(dst, r)
		}}, true
	case "server_name":
		return part{append: s.appendServerName}, true
	case "time_iso8601":
		return clock("2006-01-02T15:04:05-07:00"), true
	case "time_local":
		return clock("02/Jan/2006:15:04:05 -0700"), true
	case "msec":
		return part{append: func(dst []byte, _ *Request) []byte { return appendSeconds(dst, s.Now().UnixMilli()) }}, true
	}
	switch family, field, _ := strings.Cut(name, "_"); {
	case field == "":
	case family == "http":
		return header(field), true
	case family == "arg":
		return argument(field), true
	case family == "cookie":
		return cookie(field), true
	}
	if found, ok := ofResponse(name); ok {
		return found, true
	}
	if found, ok := redefinable[name]; ok {
		return found, true
	}
	found, ok := builtins[name]
	return found, ok
}

func (s *Set) appendServerName(dst []byte, r *Request) []byte {
	if name, ok := r.Vars[ServerNameVar].(string); ok {
		return append(dst, name...)
	}
	return append(dst, s.ServerName(r.HTTP)...)
}

// appendSeconds appends milliseconds as seconds with three decimals.
func appendSeconds(dst []byte, milliseconds int64) []byte {
	return strconv.AppendFloat(dst, float64(milliseconds)/1000, 'f', 3, 64)
}

// Host returns the request's host in lower case, without a port or a trailing dot.
func Host(r *http.Request) string {
	host := r.Host
	if colon := strings.LastIndexByte(host, ':'); colon > strings.LastIndexByte(host, ']') {
		host = host[:colon]
	}
	return strings.ToLower(strings.TrimSuffix(host, "."))
}

// original returns the method and the target that the client sent, before any rewrite.
func original(r *http.Request) (method, target string) {
	sent, ok := r.Context().Value(caddyhttp.OriginalRequestCtxKey).(http.Request)
	if !ok {
		return r.Method, r.URL.RequestURI()
	}
	if sent.RequestURI == "" {
		return sent.Method, sent.URL.RequestURI()
	}
	return sent.Method, sent.RequestURI
}

// requestURI returns the path and query as the client sent them.
func requestURI(r *http.Request) string {
	_, target := original(r)
	_, rest, absolute := strings.Cut(target, "://")
	if target[0] == '/' || !absolute {
		return target
	}
	if start := strings.IndexAny(rest, "/?"); start >= 0 {
		return rest[start:]
	}
	return "/"
}

func appendRequestLine(dst []byte, r *Request) []byte {
	method, target := original(r.HTTP)
	r.key.secret = true
	return appendJoined(dst, []string{method, target, r.HTTP.Proto}, " ")
}
