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
	// place is the last block that nginx took the request into.
	place *nginxconf.Node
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
	name, ok := strings.CutPrefix(strings.ReplaceAll(o.aspect, "earlier ", ""), kind)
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
	{"A folder with no index file gets 404, not 403.", func(o observation) bool {
		return o.statuses(http.StatusForbidden, http.StatusNotFound) && strings.HasSuffix(o.request.Path(), "/")
	}},
	{"The redirect that adds a slash may be 308.", func(o observation) bool {
		return o.statuses(http.StatusMovedPermanently, http.StatusPermanentRedirect) &&
			strings.HasSuffix(o.want.header.Get("Location"), o.got.header.Get("Location")) && strings.Contains(o.got.header.Get("Location"), o.request.Path()+"/")
	}},
	{"Caddy sends a backend X-Forwarded-For, -Host and -Proto, and asks it for gzip.", func(o observation) bool {
		name := strings.TrimPrefix(strings.ReplaceAll(o.aspect, "earlier ", ""), aspectBackendHeader)
		clientsOwn := strings.HasPrefix(name, "X-Forwarded-") && o.nginx != "" && o.caddy != "" && o.nginx == o.request.Get(name)
		return clientsOwn || o.added(aspectBackendHeader, "X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto", "Accept-Encoding")
	}},
	{"stub_status answers 501.", func(o observation) bool {
		return o.got.status == http.StatusNotImplemented && o.place.Own("stub_status") != nil && (o.want.status == http.StatusOK || o.want.status == http.StatusMethodNotAllowed)
	}},
	{"expires sets only Cache-Control.", func(o observation) bool {
		return o.aspect == aspectHeader+"Expires" && o.caddy == "" && o.got.header.Get("Cache-Control") != ""
	}},
	{"An oversized body is refused as the backend reads it.", func(o observation) bool {
		return o.want.status == http.StatusRequestEntityTooLarge && o.aspect == aspectBackend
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
