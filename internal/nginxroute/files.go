package nginxroute

import (
	"cmp"
	"errors"
	"io/fs"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddylimits/caddy-limits/internal/caddycompat"
)

func init() {
	caddy.RegisterModule(Files{})
	httpcaddyfile.RegisterHandlerDirective("nginx_files", func(h httpcaddyfile.Helper) (caddyhttp.MiddlewareHandler, error) {
		h.Next()
		if h.NextArg() || h.NextBlock(0) {
			return nil, h.Err("nginx_files takes nothing; its settings, such as index, go in an nginx block")
		}
		return Files{}, nil
	})
	httpcaddyfile.RegisterDirectiveOrder("nginx_files", httpcaddyfile.Before, "file_server")
}

const (
	rootVar = "root" // Caddy's own
	// WholePath is the argument of root_for where the root names the file itself.
	WholePath = "*"
)

var (
	// rootFor is nginx's alias: the root stands for this prefix of the path.
	rootFor   = defineValue("root_for", "", func(_ *compiler, prefix string) string { return prefix })
	autoindex = defineFlag("autoindex", false)
	etag      = defineFlag("etag", true)
	index     = define("index", 1, many, []text{{{literal: "index.html"}}}, func(c *compiler, list []text, args []string) []text {
		for _, arg := range args {
			list = append(list, c.text(arg))
		}
		return list
	})
)

// foundFile is what has been settled about the request's file in the present location.
type foundFile struct {
	name string // set by try_files where the path cannot tell it
	root string // the site's root, while file_server has been given another
}

func (req *request) documentRoot() string {
	root, _ := req.vars[rootVar].(string)
	return cmp.Or(req.found.root, root, "html")
}

// fileName is nginx's $request_filename.
func (req *request) fileName() string { return cmp.Or(req.found.name, req.fileAt(req.uri())) }

func (req *request) fileAt(uri string) string {
	prefix := rootFor.of(req)
	if prefix == WholePath {
		return req.documentRoot()
	}
	return req.underRoot(strings.TrimPrefix(uri, prefix))
}

// underRoot joins as nginx does, with no slash between. A name that would climb out of the root,
// such as that of /a../x under the alias of /a, gives "", which no file has.
func (req *request) underRoot(name string) string {
	if strings.Contains("/"+filepath.ToSlash(name)+"/", "/../") {
		return ""
	}
	root := req.documentRoot()
	if rootFor.of(req) == "" {
		root = strings.TrimSuffix(root, "/")
	}
	return root + name
}

// Files finds a request's file as nginx does, for the file_server that follows it. It redirects to
// a folder's slash, reroutes to an index file, refuses a folder that has none, and sets Content-Type.
type Files struct{}

// CaddyModule returns the Caddy module information.
func (Files) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.handlers.nginx_files", New: func() caddy.Module { return new(Files) }}
}

// Provision offers file_server the file system for listings.
func (Files) Provision(ctx caddy.Context) error {
	ctx.FileSystems().Register(listingFileSystem, withoutDotNames{})
	return nil
}

var (
	errNoIndex     = errors.New("the folder has no index file")
	errNotReadOnly = errors.New("a file takes only GET and HEAD")
)

// ServeHTTP calls the next handler only for a file or a listing.
func (Files) ServeHTTP(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	req, err := needRequest(r)
	if err != nil {
		return err
	}
	reads := r.Method == http.MethodGet || r.Method == http.MethodHead || req.isAuthCheck
	if !reads && r.Method != http.MethodPost {
		return refusal(http.StatusMethodNotAllowed, errNotReadOnly)
	}
	if err := req.checkBodySize(); err != nil {
		return err
	}
	uri, name := req.uri(), req.fileName()
	if strings.HasSuffix(uri, "/") {
		return req.serveFolder(w, next, reads)
	}
	switch info, err := os.Stat(name); {
	case err != nil:
		return fileError(err)
	case info.IsDir():
		target := url.URL{RawQuery: r.URL.RawQuery}
		w.Header().Set("Location", escapeBytes(uri, unsafeInPath)+"/"+target.String())
		w.WriteHeader(http.StatusMovedPermanently)
		return nil
	case !info.Mode().IsRegular():
		return fileError(fs.ErrNotExist)
	case !reads:
		return refusal(http.StatusMethodNotAllowed, errNotReadOnly)
	}
	if w.Header().Get("Content-Type") == "" { // a backend's stays after X-Accel-Redirect
		w.Header().Set("Content-Type", req.contentType())
	}
	if !etag.of(req) {
		w = &withoutETag{caddyhttp.ResponseWriterWrapper{ResponseWriter: w}}
	}
	if err = req.serveFile(w, next, filepath.Dir(name), "/"+filepath.Base(name)); err != nil {
		w.Header().Del("Content-Type")
	}
	return err
}

func fileError(err error) error {
	if errors.Is(err, fs.ErrPermission) {
		return refusal(http.StatusForbidden, err)
	}
	return refusal(http.StatusNotFound, err)
}

func (req *request) serveFolder(w http.ResponseWriter, next caddyhttp.Handler, reads bool) error {
	uri, folder := req.uri(), req.fileName()
	for _, text := range index.of(req) {
		name := text.value(req)
		if !strings.HasPrefix(name, "/") {
			if _, err := os.Stat(folder + name); err != nil || folder == "" || name == "" {
				continue
			}
			name = uri + name
		}
		return reroute(w, req.http, "", func() { req.setPath(name) })
	}
	switch info, err := os.Stat(folder); {
	case err != nil || !info.IsDir():
		return fileError(cmp.Or(err, fs.ErrNotExist))
	case !autoindex.of(req) || !reads:
		return refusal(http.StatusForbidden, errNoIndex)
	case rootFor.of(req) == "":
		return req.serveListing(w, next, req.documentRoot(), uri)
	}
	return req.serveListing(w, next, folder, "/")
}

// serveFile gives file_server a root and a path, and leaves the request's own as they are.
func (req *request) serveFile(w http.ResponseWriter, next caddyhttp.Handler, root, path string) error {
	req.found.root = req.documentRoot()
	req.vars[rootVar] = root
	r := req.http.WithContext(caddycompat.WithChosenFile(req.http.Context()))
	r.URL = &url.URL{Path: path, RawQuery: r.URL.RawQuery}
	if req.isAuthCheck {
		r.Method = http.MethodHead
	}
	err := next.ServeHTTP(w, r)
	if err != nil { // an error page may follow
		req.vars[rootVar] = req.found.root
	}
	return err
}

type withoutETag struct {
	caddyhttp.ResponseWriterWrapper
}

func (w *withoutETag) WriteHeader(status int) {
	w.Header().Del("Etag")
	w.ResponseWriter.WriteHeader(status)
}

// Interface guards
var (
	_ caddy.Provisioner           = Files{}
	_ caddyhttp.MiddlewareHandler = Files{}
)
