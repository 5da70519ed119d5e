package nginxroute

import (
	"cmp"
	"io/fs"
	"net/http"
	"net/url"
	"strconv"
	"strings"

	"golang.org/x/net/http/httpguts"
)

// build makes out the request that nginx would send.
func (u *Upstream) build(out *http.Request, req *request) (err error) {
	p, isProxy := u.protocol, u.Protocol == "proxy"
	if isWebSocketOverConnect(out) { // its body is the connection
		out.Header, out.URL = u.headers(out, req), u.target(req)
		out.Header[":protocol"] = req.http.Header[":protocol"]
		return nil
	}
	if req.isAuthCheck && p.gateway == nil {
		out.Method = http.MethodGet
	}
	if method := proxyMethod.of(req); isProxy && method != nil {
		out.Method = method.value(req)
	}
	// A gateway must be told the body's length first.
	if out.Body, out.ContentLength, err = req.bodyForBackend(p.buffersBody.of(req) || p.gateway != nil && out.ContentLength < 0); err != nil {
		return err
	}
	if body := proxyBody.of(req); isProxy && body != nil {
		out.Body, out.ContentLength = bodyOf(body.value(req))
	} else if !p.passBody.of(req) {
		out.Body, out.ContentLength = http.NoBody, 0
	}
	if out.ContentLength >= 0 {
		out.TransferEncoding, out.Trailer = nil, nil
	}
	if p.gateway != nil && req.fileName() == "" { // the script would be outside its alias
		return fileError(fs.ErrNotExist)
	}
	if p.gateway != nil {
		req.upstream.params, out.Header = req.params(p, out.ContentLength), http.Header{}
		return nil
	}
	out.Header, out.URL = u.headers(out, req), u.target(req)
	return nil
}

// headers returns the backend's headers, and sets out's Host.
func (u *Upstream) headers(out *http.Request, req *request) http.Header {
	header, fields := http.Header{}, u.protocol.fields.of(req)
	if u.protocol.passHeaders.of(req) {
		header = req.http.Header.Clone()
	}
	for _, name := range []string{"Connection", "Upgrade", "Expect", "Keep-Alive", "Content-Length"} {
		delete(header, name)
	}
	for _, set := range fields {
		delete(header, set.name)
	}
	for _, set := range fields {
		// A decoded variable such as $uri may hold a line break.
		if value := strings.Map(escapeControl, set.value.value(req)); value != "" {
			header[set.name] = append(header[set.name], value)
		}
	}
	out.Host = cmp.Or(header.Get("Host"), req.upstream.host, out.Host)
	// reverse_proxy removes any header that Connection names, and a client may have chosen its value.
	upgrades := httpguts.HeaderValuesContainsToken(header["Connection"], "upgrade")
	for _, name := range []string{"Host", "Connection", "Content-Length"} {
		delete(header, name)
	}
	if upgrades {
		header["Connection"] = []string{"Upgrade"}
	}
	if out.ContentLength > 0 {
		header["Content-Length"] = []string{strconv.FormatInt(out.ContentLength, 10)}
	}
	for _, name := range []string{"X-Forwarded-For", "X-Forwarded-Proto", "X-Forwarded-Host"} {
		if header.Get(name) == "" {
			header[name] = nil // or reverse_proxy would add its own
		}
	}
	return header
}

func escapeControl(r rune) rune {
	if r < ' ' && r != '\t' || r == 0x7f {
		return ' '
	}
	return r
}

// target returns the backend's URI.
func (u *Upstream) target(req *request) *url.URL {
	own := req.http.URL
	uri := u.uri.value(req)
	sent, _ := req.variable("request_uri")
	switch {
	case u.Strip != "":
		uri += escapeBytes(strings.TrimPrefix(req.uri(), u.Strip), unsafeInPath)
	case uri != "":
		return parseTarget(uri)
	case own.Path == req.firstPath:
		uri, _, _ = strings.Cut(sent, "?")
	default:
		uri = escapeBytes(req.uriForBackend(), unsafeInPath)
	}
	if own.RawQuery != "" || own.ForceQuery && strings.HasSuffix(sent, "?") && u.Strip == "" {
		uri += "?" + own.RawQuery
	}
	return parseTarget(uri)
}

// parseTarget returns a URL that Go sends as uri, with only what cannot be in a request line escaped.
func parseTarget(uri string) *url.URL {
	raw, query, hasQuery := strings.Cut(escapeBytes(uri, ""), "?")
	if !strings.HasPrefix(raw, "/") {
		raw = "/" + raw
	}
	target := &url.URL{Path: raw, RawPath: raw, RawQuery: query, ForceQuery: hasQuery && query == ""}
	if decoded, err := url.PathUnescape(raw); err == nil {
		target.Path = decoded
	}
	if target.EscapedPath() != raw { // Go would escape it all anew, and lose a %2F
		target.RawPath = escapeBytes(raw, strings.Replace(unsafeInPath, "%", "", 1))
	}
	return target
}
