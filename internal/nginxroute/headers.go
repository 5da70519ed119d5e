package nginxroute

import (
	"errors"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/net/http/httpguts"
)

// A field is a header, or a parameter for a backend.
type field struct {
	name  string
	value text
	// hasFlag is set by a third word: always for add_header, and if_not_empty for a parameter.
	hasFlag bool
}

func (c *compiler) field(args []string, flag string) field {
	if len(args) == 3 && args[2] != flag {
		c.failf("takes %s after the value, not %q", flag, args[2])
	}
	return field{args[0], c.text(args[1]), len(args) == 3}
}

func (c *compiler) header(args []string) field {
	header := c.field(args, "always")
	header.name = c.headerName(strings.TrimSuffix(header.name, ":"))
	return header
}

// ErrHeaderName is the fault of a name that nginx takes for a header and Go does not.
var ErrHeaderName = errors.New("cannot name a header")

func (c *compiler) headerName(name string) string {
	if !httpguts.ValidHeaderFieldName(name) {
		c.failf("%q %w", name, ErrHeaderName)
	}
	return http.CanonicalHeaderKey(name)
}

var (
	addHeader = defineList("add_header", 2, 3, (*compiler).header)
	expires   = define("expires", 1, 2, expiry{}, readExpires)
)

// successes are the statuses that get expires, and add_header without always.
var successes = []int{200, 201, 204, 206, 301, 302, 303, 304, 307, 308}

func (req *request) addHeaders(header http.Header, status int) {
	succeeds := slices.Contains(successes, status)
	if succeeds {
		expires.of(req).apply(req, header)
	}
	lines := addHeader.of(req)
	values := make([]string, len(lines)) // one allocation for all the new headers
	for i, added := range lines {
		if !succeeds && !added.hasFlag {
			continue
		}
		if added.name == "Last-Modified" || added.name == "Etag" {
			delete(header, added.name)
		}
		values[i] = added.value.value(req)
		switch earlier := header[added.name]; {
		case values[i] == "" || added.name == "Content-Length": // clients would refuse a second one
		case len(earlier) == 0:
			header[added.name] = values[i : i+1 : i+1]
		default:
			header[added.name] = append(slices.Clip(earlier), values[i])
		}
	}
}

// expiry is the expires directive.
type expiry struct {
	value        text
	fromModified bool
}

func readExpires(c *compiler, _ expiry, args []string) expiry {
	e := expiry{c.text(args[len(args)-1]), len(args) == 2}
	if e.fromModified && args[0] != "modified" {
		c.failf("takes modified before the time, not %q", args[0])
	}
	if word := args[len(args)-1]; !e.value.varies() && !slices.Contains([]string{"off", "epoch", "max"}, word) {
		c.duration(strings.TrimLeft(word, "+-@"))
	}
	return e
}

func (e expiry) apply(req *request, header http.Header) {
	set := func(at time.Time, cacheControl string) {
		header["Expires"], header["Cache-Control"] = []string{at.UTC().Format(http.TimeFormat)}, []string{cacheControl}
	}
	value := e.value.value(req)
	switch value {
	case "", "off":
		return
	case "epoch":
		set(time.Unix(1, 0), "no-cache")
		return
	case "max":
		set(time.Date(2037, time.December, 31, 23, 55, 55, 0, time.UTC), "max-age=315360000")
		return
	}
	offset, ok := ParseTime(strings.TrimLeft(value, "+-@"))
	if !ok {
		return
	}
	now := time.Now().Truncate(time.Second)
	from := now
	if e.fromModified {
		if modified, err := http.ParseTime(header.Get("Last-Modified")); err == nil {
			from = modified
		}
	}
	switch value[0] {
	case '-':
		offset = -offset
	case '@': // the next time that the clock shows it
		if from = time.Date(now.Year(), now.Month(), now.Day(), 0, 0, 0, 0, time.Local); !from.Add(offset).After(now) {
			from = from.AddDate(0, 0, 1)
		}
	}
	if at := from.Add(offset); offset < 0 || at.Before(now) {
		set(at, "no-cache")
	} else {
		set(at, "max-age="+strconv.FormatInt(int64(at.Sub(now)/time.Second), 10))
	}
}

// A headerEdit is a line of the headers-more module. A header with no value is removed.
type headerEdit struct {
	statuses, types []string
	appends         bool
	headers         []field
}

// more_clear_headers is more_set_headers with no values.
func init() { directives["more_clear_headers"] = directives["more_set_headers"] }

var moreHeaders = defineList("more_set_headers", 1, many, func(c *compiler, args []string) (edit headerEdit) {
	for i := 0; i < len(args); i++ {
		switch arg := args[i]; {
		case arg == "-a":
			edit.appends = true
		case arg == "-s" && i+1 < len(args):
			i, edit.statuses = i+1, append(edit.statuses, strings.Fields(args[i+1])...)
		case arg == "-t" && i+1 < len(args):
			i, edit.types = i+1, append(edit.types, strings.Fields(strings.ToLower(args[i+1]))...)
		case strings.HasPrefix(arg, "-"):
			c.failf("takes -s STATUSES, -t TYPES and -a, not %q", arg)
		default:
			name, value, _ := strings.Cut(arg, ":")
			edit.headers = append(edit.headers, field{name: c.headerName(strings.TrimSpace(name)), value: c.text(strings.TrimLeft(value, " \t"))})
		}
	}
	return edit
})

func (req *request) editMoreHeaders(header http.Header, status int) {
	for _, edit := range moreHeaders.of(req) {
		if edit.statuses != nil && !slices.Contains(edit.statuses, strconv.Itoa(status)) || edit.types != nil && !slices.Contains(edit.types, mediaType(header)) {
			continue
		}
		for _, set := range edit.headers {
			prefix, isWildcard := strings.CutSuffix(set.name, "*")
			switch value := set.value.value(req); {
			case value == "" && isWildcard:
				maps.DeleteFunc(header, func(name string, _ []string) bool { return strings.HasPrefix(name, prefix) })
			case value == "":
				header[set.name] = nil // which also keeps Go from adding its own
			case edit.appends:
				header.Add(set.name, value)
			default:
				header.Set(set.name, value)
			}
		}
	}
}
