package nginxroute

import (
	"regexp"
	"strings"
)

// text is a value with nginx's variables and Caddy's placeholders.
type text []textPart

// A textPart is a variable, or else plain text that may hold placeholders.
type textPart struct{ variable, plain string }

var variableUse = regexp.MustCompile(`\$(?:[1-9]|\w+|\{[\w-]+\})`)

func (c *compiler) text(source string) text {
	parts, done := text{}, 0
	for _, span := range append(variableUse.FindAllStringIndex(source, -1), []int{len(source), len(source)}) {
		if plain := source[done:span[0]]; plain != "" {
			parts = append(parts, textPart{plain: plain})
		}
		if name := strings.ToLower(strings.Trim(source[span[0]:span[1]], "${}")); name != "" {
			if c.knows != nil && !c.knows(name) && !HasVariable(name) && !isGroup(name) {
				c.failf("unknown variable $%s; write one that the vars directive sets as {vars.%[1]s}", name)
			}
			parts = append(parts, textPart{variable: name})
		}
		done = span[1]
	}
	return parts
}

// value works the text out for a request.
func (t text) value(r *request) string {
	return t.escapedValue(r, func(value string) string { return value })
}

// escapedValue passes the value of each variable and placeholder through escape.
func (t text) escapedValue(r *request, escape func(string) string) (value string) {
	for _, part := range t {
		if part.variable != "" {
			found, _ := r.variable(part.variable)
			value += escape(found)
			continue
		}
		value += replacePlaceholders(part.plain, r, escape)
	}
	return value
}

// placeholderOrEscape finds a placeholder, or a brace that a backslash makes plain. Any other brace
// is plain too, such as those of JSON.
var placeholderOrEscape = regexp.MustCompile(`\\[{}]|\{[\w.?%/:\[\]-]+\}`)

func replacePlaceholders(plain string, r *request, escape func(string) string) string {
	if !strings.ContainsAny(plain, "{}") {
		return plain
	}
	return placeholderOrEscape.ReplaceAllStringFunc(plain, func(found string) string {
		if found[0] == '\\' {
			return found[1:]
		}
		if value, known := r.replacer.GetString(found[1 : len(found)-1]); known {
			return escape(value)
		}
		return found
	})
}

// varies reports whether the text has a variable or a placeholder.
func (t text) varies() bool {
	for _, part := range t {
		for _, found := range placeholderOrEscape.FindAllString(part.plain, -1) {
			if found[0] == '{' {
				return true
			}
		}
		if part.variable != "" {
			return true
		}
	}
	return false
}

// The bytes that nginx escapes in each part of a URI, besides spaces, control bytes and non-ASCII.
const (
	unsafeInPath     = "\"#%<>?\\^`{|}"
	unsafeInArgument = unsafeInPath + "&+;"
)

func escapeBytes(s, unsafe string) string {
	const hex = "0123456789ABCDEF"
	var escaped strings.Builder
	for _, b := range []byte(s) {
		if b <= ' ' || b >= 0x7f || strings.IndexByte(unsafe, b) >= 0 {
			escaped.Write([]byte{'%', hex[b>>4], hex[b&15]})
		} else {
			escaped.WriteByte(b)
		}
	}
	return escaped.String()
}
