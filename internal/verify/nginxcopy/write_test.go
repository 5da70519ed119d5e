package nginxcopy

import (
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/verify/backend"
	"github.com/caddylimits/caddy-limits/internal/verify/nginxconf"
	"github.com/caddylimits/caddy-limits/internal/verify/sandbox"
)

var standInTarget = regexp.MustCompile(`(?is)^((https?|grpcs?)://)?127\.0\.0\.1:\d+([/?].*)?$|^\$verify_url_\d+$`)

// FuzzCopy reads each copy back, and checks every line that could reach outside the sandbox. It
// starts no nginx.
func FuzzCopy(f *testing.F) {
	f.Add(`upstream app { server a.test; } server { listen 443 ssl; listen a.test:80; set_real_ip_from b.test; root ../../x;
		location / { proxy_pass http://app/x; if (-f /etc/x) { proxy_pass http://unix:/a:@b.test; } access_log /x; } }`)
	f.Add(`server { listen unix:/a; } server { location / { alias /a/../../; fastcgi_pass $x; add_header "a\"; pid x; " 'b\\'; } } map $a $b { include a b; }`)
	f.Add(`server { location / { proxy_pass http://a.test$request_uri; grpc_pass a.test:1; root { } upstream b { server c.test; } } }`)
	f.Add(`upstream app { server a.test; }`)
	f.Fuzz(func(t *testing.T, text string) {
		statements, err := nginx.Parse("nginx.conf", text, "", nginx.Dialect{})
		if err != nil {
			return
		}
		folder, err := sandbox.NewFolder()
		if err != nil {
			t.Fatal(err)
		}
		defer folder.Remove()
		backends := backend.NewSet(folder, nil)
		defer backends.Close()
		config := nginxconf.New(statements)
		config.Resolve = func(string) string { return folder.Path("absent") }
		w, err := New(config, &Binary{Prefix: folder.Dir}, folder, backends).write(sandbox.Limits{})
		if err != nil {
			return
		}
		written, err := nginx.Parse("copy", w.text.String(), "", nginx.Dialect{})
		if err != nil {
			return // nginx refuses it too
		}
		copied := nginxconf.New(written)
		// Reading back a copy that has no server gives it one, which nginx never sees.
		hasServer := strings.Contains(w.text.String(), `"server" {`)
		for _, n := range copied.Nodes {
			if (hasServer || n.Name != "server") && !isHarmless(n, copied, folder) {
				t.Errorf("the copy has: %s\n%s", n, w.text.String())
			}
		}
	})
}

func isHarmless(n *nginxconf.Node, copied *nginxconf.Config, folder *sandbox.Folder) bool {
	switch n.Name {
	case "listen":
		return strings.HasPrefix(n.Arg(0), "127.0.0.1:")
	case "server":
		return n.Own("listen") != nil
	case "upstream":
		return len(n.Block) == 1 && standInTarget.MatchString(n.Block[0].Args[0])
	case "proxy_pass", "fastcgi_pass", "grpc_pass":
		host := passTarget.FindStringSubmatch(n.Arg(0))[2]
		isGroup := func(group *nginxconf.Node) bool { return strings.EqualFold(group.Arg(0), host) }
		return standInTarget.MatchString(n.Arg(0)) || !strings.Contains(host, "$") && slices.ContainsFunc(copied.HTTP.Own("upstream"), isGroup)
	case "set_real_ip_from":
		_, err := netip.ParseAddr(strings.Split(n.Arg(0), "/")[0])
		return err == nil || n.Arg(0) == "unix:"
	case "root", "alias", "auth_basic_user_file", "access_log", "client_body_temp_path", "proxy_temp_path", "fastcgi_temp_path", "uwsgi_temp_path", "scgi_temp_path":
		return strings.HasPrefix(n.Arg(0), folder.Dir+"/") && !strings.Contains(n.Arg(0), "/../")
	}
	ours := set(`log_format uninitialized_variable_warn keepalive_timeout real_ip_header real_ip_recursive limit_req limit_req_zone limit_conn`)
	return n.IsContext() || kept[n.Name] || keptTables[n.Name] || ours[n.Name]
}
