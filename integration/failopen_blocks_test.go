package integration

// More ways past a rule: those that come of how Caddy's blocks nest and order.

import (
	"strings"
	"testing"
)

func TestDirectiveOrder(t *testing.T) {
	play(t, pasted, []scenario{{
		name: "written-last",
		caddy: `
			redir /redir /elsewhere
			rewrite /rewrite /open
			respond /respond ok
			error /error 418
			handle /handle {
				respond ok
			}
			handle_path /path/* {
				allow all
				respond ok
			}
			route /route {
				respond ok
			}
			file_server
			deny all`,
		steps: each("/%s => 403", "redir", "rewrite", "respond", "error", "handle", "path/x", "route", "Caddyfile"),
	}, {
		name:  "a-longer-matcher-does-not-jump-the-line",
		caddy: "deny /a* all\nallow /a/longer/path all\nallow all",
		steps: "/a/longer/path => 403\n/b => 200",
	}, {
		name:  "a-route's-lines-act-where-the-first-stands",
		caddy: "route {\nallow 192.0.2.1\nrespond ok\ndeny all\n}",
		steps: "/ => 403\n/ client=192.0.2.1 => 200",
	}, {
		name: "lines-around-an-inner-block",
		caddy: `
			allow 192.0.2.0/24
			handle /a {
				allow 192.0.2.1
				route {
					deny 192.0.2.2
					allow all
				}
				allow 192.0.2.2
				deny all
			}
			handle /b {
				allow all
			}
			deny all`,
		steps: `
			/a client=192.0.2.1 => 200
			/a client=192.0.2.2 => 403
			/a client=192.0.2.3 => 403
			/b client=192.0.2.3 => 200
			/b => 403`,
	}, {
		name: "handle-path-strips-before-its-own-locations",
		caddy: `
			location /app/outer {
				deny all
			}
			handle_path /app/* {
				location /inner {
					deny all
				}
			}`,
		steps: "/app/open => 200\n" + each("%s => 403", "/app/outer", "/app/inner", "/APP/inner", "/app//inner", "/app/x/../inner"),
	}, {
		name: "an-inner-block-sees-the-rewritten-path",
		caddy: `
			limit_req zone=a rate=1000r/s burst=100 nodelay
			location /elsewhere {
				deny all
			}
			rewrite /old /admin
			handle {
				location /admin {
					deny all
				}
			}`,
		steps: "/old => 403\n/other => 200",
	}, {
		name: "error-pages-have-their-own-lines",
		caddy: `
			deny /denied all
			error 404
			handle_errors {
				limit_window zone=errors limit=2 window=1m
				respond page {err.status_code}
			}`,
		steps: "/denied body=page => 403\n/ body=page => 404\n/ 'body=^(Too many.*\\n)?$' => 429|404",
	}, {
		name: "inside-handle-response",
		caddy: `
			reverse_proxy {$BACKEND} {
				handle_response {
					allow 192.0.2.1
					deny all
					respond secret
				}
			}`,
		steps: "/ => 403\n/ client=192.0.2.1 body=secret => 200",
	}, {
		name:   "a-dry-outer-block-does-not-stand-in-for-an-enforced-one",
		http:   "limit_req_zone $binary_remote_addr zone=a:1m rate=1r/m",
		server: "limit_req zone=a\nlimit_req_dry_run on",
		caddy:  "handle {\nlimit_req zone=a\nlimit_req_dry_run off\n}",
		steps:  "/ => 200 503 503",
	}, {
		name:    "a-site-without-the-global-rules",
		http:    "deny all",
		sites:   "http://a.test:{$PORT} {\nlimits\n}\nhttp://forgotten.test:{$PORT} {\nrespond ok\n}",
		refused: `forgotten\.test`,
	}, {
		name:    "a-site-with-global-rules-in-one-handle-only",
		http:    "deny all",
		sites:   "http://partly.test:{$PORT} {\nhandle /a {\nlimit_req zone=a rate=1r/s\n}\nrespond ok\n}",
		refused: `partly\.test`,
	}, {
		name:   "statements-on-one-line",
		server: "allow 192.0.2.1; deny all;# the rest",
		steps:  "/ => 403\n/ client=192.0.2.1 => 200",
	}})
}

func TestOneZoneInTwoBlocks(t *testing.T) {
	const window = "limit_window_zone $binary_remote_addr zone=w:1m limit=2 window=1m"
	inner := func(line string) string { return block("handle", line) + "reverse_proxy {$BACKEND}" }
	play(t, pasted, []scenario{{
		name: "the-outer-counts-only-failures", http: window,
		server: "limit_window zone=w count=401", caddy: inner("limit_window zone=w"),
		steps: "/ => 200 200 429",
	}, {
		name: "the-inner-counts-only-failures", http: window,
		server: "limit_window zone=w", caddy: inner("limit_window zone=w count=401"),
		steps: "/ => 200 200 429",
	}, {
		name: "each-counts-another-failure", http: window,
		server: "limit_window zone=w count=401", caddy: inner("limit_window zone=w count=403"),
		steps: "/ => 200*3\n/?status=401 => 401\n/?status=403 => 403 429",
	}, {
		name: "the-inner-costs-more", http: window,
		server: "limit_window zone=w", caddy: inner("limit_window zone=w cost=2"),
		steps: "/ => 200 429",
	}, {
		name: "the-inner-delays", http: "limit_req_zone all zone=r:1m rate=1r/s",
		server: "limit_req zone=r burst=5 nodelay", caddy: inner("limit_req zone=r burst=5"),
		steps: "together / => 200 200@600-20000",
	}, {
		name: "the-inner-has-fewer-slots", http: "limit_conn_zone all zone=c:1m",
		server: "limit_conn c 5", caddy: inner("limit_conn c 1"),
		steps: "& /?gate=g => 200\nactive 1\n/ => 503\nopen g",
	}, {
		name: "the-key-changes-on-the-way", http: "limit_window_zone $uri zone=w:1m limit=1 window=1m",
		server: "limit_window zone=w", caddy: "rewrite * /same\n" + inner("limit_window zone=w"),
		steps: "/a => 200\n/b => 429",
	}, {
		name: "a-ban-holds-on-a-line-without-one", http: "limit_req_zone all zone=r:1m rate=1r/m",
		server: "limit_req /strict zone=r ban=10m\nlimit_req /loose zone=r burst=10 nodelay",
		steps:  "/strict => 200 503\n/loose => 503",
	}})
}

// A refusal gives back outer charges because the request has done nothing. These have been served.
func TestNoRefundOnceServed(t *testing.T) {
	const late = "limit_window zone=late limit=1 window=1m\nlimit_window_status 418\n"
	play(t, pasted, []scenario{{
		name:   "wrong-passwords-and-a-limit-on-error-pages",
		server: "limit_window zone=login limit=3 window=1m count=401",
		caddy:  block("basic_auth", testUser) + block("handle_errors 401", late+"respond 401"),
		steps:  "/ " + wrongPassword + " => 401 418 418 429",
	}, {
		name:   "a-limit-on-error-pages",
		server: "limit_window zone=site limit=3 window=1m",
		caddy:  "error 404\n" + block("handle_errors 404", late+"respond 404"),
		steps:  "/ => 404 418 418 429",
	}, {
		name:   "a-limit-on-the-backend's-answer",
		server: "limit_window zone=site limit=3 window=1m",
		caddy:  block("reverse_proxy {$BACKEND}", block("handle_response", late+"copy_response")),
		steps:  "/ => 200 418 418 429",
	}})
}

func TestGlobalRulesReachEveryShapeOfSite(t *testing.T) {
	const body = "header X-A b\nroot .\nlimits\nhandle /x {\nlimit_req zone=a rate=100r/s\n}\nrespond ok"
	site := func(address string) string { return block(address, body) }
	var scenarios []scenario
	for name, sites := range map[string]string{
		"any-host":            site(":{$PORT}"),
		"one-host":            site("http://a.test:{$PORT}"),
		"any-host-and-others": site("http://b.test:{$PORT}") + site(":{$PORT}"),
		"wildcard-and-others": site("http://b.test:{$PORT}") + site("http://*.test:{$PORT}"),
		"two-ports":           site(":{$PORT2}, :{$PORT}"),
		"error-pages":         block("http://a.test:{$PORT}", body+"\nhandle_errors {\nlimit_req zone=e rate=100r/s burst=9\nrespond page\n}"),
		"named-route":         block("&(app)", "allow all\nrespond ok") + block(":{$PORT}", "limits\ninvoke app"),
	} {
		scenarios = append(scenarios, scenario{
			name: name, http: "deny 192.0.2.1", sites: sites,
			steps: "/ host=a.test => 200\n" + each("%s host=a.test client=192.0.2.1 => 403", "/", "/x"),
		})
	}
	play(t, pasted, scenarios)
}

// A rule that no request can reach must be enforced all the same, or stop the load.
func TestRulesBehindTheContent(t *testing.T) {
	t.Parallel()
	for name, s := range map[string]scenario{
		"order-moves-another-line": {options: "order limit_req last", server: "limit_req zone=a rate=9r/s\ndeny all"},
		"last-in-a-route":          {caddy: "route {\nreverse_proxy {$BACKEND}\ndeny all\n}"},
	} {
		t.Run(name, func(t *testing.T) {
			if server, err := s.start(t, pasted); err == nil {
				expectSteps(t, server, "/ => 403")
			} else if !strings.Contains(err.Error(), "limit") && !strings.Contains(err.Error(), "deny") {
				t.Error(err)
			}
		})
	}
}
