package verify

import (
	"net/http"
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/verify/nginxconf"
	"github.com/caddylimits/caddy-limits/internal/verify/probe"
)

// observation is a mismatch with the request and the answers that it came from.
type observation struct {
	mismatch
	request   probe.Request
	want, got answer
	// scope is the last block that nginx took the request into.
	scope *nginxconf.Node
	// isLimited is set if a limit_req refused the request.
	isLimited bool
	// plainFormAgrees is set if nginx gives an odd request's plain form what Caddy gave the odd one.
	plainFormAgrees bool
}

func (o observation) statuses(nginx, caddy int) bool {
	return o.aspect == aspectStatus && o.want.status == nginx && o.got.status == caddy
}

// added reports whether only Caddy has one of the named headers.
func (o observation) added(kind string, names ...string) bool {
	name, ok := strings.CutPrefix(o.baseAspect(), kind)
	return ok && o.nginx == "" && slices.Contains(names, name)
}

func isRefusal(a answer) bool {
	return (a.status >= 400 || a.status == statusClosed) && len(a.received) == 0
}

// documented are the differences that the manual lists. None lets a request past a limit or a
// deny. The list in docs/verify.md has the same texts.
var documented = []struct {
	text    string
	applies func(observation) bool
}{
	{"A refusal for a rate carries Retry-After.", func(o observation) bool {
		return o.isLimited && o.added(aspectHeader, "Retry-After")
	}},
	{"Caddy may refuse an odd request that nginx serves, or refuse it with another status.", func(o observation) bool {
		return o.request.Odd && isRefusal(o.got) && (o.aspect == aspectStatus || o.aspect == aspectBackend || o.got.status == http.StatusBadRequest)
	}},
	{"Caddy may serve a malformed request, if nginx serves its plain form.", func(o observation) bool {
		return o.request.Odd && o.want.status == http.StatusBadRequest && o.plainFormAgrees
	}},
	{"Caddy passes TRACE and CONNECT on.", func(o observation) bool {
		return o.want.status == http.StatusMethodNotAllowed && (o.request.Method == "TRACE" || o.request.Method == "CONNECT")
	}},
	{"A plain file_server answers 404, not 403, for a folder with no index file.", func(o observation) bool {
		return o.statuses(http.StatusForbidden, http.StatusNotFound) && strings.HasSuffix(o.request.Path(), "/")
	}},
	{"A plain file_server adds a slash with 308, not 301.", func(o observation) bool {
		return o.statuses(http.StatusMovedPermanently, http.StatusPermanentRedirect) &&
			strings.HasSuffix(o.want.header.Get("Location"), o.got.header.Get("Location")) && strings.Contains(o.got.header.Get("Location"), o.request.Path()+"/")
	}},
	{"Caddy asks a backend for gzip if the client names no encoding.", func(o observation) bool {
		return o.added(aspectBackendHeader, "Accept-Encoding")
	}},
	{"A rewritten path has its slashes merged again.", func(o observation) bool {
		return o.aspect == aspectRequest && !strings.Contains(o.request.Target, "//") && strings.ReplaceAll(o.nginx, "//", "/") == o.caddy
	}},
	{"A plain reverse_proxy sets X-Forwarded-For, -Host and -Proto.", func(o observation) bool {
		name := strings.TrimPrefix(o.baseAspect(), aspectBackendHeader)
		clientsOwn := strings.HasPrefix(name, "X-Forwarded-") && o.nginx != "" && o.caddy != "" && o.nginx == o.request.Get(name)
		return clientsOwn || o.added(aspectBackendHeader, "X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto")
	}},
	{"stub_status answers 501.", func(o observation) bool {
		return o.got.status == http.StatusNotImplemented && o.scope.Own("stub_status") != nil && (o.want.status == http.StatusOK || o.want.status == http.StatusMethodNotAllowed)
	}},
}

// documentedAs returns the text of the documented difference that an observation is, or "".
func documentedAs(o observation) string {
	for _, known := range documented {
		if known.applies(o) {
			return known.text
		}
	}
	return ""
}
