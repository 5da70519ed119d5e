package nginxroute

import (
	"errors"
	"maps"
	"net"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddylimits/caddy-limits/internal/caddycompat"
	"github.com/caddylimits/caddy-limits/internal/gateway"
	"github.com/caddylimits/caddy-limits/internal/pattern"
)

func init() { caddy.RegisterModule(CGITransport{}) }

// StandardParams returns the arguments of the lines that "fastcgi_param standard" stands for, or
// the same for uwsgi or scgi. They are the parameters that come with nginx.
func StandardParams(protocol string) (lines [][]string) {
	list := `QUERY_STRING=$query_string REQUEST_METHOD=$request_method CONTENT_TYPE=$content_type REQUEST_URI=$request_uri
		DOCUMENT_ROOT=$document_root SERVER_PROTOCOL=$server_protocol REQUEST_SCHEME=$scheme HTTPS=$https=if_not_empty
		REMOTE_ADDR=$remote_addr REMOTE_PORT=$remote_port SERVER_PORT=$server_port SERVER_NAME=$server_name ` + map[string]string{
		"fastcgi": `CONTENT_LENGTH=$content_length SCRIPT_NAME=$fastcgi_script_name DOCUMENT_URI=$document_uri GATEWAY_INTERFACE=CGI/1.1
			SERVER_SOFTWARE=nginx/$nginx_version SERVER_ADDR=$server_addr REDIRECT_STATUS=200`,
		"uwsgi": "CONTENT_LENGTH=$content_length PATH_INFO=$document_uri",
		"scgi":  "DOCUMENT_URI=$document_uri SCGI=1",
	}[protocol]
	for param := range strings.FieldsSeq(list) {
		lines = append(lines, strings.Split(param, "="))
	}
	return lines
}

func defineParams(protocol string) setting[[]field] {
	return define(protocol+"_param", 1, 3, nil, func(c *compiler, list []field, args []string) []field {
		if len(args) > 1 {
			return append(list, c.field(args, "if_not_empty"))
		}
		if args[0] != "standard" {
			c.failf("takes a name and a value, or standard")
		}
		for _, args := range StandardParams(protocol) {
			list = append(list, c.field(args, "if_not_empty"))
		}
		return list
	})
}

var (
	fastCGIIndex = defineValue("fastcgi_index", "", func(_ *compiler, name string) string { return name })
	fastCGISplit = defineValue("fastcgi_split_path_info", nil, func(c *compiler, expr string) *pattern.Pattern {
		regex, err := pattern.Compile(expr, false)
		c.check(err)
		if err == nil && len(regex.Names()) != 3 {
			c.failf("the regex needs two groups")
		}
		return regex
	})
)

// splitScript returns $fastcgi_script_name and $fastcgi_path_info.
func (req *request) splitScript() (script, pathInfo string) {
	script = req.uriForBackend()
	if split := fastCGISplit.of(req); split != nil {
		groups, err := split.GroupsWithin(script, &req.limits.Regexes)
		if err != nil {
			return "", "" // no script has this name
		}
		if groups != nil {
			script, pathInfo = groups[1], groups[2]
		}
		// The script is settled, so what a rewrite has put after it can stay as it is, as in nginx.
		rewritten := req.http.URL.Path != req.firstPath && script+pathInfo == req.uri()
		if rest, found := strings.CutPrefix(req.http.URL.Path, script+"/"); found && rewritten && pathInfo != "" {
			pathInfo = "/" + rest
		}
	}
	if strings.HasSuffix(script, "/") {
		script += fastCGIIndex.of(req)
	}
	return script, pathInfo
}

// params returns what nginx sends: the configured parameters, then the headers that none of them names.
func (req *request) params(p *protocol, bodyLength int64) (params []gateway.Param) {
	configured := map[string]bool{"HTTP_PROXY": true} // programs take that for their own proxy
	for _, param := range p.fields.of(req) {
		value := param.value.value(req)
		if param.name == "CONTENT_LENGTH" && (value != "" && value != "0" || bodyLength > 0) { // the backend reads this much
			value = strconv.FormatInt(bodyLength, 10)
		}
		configured[param.name] = true
		if value != "" || !param.hasFlag && (len(param.value) > 0 || !strings.HasPrefix(param.name, "HTTP_")) { // "" removes a header
			params = append(params, gateway.Param{Name: param.name, Value: value})
		}
	}
	if !p.passHeaders.of(req) {
		return params
	}
	header := maps.Clone(req.http.Header)
	if req.http.Host != "" {
		header["Host"] = []string{req.http.Host}
	}
	for _, name := range slices.Sorted(maps.Keys(header)) {
		param, separator := "HTTP_"+strings.ToUpper(strings.ReplaceAll(name, "-", "_")), ", "
		if name == "Cookie" {
			separator = "; "
		}
		if !configured[param] {
			params = append(params, gateway.Param{Name: param, Value: strings.Join(header[name], separator)})
		}
	}
	return params
}

// CGITransport is reverse_proxy's transport after nginx_fastcgi, nginx_uwsgi or nginx_scgi. It sends
// just the parameters that those have worked out, where Caddy's fastcgi transport adds its own.
type CGITransport struct{}

// CaddyModule returns the Caddy module information.
func (CGITransport) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.reverse_proxy.transport.nginx_cgi", New: func() caddy.Module { return new(CGITransport) }}
}

// UnmarshalCaddyfile reads "transport nginx_cgi".
func (CGITransport) UnmarshalCaddyfile(d *caddyfile.Dispenser) error {
	d.Next()
	if d.NextArg() || d.NextBlock(0) {
		return d.Err("nginx_cgi takes nothing; its settings, such as fastcgi_param, go in an nginx block")
	}
	return nil
}

var errNoGateway = errors.New("transport nginx_cgi needs nginx_fastcgi, nginx_uwsgi or nginx_scgi before its reverse_proxy")

// RoundTrip implements http.RoundTripper.
func (CGITransport) RoundTrip(r *http.Request) (*http.Response, error) {
	req, _ := caddycompat.Vars(r)[requestVar].(*request)
	if req == nil || req.upstream == nil || req.upstream.protocol.gateway == nil {
		return nil, errNoGateway
	}
	req.body.rewind()
	p := req.upstream.protocol
	server, _ := reverseproxy.GetDialInfo(r.Context())
	dialer := net.Dialer{Timeout: p.connectTimeout.of(req)}
	conn, err := dialer.DialContext(r.Context(), server.Network, server.Address)
	if err != nil {
		return nil, caddycompat.DialError(err)
	}
	return gateway.Call{
		Protocol: p.gateway, Params: req.upstream.params, SendTimeout: p.sendTimeout.of(req), ReadTimeout: p.readTimeout.of(req),
		LogStderr: req.upstream.logStderr,
	}.Do(conn, r)
}

// Interface guards
var (
	_ http.RoundTripper     = CGITransport{}
	_ caddyfile.Unmarshaler = CGITransport{}
)
