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
	"github.com/caddylimits/caddy-limits/internal/ratefields"
	"github.com/caddylimits/caddy-limits/internal/table"
	"github.com/caddylimits/caddy-limits/internal/variables"
)

// credentialHeaders make up the default credential. Cookie stands in only where all are absent,
// since it often differs among the requests of one account.
var credentialHeaders = []string{
	"Authorization", "X-Api-Key", "Api-Key", "Apikey", "X-Api-Token", "X-Auth-Token", "X-Auth-Key", "X-Access-Token",
	"X-Goog-Api-Key", "X-Rapidapi-Key", "X-Shopify-Access-Token", "Ocp-Apim-Subscription-Key", "Private-Token",
}

// tenancy says which of an upstream's requests share a pause.
type tenancy struct {
	keys         []*variables.Key // the zones', and that of credential=
	usualHeaders bool
}

func compileTenancy(c *engine.Compiler, lines []*engine.Line, pause *Pause) (tenancy, error) {
	// Each key counts once and in a fixed order, so that few reloads change a tenant's digest.
	keys := map[string]*variables.Key{}
	for _, l := range lines {
		keys[l.Zone.Declared.Key] = l.Zone.Key
	}
	delete(keys, engine.UpstreamKey)
	t := tenancy{usualHeaders: pause.Credential == ""}
	for _, text := range slices.Sorted(maps.Keys(keys)) {
		t.keys = append(t.keys, keys[text])
	}
	if pause.Credential == "" || pause.Credential == "off" {
		return t, nil
	}
	if !config.Value(pause.Credential).Varies() {
		return t, errors.New("takes a variable, such as $http_x_tenant, or off")
	}
	key, err := c.Engine.Variables.CompileKey(pause.Credential, variables.Grouping{})
	if err != nil {
		return t, err
	}
	t.keys = append(t.keys, key)
	return t, c.Require(key.Needs, pause.At)
}

// of returns the digest of the request's upstream, keys and credential.
func (t *tenancy) of(s *engine.RequestState) table.Key {
	text := append(append(make([]byte, 0, 256), s.Upstream.Address...), 0)
	for _, compiled := range t.keys {
		var key table.Key
		compiled.Of(&s.Request, &key) // an empty key is a tenant too
		text = append(text, key[:]...)
	}
	if t.usualHeaders {
		anonymous := true
		for _, name := range credentialHeaders {
			value := s.HTTP.Header.Get(name)
			text, anonymous = append(append(text, value...), 0), anonymous && value == ""
		}
		if anonymous {
			text = append(text, s.HTTP.Header.Get("Cookie")...)
		}
	}
	return table.TextKey(text, true)
}

// pauseLeft returns how long the request's upstream still wants none like it.
func (t *Transport) pauseLeft(s *engine.RequestState, now clock.Time) clock.Duration {
	if t.Pause.Off || !t.runtime.Process.Pauses.Any(now) {
		return 0
	}
	return t.runtime.Process.Pauses.Left(t.tenancy.of(s), now, micros(t.Pause.Max))
}

// obey starts the pause that a response asks for, if any, and returns its length.
func (t *Transport) obey(s *engine.RequestState, response *http.Response) clock.Duration {
	asked := clock.FromStd(ratefields.Wait(response.StatusCode, response.Header, time.Now))
	if asked == 0 {
		return 0
	}
	now, most := t.engine.Now(), micros(t.Pause.Max)
	if t.runtime.Process.Pauses.Add(t.tenancy.of(s), s.Upstream.Address, now, asked, most) {
		if entry := t.log.Line(zap.WarnLevel, "upstream asked for a pause", now); entry != nil {
			entry.Write(observe.RequestFields(s, zap.Int("status", response.StatusCode),
				zap.Duration("asked", asked.Std()), zap.Duration("pause", min(asked, most).Std()))...)
		}
	}
	return min(asked, most)
}
