package nginxroute

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"path/filepath"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddylimits/caddy-limits/internal/engine"
	"github.com/caddylimits/caddy-limits/internal/htpasswd"
	"github.com/caddylimits/caddy-limits/internal/textfile"
)

func init() {
	caddy.RegisterModule(new(Auth))
	httpcaddyfile.RegisterHandlerDirective("nginx_auth", parseAuth)
	httpcaddyfile.RegisterDirectiveOrder("nginx_auth", httpcaddyfile.After, "basic_auth")
}

// Auth is nginx's auth_basic and auth_request. A request must pass both, in that order.
type Auth struct {
	// The name that a browser shows when it asks for the password. The value "off" asks for none.
	Realm string `json:"realm,omitempty"`
	// The htpasswd file, which is read for each request.
	UserFile string `json:"user_file,omitempty"`
	// Where a user file's relative name starts.
	UserFolder string `json:"user_folder,omitempty"`

	// The path of the subrequest, and the handler that answers it. A status of 2xx lets the request
	// in, 401 and 403 refuse it, and any other gives 500.
	RequestURI    string          `json:"request_uri,omitempty"`
	RequestRoutes json.RawMessage `json:"request_routes,omitempty" caddy:"namespace=http.handlers inline_key=handler"`
	// Caddy variables to set from the subrequest's answer: each a name and a value.
	RequestSets [][2]string `json:"request_sets,omitempty"`

	// Lets a request in if either check does, and refuses one that neither was asked about.
	SatisfyAny bool `json:"satisfy_any,omitempty"`
	// How long a 401 waits.
	Delay caddy.Duration `json:"delay,omitempty"`

	realm, userFile text
	routes          caddyhttp.MiddlewareHandler
	sets            []field
}

// CaddyModule returns the Caddy module information.
func (*Auth) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.handlers.nginx_auth", New: func() caddy.Module { return new(Auth) }}
}

func (a *Auth) check() error {
	switch {
	case (a.Realm == "") != (a.UserFile == ""):
		return errors.New("auth_basic and auth_basic_user_file need each other")
	case (a.RequestURI == "") != (a.RequestRoutes == nil):
		return errors.New("auth_request needs a path, and a block with the routes that answer it")
	case a.Realm == "" && a.RequestURI == "":
		return errors.New("nginx_auth needs auth_basic or auth_request")
	}
	return nil
}

// Provision compiles the texts and loads the subrequest's routes.
func (a *Auth) Provision(ctx caddy.Context) error {
	if err := a.check(); err != nil {
		return err
	}
	if a.RequestRoutes != nil {
		loaded, err := ctx.LoadModule(a, "RequestRoutes")
		if err != nil {
			return err
		}
		a.routes = loaded.(caddyhttp.MiddlewareHandler)
	}
	return compileWith(ctx, func(c *compiler) {
		a.realm, a.userFile = c.text(a.Realm), c.text(a.UserFile)
		for _, set := range a.RequestSets {
			a.sets = append(a.sets, field{name: set[0], value: c.text(set[1])})
		}
	})
}

var (
	errNotAsked    = errors.New("no check lets the request in")
	errNoPassword  = errors.New("the password is missing or wrong")
	errNoAnswer    = errors.New("no route answers the auth_request")
	errAuthRefused = errors.New("the auth_request was refused")
)

// ServeHTTP implements caddyhttp.MiddlewareHandler.
func (a *Auth) ServeHTTP(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	req, err := needRequest(r)
	if err != nil {
		return err
	}
	if !req.isAuthCheck { // nginx checks no subrequest's access
		err = a.decide(w, req)
	}
	if err == nil {
		return next.ServeHTTP(w, r)
	}
	if engine.StatusOf(err) == http.StatusUnauthorized && a.Delay > 0 {
		select {
		case <-time.After(time.Duration(a.Delay)):
		case <-r.Context().Done():
		}
	}
	return err
}

func (a *Auth) decide(w http.ResponseWriter, req *request) (refused error) {
	var checks []func(http.ResponseWriter, *request) error
	if a.Realm != "" && a.realm.value(req) != "off" {
		checks = append(checks, a.checkPassword)
	}
	if a.routes != nil {
		checks = append(checks, a.ask)
	}
	if a.SatisfyAny {
		refused = refusal(http.StatusForbidden, errNotAsked)
	}
	for _, check := range checks {
		err := check(w, req)
		switch status := engine.StatusOf(err); {
		case err == nil && a.SatisfyAny:
			w.Header().Del("WWW-Authenticate")
			return nil
		case err == nil:
		case !a.SatisfyAny || status != http.StatusUnauthorized && status != http.StatusForbidden:
			return err
		case engine.StatusOf(refused) != http.StatusUnauthorized:
			refused = err
		}
	}
	return refused
}

func (a *Auth) checkPassword(w http.ResponseWriter, req *request) error {
	if user, password, given := req.http.BasicAuth(); given && user != "" {
		name := a.userFile.value(req)
		if !filepath.IsAbs(name) {
			name = filepath.Join(a.UserFolder, name)
		}
		accounts, err := textfile.Read(name)
		switch {
		case errors.Is(err, fs.ErrNotExist):
			return caddyhttp.Error(http.StatusForbidden, err)
		case err != nil:
			return caddyhttp.Error(http.StatusInternalServerError, err)
		case htpasswd.Accepts(accounts, user, password):
			req.replacer.Set("http.auth.user.id", user)
			return nil
		}
	}
	w.Header().Set("WWW-Authenticate", `Basic realm="`+a.realm.value(req)+`"`)
	return refusal(http.StatusUnauthorized, errNoPassword)
}

// ask makes the subrequest.
func (a *Auth) ask(w http.ResponseWriter, req *request) error {
	answer := &subresponse{header: http.Header{}}
	sub := req.subrequest(a.RequestURI, answer)
	err := a.routes.ServeHTTP(answer, sub.http, caddyhttp.HandlerFunc(func(http.ResponseWriter, *http.Request) error {
		return errNoAnswer
	}))
	if answer.status == 0 { // no answer at all lets nobody in
		answer.status = engine.StatusOf(cmp.Or(err, errNoAnswer))
	}
	sub.setStatus(answer.status)
	for _, set := range a.sets {
		if value := set.value.value(sub); set.name == "args" {
			req.http.URL.RawQuery = escapeBytes(value, "")
		} else {
			req.vars[set.name] = value
		}
	}
	switch status := answer.status; {
	case status/100 == 2 && err == nil:
		return nil
	case status == http.StatusUnauthorized:
		w.Header()["Www-Authenticate"] = append(w.Header()["Www-Authenticate"], answer.header["Www-Authenticate"]...)
		return refusal(status, errAuthRefused)
	case status == http.StatusForbidden:
		return refusal(status, errAuthRefused)
	}
	return caddyhttp.Error(http.StatusInternalServerError, fmt.Errorf("auth_request %s got status %d", a.RequestURI, answer.status))
}

// parseAuth reads:
//
//	nginx_auth [MATCHER] {
//		auth_basic REALM
//		auth_basic_user_file FILE [FOLDER]
//		auth_request PATH {
//			DIRECTIVE...
//		}
//		auth_request_set NAME VALUE
//		satisfy all|any
//		auth_delay TIME
//	}
func parseAuth(h httpcaddyfile.Helper) (caddyhttp.MiddlewareHandler, error) {
	a := new(Auth)
	h.Next()
	if h.NextArg() {
		return nil, h.Err("nginx_auth takes only a matcher and a block")
	}
	for h.NextBlock(0) {
		read := a.readLine
		if h.Val() == "auth_request" {
			read = a.readRoutes
		}
		if err := read(h); err != nil {
			return nil, err
		}
	}
	if err := a.check(); err != nil {
		return nil, h.WrapErr(err)
	}
	return a, nil
}

func (a *Auth) readLine(h httpcaddyfile.Helper) error {
	line, err := readLine(h.Dispenser)
	if err != nil {
		return err
	}
	c, args := new(compiler), line.Args
	switch form := fmt.Sprint(line.Name, " ", len(args)); form {
	case "auth_basic 1":
		a.Realm = args[0]
	case "auth_basic_user_file 1", "auth_basic_user_file 2":
		a.UserFile, a.UserFolder = args[0], strings.Join(args[1:], "")
	case "auth_request_set 2":
		a.RequestSets = append(a.RequestSets, [2]string{strings.TrimPrefix(args[0], "$"), args[1]})
	case "auth_delay 1":
		a.Delay = caddy.Duration(c.duration(args[0]))
	case "satisfy 1":
		if a.SatisfyAny = args[0] == "any"; !a.SatisfyAny && args[0] != "all" {
			c.failf("takes any or all")
		}
	default:
		c.failf("nginx_auth takes auth_basic REALM, auth_basic_user_file FILE, auth_request PATH { ... }, auth_request_set NAME VALUE, satisfy all|any and auth_delay TIME")
	}
	if c.err != nil {
		return line.At.Errorf("%s: %w", line.Name, c.err)
	}
	return nil
}

func (a *Auth) readRoutes(h httpcaddyfile.Helper) error {
	segment := h.NextSegment()
	if len(segment) < 4 || a.RequestURI != "" {
		return h.Err("write auth_request once, with a path and a block of the routes that answer it")
	}
	a.RequestURI = segment[1].Text
	routes, err := httpcaddyfile.ParseSegmentAsSubroute(h.WithDispenser(caddyfile.NewDispenser(segment[1:])))
	if err == nil {
		a.RequestRoutes = caddyconfig.JSONModuleObject(routes, "handler", "subroute", nil)
	}
	return err
}

// Interface guards
var (
	_ caddy.Provisioner           = (*Auth)(nil)
	_ caddyhttp.MiddlewareHandler = (*Auth)(nil)
)
