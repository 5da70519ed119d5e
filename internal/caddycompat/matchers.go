package caddycompat

import (
	"bytes"
	"encoding/json"
	"regexp"
	"slices"

	"github.com/caddyserver/caddy/v2"
)

// anyMatcher reports whether test holds for a matcher of the set, or for one under a "not".
func anyMatcher(set caddy.ModuleMap, test func(name string, config json.RawMessage) bool) bool {
	for name, config := range set {
		var negated []caddy.ModuleMap
		if name == "not" {
			_ = json.Unmarshal(config, &negated) // Caddy reports a fault when it loads the matcher
		}
		if test(name, config) || slices.ContainsFunc(negated, func(inner caddy.ModuleMap) bool { return anyMatcher(inner, test) }) {
			return true
		}
	}
	return false
}

// clientIPInExpression finds the client_ip function, or the variable's name as a whole string.
var clientIPInExpression = regexp.MustCompile(`\bclient_ip\s*\(|['"](http\.vars\.)?client_ip\\?['"]`)

// UsesClientAddress reports whether any of a set of matchers, as written, reads Caddy's client_ip.
func UsesClientAddress(set caddy.ModuleMap) bool {
	return anyMatcher(set, func(name string, config json.RawMessage) bool {
		if bytes.Contains(config, []byte("{http.vars.client_ip}")) {
			return true
		}
		switch name {
		case "vars", "vars_regexp":
			var byVariable map[string]json.RawMessage
			return json.Unmarshal(config, &byVariable) == nil && byVariable["client_ip"] != nil
		case "expression":
			return clientIPInExpression.Match(config)
		}
		return name == "client_ip"
	})
}
