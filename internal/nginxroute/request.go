package nginxroute

import (
	"errors"
	"net/http"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddylimits/caddy-limits/internal/caddycompat"
	"github.com/caddylimits/caddy-limits/internal/engine"
	"github.com/caddylimits/caddy-limits/internal/location"
	"github.com/caddylimits/caddy-limits/internal/lookup"
	"github.com/caddylimits/caddy-limits/internal/variables"
)

// request is what the modules of this package know of one request, from its site's nginx block on.
type request struct {
	http     *http.Request
	vars     map[string]any
	replacer *caddy.Replacer
	engine   *engine.Engine
	limits   *engine.RequestState

	site, block settings
	firstPath   string // before any rewrite
	// siteRoutes are the handlers after the site's block, where a reroute starts again.
	siteRoutes caddyhttp.Handler

	// realPort is the client's port, perhaps empty, once a proxy's header has given its address.
	realPort    string
	hasRealIP   bool
	isAuthCheck bool // it is the subrequest of an auth_request

	found    foundFile
	body     requestBody
	upstream *upstreamCall // the latest, or nil

	response response
	failed   *failure // set once it has ended in an error
}

// requestVar is the Caddy variable that holds the *request.
const requestVar = "nginx.request"

// begin ties req to a request, with its site's settings in force.
func (req *request) begin(r *http.Request, e *engine.Engine, site settings) *request {
	req.http, req.vars, req.replacer, req.engine, req.site = r, caddycompat.Vars(r), caddycompat.Replacer(r), e, site
	req.vars[requestVar] = req
	req.replacer.Map(req.placeholder) // before the engine's, so that a variable has one value in the site
	req.limits, _ = e.StateOf(r)
	offerLocationPlaceholders(r)
	req.use(nil)
	return req
}

// requestOf returns nil for a request that has met no nginx block.
func requestOf(r *http.Request) *request {
	req, _ := caddycompat.Vars(r)[requestVar].(*request)
	if req != nil {
		req.http = r
	}
	return req
}

var errNoBlock = errors.New(`the site needs an "nginx" line before this one`)

// needRequest is requestOf for the modules that cannot work without an nginx block.
func needRequest(r *http.Request) (*request, error) {
	if req := requestOf(r); req != nil {
		return req, nil
	}
	return nil, caddyhttp.Error(http.StatusInternalServerError, errNoBlock)
}

var (
	serverName = define("server_name", 1, many, nil, func(c *compiler, _ any, args []string) any {
		c.serverNames = append(c.serverNames, args...)
		return strings.TrimPrefix(c.serverNames[0], ".")
	})
	validReferers = defineValidReferers()
)

// defineValidReferers compiles each line together with those before it, since they make one list.
func defineValidReferers() setting[referers] {
	return define("valid_referers", 1, many, referers{}, func(c *compiler, earlier referers, args []string) referers {
		all := referers{args: append(earlier.args, args...)}
		var err error
		all.list, err = lookup.NewReferers(all.args, c.serverNames)
		c.check(err)
		return all
	})
}

type referers struct {
	args []string
	list *lookup.Referers
}

// use puts a location's block in force, or with nil only the site's.
func (req *request) use(block settings) {
	req.block, req.found = block, foundFile{}
	if name := serverName.of(req); name != nil {
		req.vars[variables.ServerNameVar] = name
	}
	if list := validReferers.of(req).list; list != nil || req.vars[variables.ReferersVar] != nil {
		req.vars[variables.ReferersVar] = list
	}
	if !req.isAuthCheck {
		req.findRealIP()
		req.chooseLogs()
	}
}

// uri is nginx's $uri.
func (req *request) uri() string { return location.Normalize(req.http.URL.Path) }

// uriForBackend is uri, but keeps the "//" and "/./" that a rewrite has made, as nginx does. Any
// "/.." is still resolved, so that a backend reads the path as the locations did.
func (req *request) uriForBackend() string {
	if path := req.http.URL.Path; path != req.firstPath && strings.HasPrefix(path, "/") && !strings.Contains(path, "/..") {
		return path
	}
	return req.uri()
}

// setPath changes the path for all of the request's handlers, which share its URL.
func (req *request) setPath(path string) { req.http.URL.Path, req.http.URL.RawPath = path, "" }

// refusal is an error with a status and no trace, for what is a client's doing.
func refusal(status int, cause error) error {
	return caddyhttp.HandlerError{StatusCode: status, Err: cause}
}
