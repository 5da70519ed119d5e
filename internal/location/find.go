package location

import (
	"runtime"
	"strings"
	"sync"
	"unicode/utf8"
	"unsafe"

	"github.com/caddylimits/caddy-limits/internal/pattern"
)

// reading is a path and the way to compare it.
type reading struct {
	sent       string
	compared   string // sent, in lower case if ignoreCase
	ignoreCase bool
	budget     *pattern.Budget
}

// Find returns the value of the location that nginx chooses for a path from
// Normalize. After an error, from a regex that took too long, the request must
// be refused.
func (t *Tree[T]) Find(normalized string, budget *pattern.Budget) (value T, found bool, err error) {
	return t.find(reading{sent: normalized, compared: normalized, budget: budget})
}

// FindBoth returns what Find and FindLikeCaddy choose for a decoded path. A zero value means that
// the reading chooses no location.
func (t *Tree[T]) FindBoth(decodedPath string, budget *pattern.Budget) (byNginx, byCaddy T, err error) {
	normalized, caddyReading := Normalize(decodedPath), decodedPath
	if normalized != decodedPath || runtime.GOOS == "windows" { // Caddy leaves any other path as it is
		caddyReading = CaddyReading(decodedPath)
	}
	byNginx, _, err = t.Find(normalized, budget)
	if err != nil || (normalized == caddyReading && !t.hasCapitals && isLowerASCII(normalized)) {
		return byNginx, byNginx, err
	}
	byCaddy, _, err = t.FindLikeCaddy(caddyReading, budget)
	return byNginx, byCaddy, err
}

// pooledPathLength is the longest path that is lower-cased without allocating.
const pooledPathLength = 1024

var lowerCaseBuffers = sync.Pool{New: func() any { return new([pooledPathLength]byte) }}

// FindLikeCaddy is Find for a path from CaddyReading. Exact and prefix
// locations ignore case, and a regex matches the path as sent or in lower
// case. Of locations that differ only in case, the one spelled as the request
// wins, or else the first written.
func (t *Tree[T]) FindLikeCaddy(caddyReading string, budget *pattern.Budget) (value T, found bool, err error) {
	r := reading{sent: caddyReading, ignoreCase: true, budget: budget}
	if len(caddyReading) > pooledPathLength || !isASCIIWithCapitals(caddyReading) {
		r.compared = strings.ToLower(caddyReading)
		return t.find(r)
	}
	buffer := lowerCaseBuffers.Get().(*[pooledPathLength]byte)
	defer lowerCaseBuffers.Put(buffer)
	lower := pattern.AppendLower(buffer[:0], caddyReading)
	r.compared = unsafe.String(&lower[0], len(lower)) // find keeps no part of the path
	return t.find(r)
}

func isLowerASCII(s string) bool {
	for i := range len(s) {
		if s[i] >= utf8.RuneSelf || s[i]-'A' <= 'Z'-'A' {
			return false
		}
	}
	return true
}

func isASCIIWithCapitals(s string) bool {
	capitals := false
	for i := range len(s) {
		if s[i] >= utf8.RuneSelf {
			return false
		}
		capitals = capitals || s[i]-'A' <= 'Z'-'A'
	}
	return capitals
}

func (t *Tree[T]) find(r reading) (value T, found bool, err error) {
	chosen, _, err := t.search(&r)
	if chosen == nil || err != nil {
		return value, false, err
	}
	return chosen.value, true, nil
}

// search is nginx's: an exact location ends it; the longest prefix is searched
// inside; then come this level's regexes, unless that prefix is ^~. A final
// choice is one that the regexes of outer levels cannot override.
func (t *Tree[T]) search(r *reading) (chosen *node[T], final bool, err error) {
	if t == nil {
		return nil, false, nil
	}
	names := t.asWritten
	if r.ignoreCase {
		names = t.lowerCased
	}
	if outer := names.find(r.compared, r.sent); outer != nil {
		if outer.modifier == "=" {
			return outer, true, nil
		}
		chosen, final, err = outer.searchInside(r)
		if final || err != nil || outer.modifier == "^~" {
			return chosen, final, err
		}
	}
	index, err := t.firstRegex(r)
	if index < 0 || err != nil {
		return chosen, false, err
	}
	chosen, _, err = t.regexes[index].searchInside(r)
	return chosen, true, err
}

// searchInside returns the nested location that r selects, or else n.
func (n *node[T]) searchInside(r *reading) (chosen *node[T], final bool, err error) {
	if chosen, final, err = n.nested.search(r); chosen == nil {
		chosen = n
	}
	return chosen, final, err
}

func (t *Tree[T]) firstRegex(r *reading) (int, error) {
	if t.patterns == nil {
		return -1, nil
	}
	asSent, err := t.patterns.First(r.sent, r.budget)
	if err != nil || asSent == 0 || r.compared == r.sent {
		return asSent, err
	}
	inLowerCase, err := t.patterns.First(r.compared, r.budget)
	if asSent < 0 || inLowerCase >= 0 && inLowerCase < asSent {
		return inLowerCase, err
	}
	return asSent, err
}
