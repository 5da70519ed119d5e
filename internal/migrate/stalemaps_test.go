package migrate

import (
	"strings"
	"testing"
)

func TestASecondLookUpIsReportedAndClosedIfItCouldLetIn(t *testing.T) {
	const (
		byPath  = "map $uri $x { /docs/ en; }"
		byQuery = "map $arg_v $x { old 1; }"
		byGeo   = "geo $arg_from $x { 198.51.100.0/24 1; }"
		asks    = "if ($x = 2) { return 410; }"
		guarded = "location /app { if ($x) { return 403; } proxy_pass http://a:1; }"
		front   = "location / { " + asks + " try_files $uri /app; }"
	)
	for _, c := range []struct {
		name, input      string
		reported, closed bool
	}{
		{"an index", byPath + "location / { index $x.html; }", true, false},
		{"a root", byPath + "location / { root /srv/$x; }", true, false},
		{"an error page", byPath + "location / { proxy_pass http://a:1; error_page 502 = /app/$x; }" + guarded, true, true},
		{"the default index", byPath + "location / { " + asks + " } location = /docs/index.html { if ($x) { return 403; } }", true, true},
		{"a set of $args", byQuery + "location / { " + asks + " set $args v=new; if ($x) { return 403; } proxy_pass http://a:1; }", true, true},
		{"a geo of the query", byGeo + front + guarded, true, true},
		{"a volatile geo", "geo $arg_from $x { volatile; default 1; }" + front + guarded, false, false},
		{"a geo of the client", "geo $x { 198.51.100.0/24 1; }" + front + guarded, false, false},
		{"a header, which is read last", byPath + "location / { add_header X-Language $x; }", false, false},
		{"one file", byPath + "location = /a.txt { " + asks + " }" + guarded, false, false},
	} {
		result := must[*Result](t)(Run("in.conf", c.input, Options{}))
		reported, closed := strings.Contains(result.Report.String(), "is looked up again"), strings.Contains(result.Caddyfile, "respond @unfinished")
		if reported != c.reported || closed != c.closed {
			t.Errorf("%s: want reported %t and closed %t:\n%s%s", c.name, c.reported, c.closed, result.Caddyfile, result.Report)
		}
	}
}
