package nginxroute_test

import (
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	_ "github.com/caddyserver/caddy/v2/modules/standard"

	_ "github.com/caddylimits/caddy-limits"
	"github.com/caddylimits/caddy-limits/internal/migrate"
)

// shop is a usual site: an application behind a proxy, its files, and a private folder.
const shop = `
limit_req_zone $binary_remote_addr zone=site:1m rate=1000000r/s;
server {
	listen 127.0.0.1:8080;
	server_name shop.test;
	root "DIR";
	access_log "DIR/access.log";
	charset utf-8;
	limit_req zone=site burst=1000000 nodelay;
	add_header X-Frame-Options SAMEORIGIN always;
	add_header X-Content-Type-Options nosniff always;
	add_header Content-Security-Policy "default-src 'self'; img-src https://$host" always;

	location = /health { return 200 ok; }
	location / { try_files $uri $uri/ /index.html; }
	location ~* \.(css|js|png)$ { expires 30d; }
	location ~ /\.(?!well-known) { deny all; }
	location /staff/ { auth_basic Staff; auth_basic_user_file "DIR/users"; }
	location /api/ {
		proxy_pass http://BACKEND/v1/;
		proxy_set_header Host $host;
		proxy_set_header X-Real-IP $remote_addr;
		proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;
		proxy_set_header X-Forwarded-Proto $scheme;
	}
}`

// plainShop is the nearest that Caddy's own directives come, to compare with.
const plainShop = `http://shop.test:8080 {
	root * "DIR"
	log {
		output file "DIR/plain.log"
	}
	header X-Frame-Options SAMEORIGIN
	header X-Content-Type-Options nosniff
	header Content-Security-Policy "default-src 'self'; img-src https://{host}"
	handle /health {
		respond ok
	}
	@assets path *.css *.js *.png
	handle @assets {
		header Cache-Control max-age=2592000
		file_server
	}
	handle_path /api/* {
		rewrite * /v1{path}
		reverse_proxy BACKEND {
			header_up X-Real-IP {remote_host}
		}
	}
	handle {
		try_files {path} {path}/ /index.html
		file_server
	}
}`

func check(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

// provision returns a Caddyfile's only server, which is not listening.
func provision(tb testing.TB, caddyfile string) http.Handler {
	tb.Helper()
	tb.Setenv("XDG_DATA_HOME", tb.TempDir())
	adapted, _, err := caddyconfig.GetAdapter("caddyfile").Adapt([]byte(caddyfile), nil)
	check(tb, err)
	var config caddy.Config
	check(tb, json.Unmarshal(adapted, &config))
	ctx, err := caddy.ProvisionContext(&config)
	check(tb, err)
	app, err := ctx.App("http")
	check(tb, err)
	return app.(*caddyhttp.App).Servers["srv0"]
}

// lastResponse keeps a response's status and size. Like Go's own writer, it needs no buffer to copy a file.
type lastResponse struct {
	header       http.Header
	status, size int
}

func (w *lastResponse) Header() http.Header    { return w.header }
func (w *lastResponse) WriteHeader(status int) { w.status = status }

func (w *lastResponse) Write(body []byte) (int, error) {
	w.size += len(body)
	return len(body), nil
}

func (w *lastResponse) ReadFrom(body io.Reader) (int64, error) {
	size, err := io.Copy(io.Discard, body)
	w.size += int(size)
	return size, err
}

// BenchmarkMigratedSite sends whole requests through Caddy's server. The figures for the proxy
// include those of its backend.
func BenchmarkMigratedSite(b *testing.B) {
	dir := b.TempDir()
	check(b, os.Mkdir(filepath.Join(dir, "staff"), 0o700))
	for name, content := range map[string]string{"index.html": "ok", "app.css": "ok", "staff/rota.txt": "ok", "users": "ann:{PLAIN}secret\n"} {
		check(b, os.WriteFile(filepath.Join(dir, name), []byte(content), 0o600))
	}
	backend := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "ok") }))
	defer backend.Close()
	fill := strings.NewReplacer("DIR", filepath.ToSlash(dir), "BACKEND", backend.Listener.Addr().String()).Replace
	migrated, err := migrate.Run("shop.conf", fill(shop), migrate.Options{})
	check(b, err)
	servers := map[string]http.Handler{"plain": provision(b, fill(plainShop)), "migrated": provision(b, migrated.Caddyfile)}

	for _, request := range []struct{ name, target string }{
		{"return", "/health"}, {"file", "/app.css"}, {"fallback", "/orders/7"}, {"password", "/staff/rota.txt"}, {"proxy", "/api/orders?page=2"},
	} {
		for _, site := range []string{"plain", "migrated"} {
			if site == "plain" && request.name == "password" {
				continue // basic_auth takes none of htpasswd's fast hashes
			}
			b.Run(request.name+"/"+site, func(b *testing.B) { benchmarkRequest(b, servers[site], request.target) })
		}
	}
}

func benchmarkRequest(b *testing.B, server http.Handler, target string) {
	sent := httptest.NewRequest(http.MethodGet, target, nil)
	sent.Host = "shop.test:8080"
	sent.Header.Set("User-Agent", "Mozilla/5.0 (X11; Linux x86_64; rv:140.0) Gecko/20100101 Firefox/140.0")
	sent.Header.Set("Accept", "text/html,*/*;q=0.8")
	sent.Header.Set("Referer", "https://shop.test/orders")
	sent.SetBasicAuth("ann", "secret")
	w := &lastResponse{header: http.Header{}}
	b.ReportAllocs()
	for b.Loop() {
		r, url := *sent, *sent.URL // a rewrite changes both
		r.URL = &url
		clear(w.header)
		w.status, w.size = 0, 0
		server.ServeHTTP(w, &r)
		if w.status != http.StatusOK || w.size != len("ok") {
			b.Fatalf("got status %d and %d bytes", w.status, w.size)
		}
	}
}
