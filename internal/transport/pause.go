package transport

import (
	"errors"
	"maps"
	"net/http"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/engine"
	"github.com/caddylimits/caddy-limits/internal/observe"
	"github.com/caddylimits/caddy-limits/internal/outbound"
	"github.com/caddylimits/caddy-limits/internal/ratefields"
	"github.com/caddylimits/caddy-limits/internal/table"
	"github.com/caddylimits/caddy-limits/internal/variables"
)

// credentialHeaders make up the default credential.
var credentialHeaders = []string{
	"Authorization", "X-Api-Key", "Api-Key", "Apikey", "X-Api-Token", "X-Auth-Token", "X-Auth-Key", "X-Access-Token",
	"X-Goog-Api-Key", "X-Rapidapi-Key", "X-Shopify-Access-Token", "Ocp-Apim-Subscription-Key", "Private-Token",
}

// tenancy says which of an upstream's requests share a pause.
type tenancy struct {
	zoneKeys []*variables.Key
	// credential is that of credential=, or nil for the usual headers.
	credential *variables.Key
	// client stands in for a credential that the request does not have.
	client *variables.Key
	// wholeProxy is credential=off.
	wholeProxy bool
}

func compileTenancy(c *engine.Compiler, lines []*engine.Line, pause *Pause) (tenancy, error) {
	// Each key counts once and in a fixed order, so that few reloads change a tenant's digest.
	keys := map[string]*variables.Key{}
	for _, l := range lines {
		keys[l.Zone.Declared.Key] = l.Zone.Key
	}
	delete(keys, engine.UpstreamKey)
	t := tenancy{wholeProxy: pause.Credential == "off"}
	for _, text := range slices.Sorted(maps.Keys(keys)) {
		t.zoneKeys = append(t.zoneKeys, keys[text])
	}
	var err error
	t.client, err = c.Engine.Variables.CompileKey("$binary_remote_addr", variables.DefaultGrouping)
	if err != nil || pause.Credential == "" || t.wholeProxy {
		return t, err
	}
	if !config.Value(pause.Credential).Varies() {
		return t, errors.New("takes a variable, such as $http_x_tenant, or off")
	}
	if t.credential, err = c.Engine.Variables.CompileKey(pause.Credential, variables.Grouping{}); err != nil {
		return t, err
	}
	return t, c.Require(t.credential.Needs, pause.At)
}

// targetOf returns the requests that are like this one.
func (t *tenancy) targetOf(s *engine.RequestState) outbound.Target {
	text := appendField(make([]byte, 0, 256), s.Upstream.Address)
	for _, key := range t.zoneKeys {
		text, _ = appendKey(text, key, s) // an empty key is a tenant too
	}
	if t.wholeProxy {
		return outbound.Target{Tenant: table.TextKey(text, true)}
	}
	text, found := t.appendCredential(text, s)
	if !found {
		// A cookie tells apart the clients at one address, but is no credential: strangers share many.
		text, _ = appendKey(appendField(text, s.HTTP.Header.Get("Cookie")), t.client, s)
	}
	tenant, r := table.TextKey(text, true), s.HTTP
	text = appendField(appendField(appendField(text[:0], r.Method), r.Host), r.URL.Path)
	return outbound.Target{Tenant: tenant, Endpoint: table.TextKey(text, true)}
}

func (t *tenancy) appendCredential(text []byte, s *engine.RequestState) (_ []byte, found bool) {
	if t.credential != nil {
		return appendKey(text, t.credential, s)
	}
	for _, name := range credentialHeaders {
		value := s.HTTP.Header.Get(name)
		text, found = appendField(text, value), found || value != ""
	}
	return text, found
}

func appendField(text []byte, field string) []byte { return append(append(text, field...), 0) }

func appendKey(text []byte, compiled *variables.Key, s *engine.RequestState) (_ []byte, found bool) {
	var key table.Key
	found = compiled.Of(&s.Request, &key)
	return append(text, key[:]...), found
}

// pauseLeft returns how long the request's upstream still wants none like it.
func (t *Transport) pauseLeft(s *engine.RequestState, now clock.Time) clock.Duration {
	if t.Pause.Off || !t.runtime.Process.Pauses.Any(now) {
		return 0
	}
	return t.runtime.Process.Pauses.Left(t.tenancy.targetOf(s), now, micros(t.Pause.Max))
}

// obey starts the pause that a response asks for, if any, and returns its length.
func (t *Transport) obey(s *engine.RequestState, response *http.Response) clock.Duration {
	asked := clock.FromStd(ratefields.Wait(response.StatusCode, response.Header, time.Now))
	if asked == 0 {
		return 0
	}
	now, most := t.engine.Now(), micros(t.Pause.Max)
	if t.runtime.Process.Pauses.Add(t.tenancy.targetOf(s), s.Upstream.Address, now, asked, most) {
		if entry := t.log.Line(zap.WarnLevel, "upstream asked for a pause", now); entry != nil {
			entry.Write(observe.RequestFields(s, zap.Int("status", response.StatusCode),
				zap.Duration("asked", asked.Std()), zap.Duration("pause", min(asked, most).Std()))...)
		}
	}
	return min(asked, most)
}
