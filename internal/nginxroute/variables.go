package nginxroute

import (
	"crypto/tls"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddylimits/caddy-limits/internal/nginx"
)

// siteVariables are those that depend on the settings in force, the upstream or the response.
var siteVariables = map[string]func(*request) string{
	"document_root":    (*request).documentRoot,
	"request_filename": (*request).fileName,
	"realpath_root": func(req *request) string {
		resolved, _ := filepath.EvalSymlinks(req.documentRoot()) // empty if it is not there
		return resolved
	},
	"fastcgi_script_name": func(req *request) string { script, _ := req.splitScript(); return script },
	"fastcgi_path_info":   func(req *request) string { _, info := req.splitScript(); return info },
	"uri_type":            (*request).contentType,

	"proxy_host":             ofUpstream(func(u *upstreamCall) string { return u.host }),
	"proxy_port":             ofUpstream((*upstreamCall).port),
	"proxy_address":          ofUpstream(func(u *upstreamCall) string { return u.address("80") }),
	"proxy_tls_address":      ofUpstream(func(u *upstreamCall) string { return u.address("443") }),
	"upstream_addr":          fromCaddy("http.reverse_proxy.upstream.hostport"),
	"upstream_status":        fromCaddy("http.reverse_proxy.status_code"),
	"upstream_header_time":   secondsFromCaddy("http.reverse_proxy.upstream.latency"),
	"upstream_response_time": secondsFromCaddy("http.reverse_proxy.duration"),
	"upstream_cache_status":  func(*request) string { return "" }, // as in nginx with no cache

	"body_bytes_sent": func(req *request) string { return strconv.Itoa(req.response.size) },
	"bytes_sent":      func(req *request) string { return strconv.Itoa(req.response.headSize() + req.response.size) },
	"request_length": func(req *request) string {
		_, _, head := headSize(req.http)
		return strconv.FormatInt(head+max(req.http.ContentLength, req.body.size), 10)
	},

	"request_id":    func(req *request) string { return strings.ReplaceAll(fromCaddy("http.request.uuid")(req), "-", "") },
	"nginx_version": func(*request) string { return "caddy" },
	"pid":           func(*request) string { return strconv.Itoa(os.Getpid()) },
	"pipe":          func(*request) string { return "." },
	"date_gmt":      func(*request) string { return time.Now().UTC().Format("Monday, 02-Jan-2006 15:04:05 GMT") },
	"ssl_cipher": func(req *request) string {
		if req.http.TLS == nil {
			return ""
		}
		return tls.CipherSuiteName(req.http.TLS.CipherSuite)
	},

	// empty_gif is the body that the directive of that name sends: one transparent pixel.
	"empty_gif": func(*request) string {
		return "GIF89a\x01\x00\x01\x00\x80\x01\x00\x00\x00\x00\xff\xff\xff!\xf9\x04\x01\x00\x00\x01\x00,\x00\x00\x00\x00\x01\x00\x01\x00\x00\x02\x02L\x01\x00;"
	},
	// and_query is "&" and the query if there is one, which rewrite adds to a new query.
	"and_query": func(req *request) string { return strings.TrimSuffix("&"+req.http.URL.RawQuery, "&") },
}

func ofUpstream(get func(*upstreamCall) string) func(*request) string {
	return func(req *request) string {
		if req.upstream == nil {
			return ""
		}
		return get(req.upstream)
	}
}

func fromCaddy(placeholder string) func(*request) string {
	return func(req *request) string {
		value, _ := req.replacer.Get(placeholder)
		return caddy.ToString(value)
	}
}

func secondsFromCaddy(placeholder string) func(*request) string {
	return func(req *request) string {
		value, _ := req.replacer.Get(placeholder)
		if d, known := value.(time.Duration); known {
			return strconv.FormatFloat(d.Seconds(), 'f', 3, 64)
		}
		return ""
	}
}

// HasVariable reports whether a site with an nginx block offers the variable as {nginx.NAME}. The
// limits app offers the others.
func HasVariable(name string) bool { return siteVariables[name] != nil }

func isGroup(name string) bool { return len(name) == 1 && name >= "1" && name <= "9" }

func (req *request) placeholder(key string) (any, bool) {
	if family, name, _ := strings.Cut(key, "."); family == "nginx" || family == "limits" {
		return req.variable(strings.ToLower(name))
	}
	return nil, false
}

// variable returns the value of any of nginx's variables. A placeholder may ask for it while
// another variable is being worked out.
func (req *request) variable(name string) (value string, known bool) {
	if value, known = req.siteVariable(name); known {
		return value, true
	}
	template := req.engine.Variables.Named(name)
	if template == nil {
		return "", false
	}
	req.limits.Point(req.http, req.vars)
	value = template.Text(&req.limits.Request)
	req.reportVariableFault()
	return value, true
}

// appendVariable is variable for handlers and logs, which have a buffer and interrupt no other variable.
func (req *request) appendVariable(dst []byte, name string) []byte {
	if value, known := req.siteVariable(name); known {
		return append(dst, value...)
	}
	if template := req.engine.Variables.Named(name); template != nil {
		req.limits.Point(req.http, req.vars)
		dst = template.Append(dst, &req.limits.Request)
		req.reportVariableFault()
	}
	return dst
}

// siteVariable returns a variable that the limits app does not work out.
func (req *request) siteVariable(name string) (value string, known bool) {
	switch get := siteVariables[name]; {
	case name == "remote_port" && req.hasRealIP:
		return req.realPort, true
	case isGroup(name):
		value, _ = req.vars[groupVar+name].(string)
		return value, true
	case get != nil:
		return get(req), true
	}
	return "", false
}

func (req *request) reportVariableFault() {
	if req.limits.Err != nil {
		req.limits.Fault(nginx.Position{}, req.limits.Err, 0)
	}
}
