package app

import (
	"context"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyevents"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"go.uber.org/zap"
)

// An exiting Caddy waits for every request, by default without end. Requests that are delayed or
// queued get this long to be served. Then they are refused, so that a restart need not wait for them.
const shutdownGrace = time.Second

// shutdown hears that Caddy is stopping a config, which it also does in a reload.
type shutdown struct {
	runtime *Runtime
	ctx     caddy.Context
}

func (r *Runtime) watchForShutdown(ctx caddy.Context) error {
	events, err := ctx.App("events")
	if err != nil {
		return err
	}
	return events.(*caddyevents.App).On("stopping", shutdown{r, ctx})
}

func (s shutdown) Handle(context.Context, caddy.Event) error {
	if !caddy.Exiting() {
		return nil
	}
	wait := shutdownGrace
	loaded, _ := s.ctx.AppIfConfigured("http")
	if servers, ok := loaded.(*caddyhttp.App); ok {
		wait += time.Duration(servers.ShutdownDelay) // during which it serves as usual
	}
	time.AfterFunc(wait, s.runtime.makeWayForSuccessor)
	return nil
}

// makeWayForSuccessor ends all waiting, and lets go of the saved quotas, since a download may keep
// this process alive for a long time yet.
func (r *Runtime) makeWayForSuccessor() {
	const refundTime = 100 * time.Millisecond // for the refused requests to give back their charges
	r.Process.Waiting.Close()
	time.Sleep(refundTime)
	if r.saved == nil {
		return
	}
	if err := r.saved.Yield(); err != nil {
		r.Logger.Error("cannot save quotas for the next Caddy", zap.Error(err))
	}
}
