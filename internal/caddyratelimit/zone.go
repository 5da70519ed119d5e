package caddyratelimit

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/nginx"
)

// zone returns the lines for one zone of a rate_limit block.
func (r *rewriter) zone(block, zone *statement) (lines []string, _ error) {
	if len(zone.words) != 2 {
		return nil, r.at(zone).Errorf("zone takes a name and a block")
	}
	values := map[string]string{}
	var matches []*statement
	for _, option := range zone.block {
		switch name := option.word(0); name {
		case "match":
			matches = append(matches, option)
		case "key", "events", "window", "ipv4_prefix", "ipv6_prefix":
			if len(option.words) != 2 || values[name] != "" {
				return nil, r.at(option).Errorf("%s takes one value, once", name)
			}
			values[name] = option.word(1)
		default:
			return nil, r.at(option).Errorf("%s is not an option of a zone", nginx.Excerpt(name))
		}
	}
	if values["events"] == "" || values["window"] == "" {
		return nil, r.at(zone).Errorf("the zone needs both events and window")
	}
	if strings.Contains(strings.ReplaceAll(values["key"], "{$", ""), "$") {
		return nil, r.at(zone).Errorf("a $ in a key would name a variable; take it out")
	}
	if strings.Contains(values["key"], "{http.auth.user.") && r.runsBeforePassword(block) {
		r.Actions = append(r.Actions, fmt.Sprint(r.at(zone), ": the key is read before basic_auth has found the user, so all users shared one count; move the line into a handle block, with what serves the request"))
	}
	params := r.key(zone, values)
	params = append(params, quote("limit="+values["events"]), quote("window="+values["window"]))
	for _, prefix := range []string{"ipv4_prefix", "ipv6_prefix"} {
		if values[prefix] != "" && values[prefix] != "0" {
			params = append(params, quote(prefix+"="+values[prefix]))
		}
	}
	name := r.zoneName(zone, strings.Join(params, " "))
	declaration := "zone=" + name + " " + strings.Join(params, " ")

	outer := strings.TrimPrefix(block.word(1), "*")
	switch {
	case matches == nil && outer == "":
		return []string{"limit_window " + declaration}, nil
	case matches == nil:
		return []string{"limit_window " + quote(outer) + " " + declaration}, nil
	}
	outerLines, err := r.outerMatcher(block, outer)
	// A zone applies if any of its match blocks does, and is charged once however many do.
	for _, match := range matches {
		matcher := r.matcherName(name)
		lines = append(lines, braces(matcher, slices.Concat(matcherLines(match), outerLines))...)
		lines = append(lines, "limit_window "+matcher+" "+declaration)
	}
	return lines, err
}

// runsBeforePassword reports whether a basic_auth beside the block runs after it.
func (r *rewriter) runsBeforePassword(block *statement) bool {
	isPassword := func(word string) bool { return word == "basic_auth" || word == "basicauth" }
	i := slices.IndexFunc(block.parent.block, func(s *statement) bool { return isPassword(s.word(0)) })
	if i < 0 || block.parent.word(0) == "route" {
		return i >= 0 && block.parent.block[i].first > block.first
	}
	for s := range r.file.all() {
		if s.word(0) == "order" && s.word(1) == directive {
			return s.word(2) == "first" || s.word(2) == "before" && isPassword(s.word(3))
		}
	}
	return true
}

var (
	// peer matches the placeholders for the connection's address, perhaps with prefix lengths.
	peer        = regexp.MustCompile(`\{(?:remote|remote_host|http\.request\.remote(?:\.host(?:/(\d+)(?:,(\d+))?)?)?)\}`)
	clientIP    = regexp.MustCompile(`^\{(?:http\.vars\.)?client_ip\}$`)
	placeholder = regexp.MustCompile(`\{[^{}$]+\}`)
	// ownFallback matches the keys that limit_window counts by address when they are empty.
	ownFallback = regexp.MustCompile(`^\{(?:header\.|cookie\.|query\.|http\.request\.(?:header|cookie|uri\.query)\.|http\.auth\.user\.)[^{}]+\}$`)
	neverEmpty  = regexp.MustCompile(`\{(?:http\.vars\.|http\.request\.)?(?:client_ip|method|uri|path|uri\.path)\}`)
)

// key returns the parameters for a zone's key.
func (r *rewriter) key(zone *statement, values map[string]string) []string {
	key := values["key"]
	if match := peer.FindStringSubmatch(key); match != nil {
		if match[1] != "" {
			values["ipv4_prefix"], values["ipv6_prefix"] = match[1], match[1]
		}
		if match[2] != "" {
			values["ipv6_prefix"] = match[2]
		}
		if r.trustsProxies() {
			r.note(zone, "%s was the proxy's address, which all its clients shared; the key is now each client's", match[0])
		}
		key = peer.ReplaceAllString(key, "{client_ip}")
	}
	switch {
	case clientIP.MatchString(key):
		if values["ipv6_prefix"] == "" {
			r.note(zone, "IPv6 clients now count by /64; ipv6_prefix=128 counts each address")
		}
		return nil
	case key == "":
		key = "all"
	case ownFallback.MatchString(key):
		r.note(zone, "requests without %s shared one count, and now count by their address", key)
	case placeholder.ReplaceAllString(key, "") == "" && !neverEmpty.MatchString(key):
		// The plugin counts an empty key, and limit_window does not.
		key = "k:" + key
	}
	return []string{quote("key=" + key)}
}

func (r *rewriter) trustsProxies() bool {
	for s := range r.file.all() {
		if strings.HasPrefix(s.word(0), "trusted_proxies") && s.parent.word(0) == "servers" {
			return true
		}
	}
	return false
}

// notInName matches a placeholder, which stays, or a character that cannot be in a zone's name.
var notInName = regexp.MustCompile(`\{[^{}]+\}|[^\w-]`)

// zoneName keeps the zone's name, and so its sharing, unless an unlike zone has that name.
func (r *rewriter) zoneName(zone *statement, params string) string {
	base := notInName.ReplaceAllStringFunc(zone.word(1), func(match string) string {
		if strings.HasSuffix(match, "}") && len(match) > 2 {
			return match
		}
		return "_"
	})
	name := base
	for n := 2; r.zones[name] != "" && r.zones[name] != params; n++ {
		name = fmt.Sprint(base, "_", n)
	}
	if name != zone.word(1) && r.zones[name] == "" {
		r.note(zone, "this zone is now named %s", name)
	}
	r.zones[name] = params
	return name
}

func (r *rewriter) matcherName(zone string) string {
	name := "@" + zone
	for n := 2; r.matchers[name]; n++ {
		name = fmt.Sprint("@", zone, "_", n)
	}
	r.matchers[name] = true
	return name
}

// matcherLines returns the matchers of a match block or a named matcher, in either of their forms.
func matcherLines(s *statement) []string {
	switch {
	case len(s.words) == 1:
		return s.blockLines()
	case s.words[1].Quoted():
		return []string{"expression " + quote(s.word(1))}
	}
	return s.linesFrom(1)
}

// outerMatcher returns lines that add the block's own matcher to a zone's. Two matchers of one kind
// in a set would be alternatives, so it stands under two nots.
func (r *rewriter) outerMatcher(block *statement, token string) ([]string, error) {
	if token == "" {
		return nil, nil
	}
	if !strings.HasPrefix(token, "@") {
		return braces("not", []string{"not path " + quote(token)}), nil
	}
	for scope := block.parent; scope != nil; scope = scope.parent {
		if i := slices.IndexFunc(scope.block, func(s *statement) bool { return s.word(0) == token }); i >= 0 {
			return braces("not", braces("not", matcherLines(scope.block[i]))), nil
		}
	}
	return nil, r.at(block).Errorf("%s is not defined around this block; copy its lines into each zone's match", nginx.Excerpt(token))
}
