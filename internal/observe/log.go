package observe

import (
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/engine"
	"github.com/caddylimits/caddy-limits/internal/logbudget"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// Log writes one source's log lines, within a budget.
type Log struct {
	logger *zap.Logger
	level  zapcore.Level // the logger's, which is slow to ask for
	budget logbudget.Budget
}

// NewLog returns a log with a full budget.
func NewLog(logger *zap.Logger) *Log {
	l := &Log{logger: logger, level: logger.Level()}
	l.budget.Dropped = func(lines int64) { logger.Warn("too many log lines; some were dropped", zap.Int64("dropped", lines)) }
	return l
}

// Line starts a line, or returns nil if none is to be written.
func (l *Log) Line(level zapcore.Level, message string, now clock.Time) *zapcore.CheckedEntry {
	if level < l.level || !l.budget.Allow(now) {
		return nil
	}
	return l.logger.Check(level, message)
}

// RequestFields says whose request it is. The query is left out, since it may hold a secret.
// The fail2ban filter relies on the order: the address comes before any text of the client's, and
// an upstream, whose limit is no fault of the client's, before that.
func RequestFields(s *engine.RequestState, more ...zap.Field) []zap.Field {
	const longest = 256
	client := "unix:"
	if address := s.Client(); address.IsValid() {
		client = address.String()
	}
	r, upstream := s.HTTP, zap.Skip()
	if s.Upstream.Address != "" {
		upstream = zap.String("upstream", s.Upstream.Address)
	}
	return append(append([]zap.Field{upstream, zap.String("client_ip", client)}, more...), zap.String("method", r.Method),
		zap.String("host", r.Host[:min(len(r.Host), longest)]), zap.String("path", r.URL.Path[:min(len(r.URL.Path), longest)]))
}

var zapLevels = [...]zapcore.Level{
	engine.LevelDebug: zap.DebugLevel, engine.LevelInfo: zap.InfoLevel, engine.LevelNotice: zap.InfoLevel,
	engine.LevelWarn: zap.WarnLevel, engine.LevelError: zap.ErrorLevel,
}

// logLimited writes nginx's line for a request that was delayed or refused.
func (o *Observer) logLimited(j engine.Judgement) {
	z, c, level := j.Line.Zone, j.Claim, j.LogLevel
	delayed := c.Outcome == zone.Admitted
	message, inDryRun := "limiting requests", "limiting requests, dry run"
	if delayed {
		message, inDryRun, level = "delaying request", "delaying request, dry run", level-1
	} else if z.Kind == zone.Conn {
		message, inDryRun = "limiting connections", "limiting connections, dry run"
	}
	if c.DryRun {
		message = inDryRun
	}
	if entry := o.zones[z.Index].log.Line(zapLevels[level], message, c.At); entry != nil {
		entry.Write(limitedFields(j, delayed)...)
	}
}

func limitedFields(j engine.Judgement, delayed bool) []zap.Field {
	z, c := j.Line.Zone, j.Claim
	fields := []zap.Field{zap.String("key", z.Key.Spell(c.Key))}
	if z.Kind == zone.Req {
		fields = append(fields, zap.Float64("excess", float64(max(0, c.Level-algo.Request)/1000)/1000)) // three decimals, as in nginx
	}
	if delayed {
		fields = append(fields, zap.Duration("delay", c.Wait.Std()))
	}
	if c.Onset&zone.Banned != 0 {
		fields = append(fields, zap.Duration("ban", j.Line.Claim.Ban.Std()))
	}
	return RequestFields(j.Request, fields...)
}

func (o *observedZone) warnFull(z *engine.Zone, now clock.Time) {
	const every = 60 * clock.Second
	last := o.warnedFull.Load()
	if now.Sub(last) >= every && o.warnedFull.CompareAndSwap(last, now) {
		stats := z.Stats()
		o.log.logger.Warn("zone is full; give it a larger size", zap.Int64("size", z.Size),
			zap.Int64("keys", stats.Entries), zap.Uint64("evicted", stats.Evicted), zap.Uint64("coarsened", stats.Coarsened))
	}
}

// AccessChecked implements engine.Observer.
func (o *Observer) AccessChecked(check engine.AccessCheck) {
	if !check.Denied() {
		return
	}
	o.records.Denied.Add(1)
	if entry := o.denials.Line(zap.ErrorLevel, "access forbidden by rule", clock.Now()); entry != nil {
		entry.Write(RequestFields(check.Request, zap.Stringer("rule", check.Rule.At))...)
	}
}

// Faulted implements engine.Observer.
func (o *Observer) Faulted(f engine.Fault) {
	if entry := o.faults.Line(zap.ErrorLevel, "cannot apply a limit", clock.Now()); entry != nil {
		entry.Write(RequestFields(f.Request, zap.Stringer("rule", f.At), zap.Error(f.Err))...)
	}
}

// CapMoved implements engine.Observer.
func (o *Observer) CapMoved(z *engine.Zone, c *zone.Claim, limit algo.Cost) {
	if entry := o.zones[z.Index].log.Line(zap.DebugLevel, "adaptive cap moved", clock.Now()); entry != nil {
		entry.Write(zap.Stringer("key", c.Key), zap.Int64("cap", int64(limit)))
	}
}
