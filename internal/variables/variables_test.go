package variables

import (
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/table"
	"github.com/caddylimits/caddy-limits/internal/testrig"
)

func testSet(t testing.TB) *Set {
	t.Helper()
	s := &Set{
		ServerName: func(*http.Request) string { return "site.test" },
		Now:        func() time.Time { return time.Date(2027, 1, 2, 3, 4, 5, 0, time.UTC) },
	}
	err := s.Define([]config.Geo{
		{Name: "net", Default: "other", Entries: [][2]string{{"192.0.2.0/24", "doc"}, {"198.51.100.0/24", "gone"}, {"delete", "198.51.100.0/24"}}},
		{Name: "claimed", Address: "$arg_ip", Entries: [][2]string{{"2001:db8::/32", "six"}}},
		{Name: "behind", Proxies: []string{"192.0.2.0/24"}, ProxyRecursive: true, Entries: [][2]string{{"203.0.113.0/24", "far"}}},
	}, []config.Map{
		{Name: "chain", Source: "$net", Entries: [][2]string{{"doc", "$binary_remote_addr"}}},
		{Name: "other", Source: "$arg_q", Entries: [][2]string{{`~(?<version>never)`, "1"}, {`~^caf.*\d`, "2"}}},
		{Name: "plan", Source: "$http_x_plan", Default: "free", Entries: [][2]string{{"gold", "paid"}, {`~^v(?<version>\d+)-(\w+)`, "$2:$version:$net"}}},
		{Name: "slow", Source: "$arg_slow", Entries: [][2]string{{`~^(?=a)(a+)+$`, "1"}}},
	}, nil)
	if err != nil {
		t.Fatal(err)
	}
	return s
}

func testRequest(peer, target string, headers ...string) *Request {
	r := httptest.NewRequest(http.MethodGet, target, nil)
	r.RemoteAddr = peer
	for _, header := range headers {
		name, value, _ := strings.Cut(header, ":")
		r.Header.Add(name, value)
	}
	r = caddyhttp.PrepareRequest(r, caddy.NewReplacer(), httptest.NewRecorder(), &caddyhttp.Server{})
	var request Request
	request.Point(r, r.Context().Value(caddyhttp.VarsCtxKey).(map[string]any))
	return &request
}

func TestValues(t *testing.T) {
	s := testSet(t)
	r := testRequest("192.0.2.9:7", "http://Shop.Test.:81/a/../b%20c?X=%31&x=2&ip=2001:db8::1&q=&q=%37",
		"X-Plan:v2-pro", "X-Twice:", "X-Twice:one", "X-Twice:two", "Cookie:a=1; SID = 7", "X-Forwarded-For:198.51.100.1, 203.0.113.5:80, 192.0.2.8")
	for text, want := range map[string]string{
		"$remote_addr:$remote_port":           "192.0.2.9:7",
		"${host}x {host} $http_host":          "shop.testx shop.test Shop.Test.:81",
		"$uri {path} $request_method":         "/b c /b c GET",
		"$request_uri":                        "/a/../b%20c?X=%31&x=2&ip=2001:db8::1&q=&q=%37",
		"$arg_x $arg_none {query.q}":          "%31  7",
		"$http_x_twice|{header.X-Twice}":      ", one, two|, one, two",
		"$cookie_sid $SERVER_NAME":            "7 site.test",
		"$time_iso8601":                       "2027-01-02T03:04:05+00:00",
		"$net $claimed $behind":               "doc six far",
		"$plan $version {limits.net}":         "pro:2:doc 2 doc",
		"{http.auth.user.id}{method} {\"a\"}": `GET {"a"}`,
	} {
		template, err := s.Compile(text)
		if err != nil {
			t.Errorf("%s: %v", text, err)
		} else if got := string(template.Value(r)); got != want || r.Err != nil {
			t.Errorf("%s: got %q (%v), want %q", text, got, r.Err, want)
		}
	}
}

func TestKeys(t *testing.T) {
	s := testSet(t)
	const six = "[2001:db8:1:2:3::4]:7"
	digest := func(text string) string { return table.TextKey([]byte(text), true).String() }
	for _, c := range []struct {
		key, peer, header string
		grouping          Grouping
		want              string
	}{
		{key: "$binary_remote_addr", peer: six, want: "2001:db8:1:2:3::4"},
		{key: "{client_ip}", peer: six, grouping: Grouping{IPv6: 48}, want: "2001:db8:1::"},
		{key: "$remote_addr", peer: "[::ffff:192.0.2.9]:7", grouping: Grouping{IPv4: 24}, want: "192.0.2.0"},
		{key: "$remote_addr", peer: "@", want: "unix:"},
		{key: "$chain", peer: "192.0.2.200:7", grouping: Grouping{IPv4: 25}, want: "192.0.2.128"},
		{key: "$chain", peer: six, want: ""},
		{key: "a:$remote_addr", peer: "192.0.2.9:7", grouping: Grouping{IPv4: 24}, want: "a:192.0.2.0"},
		{key: "{http.auth.user.id}", peer: six, want: "2001:db8:1:2::"},
		{key: "$http_x_real_ip", header: "X-Real-Ip:192.0.2.9", grouping: Grouping{IPv4: 24}, want: "192.0.2.0"},
		{key: "$http_x_plan", header: "X-Plan:gold", want: digest("gold")},
		{key: "$plan", header: "X-Plan:gold", want: "paid"},
		{key: "$plan", header: "X-Plan:v1-a", want: digest("a:1:other")},
	} {
		compiled, err := s.CompileKey(c.key, c.grouping)
		if err != nil {
			t.Fatal(err)
		}
		var key table.Key
		got := ""
		if compiled.Of(testRequest(c.peer, "/", c.header), &key) {
			got = key.String()
		}
		if got != c.want {
			t.Errorf("%+v: got %q", c, got)
		}
	}
}

func TestRepeatedFieldsInKeys(t *testing.T) {
	s := testSet(t)
	for _, c := range []struct {
		key, query, headers string
		want                string // "" if the request is a bad one
	}{
		{"$http_x_key", "", "X-Key:a X-Key:b", ""},
		{"user:{header.X-Key}", "", "X-Key:a X-Key: X-Key:b", ""},
		{"$http_x_key", "", "X-Key: X-Key:a X-Key:a", "a"},
		{"$remote_user", "", "Authorization:a Authorization:b", ""},
		{"$http_x_forwarded_for", "", "X-Forwarded-For:a X-Forwarded-For:b", "a, b"},
		{"$cookie_a", "", "Cookie:a=1;a=2", "1"},
		{"$plan", "", "X-Plan:gold X-Plan:other", "free"},
		{"$arg_key", "key=a&KEY=b", "", ""},
		{"$arg_key", "%6bey=a&key=b", "", ""},
		{"{query.key}", "key=a&key=b", "", ""},
		{"$arg_key", "key=&key=a&key=a&monkey=b", "", "a"},
		{"${arg_my-key}", "my=b&my-key=a", "", "a"},
	} {
		compiled, err := s.CompileKey(c.key, Grouping{})
		if err != nil {
			t.Fatal(err)
		}
		var key table.Key
		r := testRequest("192.0.2.9:7", "/?"+c.query, strings.Fields(c.headers)...)
		compiled.Of(r, &key)
		if errors.Is(r.Err, ErrRepeated) != (c.want == "") || c.want != "" && key != table.TextKey([]byte(c.want), c.key != "$plan") {
			t.Errorf("%+v: got %s, %v", c, key, r.Err)
		}
	}
}

func TestMissingKeys(t *testing.T) {
	s := testSet(t)
	for text, want := range map[string]string{
		"$http_x_key": "2001:db8:1:2::/64", "{cookie.a}{query.a}$remote_user": "2001:db8:1:2::/64",
		"user:$http_x_key": "user:", "$chain": "", "$chain$http_x_key": "",
	} {
		compiled, err := s.CompileKey(text, Grouping{})
		if err != nil {
			t.Fatal(err)
		}
		compiled.CountMissingByAddress()
		var key table.Key
		got := ""
		if compiled.Of(testRequest("[2001:db8:1:2:3::4]:7", "/"), &key) {
			got = compiled.Spell(key)
			if meant, err := compiled.Meant(got); err != nil || !slices.Contains(meant, key) {
				t.Errorf("%s: %s means %v, %v", text, got, meant, err)
			}
		}
		if got != want {
			t.Errorf("%s: got %q, want %q", text, got, want)
		}
	}
}

func TestHyphens(t *testing.T) {
	s := testSet(t)
	for text, want := range map[string]string{
		"$http_X-Api-Key": "write $http_x_api_key, or ${http_X}-Api-Key", "a:$arg_my-key": "write ${arg_my-key}",
		"$cookie_session-id": "write ${cookie_session-id}", "$http_x_key-$uri": "", "$http_host-login": "",
	} {
		if _, err := s.CompileKey(text, Grouping{}); (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%s: %v", text, err)
		}
		if _, err := s.CompileKey(hyphenated.ReplaceAllString(text, "$${$1}$2"), Grouping{}); err != nil {
			t.Errorf("%s in braces: %v", text, err)
		}
	}
}

func TestUpstreamHeadersAndTrailers(t *testing.T) {
	template, err := testSet(t).Compile("$status $upstream_http_x_a $upstream_http_x_b $upstream_http_x_c")
	if err != nil {
		t.Fatal(err)
	}
	r := testRequest("192.0.2.9:7", "/")
	before := string(template.Value(r))
	replacer(r.HTTP).Set("http.reverse_proxy.header.X-C", "removed")
	r.Response = Response{201, http.Header{"X-A": {"1", "2"}, http.TrailerPrefix + "X-B": {"late"}}}
	if after := string(template.Value(r)); before != "000   " || after != "201 1, 2 late removed" {
		t.Errorf("%q, then %q", before, after)
	}
}

// Saved quotas and shared zones hold keys made from this spelling.
func TestCertificateNamesInKeysKeepTheirSpelling(t *testing.T) {
	compiled, err := testSet(t).CompileKey("$ssl_client_s_dn", Grouping{})
	if err != nil {
		t.Fatal(err)
	}
	r := testRequest("192.0.2.9:7", "/")
	r.HTTP.TLS = &tls.ConnectionState{PeerCertificates: []*x509.Certificate{{Subject: pkix.Name{CommonName: "Zoë"}}}}
	var key table.Key
	compiled.Of(r, &key)
	if key.String() != "CN=Zoë" {
		t.Errorf("got %s", key)
	}
}

func TestWhatCannotBeWorkedOutIsAnError(t *testing.T) {
	s := testSet(t)
	for _, text := range []string{"$slow", "{nobody.sets.this}"} {
		template, err := s.Compile(text)
		if err != nil {
			t.Fatal(err)
		}
		r := testRequest("192.0.2.9:7", "/?slow="+strings.Repeat("a", 60)+"b")
		template.Value(r)
		if r.Err == nil {
			t.Errorf("%s passed for empty", text)
		}
	}
}

func TestMapFollowsItsSource(t *testing.T) {
	plan, err := testSet(t).Compile("$plan")
	if err != nil {
		t.Fatal(err)
	}
	r := testRequest("192.0.2.9:7", "/", "X-Plan:gold")
	before := string(plan.Value(r))
	r.HTTP.Header.Set("X-Plan", "basic")
	if after := string(plan.Value(r)); before != "paid" || after != "free" {
		t.Errorf("%s, then %s", before, after)
	}
}

func TestTypicalKeysAllocateNothing(t *testing.T) {
	if testrig.RaceDetector() {
		t.Skip("sync.Pool drops buffers under the race detector")
	}
	s := testSet(t)
	r := testRequest("192.0.2.9:7", "/a?q=caf\xc3\xa9nevé&slow=b", "X-Plan:GOLD", "Cookie:a=1", "Cookie:b=2", "Authorization:Basic dGVzdDp0ZXN0", "X-Forwarded-For:203.0.113.5:80, 192.0.2.8")
	for _, text := range []string{"$chain", "$plan", "$other$slow", "{method}$host$uri",
		"$arg_q{query.slow}$cookie_b$http_cookie$remote_user", "$behind$remote_port$request$request_uri$proxy_add_x_forwarded_for"} {
		compiled, err := s.CompileKey(text, DefaultGrouping)
		if err != nil {
			t.Fatal(err)
		}
		var key table.Key
		request, vars := r.HTTP, r.Vars
		if allocations := testing.AllocsPerRun(100, func() {
			r.Reset()
			r.Point(request, vars)
			compiled.Of(r, &key)
		}); allocations != 0 {
			t.Errorf("%s: %v allocations", text, allocations)
		}
	}
}

// A key that compiles gives the same answer each time, and text with no variable gives itself.
func FuzzKey(f *testing.F) {
	for _, seed := range []string{"${uri}x$arg_a{header.A}", "$plan$version", "plain", "${", "{a}$1"} {
		f.Add(seed, "v1-a")
	}
	s := testSet(f)
	f.Fuzz(func(t *testing.T, text, header string) {
		key, err := s.CompileKey(text, Grouping{})
		if err != nil || strings.Contains(text, "{file.") || strings.Contains(text, "time") || strings.Contains(text, "duration") {
			return
		}
		r := testRequest("192.0.2.9:7", "/", "X-Plan:"+header, "Cookie:"+header, "X-Forwarded-For:"+header)
		first := string(key.Value(r))
		if again := string(key.Value(r)); again != first || (!strings.ContainsAny(text, "${") && first != text) {
			t.Fatalf("%q gives %q, then %q", text, first, again)
		}
	})
}
