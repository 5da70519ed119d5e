package offline

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"unicode"

	"github.com/caddyserver/caddy/v2"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
)

const maxWarnings = 100

// warnings is global because Caddy's logger is.
var warnings struct {
	sync.Mutex
	lines []string
}

// CollectWarnings calls run, and returns the warnings and errors that it logs, each once and as a
// plain line. Nothing is printed, as long as each config that run loads has Logging.
func CollectWarnings(run func()) []string {
	// Until a config is loaded, as while a Caddyfile is adapted, the log can only be buffered.
	buffered, original, buffer := caddy.BufferedLog()
	run()
	buffer.FlushTo(zap.New(warningCore{}))
	*buffered = *original // the oldest supported Caddy has no function that ends the buffering

	warnings.Lock()
	defer warnings.Unlock()
	lines := warnings.lines
	warnings.lines = nil
	return lines
}

// Logging returns a logging config that writes nowhere, and keeps the warnings for CollectWarnings.
func Logging() *caddy.Logging {
	registerModules()
	return &caddy.Logging{Logs: map[string]*caddy.CustomLog{caddy.DefaultLoggerName: {BaseLog: caddy.BaseLog{
		WriterRaw: json.RawMessage(`{"output":"discard"}`),
		CoreRaw:   json.RawMessage(`{"module":"limits_warnings"}`),
	}}}}
}

// warningCore is a zapcore.Core that adds to warnings.
type warningCore struct{}

func (warningCore) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "caddy.logging.cores.limits_warnings", New: func() caddy.Module { return new(warningCore) }}
}

func (warningCore) Enabled(level zapcore.Level) bool    { return level >= zapcore.WarnLevel }
func (c warningCore) With([]zapcore.Field) zapcore.Core { return c }
func (warningCore) Sync() error                         { return nil }

func (c warningCore) Check(entry zapcore.Entry, checked *zapcore.CheckedEntry) *zapcore.CheckedEntry {
	if c.Enabled(entry.Level) {
		return checked.AddCore(entry, c)
	}
	return checked
}

func (warningCore) Write(entry zapcore.Entry, fields []zapcore.Field) error {
	line := plainLine(entry.Message, fields)
	warnings.Lock()
	defer warnings.Unlock()
	if len(warnings.lines) < maxWarnings && !slices.Contains(warnings.lines, line) {
		warnings.lines = append(warnings.lines, line)
	}
	return nil
}

// plainLine writes a log entry as "file:line: message (name: value)", with no control characters.
func plainLine(message string, fields []zapcore.Field) string {
	encoder := zapcore.NewMapObjectEncoder()
	for _, field := range fields {
		field.AddTo(encoder)
	}
	values := encoder.Fields
	if values["adapter"] != nil { // a config adapter's warning has only its position besides
		message, values = fmt.Sprintf("%v:%v: %s", values["file"], values["line"], message), nil
	}
	for _, name := range slices.Sorted(maps.Keys(values)) {
		message += fmt.Sprintf(" (%s: %v)", name, values[name])
	}
	return strings.Join(strings.FieldsFunc(message, unicode.IsControl), " ")
}
