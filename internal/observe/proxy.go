package observe

import (
	"net/netip"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/status"
)

// undeclaredProxy is kept for one config, so that the reload that declares the proxy clears it.
type undeclaredProxy struct {
	requests atomic.Uint64
	// last is renewed at most once a second, since every request of a site may come this way.
	last   atomic.Pointer[proxySighting]
	warned clock.AtomicTime
}

type proxySighting struct {
	address string
	at      clock.Time
}

// SawUndeclaredProxy implements engine.Observer.
func (o *Observer) SawUndeclaredProxy(peer netip.Addr) {
	const warnEvery = 3600 * clock.Second
	p, now := &o.proxy, clock.Now()
	p.requests.Add(1)
	if last := p.last.Load(); last != nil && now.Sub(last.at) < clock.Second {
		return
	}
	sighting := &proxySighting{"unix:", now}
	if peer.IsValid() {
		sighting.address = peer.String()
	}
	p.last.Store(sighting)
	if warned := p.warned.Load(); (warned == 0 || now.Sub(warned) >= warnEvery) && p.warned.CompareAndSwap(warned, now) {
		o.logger.Warn("requests come through a proxy that is not in trusted_proxies",
			zap.String("proxy", sighting.address), zap.String("advice", status.UndeclaredProxy{Address: sighting.address}.Advice()))
	}
}

// UndeclaredProxy returns nil if no request has come through one.
func (o *Observer) UndeclaredProxy() *status.UndeclaredProxy {
	last := o.proxy.last.Load()
	if last == nil {
		return nil
	}
	return &status.UndeclaredProxy{Address: last.address, Requests: o.proxy.requests.Load(), Last: time.Now().Add(last.at.Sub(clock.Now()).Std())}
}
