package config

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/caddylimits/caddy-limits/internal/nginx"
)

func readWords(line string) ([]Rule, error) {
	words := strings.Split(line, " ")
	return NewReader(&nginx.Files{}).Rules(Site, []nginx.Statement{{Name: words[0], Args: words[1:]}})
}

func TestBlockParameters(t *testing.T) {
	for line, want := range map[string]string{
		"limit_flood":                          `[{"limit_flood":{}}]`,
		"limit_flood refusals=5/1s block=1s":   `[{"limit_flood":{"refusals":5,"within":1000000000,"block":[1000000000]}}]`,
		"deny all block=1s,2s":                 `[{"deny":"all","block":[1000000000,2000000000]}]`,
		"limit_req zone=a block=1s":            `[{"limit_req":{"zone":"a"},"block":[1000000000]}]`,
		"allow all block=1h":                   "block= goes on a limit_req, limit_window or deny line",
		"limit_conn a 1 block=1h":              `unknown parameter "block=1h"`,
		"limit_window zone=a block=1m, 1h":     "commas and no spaces",
		"deny all block=0s":                    "duration",
		"limit_flood refusals=200":             "such as 200/10s",
		"limit_flood refusals=200r/s":          "such as 200/10s",
		"limit_flood refusals=0/1s":            "1 or more",
		"limit_flood off block=1h":             "off takes no other parameter",
		"limit_flood refusals=99999999999/10s": "refusals must be",
	} {
		rules, err := readWords(line)
		got, _ := json.Marshal(rules)
		if err != nil {
			got = []byte(err.Error())
		}
		if !strings.Contains(string(got), want) {
			t.Errorf("%s: got %s, want %s", line, got, want)
		}
	}
}

func FuzzLimitFlood(f *testing.F) {
	f.Add("refusals=200/10s block=1m,10m,1h")
	f.Fuzz(func(t *testing.T, parameters string) {
		rules, err := readWords("limit_flood " + parameters)
		if err != nil {
			return
		}
		if flood := rules[0].Flood.WithDefaults(); flood.Refusals < 1 || flood.Within <= 0 || flood.Block[0] <= 0 {
			t.Fatalf("%q gives %+v", parameters, flood)
		}
	})
}
