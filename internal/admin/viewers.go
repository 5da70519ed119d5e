package admin

import (
	"maps"
	"net/http"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddylimits/caddy-limits/internal/app"
	"github.com/caddylimits/caddy-limits/internal/caddycompat"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/engine"
)

// The dashboard is needed most during a flood, so its viewers are not limited. But a site's limits
// run before anyone knows where a request is going or who sent it. So a request that seems to be
// for the dashboard is first tried on a shortcut: a copy of the routes in which nothing else can
// serve it. If the dashboard does not admit it there, it meets the limits as any other does.

// limitsHandler is the handler that holds a block's lines. The root package defines it.
type limitsHandler interface{ Block() *engine.Block }

// viewers serves the viewers of one server's dashboards.
type viewers struct {
	runtime  *app.Runtime
	shortcut caddyhttp.Handler
}

// exemptViewers gives an exemption to each of a loaded server's blocks that stands before a dashboard.
func exemptViewers(runtime *app.Runtime, server *caddyhttp.Server) {
	var dashboards []caddycompat.Way
	blocks := map[*engine.Block][]caddycompat.Way{}
	caddycompat.EachWay(server, func(handler caddyhttp.MiddlewareHandler, way caddycompat.Way) {
		switch handler := handler.(type) {
		case *Dashboard:
			dashboards = append(dashboards, way)
		case limitsHandler:
			blocks[handler.Block()] = append(blocks[handler.Block()], way)
		}
	})
	v := viewers{runtime, caddycompat.Shortcut{
		Server: server, Goal: dashboardName, Ways: dashboards,
		Authenticator: func(h caddyhttp.MiddlewareHandler) caddyhttp.MiddlewareHandler { return authenticator{h} },
	}.Compile()}
	for block, ways := range blocks {
		var tests []caddycompat.RequestTest
		for _, way := range ways {
			for _, dashboard := range dashboards {
				if test := way.HeadingTest(dashboard); test != nil {
					tests = append(tests, test)
				}
			}
		}
		if len(tests) > 0 {
			block.Exempt(&engine.Exemption{MayApply: caddycompat.AnyOf(tests), Serve: v.serve})
		}
	}
}

// serve tries a request on the shortcut. The first run passes over authentication, so that no
// credential is checked for a request that could not see the dashboard anyway.
func (v viewers) serve(w http.ResponseWriter, s *engine.RequestState) engine.Served {
	first := attempt{real: w}
	v.run(&first, s.HTTP)
	if first.admitted {
		return engine.Served{Done: true}
	}
	hasPassword := s.HTTP.Header.Get("Authorization") != ""
	mayBeAsked := !hasPassword && strings.Contains(s.HTTP.Header.Get("Accept"), "text/html")
	isGuess := hasPassword || first.hasOtherCredentials
	if !first.mayBeAdmitted || (!isGuess && !mayBeAsked) {
		return engine.Served{}
	}
	succeeded, allowed := func() {}, true
	if isGuess {
		succeeded, allowed = v.runtime.Process.Logins.Begin(clock.Now(), s.Client())
	}
	if !allowed {
		return engine.Served{}
	}
	second := attempt{real: w, authenticates: true, onAdmission: succeeded}
	v.run(&second, s.HTTP)
	if second.admitted || !mayBeAsked {
		return engine.Served{Done: second.admitted}
	}
	return second.challenge()
}

const (
	attemptVar = "limits.attempt"
	userID     = "http.auth.user.id"
)

func (v viewers) run(a *attempt, r *http.Request) {
	a.header = a.real.Header().Clone()
	fresh := caddycompat.Afresh(a, r)
	caddycompat.Vars(fresh)[attemptVar] = a
	defer v.runtime.Engine.ExemptState(fresh).Close()
	// An error is answered here, since handle_errors would take it to another handler with no limit.
	if err := v.shortcut.ServeHTTP(a, fresh); err != nil && a.status == 0 {
		http.Error(a, http.StatusText(engine.StatusOf(err)), engine.StatusOf(err))
	}
	if user, known := caddycompat.Replacer(fresh).Get(userID); known && a.admitted {
		caddycompat.Replacer(r).Set(userID, user) // for the access log
	}
}

// attempt is one run of a request on the shortcut, and its response. The client gets nothing of that
// until the dashboard has admitted the request.
type attempt struct {
	real          http.ResponseWriter
	authenticates bool
	onAdmission   func()

	// These are what a run without authentication has found.
	skippedAuthentication, hasOtherCredentials, mayBeAdmitted bool

	admitted bool
	header   http.Header
	status   int
}

// attemptOf returns nil for a request that is not on the shortcut.
func attemptOf(r *http.Request) *attempt {
	a, _ := caddycompat.Vars(r)[attemptVar].(*attempt)
	return a
}

// arrive notes that the request has reached a dashboard, and reports whether that may serve it.
func (a *attempt) arrive(admitted, hasUsers bool) bool {
	a.mayBeAdmitted = a.skippedAuthentication && (admitted || hasUsers)
	a.admitted = admitted && !a.skippedAuthentication
	if a.admitted && a.onAdmission != nil {
		a.onAdmission()
	}
	return a.admitted
}

// challenge returns the answer by which authentication asked the client to log in, if it did.
func (a *attempt) challenge() engine.Served {
	if a.status != http.StatusUnauthorized && (a.status/100 != 3 || a.header.Get("Location") == "") {
		return engine.Served{}
	}
	maps.DeleteFunc(a.header, func(name string, _ []string) bool {
		return !slices.Contains([]string{"Www-Authenticate", "Location", "Set-Cookie"}, name)
	})
	return engine.Served{Status: a.status, Header: a.header}
}

func (a *attempt) Header() http.Header { return a.header }

func (a *attempt) WriteHeader(status int) {
	if a.status != 0 || status < http.StatusOK {
		return
	}
	a.status = status
	if a.admitted {
		header := a.real.Header()
		clear(header)
		for name, values := range a.header {
			header[name] = slices.Compact(values) // a header line before the limits has run twice
		}
		a.real.WriteHeader(status)
	}
}

func (a *attempt) Write(body []byte) (int, error) {
	a.WriteHeader(http.StatusOK)
	if a.admitted {
		return a.real.Write(body)
	}
	return len(body), nil
}

// authenticator stands on the shortcut for a handler that authenticates.
type authenticator struct{ handler caddyhttp.MiddlewareHandler }

func (h authenticator) ServeHTTP(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	a := attemptOf(r)
	if a.authenticates {
		return h.handler.ServeHTTP(w, r, next)
	}
	a.skippedAuthentication = true
	a.hasOtherCredentials = a.hasOtherCredentials || !caddycompat.IsBasicAuth(h.handler)
	return next.ServeHTTP(w, r)
}
