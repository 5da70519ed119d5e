package nginxroute

import (
	"cmp"
	"net/http"
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/pattern"
)

// A replacement is a line of proxy_redirect, proxy_cookie_path or proxy_cookie_domain.
type replacement struct {
	word     string // off or default, where the line has no more
	from, to text
	regex    *pattern.Pattern
}

func readReplacement(words ...string) func(*compiler, []string) replacement {
	return func(c *compiler, args []string) replacement {
		if len(args) == 1 {
			if !slices.Contains(words, args[0]) {
				c.failf("takes a text and its replacement, or %s", strings.Join(words, " or "))
			}
			return replacement{word: args[0]}
		}
		r := replacement{regex: c.regex(args[0]), to: c.text(args[1])}
		if r.regex == nil {
			r.from = c.text(args[0])
		}
		return r
	}
}

var (
	proxyRedirect = defineList("proxy_redirect", 1, 2, readReplacement("off", "default"))
	cookiePath    = defineList("proxy_cookie_path", 1, 2, readReplacement("off"))
	cookieDomain  = defineList("proxy_cookie_domain", 1, 2, func(c *compiler, args []string) replacement {
		if len(args) == 2 && strings.HasPrefix(args[0], "~") { // a domain's regex ignores case
			args = []string{"~*" + strings.TrimLeft(args[0], "~*"), args[1]}
		}
		return readReplacement("off")(c, args)
	})
	cookieFlags = defineList("proxy_cookie_flags", 1, many, readCookieFlags)
)

// apply replaces a prefix of value, or all of it if a regex matches.
func (r replacement) apply(req *request, value string) (string, bool) {
	if r.regex == nil {
		rest, found := strings.CutPrefix(value, r.from.value(req))
		return r.to.value(req) + rest, found && r.word == ""
	}
	groups, _ := r.regex.GroupsWithin(value, &req.limits.Regexes) // one that runs out of time has not matched
	keepLocationGroups(req.http, groups, r.regex.Names())
	return r.to.value(req), groups != nil
}

// rewriteRedirects is proxy_redirect.
func (req *request) rewriteRedirects(header http.Header) {
	if target, changed := req.redirectTarget(header.Get("Location")); changed {
		header["Location"], req.upstream.keepsLocation = []string{target}, false
	}
	refresh := header.Get("Refresh")
	if i := strings.Index(refresh, "url="); i >= 0 {
		if target, changed := req.redirectTarget(refresh[i+len("url="):]); changed {
			header["Refresh"] = []string{refresh[:i+len("url=")] + target}
		}
	}
}

func (req *request) redirectTarget(target string) (string, bool) {
	if target == "" {
		return "", false
	}
	rules := proxyRedirect.of(req)
	if rules == nil {
		return req.upstream.defaultRedirect(req, target)
	}
	for _, rule := range rules {
		replaced, changed := rule.apply(req, target)
		if rule.word == "default" {
			replaced, changed = req.upstream.defaultRedirect(req, target)
		}
		if changed {
			return replaced, true
		}
	}
	return "", false
}

// defaultRedirect turns a URL of the backend into the site's own path for it.
func (c *upstreamCall) defaultRedirect(req *request, target string) (string, bool) {
	if c.URI != "" && c.Strip == "" || c.Upstream.host.varies() {
		return "", false // nginx has no default for a proxy_pass with variables
	}
	host := cmp.Or(c.host, fromCaddy("http.reverse_proxy.upstream.hostport")(req))
	for _, scheme := range []string{"http://", "https://"} {
		if rest, found := strings.CutPrefix(target, scheme+host+cmp.Or(c.uri.value(req), "/")); found {
			return cmp.Or(c.Strip, "/") + rest, true
		}
	}
	return "", false
}

// flagRule is a line of proxy_cookie_flags.
type flagRule struct {
	name  text
	regex *pattern.Pattern
	flags []text
}

func readCookieFlags(c *compiler, args []string) (rule flagRule) {
	if strings.HasPrefix(args[0], "~") {
		rule.regex = c.regex("~*" + strings.TrimLeft(args[0], "~*"))
	} else if len(args) > 1 { // a lone word is "off"
		rule.name = c.text(args[0])
	}
	for _, flag := range args[1:] {
		rule.flags = append(rule.flags, c.text(flag))
	}
	return rule
}

// rewriteCookies is proxy_cookie_domain, proxy_cookie_path and proxy_cookie_flags.
func (req *request) rewriteCookies(header http.Header) {
	if len(cookiePath.of(req))+len(cookieDomain.of(req))+len(cookieFlags.of(req)) == 0 {
		return
	}
	cookies := slices.Clone(header["Set-Cookie"])
	for i, cookie := range cookies {
		written := strings.Split(cookie, ";")
		for j := range written {
			written[j] = strings.TrimSpace(written[j])
		}
		parts := slices.Clone(written)
		for j, part := range parts[1:] {
			parts[j+1] = req.rewriteAttribute(part)
		}
		if parts = req.setCookieFlags(parts); !slices.Equal(parts, written) {
			cookies[i] = strings.Join(slices.DeleteFunc(parts, func(part string) bool { return part == "" }), "; ")
		}
	}
	header["Set-Cookie"] = cookies
}

func (req *request) rewriteAttribute(attribute string) string {
	name, value, _ := strings.Cut(attribute, "=")
	switch strings.ToLower(name) {
	case "path":
		for _, rule := range cookiePath.of(req) {
			if replaced, changed := rule.apply(req, value); changed {
				return name + "=" + replaced
			}
		}
	case "domain":
		bare := strings.TrimPrefix(value, ".")
		for _, rule := range cookieDomain.of(req) {
			if rule.regex == nil && rule.word == "" && strings.EqualFold(bare, strings.TrimPrefix(rule.from.value(req), ".")) {
				return name + "=" + value[:len(value)-len(bare)] + strings.TrimPrefix(rule.to.value(req), ".")
			}
			if replaced, changed := rule.apply(req, value); changed && rule.regex != nil {
				return name + "=" + replaced
			}
		}
	}
	return attribute
}

// setCookieFlags applies the first rule for the cookie, whose name and value are parts[0].
func (req *request) setCookieFlags(parts []string) []string {
	cookie, _, _ := strings.Cut(parts[0], "=")
	i := slices.IndexFunc(cookieFlags.of(req), func(rule flagRule) bool {
		if rule.regex == nil {
			return rule.name != nil && strings.EqualFold(rule.name.value(req), cookie)
		}
		matched, _ := rule.regex.MatchWithin(cookie, &req.limits.Regexes)
		return matched
	})
	if i < 0 {
		return parts
	}
	var flags []string
	for _, flag := range cookieFlags.of(req)[i].flags {
		flags = append(flags, strings.ToLower(flag.value(req)))
	}
	for _, attribute := range []string{"Secure", "HttpOnly", "SameSite=Strict", "SameSite=Lax", "SameSite=None"} {
		name, _, _ := strings.Cut(strings.ToLower(attribute), "=")
		at := 1 + slices.IndexFunc(parts[1:], func(part string) bool {
			written, _, _ := strings.Cut(part, "=")
			return strings.EqualFold(written, name)
		})
		switch wanted := slices.Contains(flags, strings.ToLower(attribute)); {
		case wanted && at == 0:
			parts = append(parts, attribute)
		case wanted && name == "samesite":
			parts[at] = attribute
		case at > 0 && slices.Contains(flags, "no"+name):
			parts = slices.Delete(parts, at, at+1)
		}
	}
	return parts
}
