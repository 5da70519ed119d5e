package nginxroute

import (
	"regexp"
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/variables"
)

// text is a value with nginx's variables and Caddy's placeholders.
type text []textPart

// A textPart is a variable, a placeholder, or else a literal. A placeholder's literal is the way it
// was written, which stays if Caddy does not know it.
type textPart struct{ variable, placeholder, literal string }

// textSyntax finds a variable, a placeholder, or a brace that a backslash makes plain. Any other
// brace is plain too, such as those of JSON.
var textSyntax = regexp.MustCompile(`\$(?:[1-9]|\w+|\{[\w-]+\})|\{[\w.?%/:\[\]-]+\}|\\[{}]`)

func (c *compiler) text(source string) text {
	parts, done := text{}, 0
	for _, span := range textSyntax.FindAllStringIndex(source, -1) {
		parts, done = parts.withLiteral(source[done:span[0]]), span[1]
		switch found := source[span[0]:span[1]]; found[0] {
		case '$':
			parts = append(parts, textPart{variable: c.variable(found)})
		case '{':
			parts = append(parts, textPart{placeholder: strings.Trim(found, "{}"), literal: found})
		default:
			parts = parts.withLiteral(found[1:])
		}
	}
	return parts.withLiteral(source[done:])
}

// variable returns the name in "$name" or "${name}".
func (c *compiler) variable(written string) string {
	name := strings.ToLower(strings.Trim(written, "${}"))
	if c.knows != nil && !c.knows(name) && !HasVariable(name) && !isGroup(name) {
		c.failf("unknown variable $%s; write one that the vars directive sets as {vars.%[1]s}", name)
	}
	return name
}

func (t text) withLiteral(literal string) text {
	switch last := len(t) - 1; {
	case literal == "":
	case last >= 0 && !t[last].varies():
		t[last].literal += literal
	default:
		t = append(t, textPart{literal: literal})
	}
	return t
}

func (p textPart) varies() bool { return p.variable != "" || p.placeholder != "" }

// varies reports whether the text has a variable or a placeholder.
func (t text) varies() bool { return slices.ContainsFunc(t, textPart.varies) }

// value works the text out for a request.
func (t text) value(req *request) string {
	switch {
	case len(t) == 0:
		return ""
	case len(t) == 1 && !t[0].varies():
		return t[0].literal
	}
	return variables.View(t.append(make([]byte, 0, 64), req, unescaped))
}

// append appends the text's value, and passes that of each variable and placeholder through escape.
func (t text) append(dst []byte, req *request, escape func(string) string) []byte {
	for _, part := range t {
		start, found := len(dst), false
		if part.variable != "" {
			dst, found = req.appendVariable(dst, part.variable), true
		} else if part.placeholder != "" {
			var value string
			value, found = req.replacer.GetString(part.placeholder)
			dst = append(dst, value...)
		}
		if found {
			dst = append(dst[:start], escape(variables.View(dst[start:]))...)
		} else {
			dst = append(dst, part.literal...)
		}
	}
	return dst
}

func unescaped(value string) string { return value }

// The bytes that nginx escapes in each part of a URI, besides spaces, control bytes and non-ASCII.
const (
	unsafeInPath     = "\"#%<>?\\^`{|}"
	unsafeInArgument = unsafeInPath + "&+;"
)

// escapeBytes escapes spaces, control bytes, non-ASCII and the unsafe bytes as a URI does.
func escapeBytes(s, unsafe string) string {
	return escapeAsHex(s, "%", func(b byte) bool { return b <= ' ' || b > '~' || strings.IndexByte(unsafe, b) >= 0 })
}

// escapeAsHex writes each unsafe byte as the prefix and two digits. It copies s only if there is one.
func escapeAsHex(s, prefix string, isUnsafe func(byte) bool) string {
	const hex = "0123456789ABCDEF"
	var escaped []byte
	done := 0
	for i := range len(s) {
		if b := s[i]; isUnsafe(b) {
			escaped = append(append(escaped, s[done:i]...), prefix...)
			escaped, done = append(escaped, hex[b>>4], hex[b&15]), i+1
		}
	}
	if done == 0 {
		return s
	}
	return string(escaped) + s[done:]
}
