package caddyratelimit

import (
	"strings"
	"testing"
)

func zoneWith(options string) string {
	return "rate_limit {\nzone a {\nevents 2\nwindow 1m\n" + options + "\n}\n}\n"
}

func TestKeys(t *testing.T) {
	for options, want := range map[string]string{
		"key {remote_host}":                    "limit=2 window=1m",
		"key {http.request.remote}":            "limit=2 window=1m",
		"key {client_ip}\nipv6_prefix 56":      "limit=2 window=1m ipv6_prefix=56",
		"key {http.request.remote.host/24,48}": "limit=2 window=1m ipv4_prefix=24 ipv6_prefix=48",
		"key {remote_host}/login":              "key={client_ip}/login limit=2 window=1m",
		"key static":                           "key=static limit=2 window=1m",
		"":                                     "key=all limit=2 window=1m",
		"key {header.X-Key}":                   "key={header.X-Key} limit=2 window=1m",
		"key {vars.tenant}{http.request.uri.path.1}": "key=k:{vars.tenant}{http.request.uri.path.1} limit=2 window=1m",
		`key "{host} {$STAGE}"`:                      `"key={host} {$STAGE}" limit=2 window=1m`,
	} {
		result, err := Rewrite("Caddyfile", zoneWith(options))
		if want = "limit_window zone=a " + want + "\n"; err != nil || result.Caddyfile != want {
			t.Errorf("%q gives %+v, %v; want %q", options, result, err, want)
		}
	}
}

func TestAllElseIsUntouched(t *testing.T) {
	const before = `# The shop.
{
    email   a@shop.test
    order rate_limit   before basicauth # as the plugin asks
}

shop.test {
    header {
        rate_limit yes
    }
    rate_limit /api/* {
        # Guesses.
        zone log.in {
            match {
                method POST
            }
            key    {remote_host}
            events {$TRIES:5} # per address
            window 1m
        }
        jitter 0.2
    }
    respond <<TEXT
        rate_limit {
        TEXT
}
`
	const after = `# The shop.
{
    email   a@shop.test
    order limit_window   before basicauth # as the plugin asks
}

shop.test {
    header {
        rate_limit yes
    }
    # Guesses.
    # per address
    @log_in {
    	method POST
    	not {
    		not path /api/*
    	}
    }
    limit_window @log_in zone=log_in limit={$TRIES:5} window=1m
    respond <<TEXT
        rate_limit {
        TEXT
}
`
	for _, newline := range []string{"\n", "\r\n"} {
		result, err := Rewrite("Caddyfile", strings.ReplaceAll(before, "\n", newline))
		if err != nil || result.Caddyfile != strings.ReplaceAll(after, "\n", newline) {
			t.Errorf("got %+v, %v", result, err)
		}
	}
}

func TestMistakes(t *testing.T) {
	for text, want := range map[string]string{
		zoneWith("burst 3"):                                          "Caddyfile:5: burst is not an option of a zone",
		zoneWith("events 3"):                                         "Caddyfile:5: events takes one value, once",
		zoneWith("key a$b"):                                          "Caddyfile:2: a $ in a key",
		"rate_limit {\nzone a {\nevents 1\n}\n}":                     "Caddyfile:2: the zone needs both",
		"a.test {\nrate_limit {query.id} 2r/m\n}":                    "Caddyfile:2: this is not caddy-ratelimit's",
		"a.test {\nrate_limit {\n}":                                  `Caddyfile:1: this block lacks its "}"`,
		strings.Replace(zoneWith("match path /a"), "{", "@far {", 1): "Caddyfile:1: @far is not defined",
	} {
		if _, err := Rewrite("Caddyfile", text); err == nil || !strings.HasPrefix(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", text, err, want)
		}
	}
}

func TestIsIn(t *testing.T) {
	for text, want := range map[string]bool{
		zoneWith(""):                             true,
		"map $a $b {\nrate_limit 1;\n}":          false,
		"map $a $b {\nrate_limit 1;\n":           false,
		"init_by_lua_block {\nrate_limit = 1\n}": false,
		"a.test {\nrespond rate_limit\n}":        false,
	} {
		if IsIn(text) != want {
			t.Errorf("%q: want %v", text, want)
		}
	}
}

func FuzzRewrite(f *testing.F) {
	f.Add("{\norder rate_limit first\n}\na.test {\nrewrite * /\nroute {\n" + zoneWith("match {\npath /a\n}") + zoneWith("") + "}\n}\n")
	f.Fuzz(func(t *testing.T, text string) {
		if result, err := Rewrite("Caddyfile", text); err == nil && !strings.Contains(text, directive) && result.Caddyfile != text {
			t.Errorf("%q became %q", text, result.Caddyfile)
		}
	})
}
