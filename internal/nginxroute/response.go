package nginxroute

import (
	"io"
	"maps"
	"net"
	"net/http"
	"net/url"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddylimits/caddy-limits/internal/engine"
	"github.com/caddylimits/caddy-limits/internal/variables"
)

// response is what has been sent to the client.
type response struct {
	status, size int
	header       http.Header
	// edited is set while a responseWriter stands between the handlers and the client.
	edited bool
}

func (r *response) headSize() int {
	size := len("HTTP/1.1 200 \r\n\r\n") + len(http.StatusText(r.status))
	for name, values := range r.header {
		for _, value := range values {
			size += len(name) + len(value) + len(": \r\n")
		}
	}
	return size
}

// respond runs next, and edits its response by the settings that are in force when it starts.
func (req *request) respond(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	if req.response.edited {
		return next.ServeHTTP(w, r)
	}
	header := w.Header()
	if req.failed != nil { // an error page has its own location's headers
		clear(header)
		maps.Copy(header, req.failed.header)
	}
	req.response = response{header: header, edited: true}
	writer := &responseWriter{ResponseWriter: w, req: req}
	err := next.ServeHTTP(writer, r)
	req.response.edited = false
	switch {
	case writer.started:
		return err
	case err == nil || req.failed != nil: // Caddy would give a page that fails the first error's status
		writer.WriteHeader(engine.StatusOf(err))
		return nil
	}
	// Caddy writes the status itself if no error page does, so the headers must be there already.
	req.failed = &failure{header: header.Clone(), url: *r.URL}
	req.editHeader(engine.StatusOf(err))
	return err
}

type responseWriter struct {
	http.ResponseWriter
	req     *request
	started bool
}

func (w *responseWriter) WriteHeader(status int) {
	if !w.started && (status >= http.StatusOK || status == http.StatusSwitchingProtocols) {
		w.started = true
		w.req.editHeader(status)
	}
	w.ResponseWriter.WriteHeader(status)
}

func (w *responseWriter) start() {
	if !w.started {
		w.WriteHeader(http.StatusOK)
	}
}

func (w *responseWriter) Write(body []byte) (int, error) {
	w.start()
	return w.ResponseWriter.Write(body)
}

// ReadFrom keeps sendfile within reach.
func (w *responseWriter) ReadFrom(body io.Reader) (int64, error) {
	w.start()
	return io.Copy(w.ResponseWriter, body)
}

func (w *responseWriter) FlushError() error {
	w.start()
	return http.NewResponseController(w.ResponseWriter).Flush()
}

func (w *responseWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

// setStatus gives $status its value.
func (req *request) setStatus(status int) {
	req.response.status = status
	req.replacer.Set(variables.StatusPlaceholder, status)
}

// editHeader does what nginx's header filters do, in their order.
func (req *request) editHeader(status int) {
	req.setStatus(status)
	header := req.response.header
	req.editMoreHeaders(header, status)
	req.addHeaders(header, status)
	req.addCharset(header, status)
	req.makeRedirectAbsolute(header)
}

var (
	charset         = defineValue("charset", nil, (*compiler).text)
	charsetTypes    = defineWords("charset_types", "text/xml", "text/plain", "text/vnd.wap.wml", "application/javascript", "application/rss+xml")
	overrideCharset = defineFlag("override_charset", false)
)

// mediaType returns a Content-Type without its parameters, in lower case.
func mediaType(header http.Header) string {
	bare, _, _ := strings.Cut(header.Get("Content-Type"), ";")
	return strings.ToLower(strings.TrimSpace(bare))
}

func (req *request) addCharset(header http.Header, status int) {
	name := charset.of(req).value(req)
	if name == "" || name == "off" || status == http.StatusMovedPermanently || status == http.StatusFound {
		return
	}
	media, types := mediaType(header), charsetTypes.of(req)
	if media == "" || media != "text/html" && !types.has(media) && !types.has("*") {
		return
	}
	if written := header["Content-Type"]; overrideCharset.of(req) || !strings.Contains(strings.ToLower(written[0]), "charset=") {
		bare, _, _ := strings.Cut(written[0], ";")
		header["Content-Type"] = append([]string{bare + "; charset=" + name}, written[1:]...)
	}
}

var (
	absoluteRedirect     = defineFlag("absolute_redirect", true)
	serverNameInRedirect = defineFlag("server_name_in_redirect", false)
	portInRedirect       = defineFlag("port_in_redirect", true)
)

// makeRedirectAbsolute puts the site's own address before a path, as nginx does. Without that, a
// client could make a redirect to its own path read //other.example.
func (req *request) makeRedirectAbsolute(header http.Header) {
	target := header["Location"]
	if len(target) == 0 || !strings.HasPrefix(target[0], "/") || !absoluteRedirect.of(req) || req.backendChoseLocation() {
		return
	}
	scheme, usualPort := "http", "80"
	if req.http.TLS != nil {
		scheme, usualPort = "https", "443"
	}
	host := variables.Host(req.http)
	if serverNameInRedirect.of(req) {
		host, _ = req.variable("server_name")
	}
	localHost, port, _ := net.SplitHostPort(localAddress(req.http))
	if host == "" && strings.Contains(localHost, ":") {
		host = "[" + localHost + "]"
	} else if host == "" {
		host = localHost
	}
	if port != "" && port != usualPort && portInRedirect.of(req) {
		host += ":" + port
	}
	header["Location"] = append([]string{scheme + "://" + host + target[0]}, target[1:]...)
}

func localAddress(r *http.Request) string {
	if address := variables.LocalAddr(r); address != nil {
		return address.String()
	}
	return ""
}

// backendChoseLocation reports whether the response's Location is a backend's, which nginx leaves be.
func (req *request) backendChoseLocation() bool {
	if req.upstream != nil {
		return req.upstream.keepsLocation
	}
	_, proxied := req.replacer.Get("http.reverse_proxy.status_code") // by a reverse_proxy on its own
	return proxied
}

// failure is what a request had when it ended in an error, for its error page.
type failure struct {
	header  http.Header
	url     url.URL
	resumed bool
}

// resumeAfterError gives handle_errors the URI that failed, where Caddy gives it the one first sent.
func (req *request) resumeAfterError() {
	if req.failed != nil && !req.failed.resumed {
		*req.http.URL, req.failed.resumed = req.failed.url, true
	}
}
