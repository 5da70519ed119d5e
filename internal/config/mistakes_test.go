package config

import (
	"encoding/json"
	"strings"
	"testing"
)

// expectMistakes reads each text, and wants an error that gives the position once and then the cause.
func expectMistakes(t *testing.T, context Context, causes map[string]string) {
	t.Helper()
	for text, cause := range causes {
		_, _, err := readText(context, "\n"+text)
		if err == nil || !strings.HasPrefix(err.Error(), "f:2: ") || strings.Count(err.Error(), "f:2") != 1 || !strings.Contains(err.Error(), cause) {
			t.Errorf("%s\n got %v\nwant f:2 and %s", text, err, cause)
		}
	}
}

func TestMistakesInLimits(t *testing.T) {
	expectMistakes(t, Site, map[string]string{
		"limit_req burst=5":                      "needs a zone",
		"limit_req zone=a brust=5":               `did you mean "burst"?`,
		"limit_req zone=a xyzzy=5":               "the parameters are ",
		"limit_req zone=a deny all":              `put a ";" or a line break before it`,
		"limit_req zone=a burst = 5":             "burst needs a value",
		"limit_req zone=a nodelay=on":            "nodelay takes no value",
		"limit_req zone=a burst=1 burst=2":       "burst is given twice",
		"limit_req zone=a burst=-1":              "whole number",
		"limit_req zone=a burst=1 capacity=2":    "write one or the other",
		"limit_req zone=a delay=99999999999999":  "delay must be from 0 to",
		`limit_req zone=a rate=1r/s key="$host"`: "quotes inside a word",
		"limit_req zone=a key=$host":             "needs a rate",
		"limit_req zone=a rate=0.5r/s":           "is not a rate",
		"limit_req zone=a cost=much":             "cost must be a whole number or a variable",
		"limit_req zone=a ban=soon":              "is not a duration",
		"limit_req zone=a:1m size=1m rate=1r/s":  "the size is given twice",
		"limit_req zone=a { }":                   "takes no block",
		"limit_window zone=a limit=5":            "needs both limit= and window=",
		"limit_window zone=a limit=0 window=1s":  "limit must be from 1 to",
		"limit_window zone=a count=401,":         "401,",
		"limit_window zone=a count=600":          "600",
		"limit_conn zone=a 10":                   "takes a zone's name and a number",
		"limit_conn a 0":                         "must be from 1 to",
		"limit_conn a 5 timeout=1s":              "add queue=N",
		"limit_conn a 5 adaptive=6":              "adaptive must be from 0 to 5",
		"limit_conn a 5 queue=100001":            "queue must be from 0 to 100000",
	})
}

func TestMistakesInOtherRules(t *testing.T) {
	expectMistakes(t, Site, map[string]string{
		"deny 192.0.2.300":                     "192.0.2.300",
		"deny 192.0.2.1 file=a":                "write a line for each",
		"deny file=":                           "file= needs a path",
		"192.0.2.1":                            "an address with no allow or deny before it",
		"limit_rqe zone=a":                     `did you mean "limit_req"?`,
		"proxy_pass http://a":                  "caddy limits migrate",
		"limit_conn_zone k zone=a":             "belongs in the limits block",
		"limit_except GET { }":                 "belongs in a location block",
		"location /a":                          "needs a block",
		"location /a/* { }":                    `write "/a/"`,
		"location ! /a { }":                    "is not a modifier",
		"location ~ { }":                       "needs a pattern",
		"location ~ a b { }":                   "quote a pattern that has spaces",
		"location @named { }":                  "a named location",
		"location / { limit_except { } }":      "needs the methods",
		"location / { limit_except POTS { } }": `unknown method "POTS"`,
		"limit_req_status 200":                 "from 400 to 599",
		"limit_req_status 429 503":             "takes one value, not 2",
		"limit_req_dry_run yes":                "takes one of on, off",
		"limit_rate fast":                      "takes a number of bytes",
	})
}

func TestMistakesInTheGlobalBlock(t *testing.T) {
	const window = "limit_window_zone k zone=a limit=1 "
	expectMistakes(t, InGlobal, map[string]string{
		"limit_req_zone zone=a rate=1r/s":           "needs a key",
		"limit_req_zone key=$host zone=a rate=1r/s": "write just $host",
		"limit_req_zone zone=a rtae=1r/s":           `did you mean "rate"?`,
		"limit_conn_zone k zone=a:31k":              "must be from 32k",
		"limit_conn_zone k zone=a:10mb":             "is not a size",
		"limit_conn_zone k zone=a=b":                "cannot name a zone",
		"limit_conn_zone k zone=a ipv4_prefix=33":   "ipv4_prefix must be from 0 to 32",
		"limit_conn_zone k zone=a ipv6_prefix=0":    "1 or more",
		window + "window=year":                      "nor minute, hour, day, week or month",
		window + "window=1m mode=sliding":           "mode is log, counter or fixed",
		window + "window=day mode=log":              "is a fixed calendar window",
		window + "window=day tz=Mars/Base":          "is not a time zone",
		window + "window=24h tz=UTC":                "tz= is for window=day",
		window + "window=1s precision=2s":           "no longer than the window",
		"geo g { }":                                 "is not a variable's name",
		"geo $g { 10.0.0.0/8 1; ranges; }":          "ranges must come before",
		"geo $g { 10.0.0.0/8 a b; }":                "an entry is two words",
		"geo $g { 10.0.0.0/33 1; }":                 "10.0.0.0/33",
		"geo $g { proxy nowhere; }":                 "nowhere",
		"map $m { }":                                "takes a source and the variable",
		"map $host $m { default a; default b; }":    "default is given twice",
		"map $host $m { *.a.test 1; hostnames; }":   "hostnames must come before",
		"limit_near 101%":                           "from 1% to 100%",
		"limit_near 5; limit_near 6":                "is given twice",
		"store redis://a; store redis://b":          "is given twice",
		"location / { }":                            "belongs in a site",
	})
}

func TestMistakeInAnIncludedFileGivesItsOwnLine(t *testing.T) {
	for file, want := range map[string]string{
		"mistake.conf":  "mistake.conf:2: deny: ",
		"matcher.conf":  "matcher.conf:1: deny: takes a Caddy matcher only",
		"long-bad.conf": "long-bad.conf:201: deny: ",
		"absent.conf":   "f:1: include: ",
	} {
		if _, _, err := readText(Site, "include "+file); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %s", file, err, want)
		}
	}
}

func TestMistakesInJSON(t *testing.T) {
	for text, cause := range map[string]string{
		`{}`:                           "a rule is one limit",
		`{"allow":"all","deny":"all"}`: "a rule is one limit",
		`{"deny":"all","settings":{"limit_rate":1}}`:                    "a rule is one limit",
		`{"settings":{"limit_req_staus":429}}`:                          `did you mean "limit_req_status"?`,
		`{"settings":{"limit_rate":1},"match":{"path":["/"]}}`:          "takes no matcher here",
		`{"limit_except":{"methods":["GET"]}}`:                          "belongs in a location block",
		`{"limit_req":{"zone":"a","nodelay":true,"delay":1}}`:           `both "nodelay" and "delay"`,
		`{"limit_req":{"zone":"a","burst":-1}}`:                         "burst",
		`{"limit_req":{"zone":"a","ban":5}}`:                            "ban must be from 1ms",
		`{"limit_conn":{"zone":"a","limit":1.5}}`:                       "must be a whole number",
		`{"limit_req":{"zone":"a","declare":{"rate":1,"window":"1s"}}}`: "parameters of another type",
		`{"limit_req":{"zone":"a","declare":{"sync_every":"1s"}}}`:      `"sync_every" needs "sync"`,
	} {
		var rule Rule
		if err := json.Unmarshal([]byte(text), &rule); err != nil {
			t.Fatalf("%s: %v", text, err)
		}
		if err := rule.Check(Site); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("%s\n got %v\nwant %s", text, err, cause)
		}
	}
}
