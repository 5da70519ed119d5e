package integration

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/fcgi"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/caddylimits/caddy-limits/internal/testrig"
)

// A picker is one way to pick files, in each server's words.
type picker struct {
	name         string
	nginx, caddy string
	indexes      []string
}

var pickers = []picker{
	{"file_server", "index index.html index.txt;\nautoindex on;", "file_server browse", []string{"index.html", "index.txt", "other"}},
	{"try_files", "try_files $uri /index.php?$args;", "try_files {path} /index.php\nfile_server", []string{"index.php"}},
	{"try_files-to-a-folder", "try_files $uri $uri/ /app/?$args;", "try_files {path} {path}/ /app/\nfile_server", []string{"index.html"}},
	{"php_fastcgi", "index index.php;\ntry_files $uri $uri/ /index.php?$args;", "php_fastcgi FASTCGI\nfile_server", []string{"index.php"}},
}

// TestPickedFilesAgreeWithNginx is TestAgreesWithNginx for sites that serve files. Each file and
// script answers with its own path, so the two servers must also pick the same one.
func TestPickedFilesAgreeWithNginx(t *testing.T) {
	testrig.Need(t, "nginx")
	t.Parallel()
	for seed := range sizeFromEnv(t, "CADDY_LIMITS_SEEDS", 12) {
		p := pickers[seed%len(pickers)]
		t.Run(fmt.Sprint(seed, "-", p.name), func(t *testing.T) {
			t.Parallel()
			comparePickedFiles(t, newGenerator(seed), p)
		})
	}
}

// nginx has no try_files for the methods that a limit_except block takes.
var exceptBlock = regexp.MustCompile(`limit_except [^}]*\}`)

func comparePickedFiles(t *testing.T, g *generator, p picker) {
	s := g.scenario()
	for _, head := range []string{"= /index.php", "= /a/index.html", "= /b/index.php", "/app/", `~ index\.(html|txt)$`, `~ ^/a.*/index\.`} {
		if !g.oneIn(3) {
			s.server += block("location "+head, g.rules(head))
		}
	}
	if strings.Contains(p.nginx, "try_files") {
		s.server = exceptBlock.ReplaceAllString(s.server, "")
	}
	s.files = g.fileTree(p.indexes)
	s.caddy = pick(g, "root * {$DIR}/www\n", "root * www\n") + strings.ReplaceAll(p.caddy, "FASTCGI", startFastCGI(t))
	caddy := s.mustStart(t, pasted)

	content := strings.ReplaceAll(p.nginx, "$", "$$")
	conf := strings.ReplaceAll(s.nginxConf(), "proxy_pass http://{$BACKEND};", "")
	conf = anyLocation.ReplaceAllString(conf, "$0\nroot {$$DIR}/www;\n"+content)
	nginx := testrig.StartNginx(t, testrig.Config{Text: conf, Files: s.files})

	// The servers differ in how they answer for a missing file or a missing slash.
	verdict := func(status int) int {
		if slices.Contains([]int{301, 308, 404}, status) {
			return http.StatusOK
		}
		return status
	}
	var history string
	for range 150 {
		path := pick(g, g.pathNear(s), g.path(1), g.path(2), "/")
		if strings.Contains(path, ".php/") {
			continue // php_fastcgi runs the script that such a path starts with
		}
		// Caddy's {path}/ misses the root folder, and picks a folder for which nginx first redirects.
		if strings.Contains(p.caddy, "{path}/") && (path == "/" || slices.Contains(folders, path+"/")) {
			continue
		}
		r := g.request(path, 1+g.IntN(3))
		r.Method = pick(g, "GET", "GET", "HEAD") // the two serve no files to other methods, with different statuses
		for range 1 + g.IntN(2) {
			want, got := nginx.Do(r), caddy.Do(r)
			history += fmt.Sprintf("%d %s %s %s %q\n", want.Status, r.Method, r.Host, r.Target, r.Header)
			if verdict(want.Status) != verdict(got.Status) || strings.HasPrefix(want.Body, "/") && want.Body != got.Body {
				t.Fatalf("%s\n%s\n%s\nthe last request got %d %.40q from nginx and %d %.40q from Caddy",
					s.http, s.server, history, want.Status, want.Body, got.Status, got.Body)
			}
		}
	}
}

var folders = []string{"/", "/app/", "/a/", "/b/", "/api/", "/a/a/", "/a/b/", "/b/ab/", "/api/a/"}

// fileTree returns files at some of the generator's paths, with one of the indexes in each folder.
func (g *generator) fileTree(indexes []string) files {
	tree := files{}
	add := func(path string) { tree["www"+path] = path }
	for _, folder := range folders {
		add(folder + pick(g, indexes...))
		add(folder + pick(g, indexes...))
		add(folder + pick(g, "x.php", "a.txt", ".git"))
	}
	return tree
}

// startFastCGI starts a server that answers with the name of the script, and returns its address.
func startFastCGI(t *testing.T) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	t.Cleanup(func() { listener.Close() })
	go func() {
		_ = fcgi.Serve(listener, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { // it ends with the listener
			_, _ = io.WriteString(w, fcgi.ProcessEnv(r)["DOCUMENT_URI"])
		}))
	}()
	return listener.Addr().String()
}
