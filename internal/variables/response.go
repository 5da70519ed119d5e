package variables

import (
	"net/http"
	"strconv"
	"strings"
	"time"
)

// Response is the answer to a request, as variables see it.
type Response struct {
	Status int
	// Header is that of the http.ResponseWriter, which also holds the trailers once the body is written.
	Header http.Header
}

// The Caddy variables in which our handlers leave values. They outlast the handlers, so that an
// access log can read them.
const (
	// LimitRateVar holds the limit_rate in force, as an int64.
	LimitRateVar = "limits.limit_rate"
	// ServerNameVar, a string, takes the place of the site's first name.
	ServerNameVar = "limits.server_name"
	// StatusVar, an int, takes the place of the status that Caddy knows of.
	StatusVar = "limits.status"
	// UpstreamHeadersVar and ResponseHeadersVar, each an http.Header, take the place of the headers
	// that Caddy received from the upstream and sends to the client.
	UpstreamHeadersVar = "limits.upstream_headers"
	ResponseHeadersVar = "limits.response_headers"
)

// StatusPlaceholder is the one that Caddy sets only for its access log. The engine sets it sooner.
const StatusPlaceholder = "http.response.status"

// statusPlaceholders are where Caddy keeps a status, the one nearest to the client first.
var statusPlaceholders = []string{StatusPlaceholder, "http.error.status_code", "http.intercept.status_code", "http.reverse_proxy.status_code"}

// status is $status. As in nginx it is 000 until there is a response.
var status = part{Uses: Uses{Needs: NeedsResponse}, append: func(dst []byte, r *Request) []byte {
	code := r.Response.Status
	if code == 0 {
		code, _ = r.Vars[StatusVar].(int)
	}
	for i := 0; code == 0 && i < len(statusPlaceholders); i++ {
		value, _ := replacer(r.HTTP).Get(statusPlaceholders[i])
		code, _ = value.(int)
	}
	if code == 0 {
		return append(dst, "000"...)
	}
	return strconv.AppendInt(dst, int64(code), 10)
}}

// responseHeader is a header or trailer of Request.Response. Where that does not have it, it comes
// from the header in a Caddy variable, or else from one of a family of Caddy's placeholders.
func responseHeader(name, caddyVar, placeholders string) part {
	name = http.CanonicalHeaderKey(strings.ReplaceAll(name, "_", "-"))
	trailer, placeholder := http.TrailerPrefix+name, placeholders+name
	return part{Uses: Uses{Needs: NeedsResponse | NeedsSecrecy}, append: func(dst []byte, r *Request) []byte {
		if lines := r.Response.Header[trailer]; lines != nil {
			return appendJoined(dst, lines, ", ")
		}
		if lines := r.Response.Header[name]; lines != nil {
			return appendJoined(dst, lines, ", ")
		}
		if header, ok := r.Vars[caddyVar].(http.Header); ok {
			return appendJoined(dst, header[name], ", ")
		}
		value, _ := replacer(r.HTTP).GetString(placeholder)
		return append(dst, value...)
	}}
}

// upstreamCookie is $upstream_cookie_NAME.
func upstreamCookie(name string) part {
	return part{Uses: Uses{Needs: NeedsResponse | NeedsSecrecy}, append: func(dst []byte, r *Request) []byte {
		header, ok := r.Vars[UpstreamHeadersVar].(http.Header)
		if !ok {
			header = r.Response.Header
		}
		lines := header["Set-Cookie"]
		if header == nil {
			joined, _ := replacer(r.HTTP).GetString("http.reverse_proxy.header.Set-Cookie")
			lines = strings.Split(joined, ",")
		}
		for _, line := range lines {
			pair, _, _ := strings.Cut(line, ";")
			if value, found := cookieValue(pair, name); found {
				return append(dst, value...)
			}
		}
		return dst
	}}
}

// ofResponse returns the variable for a header or cookie of the response.
func ofResponse(name string) (part, bool) {
	if field, ok := strings.CutPrefix(name, "upstream_http_"); ok && field != "" {
		return responseHeader(field, UpstreamHeadersVar, "http.reverse_proxy.header."), true
	}
	if field, ok := strings.CutPrefix(name, "sent_http_"); ok && field != "" {
		return responseHeader(field, ResponseHeadersVar, "http.response.header."), true
	}
	if field, ok := strings.CutPrefix(name, "upstream_cookie_"); ok && field != "" {
		return upstreamCookie(field), true
	}
	return part{}, false
}

var requestTime = part{append: func(dst []byte, r *Request) []byte {
	var elapsed time.Duration
	if start, ok := r.Vars["start_time"].(time.Time); ok { // Caddy's own variable
		elapsed = time.Since(start)
	}
	return appendSeconds(dst, elapsed.Milliseconds())
}}

var limitRate = part{append: func(dst []byte, r *Request) []byte {
	rate, _ := r.Vars[LimitRateVar].(int64)
	return strconv.AppendInt(dst, rate, 10)
}}

// caddyVar is a variable that the engine keeps as text in the Caddy variable of the same name.
func caddyVar(name string) part {
	return part{append: func(dst []byte, r *Request) []byte {
		text, _ := r.Vars[name].(string)
		return append(dst, text...)
	}}
}
