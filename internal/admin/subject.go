package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/status"
	"github.com/caddylimits/caddy-limits/internal/table"
	"github.com/caddylimits/caddy-limits/internal/variables"
)

// subject is the key that an operator means, with what the order itself tells about it.
type subject struct {
	key table.Key
	// name is the text behind a digest, if that is no secret.
	name string
	// limit is the key's present limit in a tiered zone, if hasLimit is set.
	limit    algo.Cost
	hasLimit bool
	// mayBeMapSource is set for text that was typed for a zone whose keys come out of a map.
	mayBeMapSource bool
}

func (s zoneInspector) subjectOf(order status.Order) (subject, error) {
	if len(order.Headers) == 0 {
		return s.subjectNamed(order.Key)
	}
	if order.Key != "" {
		return subject{}, errors.New("give a key or headers, not both")
	}
	return s.subjectWith(order.Headers)
}

func (s zoneInspector) subjectNamed(text string) (target subject, _ error) {
	keys, err := s.zone.Key.Meant(text)
	if err != nil {
		return target, err
	}
	target.key = s.choose(keys)
	_, isAddress := target.key.Address()
	if _, isDigest := table.ParseDigest(text); isDigest || isAddress {
		return target, nil
	}
	if unquoted, err := strconv.Unquote(text); err == nil && text[0] == '"' {
		text = unquoted
	}
	target.limit, target.hasLimit = s.zone.LimitOfKey(text)
	if s.zone.Key.MayHaveNames() {
		target.mayBeMapSource = s.zone.Key.Needs&variables.NeedsLookup != 0
		if target.key.IsDigest() {
			target.name = text
		}
	}
	return target, nil
}

// subjectWith works out the key of a request that has the headers.
func (s zoneInspector) subjectWith(lines []string) (target subject, _ error) {
	header := http.Header{}
	for _, line := range lines {
		name, value, ok := strings.Cut(line, ":")
		if !ok {
			return target, errors.New(`a header is written "Name: value"`)
		}
		header.Add(strings.TrimSpace(name), strings.TrimSpace(value))
	}
	// If two requests that differ in all else agree, the headers are all that it takes.
	z, one, other := s.zone, sampleRequest(header, "192.0.2.1", "a"), sampleRequest(header, "2001:db8::1", "b")
	var otherKey table.Key
	hasKey := z.Key.Of(one, &target.key) && z.Key.Of(other, &otherKey)
	if !hasKey || one.Err != nil || target.key != otherKey {
		return target, fmt.Errorf("those headers alone do not give this zone's key, which is %s", z.Declared.Key)
	}
	target.name = string(z.Key.Reveal(one, target.key))
	limit, known := z.LimitOfRequest(one)
	otherLimit, _ := z.LimitOfRequest(other)
	target.limit, target.hasLimit = limit, known && limit == otherLimit && one.Err == nil
	return target, nil
}

// sampleRequest returns a request with the headers, in which word stands for all that they leave open.
func sampleRequest(header http.Header, client, word string) *variables.Request {
	vars := map[string]any{caddyhttp.ClientIPVarKey: client}
	r := &http.Request{
		Method: word, Host: cmp.Or(header.Get("Host"), word), Header: header, RemoteAddr: net.JoinHostPort(client, "1"),
		URL: &url.URL{Path: "/" + word}, RequestURI: "/" + word,
	}
	ctx := context.WithValue(context.Background(), caddyhttp.VarsCtxKey, vars)
	r = r.WithContext(context.WithValue(ctx, caddyhttp.OriginalRequestCtxKey, *r))
	caddyhttp.NewTestReplacer(r) // the only way to get Caddy's placeholders without a server
	request := new(variables.Request)
	request.Point(r, vars)
	return request
}

// noteOn returns a note for a key that the zone has no record of, and otherwise "".
func (s zoneInspector) noteOn(target subject) string {
	usage, err := s.runtime.Engine.Ledger.Inspect(clock.Now(), &s.zone.Zone, target.key)
	if _, inHistory := s.inHistory[target.key]; inHistory || err != nil || !usage.IsEmpty() || usage.Limit > 0 || usage.Name != "" {
		return ""
	}
	note := fmt.Sprintf("zone %s has never seen this key, or no longer remembers it; the zone's key is %s", s.zone.Name, s.zone.Declared.Key)
	if target.mayBeMapSource {
		note += `, so give that value, or have it worked out from a request's header with -H "Name: value"`
	}
	return note
}
