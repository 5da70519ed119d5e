package app

import (
	"context"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyevents"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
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
	time.AfterFunc(wait, s.runtime.Process.Waiting.Close)
	return nil
}
