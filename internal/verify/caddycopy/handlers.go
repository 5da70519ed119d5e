package caddycopy

import (
	"cmp"
	"encoding/base64"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"golang.org/x/crypto/argon2"

	"github.com/caddylimits/caddy-limits/internal/verify/backend"
	"github.com/caddylimits/caddy-limits/internal/verify/nginxconf"
	"github.com/caddylimits/caddy-limits/internal/verify/sandbox"
)

// handler reports whether the handler can run.
func (w *rewriter) handler(h object) bool {
	switch name := text(h, "handler"); name {
	case "subroute":
		w.only(h, fields{kept: "handler routes errors"}, "the subroute option")
		w.routes(h)
		w.errorRoutes(h)
	case "intercept":
		w.only(h, fields{kept: "handler handle_response"}, "the intercept option")
		w.responseRoutes(h)
	case "vars":
		w.moveRoot(h)
	case "file_server":
		w.fileServer(h)
	case "reverse_proxy":
		w.proxy(h)
	case "authentication":
		return w.authentication(h)
	case "nginx":
		w.nginxLines(h)
	case "nginx_auth":
		return w.nginxAuth(h)
	case "limits":
		w.only(h, fields{kept: "handler rules"}, "the limits option")
		w.rules(h)
	default:
		return !slices.Contains(ignoredHandlers, name) && w.isAllowed(plainHandlers, "the handler", name)
	}
	return true
}

func (w *rewriter) responseRoutes(h object) {
	for _, response := range children(h, "handle_response") {
		w.only(response, fields{kept: "match status_code routes"}, "the handle_response option")
		w.routes(response)
	}
}

func (w *rewriter) fileServer(h object) {
	w.only(h, fileServerFields, "the file_server option")
	w.moveRoot(h)
	if h["browse"] != nil {
		h["browse"] = object{} // a template is code
	}
	for i, hidden := range items(h, "hide") {
		if path, _ := hidden.(string); strings.ContainsRune(path, filepath.Separator) {
			items(h, "hide")[i] = w.folder.StandIn(path, w.workDir)
		}
	}
}

// proxy replaces all of a proxy's upstreams with one stand-in.
func (w *rewriter) proxy(h object) {
	w.only(h, proxyFields, "the reverse_proxy option")
	w.responseRoutes(h)
	w.transport(h)
	var addresses []string
	for _, upstream := range children(h, "upstreams") {
		address := strings.TrimPrefix(text(upstream, "dial"), "tcp/")
		addresses = append(addresses, strings.Replace(address, "unix/", "unix:", 1))
	}
	name := backend.Name(addresses)
	if strings.Contains(name, "{") {
		set := ensure(ensure(ensure(h, "headers"), "request"), "set")
		set[backend.ChosenHeader], name = []any{name}, backend.Variable
	}
	standIn, err := w.backends.For(name)
	w.err = cmp.Or(w.err, err)
	h["upstreams"] = []any{object{"dial": standIn}}
}

func ensure(o object, name string) object {
	if child(o, name) == nil {
		o[name] = object{}
	}
	return child(o, name)
}

func (w *rewriter) transport(holder object) {
	transport := child(holder, "transport")
	switch protocol := text(transport, "protocol"); protocol {
	case "http":
		w.only(transport, httpTransportFields, "the http transport's option")
		if transport["tls"] != nil {
			transport["tls"] = object{"insecure_skip_verify": true}
		}
		transport["versions"] = slices.DeleteFunc(items(transport, "versions"), func(version any) bool { return version == "3" })
	case "fastcgi":
		w.only(transport, fastCGIFields, "the fastcgi transport's option")
		w.moveRoot(transport)
	case "nginx_cgi":
		w.only(transport, fields{kept: "protocol"}, "the nginx_cgi option")
	case "limited":
		w.omit("", "the outbound limits of transport limited")
		holder["transport"] = transport["transport"]
		w.transport(holder)
	default:
		if transport != nil {
			w.omit("", "the transport "+protocol)
		}
		delete(holder, "transport")
	}
}

// passwordHash is as cheap as can be. It is not bcrypt, with which Caddy spends a second on each unknown user.
var passwordHash = sync.OnceValue(func() string {
	salt, encode := []byte("throw-away"), base64.RawStdEncoding.EncodeToString
	return "$argon2id$v=19$m=8,t=1,p=1$" + encode(salt) + "$" + encode(argon2.IDKey([]byte(sandbox.Password), salt, 1, 8, 1, 32))
})

// authentication gives every user sandbox.Password.
func (w *rewriter) authentication(h object) bool {
	w.only(h, fields{kept: "handler providers"}, "the authentication option")
	for name := range child(h, "providers") {
		if !w.isAllowed([]string{"http_basic"}, "the authentication provider", name) {
			return false
		}
	}
	basic := child(child(h, "providers"), "http_basic")
	if basic == nil {
		return true // with no provider, Caddy admits nobody
	}
	w.only(basic, fields{kept: "accounts realm hash_cache", ignored: "hash"}, "the basic_auth option")
	basic["hash"] = object{"algorithm": "argon2id"}
	for _, account := range children(basic, "accounts") {
		account["password"] = passwordHash()
	}
	return true
}

// nginxAuth gives every user sandbox.Password, and makes the subrequest's routes harmless.
func (w *rewriter) nginxAuth(h object) bool {
	w.only(h, fields{kept: "handler realm user_file user_folder request_uri request_routes request_sets satisfy_any delay"}, "the nginx_auth option")
	if file := text(h, "user_file"); file != "" {
		if !filepath.IsAbs(file) {
			file = filepath.Join(text(h, "user_folder"), file)
		}
		standIn, err := w.folder.PasswordFile(w.absolute(file))
		h["user_file"], w.err = standIn, cmp.Or(w.err, err)
	}
	return h["request_routes"] == nil || w.handler(child(h, "request_routes"))
}

// nginxLines drops the names of trusted proxies, which would be resolved, and the lines for logs.
func (w *rewriter) nginxLines(h object) {
	w.only(h, fields{kept: "handler lines"}, "the nginx option")
	filter(h, "lines", func(line object) bool {
		switch name := text(line, "name"); {
		case name == "set_real_ip_from":
			line["args"] = slices.DeleteFunc(items(line, "args"), func(arg any) bool {
				_, isRange := nginxconf.ParseRange(fmt.Sprint(arg))
				if !isRange && arg != "unix:" {
					w.omit(text(line, "at"), name)
				}
				return !isRange
			})
			return len(items(line, "args")) > 0
		case strings.HasSuffix(name, "limit_rate"):
			w.found.sizes.AddSpeed(fmt.Sprint(items(line, "args")...))
		case name == "access_log":
			return false
		}
		return true
	})
}
