package integration

import (
	"net/http"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/maxmind/mmdbwriter/mmdbtype"

	"github.com/caddylimits/caddy-limits/internal/geoip2/geoip2test"
	"github.com/caddylimits/caddy-limits/internal/testrig"
)

const nginxGeoIP2Module = "/usr/lib/nginx/modules/ngx_http_geoip2_module.so"

func TestGeoIP2AgainstNginx(t *testing.T) {
	t.Parallel()
	if _, err := os.Stat(nginxGeoIP2Module); err != nil {
		testrig.Lacks(t, "nginx's geoip2 module")
	}
	// nginx garbles a 128-bit number, so the geoip2 package tests that type by itself.
	everyType := geoip2test.Country("FR")
	for key, value := range map[mmdbtype.String]mmdbtype.DataType{
		"yes": mmdbtype.Bool(true), "no": mmdbtype.Bool(false), "text": mmdbtype.String("Île"), "empty": mmdbtype.String(""),
		"bytes": mmdbtype.Bytes("raw"), "u16": mmdbtype.Uint16(7), "u32": mmdbtype.Uint32(4_200_000_000), "u64": mmdbtype.Uint64(1 << 63),
		"i32": mmdbtype.Int32(-5), "0": mmdbtype.String("key"),
		"f64": mmdbtype.Float64(-48.856613), "tie": mmdbtype.Float64(0.015625), "f32": mmdbtype.Float32(2.35),
		"list": mmdbtype.Slice{geoip2test.Country("A"), geoip2test.Country("B")},
	} {
		everyType[key] = value
	}
	database := files{"test.mmdb": geoip2test.Database(t, 6, map[string]mmdbtype.Map{
		"192.0.2.0/24": everyType, "2001:db8::/32": geoip2test.Country("DE"), "127.0.0.0/8": geoip2test.Country("LO"),
	})}
	lines := "auto_reload 5m;\n$built metadata build_epoch;\n$client country iso_code;\n$bare source=$arg_ip country iso_code;\n"
	for i, path := range []string{
		"country iso_code", "country", "country iso_code more", "yes", "no", "text", "empty", "bytes", "u16", "u32", "u64",
		"i32", "0", "f64", "tie", "f32", "list", "list 1 country iso_code", "list -2 country iso_code", "list 2", "list -3", "list x", "absent",
	} {
		lines += "$v" + string(rune('a'+i)) + " default=none source=$arg_ip " + path + ";\n"
	}
	var nginxBody, caddyBody string
	for _, name := range regexp.MustCompile(`(?m)^\$(\w+)`).FindAllStringSubmatch(lines, -1) {
		nginxBody += name[1] + "=${" + name[1] + "} "
		caddyBody += name[1] + "={limits." + name[1] + "} "
	}
	global := block("geoip2 {$DIR}/test.mmdb", lines) + "\ngeoip2_proxy 127.0.0.0/8;\ngeoip2_proxy 10.0.0.0/8;\ngeoip2_proxy_recursive on;\n"
	nginx := testrig.StartNginx(t, testrig.Config{Files: database, Text: "load_module " + nginxGeoIP2Module + ";\n" +
		testrig.NginxConf(global+block("server", "listen 127.0.0.1:{$PORT};\nreturn 200 \""+nginxBody+"\";"))})
	caddy := testrig.StartCaddy(t, testrig.Config{Files: database, Text: testrig.Caddyfile(block("limits", global), "allow all\nrespond \""+caddyBody+"\"")})

	for _, address := range []string{"192.0.2.1", "::ffff:192.0.2.1", "2001:db8::1", "203.0.113.1", "junk", ""} {
		for _, header := range [][]string{nil, {"X-Forwarded-For: 2001:db8::5, " + address + ", 10.0.0.1"}} {
			want, got := nginx.Get("/?ip="+address, header...), caddy.Get("/?ip="+address, header...)
			if got.Body != want.Body || !strings.Contains(want.Body, "built=1700000000") {
				t.Errorf("%q with %q:\nnginx: %s\nCaddy: %s", address, header, want.Body, got.Body)
			}
		}
	}
	caddy.WaitLog(`seems to have no \"absent\"`)
}

func TestCountriesInKeysAndMatchersFollowTheFile(t *testing.T) {
	t.Parallel()
	database := func(country string) string {
		return geoip2test.Database(t, 6, map[string]mmdbtype.Map{"192.0.2.0/24": geoip2test.Country(country), "198.51.100.0/24": geoip2test.Country("DE")})
	}
	caddy := testrig.StartCaddy(t, testrig.Config{
		Files: files{"country.mmdb": database("FR")},
		Text: testrig.Caddyfile(block("servers", strictProxy)+block("limits", `
			geoip2 country.mmdb {
				$country default=unknown country iso_code
			}
			map $country $limited {
				DE $country
			}
			limit_req_zone $limited zone=country:1m rate=1r/h`), `
			@closed limit_var $country AQ
			deny @closed all
			limit_req zone=country
			respond ok`),
	})
	caddy.Expect(visitorFrom("198.51.100.1"), 200)
	caddy.Expect(visitorFrom("198.51.100.2"), 503)
	caddy.Expect(visitorFrom("192.0.2.1"), 200, 200)

	caddy.Write("country.mmdb", database("AQ"))
	awaitDenied(t, caddy, "192.0.2.1")
	networks := geoip2test.Database(t, 6, map[string]mmdbtype.Map{"192.0.2.0/24": {"autonomous_system_number": mmdbtype.Uint32(64496)}})
	for want, content := range map[string]string{"not a whole MaxMind DB file": database("FR")[:500], "the new version": networks} {
		caddy.Write("country.mmdb", content)
		caddy.WaitLog(want)
		caddy.Expect(visitorFrom("192.0.2.1"), http.StatusForbidden)
	}
}
