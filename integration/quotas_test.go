package integration

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/caddylimits/caddy-limits/internal/testrig"
)

func TestQuotaRules(t *testing.T) {
	const (
		plans = `
			map $http_x_api_key $per_minute {
				file=plans.csv
				default 1
				~^trial 2
			}
			limit_window_zone $http_x_api_key zone=w:1m limit=$per_minute window=1m`
		prices = `
			map $uri $price {
				default $http_x_cost
				/free 0
			}`
	)
	play(t, pasted, []scenario{{
		name: "the-answer-sets-the-cost",
		server: `
			limit_window zone=t limit=1000 window=24h cost=100 settle=$upstream_http_x_tokens
			limit_headers x-ratelimit`,
		steps: `
			/?header=X-Tokens:10 has=X-RateLimit-Remaining:880 => 200*12
			/?header=X-Tokens:0.2 has=X-RateLimit-Remaining:879 => 200
			/ has=X-RateLimit-Remaining:779 => 200
			/?header=X-Tokens:-5 has=X-RateLimit-Remaining:679 => 200
			log not a number of 0 or more
			/?header=X-Tokens:400 => 200 200 429
			restart
			/ => 429`,
	}, {
		name:   "a-bucket-may-be-overdrawn",
		server: `limit_req zone=t rate=1r/h capacity=10 settle=$upstream_http_x_tokens`,
		steps: `
			/?header=X-Tokens:0 => 200*12
			/?header=X-Tokens:19 => 200
			/ 'has=Retry-After:3(6000|59..)' => 503`,
	}, {
		name: "two-blocks-settle-one-charge",
		server: `
			limit_window zone=t limit=100 window=1m cost=5`,
		caddy: `
			handle {
				limit_window zone=t limit=100 window=1m cost=20 settle=$upstream_http_x_tokens
				limit_headers x-ratelimit
				reverse_proxy {$BACKEND}
			}`,
		steps: `/?header=X-Tokens:3 has=X-RateLimit-Remaining:94 => 200*2`,
	}, {
		name:   "failures-are-given-back",
		server: `limit_window zone=q limit=2 window=24h refund=401,5xx`,
		caddy: `
			error /broken 500
			reverse_proxy {$BACKEND}`,
		steps: `
			/?status=502 => 502*3
			/?status=401 => 401*3
			/broken => 500*3
			/?status=404 => 404
			/ => 200 429`,
	}, {
		name:   "leaving-earns-no-refund",
		server: `limit_window zone=q limit=1 window=1m refund=4xx,5xx`,
		steps: `
			/?gate=never leave=500 => 0
			active 0
			/ => 429`,
	}, {
		name:   "only-a-mapped-zero-is-free",
		http:   prices,
		server: `limit_window zone=q limit=2 window=1m cost=$price`,
		steps: `
			/free => 200*3
			/ header=X-Cost:0 => 200 200 429
			/free => 200`,
	}, {
		name: "every-policy-is-shown",
		server: `
			limit_window zone=minute limit=2 window=1m
			limit_window zone=daily limit=1000 window=24h
			limit_window /x zone=daily limit=1000 window=24h
			limit_headers draft-11`,
		steps: `
			/x 'has=RateLimit-Policy:"minute";q=2;w=60, "daily";q=1000;w=86400' 'has=RateLimit:"minute";r=1;t=\d+, "daily";r=999;t=\d+' => 200
			/ 'has=RateLimit:"minute";r=0;t=\d+, "daily";r=998;t=86\d+' => 200 429`,
	}, {
		name: "a-usage-route",
		server: `
			limit_window /api zone=day.v1 limit=2 window=24h
			limit_req /api zone=rate rate=1r/h capacity=5`,
		caddy: `respond "{limits.zone.day.v1.used}/{limits.zone.day.v1.limit}/{limits.zone.day.v1.remaining}/{limits.zone.day.v1.reset}/{limits.zone.rate.remaining}"`,
		steps: `
			/usage 'body=0/2/2/86400/5' => 200
			/api 'body=1/2/1/86\d+/4' => 200
			/api => 200 429
			/usage 'body=2/2/0/86\d+/3' => 200*2
			/usage client=192.0.2.1 'body=0/2/2/86400/5' => 200`,
	}, {
		name:   "plans-follow-their-file",
		http:   plans,
		server: `limit_window zone=w`,
		files:  files{"plans.csv": "\ufeffkey,limit\r\nAb1,2\r\nab1,3\r\n", "typo.csv": "Ab1,9\nab1,3O\n", "empty.csv": "key,limit\n\n", "next.csv": "Ab1,4\ntrial1,3\n"},
		steps: `
			/ header=X-Api-Key:Ab1 => 200*2 429
			/ header=X-Api-Key:ab1 => 200*3 429
			/ header=X-Api-Key:trial1 => 200*2 429
			copy typo.csv plans.csv
			log plans.csv:2: the value is not a whole number
			copy empty.csv plans.csv
			log the file has no rows
			/ header=X-Api-Key:Ab1 => 429
			copy next.csv plans.csv
			log table reloaded
			/ header=X-Api-Key:Ab1 => 200*2 429
			/ header=X-Api-Key:trial1 => 200 429`,
	}, {
		name:    "a-faulty-table",
		http:    plans,
		files:   files{"plans.csv": "a,1\nb,many\n"},
		refused: `plans.csv:2: the value is not a whole number`,
	}, {
		name:    "a-missing-table",
		http:    plans,
		refused: `Caddyfile:\d+: map: .*plans.csv`,
	}, {
		name: "burst-by-plan",
		http: `
			map $http_x_plan $size {
				default 1
				gold 3
				odd ""
			}`,
		server: `
			limit_req /capacity zone=a rate=1r/h capacity=$size
			limit_req /burst zone=b rate=1r/h burst=$size nodelay
			limit_req /delay zone=c rate=1r/h burst=$size`,
		steps: `
			/capacity client=192.0.2.1 => 200 503
			/capacity client=192.0.2.2 header=X-Plan:gold => 200*3 503
			/burst client=192.0.2.1 => 200*2 503
			/burst client=192.0.2.2 header=X-Plan:gold => 200*4 503
			/burst client=192.0.2.3 header=X-Plan:odd => 503
			/delay => 200
			/delay leave=300 => 0`,
	}, {
		name:    "a-fixed-settle",
		server:  `limit_window zone=q limit=2 window=1m settle=5`,
		refused: `settle takes a variable`,
	}, {
		name:    "an-odd-refund",
		server:  `limit_req zone=q rate=1r/s refund=401,6xx`,
		refused: `6xx.* is not a status`,
	}, {
		name:    "count-with-refund",
		server:  `limit_window zone=q limit=2 window=1m count=200 refund=500`,
		refused: `takes no settle= or refund=`,
	}})
}

func TestATrailerSettlesTheCost(t *testing.T) {
	t.Parallel()
	backend := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		trailer := http.TrailerPrefix + "X-Tokens"
		if r.URL.Query().Has("announced") {
			trailer = "X-Tokens"
			w.Header().Set("Trailer", trailer)
		}
		fmt.Fprint(w, "tokens")
		w.(http.Flusher).Flush()
		w.Header().Set(trailer, "7")
	}))
	defer backend.Close()
	const line = " key=all limit=1000 window=1m cost=100 settle=$upstream_http_x_tokens\n"
	server := scenario{caddy: "limit_window /in zone=in" + line +
		"reverse_proxy /in " + backend.URL + "\n" +
		block("reverse_proxy /out "+backend.URL, block("transport limited", "limit_window zone=out"+line)) +
		`respond /usage "{limits.zone.in.used} {limits.zone.out.used}"`}.mustStart(t, pasted)
	expectSteps(t, server, `
		/in => 200
		/in?announced => 200
		/out => 200
		/out?announced => 200*2
		until /usage 'body=14 21' => 200`)
}

func TestChargesAreCorrectedInAStore(t *testing.T) {
	t.Parallel()
	redis := testrig.StartRedis(t, testrig.Config{})
	site := scenario{
		http:   block("store "+redis.URL(), "timeout 5s") + block("map $arg_free $price", "default 100\nyes 0"),
		server: `limit_window /api zone=t limit=1000 window=24h sync cost=$price settle=$upstream_http_x_tokens refund=5xx`,
		caddy: `
			respond /usage "{limits.zone.t.used} {limits.zone.t.remaining}"
			reverse_proxy {$BACKEND}`,
	}
	one, other := site.mustStart(t, pasted), site.mustStart(t, pasted)
	expectSteps(t, one, `
		/api?header=X-Tokens:10 => 200*3
		/api?status=502 => 502*3`)
	expectSteps(t, other, `
		until /usage 'body=30 970' => 200
		/api?header=X-Tokens:2000 => 200`)
	expectSteps(t, one, `
		until /usage 'body=2030 0' => 200
		/api => 429
		/api?free=yes => 200`)
}
