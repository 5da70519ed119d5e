package model

import "strings"

// RewriteFlag returns last, break, redirect, permanent or "".
func RewriteFlag(st Step) string {
	if len(st.Args) < 3 {
		return ""
	}
	return st.Args[2]
}

// IsURL reports whether nginx takes a target for another site's.
func IsURL(text string) bool {
	return strings.HasPrefix(text, "http://") || strings.HasPrefix(text, "https://") || strings.HasPrefix(text, "$scheme")
}

// IsRedirect reports whether a rewrite answers the client.
func IsRedirect(st Step) bool {
	return IsURL(st.Args[1]) || RewriteFlag(st) == "redirect" || RewriteFlag(st) == "permanent"
}

// IsRefusal reports whether a step returns an error.
func IsRefusal(st Step) bool {
	return st.Name == "return" && IsStatus(st.Args[0]) && st.Args[0] >= "400"
}

// IsInternalRewrite reports whether a step changes the URI and goes on.
func IsInternalRewrite(st Step) bool { return st.Name == "rewrite" && !IsRedirect(st) }

// OverridesLocation reports whether a request that passes through an if is served otherwise than its
// location's other requests. That includes nginx forgetting the location's try_files.
func OverridesLocation(then *Scope) bool {
	_, leaves := then.AlwaysLeaves()
	return !leaves && (len(then.Own) > 0 || then.Handler != nil || len(then.OwnObstacles()) > 0 ||
		len(then.Parent.Own["try_files"]) > 0)
}
