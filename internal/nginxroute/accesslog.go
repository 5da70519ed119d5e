package nginxroute

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"go.uber.org/zap"
	"go.uber.org/zap/buffer"
	"go.uber.org/zap/zapcore"

	"github.com/caddylimits/caddy-limits/internal/engine"
)

func init() { caddy.RegisterModule(new(LogFormat)) }

// accessLogs holds the names of Caddy's loggers as a []any, ready to be the value of its variable
// for them. The list is empty for "off".
var accessLogs = define("access_log", 1, many, nil, func(_ *compiler, earlier any, args []string) any {
	names, _ := earlier.([]any)
	for _, name := range args {
		if name != "off" {
			names = append(names, name)
		}
	}
	return slices.Clip(names)
})

// logField carries the request to LogFormat. Other formats pass over it.
const logField = "nginx"

func (req *request) chooseLogs() {
	names := accessLogs.of(req)
	if names == nil {
		if req.vars[caddyhttp.AccessLoggerNameVarKey] == nil {
			return
		}
		names = []any{} // the logs of the location that the request has left do not apply
	}
	req.vars[caddyhttp.AccessLoggerNameVarKey] = names
	if extra, ok := req.http.Context().Value(caddyhttp.ExtraLogFieldsCtxKey).(*caddyhttp.ExtraLogFields); ok {
		extra.Set(zap.Field{Key: logField, Type: zapcore.SkipType, Interface: req})
	}
}

// CombinedFormat is nginx's default format for an access log.
const CombinedFormat = `$remote_addr - $remote_user [$time_local] "$request" $status $body_bytes_sent "$http_referer" "$http_user_agent"`

// LogFormat writes an access log as nginx's log_format does, for sites whose nginx block names the
// log with access_log.
type LogFormat struct {
	zapcore.Encoder `json:"-"`

	// The line, with nginx's variables. By default it is nginx's combined format.
	Line string `json:"line,omitempty"`
	// How values are escaped: default, json or none.
	Escape string `json:"escape,omitempty"`
	// If this gives "" or "0" for a request, it is not logged.
	If string `json:"if,omitempty"`

	format, condition text
	escape            func(string) string
}

// CaddyModule returns the Caddy module information.
func (*LogFormat) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "caddy.logging.encoders.nginx", New: func() caddy.Module { return new(LogFormat) }}
}

var logEscapes = map[string]func(string) string{
	"": escapeForLog, "default": escapeForLog, "json": escapeForJSON, "none": unescaped,
}

func isUnsafeInLog(b byte) bool { return b < ' ' || b > '~' || b == '"' || b == '\\' }

func escapeForLog(value string) string { return cmp.Or(escapeAsHex(value, `\x`, isUnsafeInLog), "-") }

func escapeForJSON(value string) string {
	if !strings.ContainsFunc(value, func(r rune) bool { return r > '~' || isUnsafeInLog(byte(r)) }) {
		return value
	}
	var quoted strings.Builder
	encoder := json.NewEncoder(&quoted)
	encoder.SetEscapeHTML(false)
	_ = encoder.Encode(value) // a string always encodes
	return quoted.String()[1 : quoted.Len()-len("\"\n")]
}

// Provision compiles the format. Logs load before the limits app, so its variables cannot be
// checked, and an unknown one is logged as empty.
func (f *LogFormat) Provision(caddy.Context) error {
	if f.escape = logEscapes[f.Escape]; f.escape == nil {
		return fmt.Errorf("escape takes default, json or none, not %q", f.Escape)
	}
	c := new(compiler)
	f.format, f.condition = c.text(f.Line), c.text(f.If)
	if f.Line == "" {
		f.format = c.text(CombinedFormat)
	}
	f.Encoder = zapcore.NewJSONEncoder(zapcore.EncoderConfig{}) // takes the fields that the format leaves out
	return nil
}

// Clone implements zapcore.Encoder.
func (f *LogFormat) Clone() zapcore.Encoder {
	clone := *f
	clone.Encoder = f.Encoder.Clone()
	return &clone
}

// AddObject drops the request and its headers, which Caddy offers for every entry.
func (*LogFormat) AddObject(string, zapcore.ObjectMarshaler) error { return nil }

var logBuffers = buffer.NewPool()

// EncodeEntry implements zapcore.Encoder. It gives nothing for an entry that is no such request's.
func (f *LogFormat) EncodeEntry(_ zapcore.Entry, fields []zapcore.Field) (*buffer.Buffer, error) {
	var req *request
	var status, size int
	for _, field := range fields {
		switch field.Key {
		case logField:
			req, _ = field.Interface.(*request)
		case "status":
			status = int(field.Integer)
		case "size":
			size = int(field.Integer)
		}
	}
	line := logBuffers.Get()
	if req == nil {
		return line, nil
	}
	req.response.size = size
	req.setStatus(cmp.Or(status, engine.StatusClose))
	if condition := f.condition.value(req); f.If == "" || condition != "" && condition != "0" {
		line.AppendBytes(f.format.append(line.Bytes(), req, f.escape)) // the line is empty, so this uses its spare room
		line.AppendByte('\n')
	}
	return line, nil
}

// UnmarshalCaddyfile reads "nginx [escape=default|json|none] [if=CONDITION] [FORMAT]".
func (f *LogFormat) UnmarshalCaddyfile(d *caddyfile.Dispenser) error {
	d.Next()
	for _, arg := range d.RemainingArgs() {
		switch name, value, _ := strings.Cut(arg, "="); {
		case f.Line != "" || name == "escape" && logEscapes[value] == nil:
			return d.Errf("unexpected %q; write: format nginx [escape=default|json|none] [if=CONDITION] [FORMAT]", arg)
		case name == "escape":
			f.Escape = value
		case name == "if":
			f.If = value
		default:
			f.Line = arg
		}
	}
	return nil
}

// Interface guards
var (
	_ zapcore.Encoder       = (*LogFormat)(nil)
	_ caddy.Provisioner     = (*LogFormat)(nil)
	_ caddyfile.Unmarshaler = (*LogFormat)(nil)
)
