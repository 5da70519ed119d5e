package transport

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddylimits/caddy-limits/internal/caddycompat"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/outbound"
	"github.com/caddylimits/caddy-limits/internal/suggest"
)

// Pause says how a transport obeys Retry-After, and fields which say that nothing is left.
type Pause struct {
	// Take no notice of them.
	Off bool `json:"off,omitempty"`
	// The longest pause, whatever the upstream asks for. Default: 10m.
	Max caddy.Duration `json:"max,omitempty"`
	// How long a request may wait for a pause to end. One that would wait longer is refused at
	// once. Default: 10s. A negative value lets none wait.
	Wait caddy.Duration `json:"wait,omitempty"`
	// Text with variables that tells tenants apart, or "off". Default: the usual credential headers.
	Credential string `json:"credential,omitempty"`

	At nginx.Position `json:"at,omitzero"`
}

// Retry says how a transport repeats requests that fail.
type Retry struct {
	// How many times a request may be sent again.
	Times int64 `json:"times"`
	// The ceiling of the first wait, which doubles with each retry. Default: 100ms, or max if less.
	Base caddy.Duration `json:"base,omitempty"`
	// The longest wait. An answer that asks for a longer one goes to the client. Default: 10s, or base if more.
	Max caddy.Duration `json:"max,omitempty"`
	// An upstream's retries as a percentage of its requests. Default: 20.
	Budget int64 `json:"budget,omitempty"`
	// The longest request body that is kept to be sent again, in bytes. Default: 64 KiB.
	Body int64 `json:"body,omitempty"`

	At nginx.Position `json:"at,omitzero"`
}

// Breaker says when a transport stops calling an upstream.
type Breaker struct {
	// How many failures in a row open the breaker. Default: 5.
	Failures int64 `json:"failures,omitempty"`
	// How long it stays open before a probe. Default: 30s.
	Cooldown caddy.Duration `json:"cooldown,omitempty"`

	At nginx.Position `json:"at,omitzero"`
}

const (
	mostRetries     = 100
	mostRetryBudget = 100 * mostRetries
	mostRetryBody   = 1 << 30
)

func micros(d caddy.Duration) clock.Duration { return clock.FromStd(time.Duration(d)) }

// complete fills in the defaults and checks the values.
func (t *Transport) complete() error {
	p := &t.Pause
	p.Max, p.Wait = cmp.Or(p.Max, caddy.Duration(10*time.Minute)), cmp.Or(p.Wait, caddy.Duration(10*time.Second))
	if err := cmp.Or(config.CheckDuration("max", p.Max), config.CheckDuration("wait", max(p.Wait, 0))); err != nil {
		return p.At.Errorf("pause: %w", err)
	}
	if b := t.Breaker; b != nil {
		b.Failures, b.Cooldown = cmp.Or(b.Failures, 5), cmp.Or(b.Cooldown, caddy.Duration(30*time.Second))
		if err := cmp.Or(config.CheckRange("failures", b.Failures, 1, 1_000_000), config.CheckDuration("cooldown", b.Cooldown)); err != nil {
			return b.At.Errorf("breaker: %w", err)
		}
		t.breaker = outbound.Breaker{Failures: b.Failures, Cooldown: micros(b.Cooldown)}
	}
	if r := t.Retry; r != nil {
		r.Max = cmp.Or(r.Max, max(r.Base, caddy.Duration(10*time.Second)))
		r.Base = cmp.Or(r.Base, min(r.Max, caddy.Duration(100*time.Millisecond)))
		r.Budget, r.Body = cmp.Or(r.Budget, 20), cmp.Or(r.Body, 64<<10)
		if err := r.check(); err != nil {
			return r.At.Errorf("retry: %w", err)
		}
	}
	return nil
}

func (r *Retry) check() error {
	if r.Base > r.Max {
		return fmt.Errorf("base=%s is longer than max=%s", time.Duration(r.Base), time.Duration(r.Max))
	}
	return cmp.Or(config.CheckRange("the number of retries", r.Times, 1, mostRetries),
		config.CheckDuration("base", r.Base), config.CheckDuration("max", r.Max),
		config.CheckRange("budget", r.Budget, 1, mostRetryBudget), config.CheckRange("body", r.Body, 1, mostRetryBody))
}

// UnmarshalCaddyfile reads:
//
//	transport limited {
//	    limit_req|limit_window|limit_conn ...    and their settings, and include
//	    pause     off | [max=DURATION] [wait=DURATION] [credential=TEXT|off]
//	    retry     N [base=DURATION] [max=DURATION] [budget=PERCENT] [body=SIZE]
//	    breaker   [failures=N] [cooldown=DURATION]
//	    transport NAME { ... }
//	}
func (t *Transport) UnmarshalCaddyfile(d *caddyfile.Dispenser) error {
	d.Next()
	reader := caddycompat.NewReader(caddycompat.CaddyfileOf(d.Token()))
	if d.NextArg() {
		return d.Errf("transport limited: takes no arguments, only a block in braces")
	}
	var ours []caddyfile.Token
	for d.NextBlock(0) {
		if d.Val() != "transport" {
			ours = append(ours, d.NextSegment()...)
		} else if err := t.readWrapped(d); err != nil {
			return err
		}
	}
	if t.wrapped == nil {
		t.wrapped = new(reverseproxy.HTTPTransport)
	}
	if len(ours) == 0 {
		return nil
	}
	statements, err := caddycompat.StatementsOf(ours)
	if err != nil {
		return err
	}
	if statements, err = t.readOwnLines(statements); err != nil {
		return err
	}
	t.Rules, err = reader.Rules(config.Outbound, statements)
	return err
}

func (t *Transport) readWrapped(d *caddyfile.Dispenser) error {
	if t.wrapped != nil {
		return d.Err("transport: is given twice")
	}
	if !d.NextArg() {
		return d.Err("transport: needs the name of the transport to wrap, such as http or fastcgi")
	}
	name := d.Val()
	module, err := caddyfile.UnmarshalModule(d, "http.reverse_proxy.transport."+name)
	if err != nil {
		return err
	}
	var ok bool
	if t.wrapped, ok = module.(http.RoundTripper); !ok {
		return d.Errf("transport: %s is not a transport", name)
	}
	t.encodeWrapped()
	return nil
}

func (t *Transport) encodeWrapped() {
	t.TransportRaw = caddyconfig.JSONModuleObject(t.wrapped, "protocol", caddy.GetModuleName(t.wrapped), nil)
}

// readOwnLines reads the lines that only a transport has, and returns the others.
func (t *Transport) readOwnLines(statements []nginx.Statement) (others []nginx.Statement, err error) {
	readers := map[string]func(nginx.Statement) error{"pause": t.readPause, "retry": t.readRetry, "breaker": t.readBreaker}
	written := map[string]nginx.Position{}
	for _, s := range statements {
		earlier, repeated := written[s.Name]
		switch read := readers[s.Name]; {
		case slices.Contains(config.Names(^config.Context(0)), s.Name):
			others = append(others, s)
		case read == nil:
			return nil, s.Errorf("unknown directive%s", cmp.Or(
				suggest.Hint(s.Name, append(config.Names(config.Outbound), "pause", "retry", "breaker", "transport")),
				`; this block takes limits, pause, retry and breaker, and options such as tls go in a "transport http" block on its own line in it`))
		case repeated:
			return nil, s.Errorf("is already given in this block, at %s", earlier)
		case s.Block != nil:
			return nil, s.Errorf("takes no block")
		default:
			if err := read(s); err != nil {
				return nil, s.Errorf("%w", err)
			}
			written[s.Name] = s.At
		}
	}
	return others, nil
}

func (t *Transport) readPause(s nginx.Statement) error {
	p := &t.Pause
	p.At, p.Off = s.At, slices.Equal(s.Args, []string{"off"})
	if p.Off {
		return nil
	}
	return config.Params{
		"max=":        config.DurationParam(&p.Max),
		"credential=": config.TextParam(&p.Credential),
		"wait=": func(value string) error {
			if value == "0" || value == "0s" {
				p.Wait = -1
				return nil
			}
			return config.DurationParam(&p.Wait)(value)
		},
	}.Read(s.Args)
}

func (t *Transport) readRetry(s nginx.Statement) error {
	r := &Retry{At: s.At}
	t.Retry = r
	if len(s.Args) == 0 || config.PositiveParam(&r.Times)(s.Args[0]) != nil {
		return errors.New("takes the number of retries first, such as: retry 3")
	}
	return config.Params{
		"base=":   config.DurationParam(&r.Base),
		"max=":    config.DurationParam(&r.Max),
		"budget=": func(value string) error { return config.PositiveParam(&r.Budget)(strings.TrimSuffix(value, "%")) },
		"body=": func(value string) error {
			var ok bool
			if r.Body, ok = config.Size(value); !ok || r.Body == 0 {
				return fmt.Errorf("%q is not a size, such as 64k or 1m", value)
			}
			return nil
		},
	}.Read(s.Args[1:])
}

func (t *Transport) readBreaker(s nginx.Statement) error {
	t.Breaker = &Breaker{At: s.At}
	return config.Params{
		"failures=": config.PositiveParam(&t.Breaker.Failures),
		"cooldown=": config.DurationParam(&t.Breaker.Cooldown),
	}.Read(s.Args)
}
