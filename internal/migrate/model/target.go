package model

import (
	"net"
	"regexp"
	"strings"
)

// Target is the argument of proxy_pass or one of its like.
type Target struct{ Scheme, Host, URI string }

var uriStart = regexp.MustCompile(`/|\$\{?(request_uri|uri|document_uri|is_args|\d)\b|\?`)

// SplitUpstream splits the argument into its parts.
func SplitUpstream(text string) Target {
	var t Target
	if scheme, rest, ok := strings.Cut(text, "://"); ok && scheme != "unix" { // unix:///run/a.sock is a path
		t.Scheme, text = strings.ToLower(scheme), rest
	}
	if socket, ok := strings.CutPrefix(text, "unix:"); ok {
		socket, t.URI, _ = strings.Cut(socket, ":")
		t.Host = "unix:" + socket
		return t
	}
	t.Host = text
	for _, span := range uriStart.FindAllStringIndex(text, -1) {
		// A group may also be the host or its port, as in http://$1:80 or http://app:$1.
		if isGroup := IsGroupNumber(VariableName(text[span[0]:span[1]])); !isGroup || span[0] > 0 && !strings.ContainsAny(text[span[0]-1:span[0]], ":.-") {
			t.Host, t.URI = text[:span[0]], text[span[0]:]
			break
		}
	}
	return t
}

// IsTLS reports whether the backend is spoken to over TLS.
func (t Target) IsTLS() bool { return t.Scheme == "https" || t.Scheme == "grpcs" }

// DefaultPort returns the port of a host that names none.
func (t Target) DefaultPort() string {
	if t.IsTLS() {
		return "443"
	}
	return "80"
}

var addressLike = regexp.MustCompile(`^(?:unix:[^{}:|]+|(?:[\w.-]+|\[[\w:.%]+\])(?::(\d{1,5}))?)$`)

// IsAddress reports whether text is a host, perhaps with a port, or a Unix socket.
func IsAddress(text string) bool {
	parts := addressLike.FindStringSubmatch(text)
	return parts != nil && (parts[1] == "" || strings.Trim(parts[1], "0") != "") && (len(parts[1]) < 5 || parts[1] <= "65535")
}

// isNumber reports whether text is all digits.
func isNumber(text string) bool { return text != "" && strings.Trim(text, "0123456789") == "" }

// WithPort adds a port to a host that has none.
func WithPort(host, port string) string {
	if _, _, err := net.SplitHostPort(host); err != nil && !strings.HasPrefix(host, "unix:") {
		return host + ":" + port
	}
	return host
}
