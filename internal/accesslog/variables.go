package accesslog

import (
	"cmp"
	"encoding/base64"
	"errors"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"
)

// field is what one of nginx's variables tells of a request.
type field uint8

const (
	unusedField field = iota
	addressField
	proxyProtocolField
	userField
	timeField
	msecField
	requestTimeField
	statusField
	requestField
	methodField
	requestURIField
	uriField
	argsField
	protocolField
	schemeField
	httpHostField
	hostField
	serverNameField
	headerField
	cookieField
	fieldCount
)

var fieldsByVariable = map[string]field{
	"remote_addr": addressField, "proxy_protocol_addr": proxyProtocolField, "remote_user": userField,
	"time_local": timeField, "time_iso8601": timeField, "msec": msecField, "request_time": requestTimeField,
	"status": statusField, "request": requestField, "request_method": methodField, "request_uri": requestURIField,
	"uri": uriField, "document_uri": uriField, "args": argsField, "query_string": argsField,
	"server_protocol": protocolField, "scheme": schemeField,
	"http_host": httpHostField, "host": hostField, "server_name": serverNameField,
}

// checkedFields says what each field that is checked must be. None but a time holds a space.
var checkedFields = [fieldCount]string{
	addressField: "an address", proxyProtocolField: "an address", timeField: aTime, msecField: aTime,
	requestTimeField: "a number of seconds", statusField: "a status", hostField: "a host name", schemeField: "http or https",
}

const forwardedFor = "X-Forwarded-For"

// addressHeaders give the peer of a log that has no $remote_addr.
var addressHeaders = []string{forwardedFor, "X-Real-Ip", "Cf-Connecting-Ip", "True-Client-Ip"}

// variable is one of nginx's variables.
type variable struct {
	name  string
	field field
	// key is the name of the header or the cookie.
	key string
}

func variableNamed(name string) variable {
	v := variable{name: name, field: fieldsByVariable[name]}
	if header, ok := strings.CutPrefix(name, "http_"); ok && v.field == unusedField {
		v.field, v.key = headerField, http.CanonicalHeaderKey(strings.ReplaceAll(header, "_", "-"))
	} else if cookie, ok := strings.CutPrefix(name, "cookie_"); ok {
		v.field, v.key = cookieField, cookie
	} else if name == "proxy_add_x_forwarded_for" {
		v.field, v.key = headerField, forwardedFor
	}
	return v
}

// record collects the variables of one of nginx's lines, in text or JSON.
type record struct {
	times   *timeReader
	values  [fieldCount]string
	headers []Header
	// unknown has the parts of the line whose meaning is not known, or only assumed.
	unknown []string

	ended  loggedTime
	took   float64
	status int
}

func (r *record) reset() {
	*r = record{times: r.times, headers: r.headers[:0], unknown: r.unknown[:0]}
}

// set stores a variable's value, and reports whether the variable can have it.
func (r *record) set(v *variable, value string) bool {
	if value == "-" || value == "" {
		r.values[v.field] = ""
		return v.field != timeField && v.field != msecField && v.field != addressField
	}
	ok := true
	switch v.field {
	case addressField, proxyProtocolField:
		value, ok = bareAddress(value)
	case timeField, msecField:
		var ended loggedTime
		// $msec is the more exact, in whichever order the two come.
		ended, ok = r.times.read(value)
		if v.field == msecField || r.values[msecField] == "" {
			r.ended = ended
		}
	case requestTimeField:
		r.took, ok = parseCount(value)
	case statusField:
		var err error
		r.status, err = strconv.Atoi(value)
		ok = err == nil && r.status >= 0 && r.status <= 999
	case hostField:
		ok = !strings.ContainsAny(value, ",/|\x1b") && (strings.Count(value, ":") <= 1 || value[0] == '[')
	case schemeField:
		ok = value == "http" || value == "https"
	case headerField:
		r.headers = append(r.headers, Header{v.key, value})
	case cookieField:
		r.headers = append(r.headers, Header{"Cookie", v.key + "=" + value})
	}
	r.values[v.field] = value
	return ok
}

func (r *record) header(name string) string {
	for _, h := range r.headers {
		if h.Name == name {
			return h.Value
		}
	}
	return ""
}

// peer returns the address that the connection came from, or else the last that was forwarded.
func (r *record) peer() string {
	if peer := cmp.Or(r.values[proxyProtocolField], r.values[addressField]); peer != "" {
		return peer
	}
	for _, name := range addressHeaders {
		if peer, ok := bareAddress(lastInList(r.header(name))); ok {
			return peer
		}
	}
	return ""
}

func lastInList(list string) string {
	return strings.TrimSpace(list[strings.LastIndexByte(list, ',')+1:])
}

// requestLine puts the request line together from whichever of its parts were logged.
func (r *record) requestLine() (method, target, protocol string) {
	method, rest, whole := strings.Cut(r.values[requestField], " ")
	target, protocol, _ = strings.Cut(rest, " ")
	if !whole { // some JSON logs have only the target under this name
		method, target = "", method
	}
	target = cmp.Or(r.values[requestURIField], target)
	if target == "" && r.values[uriField] != "" {
		// $uri is decoded. In JSON logs, the same name often stands for $request_uri.
		target = r.values[uriField]
		if !strings.Contains(target, "?") {
			if _, err := url.PathUnescape(target); err != nil {
				target = (&url.URL{Path: target}).EscapedPath()
			}
			if args := r.values[argsField]; args != "" {
				target += "?" + args
			}
		}
	}
	return cmp.Or(r.values[methodField], method, http.MethodGet), target, cmp.Or(r.values[protocolField], protocol)
}

// fromRecord fills in the entry from the record.
func (p *lineReader) fromRecord(e *Entry) error {
	r := &p.record
	*e = Entry{
		Status: r.status, Peer: r.peer(), User: r.values[userField], Plain: r.values[schemeField] == "http",
		Host:   cmp.Or(r.values[httpHostField], r.values[hostField], strings.TrimPrefix(r.values[serverNameField], "_")),
		timing: timing{ended: r.ended, count: r.took, unit: time.Second, logged: r.values[requestTimeField] != ""},
	}
	e.Method, e.Target, e.Proto = r.requestLine()
	if !strings.HasPrefix(e.Target, "/") && !strings.HasPrefix(e.Target, "http") {
		return errNoRequest
	}
	if e.Peer == "" {
		return errors.New("has no client address")
	}
	if p.hidesClient(e.Peer) {
		return errors.New("comes from a trusted proxy, and has another address in a field of unknown meaning; give its log_format with --log-format")
	}
	if e.User != "" && r.header("Authorization") == "" { // $remote_user is read from this header
		r.headers = append(r.headers, Header{"Authorization", "Basic " + base64.StdEncoding.EncodeToString([]byte(e.User+":"))})
	}
	e.Headers = p.keepHeaders(r.headers)
	return nil
}

// hidesClient reports whether the record is of a proxy's request, with no forwarded address but
// a public one elsewhere. To read it would count all of the proxy's clients as one.
func (p *lineReader) hidesClient(peer string) bool {
	r := &p.record
	if len(p.Proxies) == 0 || len(r.unknown) == 0 || slices.ContainsFunc(addressHeaders, func(name string) bool { return r.header(name) != "" }) {
		return false
	}
	isProxy := func(address netip.Addr) bool {
		return slices.ContainsFunc(p.Proxies, func(proxies netip.Prefix) bool { return proxies.Contains(address) })
	}
	if address, err := netip.ParseAddr(peer); err != nil || !isProxy(address) {
		return false
	}
	for _, text := range r.unknown {
		for word := range strings.FieldsFuncSeq(text, func(c rune) bool { return strings.ContainsRune(" \t\"',;=|()[]", c) }) {
			bare, _ := bareAddress(word)
			if address, err := netip.ParseAddr(bare); err == nil && address.IsGlobalUnicast() && !address.IsPrivate() && !isProxy(address) {
				return true
			}
		}
	}
	return false
}

// lacking names what is missing from a format with these variables, if a replay needs it.
func lacking(variables []variable) string {
	has := func(fields ...field) bool {
		return slices.ContainsFunc(variables, func(v variable) bool { return slices.Contains(fields, v.field) })
	}
	forwarded := slices.ContainsFunc(variables, func(v variable) bool { return slices.Contains(addressHeaders, v.key) })
	switch {
	case !has(timeField, msecField):
		return "time ($time_local, $time_iso8601 or $msec)"
	case !has(addressField, proxyProtocolField) && !forwarded:
		return "client address ($remote_addr or $http_x_forwarded_for)"
	case !has(requestField, requestURIField, uriField):
		return "request ($request, $request_uri or $uri)"
	}
	return ""
}
