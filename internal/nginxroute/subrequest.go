package nginxroute

import (
	"context"
	"maps"
	"net/http"
	"net/url"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddylimits/caddy-limits/internal/caddycompat"
)

// subrequest returns a request for another path, with no query or body. As in nginx it has the
// headers and variables of req, and $request_uri and $request_method stay req's.
func (req *request) subrequest(path string, answer *subresponse) *request {
	parent := req.http.Context()
	r := req.http.Clone(context.WithValue(parent, caddyhttp.ErrorCtxKey, nil))
	if sent, ok := parent.Value(caddyhttp.OriginalRequestCtxKey).(http.Request); ok {
		r.URL, r.RequestURI = new(*sent.URL), sent.RequestURI
	}
	r = caddyhttp.PrepareRequest(r, caddy.NewReplacer(), answer, caddycompat.ServerOf(parent))
	*r.URL, r.Body, r.ContentLength = url.URL{Path: path}, http.NoBody, 0
	vars := caddycompat.Vars(r)
	maps.Copy(vars, req.vars)
	vars[reroutedVar] = "yes"
	delete(vars, locationOfferedVar)
	sub := &request{isAuthCheck: true, hasRealIP: req.hasRealIP, realPort: req.realPort, body: requestBody{dropped: true}}
	sub.siteRoutes = req.siteRoutes
	sub.response = response{header: answer.header, edited: true} // nginx adds no headers to a subrequest's response
	return sub.begin(r, req.engine, req.site)
}

// subresponse keeps a subrequest's status and headers, and drops its body.
type subresponse struct {
	header http.Header
	status int
}

func (w *subresponse) Header() http.Header { return w.header }
func (w *subresponse) FlushError() error   { return nil }

func (w *subresponse) WriteHeader(status int) {
	if w.status == 0 && status >= http.StatusOK {
		w.status = status
	}
}

func (w *subresponse) Write(body []byte) (int, error) {
	w.WriteHeader(http.StatusOK)
	return len(body), nil
}
