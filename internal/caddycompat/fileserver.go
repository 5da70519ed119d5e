package caddycompat

import (
	"context"
	"io/fs"
	"net/http"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/fileserver"
)

// fileServerHook wraps file_server, which picks a folder's index file and tells nobody. So the hook
// makes the same choice first. It reads the disk only if some answer would bring new rules.
type fileServerHook struct {
	hooked
	config      *fileserver.FileServer
	fileSystems caddy.FileSystems
}

type chosenFileKey struct{}

// WithChosenFile marks a request whose file nginx_files has picked. It has met the locations that
// nginx would apply, and the path that file_server is given may be no path of the site.
func WithChosenFile(ctx context.Context) context.Context {
	return context.WithValue(ctx, chosenFileKey{}, true)
}

func (h *fileServerHook) ServeHTTP(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	if r.Context().Value(chosenFileKey{}) != nil {
		return h.handler.ServeHTTP(w, r, next)
	}
	if file, found := h.guardedFile(r); found {
		return h.guard.ServeFile(w, r, file, h.handler, next)
	}
	return h.handler.ServeHTTP(w, r, next)
}

// guardedFile returns the file that file_server is about to send, if that may have rules to meet.
func (h *fileServerHook) guardedFile(r *http.Request) (_ File, found bool) {
	sendsFile, sendsIndex := h.mayServe(r)
	repl := Replacer(r)
	plain := File{Path: strings.TrimRight(r.URL.Path, "/"), AfterContent: h.afterContent}
	indexGuarded := func(name string) bool {
		return h.guard.Guards(r, File{r.URL.Path, repl.ReplaceAll(name, ""), h.afterContent})
	}
	guarded := sendsFile && h.guard.Guards(r, plain) || sendsIndex && slices.ContainsFunc(h.config.IndexNames, indexGuarded)
	if !guarded {
		return File{}, false
	}

	fileSystem, known := h.fileSystems.Get(repl.ReplaceAll(h.config.FileSystem, ""))
	if !known {
		return File{}, false
	}
	name := strings.TrimSuffix(caddyhttp.SanitizedPathJoin(repl.ReplaceAll(h.config.Root, "."), r.URL.Path), "/")
	info, err := fs.Stat(fileSystem, name)
	if err != nil {
		return File{}, false
	}
	if !info.IsDir() {
		return plain, sendsFile
	}
	for _, index := range h.config.IndexNames {
		index = repl.ReplaceAll(index, "")
		indexName := caddyhttp.SanitizedPathJoin(name, index)
		if _, err := fs.Stat(fileSystem, indexName); err == nil && !h.hides(indexName, repl) {
			return File{r.URL.Path, index, h.afterContent}, sendsIndex
		}
	}
	// A folder that a rewrite has led to may still be listed.
	return File{Path: r.URL.Path, AfterContent: h.afterContent}, h.config.Browse != nil
}

// mayServe reports whether a file, and a folder's index, would be sent for the request's path.
// Otherwise file_server redirects, to take off the final slash or to add one.
func (h *fileServerHook) mayServe(r *http.Request) (file, index bool) {
	asked, ok := r.Context().Value(caddyhttp.OriginalRequestCtxKey).(http.Request)
	redirects := h.config.CanonicalURIs == nil || *h.config.CanonicalURIs
	if !ok || !redirects || path.Base(asked.URL.Path) != path.Base(r.URL.Path) {
		return true, true
	}
	asFolder := strings.HasSuffix(asked.URL.Path, "/")
	return !asFolder, asFolder
}

// hides applies file_server's hide patterns. One with no separator is about each name in the path,
// and one with a separator is about the file or a folder above it.
func (h *fileServerHook) hides(name string, repl *caddy.Replacer) bool {
	absolute := func(name string) string {
		if whole, err := caddy.FastAbs(name); err == nil {
			return whole
		}
		return name
	}
	const separator = string(filepath.Separator)
	name = absolute(name)
	return slices.ContainsFunc(h.config.Hide, func(pattern string) bool {
		pattern = repl.ReplaceAll(pattern, "")
		matches := func(text string) bool {
			matched, _ := filepath.Match(pattern, text) // a bad pattern hides nothing
			return matched
		}
		if !strings.Contains(pattern, separator) {
			return slices.ContainsFunc(strings.Split(name, separator), matches)
		}
		pattern = absolute(pattern)
		return strings.HasPrefix(name, pattern+separator) || matches(name)
	})
}
