package integration

import (
	"crypto/hmac"
	"crypto/sha256"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/caddylimits/caddy-limits/internal/testrig"
)

// The user "test" with the password "test", for basic_auth and for steps.
const (
	testUser      = "test $2a$04$GtCT/rAWZg7R0lhw.Kk/.efT1w3666AFunAsfseYH/a1ZsaQ0MKNC"
	rightPassword = "'header=Authorization:Basic dGVzdDp0ZXN0'"
	wrongPassword = "'header=Authorization:Basic dGVzdDpub3Bl'"
)

// token returns signed claims, as "user.plan.signature".
func token(user, plan string) string {
	mac := hmac.New(sha256.New, []byte("a key for tests"))
	fmt.Fprint(mac, user, ".", plan)
	return fmt.Sprintf("%s.%s.%x", user, plan, mac.Sum(nil))
}

// verifyToken is a forward_auth service that answers with a token's claims.
func verifyToken(w http.ResponseWriter, r *http.Request) {
	claims := strings.Split(r.Header.Get("X-Token"), ".")
	if len(claims) != 3 || r.Header.Get("X-Token") != token(claims[0], claims[1]) {
		w.WriteHeader(http.StatusUnauthorized)
		return
	}
	w.Header().Set("X-User", claims[0])
	w.Header().Set("X-Plan", claims[1])
}

func TestIdentities(t *testing.T) {
	auth := httptest.NewServer(http.HandlerFunc(verifyToken))
	t.Cleanup(auth.Close)
	forwardAuth := block("forward_auth "+auth.Listener.Addr().String(), "uri /verify\ncopy_headers X-User X-Plan")
	as := func(user, plan string) string { return "header=X-Token:" + token(user, plan) }

	play(t, pasted, []scenario{{
		name: "api-keys-and-made-up-ones",
		http: `
			map $http_x_api_key $account {
				default $remote_addr
				k-one acme
				k-two acme
			}
			map $account $per_minute {
				default 1
				acme 3
			}
			limit_window_zone $account zone=api:1m limit=$per_minute window=1m`,
		server: "limit_window zone=api",
		steps: `
			/ header=X-Api-Key:k-one => 200 200
			/ header=X-Api-Key:k-two client=192.0.2.1 => 200 429
			/ header=X-Api-Key:made-up => 200
			/ header=X-Api-Key:another => 429
			/ => 429`,
	}, {
		name: "basic-auth-user-picks-the-tier",
		http: `
			map {http.auth.user.id} $per_minute {
				default 1
				test 3
			}`,
		caddy: block("basic_auth", testUser) + `
			handle {
				limit_window zone=w key={http.auth.user.id} limit=$per_minute window=1m
				reverse_proxy {$BACKEND}
			}`,
		steps: `
			/ ` + wrongPassword + ` => 401*4
			/ ` + rightPassword + ` => 200*3 429`,
	}, {
		name: "verified-claims-give-key-and-tier",
		http: `
			map $http_x_plan $per_minute {
				default 1
				gold 3
			}
			limit_window_zone $http_x_user zone=w:1m limit=$per_minute window=1m`,
		caddy: forwardAuth + `
			handle {
				limit_window zone=w
				reverse_proxy {$BACKEND}
			}`,
		steps: `
			/ header=X-Token:ann.gold.forged => 401*3
			/ ` + as("ann", "free") + ` => 200 429
			/ ` + as("ann", "free") + ` header=X-User:bob header=X-Plan:gold => 429
			/ ` + as("bob", "gold") + ` => 200*3 429
			/ ` + as("ann", "gold") + ` => 200*2 429`,
	}, {
		name: "a-map-read-before-the-auth-does-not-fix-the-tier",
		http: `
			map $http_x_plan $per_minute {
				default 1
				gold 100
			}`,
		server: "@none limit_var $per_minute 0\ndeny @none all",
		caddy: forwardAuth + `
			handle {
				limit_window zone=user key=$http_x_user limit=$per_minute window=1m
				reverse_proxy {$BACKEND}
			}`,
		steps: `/ ` + as("ann", "free") + ` header=X-Plan:gold => 200 429`,
	}, {
		name: "tiers-of-rate-and-of-connections",
		http: `
			map $http_x_plan $rate {
				default 1r/d
				gold 1000r/s
			}
			map $http_x_plan $at_once {
				default 1
				gold 2
			}
			limit_req_zone $arg_user zone=r:1m rate=$rate
			limit_conn_zone $arg_holder zone=c:1m`,
		server: `
			limit_req zone=r
			limit_conn c $at_once`,
		steps: `
			/?user=ann => 200 503
			/?user=bob header=X-Plan:gold => 200
			sleep 10
			/?user=bob header=X-Plan:gold => 200
			& /?holder=ann&gate=g => 200
			active 1
			/?holder=ann => 503
			/?holder=ann header=X-Plan:gold => 200
			open g`,
	}})
}

func TestParallelWrongPasswords(t *testing.T) {
	t.Parallel()
	server := scenario{server: "limit_window zone=login limit=5 window=30m count=401,403"}.mustStart(t, pasted)
	expectSteps(t, server, "together /?hold=5 => 200*100")
	before := server.Backend.Hits()
	tally := testrig.Tally(server.Together(200, testrig.Request{Target: "/?status=401&hold=20"}))
	if reached := server.Backend.Hits() - before; reached != 5 || tally[401] != 5 || tally[429] != 195 {
		t.Errorf("%d guesses reached the backend, and the answers were %v", reached, tally)
	}
}
