package accesslog

import (
	"net/netip"
	"strings"
	"testing"
)

var proxies = []netip.Prefix{netip.MustParsePrefix("10.0.0.0/8")}

const timeAndRequest = ` - - [02/Jan/2027:10:00:00 +0100] "GET / HTTP/1.1" 200 5`

// plainEntry is the entry of commonLine, from the given peer and with the given names and values of headers.
func plainEntry(peer string, headers ...string) Entry {
	e := Entry{At: moment, Status: 200, Peer: peer, Method: "GET", Target: "/", Proto: "HTTP/1.1"}
	for i := 0; i < len(headers); i += 2 {
		e.Headers = append(e.Headers, Header{headers[i], headers[i+1]})
	}
	return e
}

var builtInLines = map[string]Entry{
	commonLine:                  plainEntry("192.0.2.1"),
	"\x00\x00  " + commonLine:   plainEntry("192.0.2.1"),
	"unix:" + timeAndRequest:    plainEntry(UnixPeer),
	"[::1]:80" + timeAndRequest: plainEntry("::1"),

	commonLine + ` "http://r/" "x \x22y\x22" 0.003`:             plainEntry("192.0.2.1", "Referer", "http://r/", "User-Agent", `x "y"`),
	commonLine + ` "-" "-" "10.0.0.9:8080"`:                     plainEntry("192.0.2.1"),
	commonLine + ` "-" "-" "2.75"`:                              plainEntry("192.0.2.1"),
	"10.0.0.5" + timeAndRequest + ` "-" "-" "-" 10.0.0.9:80`:    plainEntry("10.0.0.5"),
	"10.0.0.5" + timeAndRequest + ` "-" "C/120.0.0.0"`:          plainEntry("10.0.0.5", "User-Agent", "C/120.0.0.0"),
	"10.0.0.5" + timeAndRequest + ` "-" "-" "x, 192.0.2.1" t=1`: plainEntry("10.0.0.5", forwardedFor, "x, 192.0.2.1"),
	"192.0.2.1, 10.0.0.5" + timeAndRequest:                      plainEntry("10.0.0.5", forwardedFor, "192.0.2.1, 10.0.0.5"),

	`a.test:443 2001:db8::1 - ann [x [2027-01-02T09:00:00+00:00] "POST /\"q HTTP/2.0" 401 0`: {
		At: moment, Status: 401, Host: "a.test:443", Peer: "2001:db8::1", User: "ann [x", Method: "POST", Target: `/"q`, Proto: "HTTP/2.0",
		Headers: []Header{{"Authorization", "Basic YW5uIFt4Og=="}},
	},
	`{"time_local":"02/Jan/2027:10:00:00 +0100","remote_addr":"10.0.0.5","remote_user":"","request":"GET / HTTP/1.1","status":"200",` +
		`"request_time":"0.004","http_x_forwarded_for":"192.0.2.1"}`: plainEntry("10.0.0.5", forwardedFor, "192.0.2.1"),
	`{"@timestamp":"2027-01-02T09:00:00Z","client":"firefox","remote_addr":"192.0.2.1","method":"GET","uri":"/index.php","request_uri":"/",` +
		`"protocol":"HTTP/1.1","status":200,"User-Agent":"x"}`: plainEntry("192.0.2.1", "User-Agent", "x"),
	`{"msec":"1798880402.500","time_iso8601":"2027-01-02T09:00:02Z","request_time":2.5,"client_ip":"192.0.2.1","path":"/100%","args":"a=b",` +
		`"host":"h","scheme":"http"}`: {At: moment, Duration: 2_500_000, Peer: "192.0.2.1", Method: "GET", Target: "/100%25?a=b", Host: "h", Plain: true},
}

func TestBuiltInFormatsOfNginx(t *testing.T) {
	for line, want := range builtInLines {
		expectEntry(t, Options{Proxies: proxies}, "\ufeff"+line+"\r\n\r\n", want)
	}
}

var formatCases = []struct {
	format, line string
	want         Entry
}{
	{"combined", commonLine + ` "-" "x"`, plainEntry("192.0.2.1", "User-Agent", "x")},
	{
		"log_format timed '$remote_addr [$time_local] '\n  '\"$request\" $status';",
		`192.0.2.1 [02/Jan/2027:10:00:00 +0100] "GET / HTTP/1.1" 200`, plainEntry("192.0.2.1"),
	},
	{
		`$time_local $upstream_status $status $http_x_forwarded_for $request $cookie_id ${http_x_key}`,
		`02/Jan/2027:10:00:00 +0100 502, 504 : 404 200 192.0.2.1, 10.0.0.5 GET / HTTP/1.1 7 k`,
		plainEntry("10.0.0.5", forwardedFor, "192.0.2.1, 10.0.0.5", "Cookie", "id=7", "X-Key", "k"),
	},
	{
		`$msec\t$remote_addr:$remote_port\t$request_method\t$scheme://$host$request_uri\t$request_time\t$pipe$gzip_ratio`,
		"1798880400.250\t192.0.2.1:5000\tPUT\thttp://a.test/a?b\t0.250\t.-",
		Entry{At: moment, Duration: 250_000, Peer: "192.0.2.1", Method: "PUT", Target: "/a?b", Host: "a.test", Plain: true},
	},
	{
		`escape=json '{"t":"$time_iso8601","who":{"a":"$remote_addr","b":"$http_user_agent"},"r":"$request","s":$status}'`,
		`{"t":"2027-01-02T09:00:00+00:00","who":{"a":"192.0.2.1","b":"\"},\u0009\\"},"r":"GET / HTTP/1.1","s":200}`,
		plainEntry("192.0.2.1", "User-Agent", "\"},\t\\"),
	},
	{
		`escape=none '$time_iso8601 "$http_user_agent" $proxy_protocol_addr $remote_addr "$request" $status'`,
		`2027-01-02T09:00:00+00:00 "a" \n" 192.0.2.1 10.0.0.5 "GET / HTTP/1.1" 200`, plainEntry("192.0.2.1", "User-Agent", `a" \n`),
	},
	{
		`$time_iso8601|$remote_addr|$uri$is_args$args|$request_time`, `2027-01-02T09:00:02+00:00|192.0.2.1|/a?b|2.900`,
		Entry{At: moment, Duration: 2_000_000, Peer: "192.0.2.1", Method: "GET", Target: "/a?b"},
	},
}

func mustParse(t *testing.T, format string) Options {
	t.Helper()
	parsed, err := ParseFormat(format)
	if err != nil {
		t.Fatalf("%s: %v", format, err)
	}
	return Options{Format: parsed}
}

func TestGivenFormats(t *testing.T) {
	for _, c := range formatCases {
		for _, wrap := range wrappers {
			expectEntry(t, mustParse(t, c.format), wrap(c.line), c.want)
		}
	}
}

func TestMistakesInAFormat(t *testing.T) {
	for format, cause := range map[string]string{
		` -  [] ""`:                           "single quotes",
		`$remote_addr "$request"`:             "has no time",
		`$msec "$request"`:                    "has no client address",
		`$msec $remote_addr`:                  "has no request",
		`$msec $remote_addr$status $request`:  "nothing between $remote_addr and $status",
		`$msec $remote_addr $request $`:       "no variable's name",
		`escape=xml '$msec'`:                  "escape is default, json or none",
		`log_format a '$msec'; log_format b;`: "one log_format",
	} {
		if _, err := ParseFormat(format); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("%s: got %v, want %s", format, err, cause)
		}
	}
}

func TestCausesOfUnreadableNginxLines(t *testing.T) {
	expectCauses(t, Options{Proxies: proxies}, map[string]string{
		"hello, world":                 "not in a built-in format",
		"client.test" + timeAndRequest: `$remote_addr is "client.test", which is not an address`,
		"-" + timeAndRequest:           `$remote_addr is "-"`,
		commonLine[:50]:                "$request is not followed by",
		commonLine + ` "-" "Mozil`:     "cut short",
		commonLine + "\r" + commonLine: "carriage return",

		strings.Replace(commonLine, "Jan", "Mai", 1):                    `$time_local is "02/Mai/2027:10:00:00 +0100"`,
		strings.Replace(commonLine, "2027", "1970", 1):                  "not a time of this century",
		strings.Replace(commonLine, " 200", " OK", 1):                   `$status is "OK"`,
		"10.0.0.5" + timeAndRequest + ` "-" "-" t=1 for=192.0.2.1`:      "comes from a trusted proxy",
		"192.0.2.1 10.0.0.5" + timeAndRequest:                           "comes from a trusted proxy",
		"192.0.2.1 - " + strings.Repeat(" [", 100_000):                  "--log-format",
		`{"msec":1798880400,"ip":"10.0.0.5","uri":"/","a":"192.0.2.1"}`: "comes from a trusted proxy",
		`{"msec":1798880400,"who":"192.0.2.1","uri":"/"}`:               "no member named for the client address",
		`{"msec":1798880400,"remote_addr":"x","uri":"/"}`:               `"remote_addr" is "x"`,
		`{"msec":1798880400,"remote_addr":"192.0`:                       "is not valid JSON: unexpected end",
	})
	expectCauses(t, mustParse(t, `[$time_iso8601] $remote_addr "$request"`), map[string]string{
		commonLine: "does not start with `[`",
		`[2027-01-02T09:00:00Z] 192.0.2.1 "GET /" "more"`:            `" \"more\"" follows the format's end`,
		`2027-01-02T09:00:00Z [2027-01-02T09:00:00Z] nobody "GET /"`: `$remote_addr is "nobody"`,
	})
}
