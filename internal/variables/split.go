package variables

import (
	"errors"
	"regexp"

	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/lookup"
)

var clockName = regexp.MustCompile(`(?i)[${.](msec|request_time|time_local|time_iso8601|date_gmt|date_local|time\.now)\b`)

// NamesClock reports whether text has a variable or placeholder that changes with the time.
func NamesClock(text string) bool { return clockName.MatchString(text) }

func (s *Set) compileSplit(split *config.Split) (part, error) {
	if split.Source == "" {
		return part{}, errors.New("split_clients needs a source")
	}
	source, err := s.CompileSource(split.Source)
	if err != nil {
		return part{}, err
	}
	var groups lookup.Split
	for _, entry := range split.Entries {
		if err := groups.Add(entry[0]); err != nil {
			return part{}, err
		}
	}
	valueOf := func(scratch []byte, r *Request) string {
		text, _ := r.appendSource(scratch, source)
		if group, found := groups.Find(text[len(scratch):]); found {
			return split.Entries[group][1]
		}
		return ""
	}
	if NamesClock(split.Source) { // or one request could be in several groups
		valueOf = oncePerRequest("limits.split."+split.Name, valueOf)
	}
	return part{Uses: source.lookedUp(), append: func(dst []byte, r *Request) []byte {
		value := valueOf(dst, r)
		r.mapped = true
		return append(dst, value...)
	}}, nil
}

// oncePerRequest keeps the first value among Caddy's variables, which last until the request is logged.
func oncePerRequest(name string, valueOf func([]byte, *Request) string) func([]byte, *Request) string {
	return func(scratch []byte, r *Request) string {
		if kept, ok := r.Vars[name].(string); ok {
			return kept
		}
		value := valueOf(scratch, r)
		if r.Vars != nil && r.Err == nil {
			r.Vars[name] = value
		}
		return value
	}
}
