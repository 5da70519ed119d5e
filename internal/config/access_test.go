package config

import (
	"strings"
	"testing"
)

func TestListsAndDatabasesAreRead(t *testing.T) {
	for text, want := range map[string]string{
		"allow private_ranges 192.0.2.1 unix:":               `"rules":[{"allow":"private_ranges 192.0.2.1 unix:"}]`,
		`deny "file=/a b.json" pick=service=A,region=b`:      `"rules":[{"deny":"file=/a b.json","list":{"pick":"service=A,region=b"}}]`,
		"deny url=https://a.test/l?k=v\nrefresh=1s":          `"rules":[{"deny":"url=https://a.test/l?k=v","list":{"refresh":1000000000}}]`,
		"geoip2_proxy 10.0.0.0/8\ngeoip2_proxy_recursive on": `"geoip2_proxies":["10.0.0.0/8"],"geoip2_proxy_recursive":true`,
		"geoip2 /a {\nauto_reload 5m\n$a default=x\nsource=$arg_ip\nb 0\n$c metadata build_epoch\n}": `"geoip2":[{"path":"/a","variables":[
			{"name":"a","path":["b","0"],"default":"x","source":"$arg_ip"},{"name":"c","metadata":"build_epoch"}]}]`,
	} {
		global, _, err := readText(InGlobal, text)
		if err != nil {
			t.Errorf("%s: %v", text, err)
			continue
		}
		expectJSON(t, text, global, "{"+want+"}")
	}
}

func TestMistakesInListsAndDatabases(t *testing.T) {
	for text, want := range map[string]string{
		"allow 192.0.2.0 255.255.255.0":       "looks like a netmask",
		"allow 192.0.2.0 0.0.0.255":           "looks like a netmask",
		"allow 192.0.2.1 - 192.0.2.9":         `"-" is not an address`,
		"allow 192.0.2.1, 192.0.2.9":          "not commas",
		"allow 192.0.2.1 all":                 "a line of its own",
		"allow 192.0.2.1 deny all":            `put a ";"`,
		"allow private_range":                 `"private_ranges"`,
		"deny https://a.test/list":            "write url=",
		"deny file=https://a.test/list":       "write url=",
		"deny url=a.test/list":                "needs a URL",
		"deny url=file:///etc/list":           "needs a URL",
		"deny url= https://a.test":            "no space",
		"deny url=https://a.test/{env.KEY}":   "no placeholders",
		"deny url=https://a.test refresh=1ms": "from 1s",
		"deny file=a refresh=1h":              "goes with url=",
		"deny all pick=a":                     "go with file= or url=",
		"deny file=a pick=a,":                 "is not NAME",
		"geoip2 a { $c; }":                    "needs the path",
		"geoip2 a { country iso_code; }":      "a variable and its path",
		"geoip2 a { $c a default=x; }":        "come before the path",
		"geoip2 a { $c a $d b; }":             "holds no variable",
		"geoip2 a { $c metadata age; }":       "build_epoch",
		"geoip2 a { $c sorce=$x a; }":         `"source"`,
	} {
		if _, _, err := readText(InGlobal, text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", text, err, want)
		}
	}
}
