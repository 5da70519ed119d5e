package verify

import (
	"cmp"
	"fmt"
	"maps"
	"net/http"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/verify/backend"
	"github.com/caddylimits/caddy-limits/internal/verify/probe"
	"github.com/caddylimits/caddy-limits/internal/verify/sandbox"
)

// Statuses for a request that got no answer.
const (
	statusClosed  = 0
	statusTimeout = -1
)

// answer is all that one server did with a request.
type answer struct {
	status   int
	header   http.Header
	body     string
	took     time.Duration
	received []backend.Received
}

// The names of what can differ. A header's or a parameter's name follows those that end in a space.
const (
	aspectStatus        = "status"
	aspectBody          = "body"
	aspectDelay         = "delay"
	aspectHeader        = "header "
	aspectBackend       = "backend"
	aspectRequest       = "backend's request"
	aspectRequestBody   = "backend's request body"
	aspectBackendHeader = "backend's header "
	aspectParam         = "FastCGI parameter "
	aspectLimitReq      = "limit_req"
	aspectLimitConn     = "limit_conn"
	aspectLimitRate     = "limit_rate"
	// ofRefusal follows an aspect of the answer with which a limit_req refused.
	ofRefusal = " of a refusal"
)

// A mismatch is one aspect in which two answers differ. An empty value means that there is none.
type mismatch struct{ aspect, nginx, caddy string }

// ofSubrequest precedes an aspect once for each later request that a backend got.
const ofSubrequest = "earlier "

// baseAspect returns the aspect, whichever of the backend's requests it is of.
func (m mismatch) baseAspect() string { return strings.ReplaceAll(m.aspect, ofSubrequest, "") }

func (m mismatch) isOfLimit() bool { return strings.HasPrefix(m.aspect, "limit_") }

var (
	// transportHeaders belong to the connection or the server, and not to the site.
	transportHeaders = []string{
		"Accept-Ranges", "Alt-Svc", "Connection", "Content-Length", "Date", "Etag", "Keep-Alive", "Last-Modified",
		"Server", "Status", "Te", "Transfer-Encoding", "Via", "X-Verify-Request", backend.ChosenHeader,
	}
	ownPage     = regexp.MustCompile(`(?s)^<html>\r\n<head><title>\d{3} .*<hr><center>`)
	listing     = regexp.MustCompile(`<title>Index of |<div class="listing|^\[\s*(\{ ?"name"|\])`)
	defaultPort = regexp.MustCompile(`:(80|443)\b`)
)

// tooMany is the body with which our limits refuse.
const tooMany = "Too many requests. Please try again later.\n"

// content says what a body is. The text that either server makes up for a status is no content.
func (a answer) content() string {
	switch {
	case ownPage.MatchString(a.body), a.status >= 400 && (a.body == cmp.Or(http.StatusText(a.status), "Refused")+"\n" || a.body == tooMany):
		return ""
	case strings.HasPrefix(a.body, sandbox.FileMark):
		line, _, _ := strings.Cut(a.body, "\n")
		return line
	case strings.HasPrefix(a.body, backend.Body):
		return backend.Body
	case listing.MatchString(a.body):
		return "a list of the folder"
	}
	return a.body
}

// summary gives the status and where the answer came from.
func (a answer) summary() string {
	switch location := a.header.Get("Location"); {
	case a.status == statusClosed:
		return "a closed connection"
	case a.status == statusTimeout:
		return "no answer"
	case location != "":
		return fmt.Sprint(a.status, " to ", location)
	case a.content() != "":
		return fmt.Sprint(a.status, " with ", nginx.Excerpt(a.content()))
	}
	return strconv.Itoa(a.status)
}

// aspects returns what is compared of an answer, beyond its status.
func (a answer) aspects(r probe.Request) map[string]string {
	values := map[string]string{aspectBody: a.content()}
	addHeaders(values, aspectHeader, a.header)
	if location := a.header.Get("Location"); strings.HasPrefix(location, "/") && !strings.HasPrefix(location, "//") && r.Host != "" {
		r.Target, r.Host = location, strings.TrimSuffix(strings.ToLower(r.Host), ".")
		values[aspectHeader+"Location"] = r.URL()
	}
	if expires, err := http.ParseTime(a.header.Get("Expires")); err == nil && expires.Year() > 1970 {
		values[aspectHeader+"Expires"] = "in " + time.Until(expires).Round(time.Minute).String()
	}
	for i, got := range a.received {
		// An earlier request is a subrequest, such as auth_request's.
		nth := strings.Repeat(ofSubrequest, len(a.received)-1-i)
		values[nth+aspectBackend] = got.Protocol + "://" + defaultPort.ReplaceAllString(got.Upstream, "")
		values[nth+aspectRequest] = strings.TrimSpace(got.Method + " " + got.Target)
		values[nth+aspectRequestBody] = got.Body
		addHeaders(values, nth+aspectBackendHeader, got.Header)
		if host := nth + aspectBackendHeader + "Host"; values[host] != "" {
			values[host] = defaultPort.ReplaceAllString(values[host], "")
		}
		for name, value := range got.Params {
			if name == "DOCUMENT_ROOT" || name == "SCRIPT_FILENAME" {
				value = path.Clean(value)
			}
			values[nth+aspectParam+name] = value
		}
	}
	return values
}

// addHeaders joins a header's lines as a list. The order of a response's list does not matter.
func addHeaders(values map[string]string, prefix string, header http.Header) {
	for name, lines := range header {
		if slices.Contains(transportHeaders, name) {
			continue
		}
		if name == "Content-Type" { // a browser takes the last
			lines = lines[len(lines)-1:]
		}
		value := strings.Join(slices.DeleteFunc(slices.Clone(lines), func(line string) bool { return line == "" }), ", ")
		if prefix == aspectHeader {
			members := slices.Compact(slices.Sorted(strings.SplitSeq(value, ", ")))
			if name == "Vary" { // compression is not compared
				members = slices.DeleteFunc(members, func(member string) bool { return member == "Accept-Encoding" })
			}
			value = strings.Join(members, ", ")
		}
		values[prefix+name] = value
	}
}

// mismatches compares two answers. Once the status or the source differs, the rest would only repeat it.
func mismatches(r probe.Request, want, got answer) (list []mismatch) {
	if want.status != got.status {
		return []mismatch{{aspectStatus, want.summary(), got.summary()}}
	}
	wanted, gotten := want.aspects(r), got.aspects(r)
	if wanted[aspectBackend] != gotten[aspectBackend] && !strings.HasSuffix(wanted[aspectBackend], backend.Variable) {
		return []mismatch{{aspectBackend, wanted[aspectBackend], gotten[aspectBackend]}}
	}
	all := maps.Clone(wanted)
	maps.Copy(all, gotten)
	for _, aspect := range slices.Sorted(maps.Keys(all)) {
		m := mismatch{aspect, wanted[aspect], gotten[aspect]}
		if m.nginx != m.caddy && matters(m, r, want) {
			list = append(list, m)
		}
	}
	return list
}

// matters reports whether a client or a backend could act on the mismatch.
func matters(m mismatch, r probe.Request, want answer) bool {
	aspect := m.baseAspect()
	switch {
	case aspect == aspectHeader+"Content-Type":
		isOwnPage := want.content() == "" && (r.Method != "HEAD" || want.status >= 300)
		return !isOwnPage && !strings.HasPrefix(want.content(), "a list") && !strings.EqualFold(strings.ReplaceAll(m.nginx, " ", ""), strings.ReplaceAll(m.caddy, " ", ""))
	case aspect == aspectHeader+"Allow":
		return m.nginx != ""
	case aspect == aspectBackend:
		return !strings.HasSuffix(m.nginx, backend.Variable)
	case aspect == aspectParam+"SERVER_SOFTWARE", aspect == aspectBackendHeader+"Content-Type" && m.nginx == "":
		return false
	case aspect == aspectParam+"CONTENT_LENGTH":
		return cmp.Or(m.nginx, "0") != cmp.Or(m.caddy, "0")
	case strings.HasPrefix(aspect, aspectParam):
		// Caddy sends more parameters than nginx's stock list, but these few change what a script does.
		return m.nginx != "" || slices.Contains([]string{"HTTPS", "PATH_INFO", "QUERY_STRING", "REMOTE_USER"}, aspect[len(aspectParam):])
	}
	return true
}
