package limits

import (
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/logbudget"
	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// logLevel is one of nginx's levels.
type logLevel uint8

const (
	levelDebug logLevel = iota + 1
	levelInfo
	levelNotice
	levelWarn
	levelError
)

var (
	logLevels = map[config.Value]logLevel{"info": levelInfo, "notice": levelNotice, "warn": levelWarn, "error": levelError}
	zapLevels = [...]zapcore.Level{
		levelDebug: zap.DebugLevel, levelInfo: zap.InfoLevel, levelNotice: zap.InfoLevel, levelWarn: zap.WarnLevel, levelError: zap.ErrorLevel,
	}
)

// reporter writes one source's log lines, within a budget.
type reporter struct {
	logger *zap.Logger
	level  zapcore.Level // the logger's, which is slow to ask for
	budget logbudget.Budget
	// warnedFull is when a zone was last said to be full.
	warnedFull clock.AtomicTime
}

func newReporter(logger *zap.Logger) *reporter {
	r := &reporter{logger: logger, level: logger.Level()}
	r.budget.Dropped = func(lines int64) { logger.Warn("too many log lines; some were dropped", zap.Int64("dropped", lines)) }
	return r
}

// logLine starts a line about the request, or returns nil if none is to be written.
func (v *visit) logLine(r *reporter, level zapcore.Level, message string, now clock.Time) *zapcore.CheckedEntry {
	if v.app.rehearsal != nil || level < r.level || !r.budget.Allow(now) {
		return nil
	}
	return r.logger.Check(level, message)
}

// logFields says whose request it is. The query is left out, since it may hold a secret.
// The fail2ban filter relies on the order: the address comes before any text of the client's, and
// an upstream, whose limit is no fault of the client's, before that.
func (v *visit) logFields(more ...zap.Field) []zap.Field {
	const longest = 256
	client := "unix:"
	if address := v.Client(); address.IsValid() {
		client = address.String()
	}
	r, upstream := v.HTTP, zap.Skip()
	if v.Upstream.Address != "" {
		upstream = zap.String("upstream", v.Upstream.Address)
	}
	return append(append([]zap.Field{upstream, zap.String("client_ip", client)}, more...), zap.String("method", r.Method),
		zap.String("host", r.Host[:min(len(r.Host), longest)]), zap.String("path", r.URL.Path[:min(len(r.URL.Path), longest)]))
}

// report makes a judged claim known: to Caddy's variables, the log and whoever observes.
func (v *visit) report(l *line, c *zone.Claim, settings *settings) {
	result := c.Result()
	v.setResult(l.zone.Kind, result)
	if result != zone.Passed {
		v.logResult(l, c, result, settings.kinds[l.zone.Kind].logLevel)
	}
	if v.app.rehearsal != nil {
		v.app.rehearsal.judged(l, c)
	} else if result != zone.Passed || c.Onset != 0 {
		v.observe(l, c)
	}
}

// observe hears of each claim that was delayed or refused, or began an episode.
func (v *visit) observe(l *line, c *zone.Claim) {
	if c.Onset&zone.Full != 0 {
		l.zone.warnFull(c.At)
	}
	v.app.observer.claim(v, l, c)
}

func (z *liveZone) warnFull(now clock.Time) {
	const every = 60 * clock.Second
	if last := z.reporter.warnedFull.Load(); now.Sub(last) >= every && z.reporter.warnedFull.CompareAndSwap(last, now) {
		stats := z.Stats()
		z.reporter.logger.Warn("zone is full; give it a larger size", zap.Int64("size", z.Size),
			zap.Int64("keys", stats.Entries), zap.Uint64("evicted", stats.Evicted), zap.Uint64("coarsened", stats.Coarsened))
	}
}

func (v *visit) logResult(l *line, c *zone.Claim, result zone.Result, level logLevel) {
	delayed := result == zone.Delayed || result == zone.DelayedDryRun
	phrases := [2]string{"limiting requests", "limiting requests, dry run"}
	if delayed {
		phrases, level = [2]string{"delaying request", "delaying request, dry run"}, level-1
	} else if l.zone.Kind == zone.Conn {
		phrases = [2]string{"limiting connections", "limiting connections, dry run"}
	}
	message := phrases[0]
	if c.DryRun {
		message = phrases[1]
	}
	entry := v.logLine(l.zone.reporter, zapLevels[level], message, c.At)
	if entry == nil {
		return
	}
	fields := []zap.Field{zap.String("key", l.zone.key.Spell(c.Key))}
	if l.zone.Kind == zone.Req {
		fields = append(fields, zap.Float64("excess", float64(max(0, c.Level-algo.Request)/1000)/1000))
	}
	if delayed {
		fields = append(fields, zap.Duration("delay", c.Wait.Std()))
	}
	if c.Onset&zone.Banned != 0 {
		fields = append(fields, zap.Duration("ban", l.claim.Ban.Std()))
	}
	entry.Write(v.logFields(fields...)...)
}

func (v *visit) reportDenial(rule accessRule) {
	if v.app.rehearsal == nil {
		v.app.observer.denial()
	}
	if entry := v.logLine(v.app.denials, zap.ErrorLevel, "access forbidden by rule", v.app.now()); entry != nil {
		entry.Write(v.logFields(zap.Stringer("rule", rule.at))...)
	}
}

// fault refuses a request whose limit could not be worked out, and says why.
func (v *visit) fault(at nginx.Position, err error, status int) *refusal {
	v.Err = nil
	if v.app.rehearsal != nil {
		v.app.rehearsal.faulted(at, err)
	}
	if entry := v.logLine(v.app.faults, zap.ErrorLevel, "cannot apply a limit", v.app.now()); entry != nil {
		entry.Write(v.logFields(zap.Stringer("rule", at), zap.Error(err))...)
	}
	return &refusal{status: status, cause: err}
}

var (
	resultVars = [...]string{zone.Req: "limit_req_status", zone.Window: "limit_window_status", zone.Conn: "limit_conn_status"}
	// resultWords are boxed once, so that setting one allocates nothing.
	resultWords = func() (words [zone.ResultCount]any) {
		for result := range zone.ResultCount {
			words[result] = result.String()
		}
		return words
	}()
	gravity = [...]uint8{zone.Passed: 1, zone.DelayedDryRun: 2, zone.Delayed: 3, zone.RejectedDryRun: 4, zone.Rejected: 5}
)

// setResult keeps the gravest result of a kind's lines in its Caddy variable.
func (v *visit) setResult(kind zone.Kind, result zone.Result) {
	if gravity[result] > v.results[kind] {
		v.results[kind] = gravity[result]
		v.Vars[resultVars[kind]] = resultWords[result]
	}
}
