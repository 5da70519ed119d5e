package integration

import "testing"

const (
	annsPassword = "basic_auth {\nann " + hashOfSecret + "\n}\n"
	hashOfSecret = "$2a$04$cIbZoFHhwKWCIUlQ2UUkheA3MJsOG4Fy.4ehKaiZpyCknWv0a0oIq"
	asAnn        = "'header=Authorization:Basic YW5uOnNlY3JldA=='"
)

func TestCountGoesByTheAnswerThatCame(t *testing.T) {
	const login = "limit_window zone=w limit=3 window=15m count=401,403"
	play(t, pasted, []scenario{{
		name:   "leaving-is-no-404",
		server: "limit_window zone=w limit=3 window=1m count=404 ban=1h",
		steps:  "/?gate=a leave=100 => 0*4\nactive 4\nopen a\nactive 0\n/ => 200",
	}, {
		name:   "leaving-hides-no-404",
		server: "limit_window zone=w limit=3 window=1m count=404",
		steps:  "/?gate=a&status=404 leave=100 => 0*3\nactive 3\nopen a\nuntil / => 429",
	}, {
		name:   "a-slow-backend-bans-nobody",
		server: login + " ban=1h",
		steps:  "/?gate=a leave=100 => 0*3\nactive 3\nopen a\n/ => 200",
	}, {
		name:   "guesses-that-leave-still-hold-their-places",
		server: login,
		steps:  "/?gate=a&status=401 leave=100 => 0*6\nactive 3\nopen a\n/ => 429",
	}, {
		name:  "in-a-transport-too",
		caddy: limitedProxy("{$BACKEND}", "", login),
		steps: "/?gate=a leave=100 => 0*3\nactive 3\nopen a\n/ => 200\n/?gate=b&status=401 leave=100 => 0*3\nactive 3\nopen b\n/ => 503",
	}, {
		name:   "a-client-that-leaves-an-inner-queue-reaches-no-backend",
		server: login,
		caddy:  "handle {\nlimit_conn c 1 key=all queue=1\nreverse_proxy {$BACKEND}\n}",
		steps:  "& /?gate=a => 200\nactive 1\n/?gate=never leave=100 => 0\nuntil / leave=500 => 0\nopen a\nactive 0",
	}, {
		name:   "lines-on-one-key-charge-once",
		server: "limit_window zone=w limit=3 window=1m count=404",
		caddy:  "handle {\nlimit_window zone=w limit=3 window=1m count=401,404\nlimit_window zone=w limit=3 window=1m count=404\nrespond 404\n}",
		steps:  "/ => 404 404 404 429",
	}})
}

func TestPlacesAreHeldOnlyAgainstGuessing(t *testing.T) {
	const (
		line     = "limit_window zone=w limit=2 window=1m "
		proxy    = "reverse_proxy {$BACKEND}"
		allGoOn  = "& together /?gate=a&status=404 " + asAnn + " => 404*6\nactive 6\nopen a\nuntil / " + asAnn + " => 429"
		onlySome = "together /?hold=50&status=404 " + asAnn + " => 404*2 429*4"
	)
	play(t, pasted, []scenario{
		{name: "not-for-404-410-and-5xx", server: line + "count=404,410,503", steps: allGoOn},
		{name: "for-any-other-status", server: line + "count=404,403", steps: onlySome},
		{name: "hold-on", server: line + "count=404 hold=on", steps: onlySome},
		{name: "hold-off", server: line + "count=404,403 hold=off", steps: allGoOn},
		{name: "not-once-authenticated", server: line + "count=401,404", caddy: annsPassword + proxy, steps: allGoOn},
		{name: "nor-after-authentication", caddy: annsPassword + block("handle", line+"count=401,404\n"+proxy), steps: allGoOn},
		{name: "hold-on-behind-a-password", server: line + "count=401,404 hold=on", caddy: annsPassword + proxy, steps: onlySome},
		{
			name: "wrong-passwords-hold-theirs", server: line + "count=401", caddy: annsPassword + proxy,
			steps: "together / 'header=Authorization:Basic YW5uOndyb25n' => 401*2 429*10",
		},
		{name: "hold-needs-count", server: line + "hold=on", refused: `Caddyfile:\d+: limit_window: hold= takes on or off, on a line with count=`},
	})
}
