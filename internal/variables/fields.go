package variables

import (
	"bytes"
	"cmp"
	"encoding/base64"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
)

// ErrRepeated is the cause in Request.Err when a key's header or argument was sent twice with
// different values. We cannot know which one the backend will read, so the request is a bad one.
var ErrRepeated = errors.New("was sent twice with different values")

// field is a variable for a header, cookie or argument.
func field(uses Uses, appendValue appender) part {
	uses.Needs |= NeedsSecrecy
	return part{Uses: uses, sentByClient: true, append: func(dst []byte, r *Request) []byte {
		before := len(dst)
		dst = appendValue(dst, r)
		r.key.secret = r.key.secret || len(dst) > before
		return dst
	}}
}

// header is $http_NAME. The lines of a repeated header are joined, as in nginx since 1.23. In a
// key they must be equal, unless the header is a list by nature.
func header(name string) part {
	dashed, literal := http.CanonicalHeaderKey(strings.ReplaceAll(name, "_", "-")), http.CanonicalHeaderKey(name)
	separator, isList := ", ", dashed == "X-Forwarded-For"
	switch dashed {
	case "Host":
		return public(func(r *http.Request) string { return r.Host })
	case "Transfer-Encoding": // Go takes it out of the headers
		return public(func(r *http.Request) string { return cmp.Or(r.TransferEncoding...) })
	case "Cookie":
		separator, isList = "; ", true
	}
	// nginx refuses a second Authorization, and a map often takes a key out of that header.
	alwaysSingle := dashed == "Authorization"
	return field(reads(needsOfHeader(dashed), HeaderInput, dashed), func(dst []byte, r *Request) []byte {
		lines := r.HTTP.Header[dashed]
		if lines == nil && literal != dashed { // where the server lets underscores in
			lines = r.HTTP.Header[literal]
		}
		if alwaysSingle || r.key.building && !isList {
			return append(dst, r.onlyValue(dashed, lines)...)
		}
		return appendJoined(dst, lines, separator)
	})
}

// needsOfHeader takes a header to name its client, unless it is a standard one that many send alike.
func needsOfHeader(name string) Needs {
	for _, common := range []string{"User-Agent", "Referer", "Origin", "Accept", "Content-", "Sec-", "X-Forwarded-Host", "X-Forwarded-Proto", "Cf-Ipcountry"} {
		if strings.HasPrefix(name, common) {
			return 0
		}
	}
	return NamesClient
}

func appendJoined(dst []byte, lines []string, separator string) []byte {
	for i, line := range lines {
		if i > 0 {
			dst = append(dst, separator...)
		}
		dst = append(dst, line...)
	}
	return dst
}

// onlyValue returns the value that all of a header's lines have, leaving aside the empty ones.
func (r *Request) onlyValue(name string, lines []string) string {
	value := cmp.Or(lines...)
	if len(lines) > 1 && slices.ContainsFunc(lines, func(line string) bool { return line != "" && line != value }) {
		r.Err = fmt.Errorf("the header %s %w", name, ErrRepeated)
	}
	return value
}

// argument is $arg_NAME. As in nginx it is the first of that name in any case, and is not decoded.
// In a key, as with a header, an empty one does not hide a later one.
func argument(name string) part {
	return field(Uses{Needs: NamesClient}, func(dst []byte, r *Request) []byte {
		r.checkArgumentIsSingle(name)
		return append(dst, findArgument(r.HTTP.URL.RawQuery, name, r.key.building)...)
	})
}

func findArgument(query, name string, skipEmpty bool) string {
	for pair := range strings.SplitSeq(query, "&") {
		if key, value, ok := strings.Cut(pair, "="); ok && equalFold(key, name) && (value != "" || !skipEmpty) {
			return value
		}
	}
	return ""
}

// decodedArgument is {query.NAME}: the first of exactly that name that is not empty, decoded.
func decodedArgument(name string) part {
	return field(Uses{Needs: NamesClient}, func(dst []byte, r *Request) []byte {
		r.checkArgumentIsSingle(name)
		return append(dst, findDecodedArgument(r.HTTP.URL.RawQuery, name)...)
	})
}

func findDecodedArgument(query, name string) string {
	for pair := range strings.SplitSeq(query, "&") {
		key, value, _ := strings.Cut(pair, "=")
		if unescape(key) != name || strings.Contains(pair, ";") { // Caddy, like Go, drops such a pair
			continue
		}
		if value = unescape(value); value != "" {
			return value
		}
	}
	return ""
}

// checkArgumentIsSingle fails a key whose argument has two values, under any spelling of its name
// that a backend may accept.
func (r *Request) checkArgumentIsSingle(name string) {
	if !r.key.building {
		return
	}
	first := ""
	for pair := range strings.SplitSeq(r.HTTP.URL.RawQuery, "&") {
		key, value, _ := strings.Cut(pair, "=")
		if value == "" || !equalFold(unescape(key), name) {
			continue
		}
		first = cmp.Or(first, value)
		if value != first {
			r.Err = fmt.Errorf("the argument %s %w", name, ErrRepeated)
			return
		}
	}
}

// unescape decodes a name or value in a query, or returns "" if it has a bad escape.
func unescape(name string) string {
	decoded, _ := url.QueryUnescape(name)
	return decoded
}

// equalFold compares text with an ASCII name. Like nginx it does not take the Kelvin sign for a K.
func equalFold(text, name string) bool {
	return len(text) == len(name) && strings.EqualFold(text, name)
}

// cookie is $cookie_NAME: the first of that name in any case. A second is no error, because
// browsers send one for each path and domain that has set it.
func cookie(name string) part {
	return field(reads(NamesClient, HeaderInput, "Cookie"), func(dst []byte, r *Request) []byte {
		return append(dst, findCookie(r.HTTP.Header["Cookie"], name)...)
	})
}

func findCookie(lines []string, name string) string {
	for _, line := range lines {
		for pair := range strings.SplitSeq(line, ";") {
			if value, found := cookieValue(pair, name); found {
				return value
			}
		}
	}
	return ""
}

func cookieValue(pair, name string) (value string, found bool) {
	key, value, ok := strings.Cut(pair, "=")
	return strings.TrimLeft(value, " "), ok && equalFold(strings.Trim(key, " "), name)
}

// remoteUser is $remote_user. Like nginx, and unlike Go, it accepts more spaces after the scheme,
// and ignores everything from the first "=" on.
var remoteUser = field(reads(NamesClient, HeaderInput, "Authorization"), func(dst []byte, r *Request) []byte {
	scheme, encoded, _ := strings.Cut(r.onlyValue("Authorization", r.HTTP.Header["Authorization"]), " ")
	if !equalFold(scheme, "Basic") {
		return dst
	}
	encoded, _, _ = strings.Cut(strings.TrimLeft(encoded, " "), "=")
	decoded, err := base64.RawStdEncoding.AppendDecode(dst, []byte(encoded))
	colon := bytes.IndexByte(decoded[len(dst):], ':')
	if err != nil || colon < 0 {
		return dst
	}
	return decoded[:len(dst)+colon]
})
