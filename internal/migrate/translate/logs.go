package translate

import (
	"path"
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/migrate/emit"
	"github.com/caddylimits/caddy-limits/internal/migrate/model"
	"github.com/caddylimits/caddy-limits/internal/migrate/report"
	"github.com/caddylimits/caddy-limits/internal/nginx"
)

// An accessLog is one of Caddy's loggers. Lines of access_log that say the same share one.
type accessLog struct {
	nginx.Statement
	name, key string
}

func logKey(st nginx.Statement) string {
	return strings.Join([]string{st.Args[0], model.FormatName(st), model.Parameter(st, "if", "")}, "\n")
}

func isLogOff(st nginx.Statement) bool { return st.Args[0] == "off" || st.Args[0] == "/dev/null" }

// findLogs names the access logs that some server writes.
func (w *writer) findLogs() {
	taken := emit.Names{}
	taken.Fresh("default") // Caddy's own
	for _, sc := range w.Scopes()[1:] {
		for _, st := range sc.All("access_log") {
			if !isLogOff(st) && w.logOf(st) == nil {
				file, _, _ := strings.Cut(path.Base(st.Args[0]), ",")
				w.logs = append(w.logs, &accessLog{st, taken.Fresh(strings.TrimSuffix(file, ".log")), logKey(st)})
			}
		}
	}
}

func (w *writer) logOf(st nginx.Statement) *accessLog {
	if i := slices.IndexFunc(w.logs, func(l *accessLog) bool { return l.key == logKey(st) }); i >= 0 {
		return w.logs[i]
	}
	return nil
}

// logLine writes a level's access_log lines as the names of their loggers.
func (w *writer) logLine(statements []nginx.Statement) []*emit.Node {
	if len(w.logs) == 0 {
		return nil
	}
	n := emit.Line("access_log")
	for _, st := range statements {
		if st.Args[0] == "off" { // it cancels the level's other lines
			return emit.Nodes(emit.Line("access_log", "off").From(st.At))
		}
		if l := w.logOf(st); l != nil {
			n.From(st.At).Words = append(n.Words, l.name)
		}
	}
	if len(n.Words) == 1 {
		n.Words = append(n.Words, "off")
	}
	return emit.Nodes(n)
}

// logOptions writes the loggers, as global options.
func (w *writer) logOptions() (options []*emit.Node) {
	for _, l := range w.logs {
		options = append(options, emit.Block(emit.Nodes(emit.Line("include", "http.log.access."+l.name), w.logOutput(l), w.logFormatLine(l)), "log", l.name).From(l.At))
	}
	return options
}

const nginxLogs, caddyLogs = "/var/log/nginx/", "/var/log/caddy/"

func (w *writer) logOutput(l *accessLog) *emit.Node {
	file := l.Args[0]
	switch {
	case file == "/dev/stdout" || file == "/dev/fd/1" || file == "/proc/self/fd/1" || file == "/proc/1/fd/1":
		return emit.Line("output", "stdout")
	case file == "/dev/stderr" || file == "/dev/fd/2" || file == "stderr" || file == "/proc/self/fd/2":
		return emit.Line("output", "stderr")
	case strings.HasPrefix(file, "syslog:"):
		w.Report.Add(report.Differs, l.Statement, "Caddy does not speak syslog, so this log goes to standard error")
		return emit.Line("output", "stderr")
	case !model.IsConstant(file):
		file = model.VariableUse.ReplaceAllString(file, "all")
		w.Report.Add(report.Differs, l.Statement, "a log's name cannot vary, so all requests are logged in %s", path.Base(file))
	}
	if rest, ok := strings.CutPrefix(file, nginxLogs); ok {
		file = caddyLogs + rest
		w.Report.Add(report.Differs, l.Statement, "logs go to %s, since Caddy's user cannot write to %s; point fail2ban and the like there", caddyLogs, nginxLogs)
	}
	w.Report.Add(report.Remark, l.Statement, "Caddy rotates its logs itself, at 100 MiB, and keeps ten for 90 days; see the roll options of its log directive")
	if slices.ContainsFunc(l.Args, func(arg string) bool { return strings.HasPrefix(arg, "gzip") }) {
		w.Report.Add(report.Differs, l.Statement, "the log is compressed only when it is rotated")
	}
	return emit.Line("output", "file", escape(file, asText))
}

func (w *writer) logFormatLine(l *accessLog) *emit.Node {
	n := emit.Line("format", "nginx")
	format, declared := w.LogFormat(model.FormatName(l.Statement))
	var parts []string
	if declared {
		if parts = format.Args[1:]; strings.HasPrefix(parts[0], "escape=") {
			n.Words, parts = append(n.Words, parts[0]), parts[1:]
		}
	} else if name := model.FormatName(l.Statement); name != "combined" {
		w.Report.Add(report.Differs, l.Statement, "no file that was read has log_format %s, so the log has the combined format", nginx.Excerpt(name))
	}
	if condition := model.Parameter(l.Statement, "if", ""); w.Variables.Fault(condition) != "" {
		w.Report.Add(report.Differs, l.Statement, "%s, so every request is logged", w.Variables.Fault(condition))
	} else if condition != "" {
		n.Words = append(n.Words, "if="+w.forLog(condition))
	}
	written := strings.Join(parts, "")
	if unknown := slices.DeleteFunc(model.VariablesIn(written), func(name string) bool { return w.Variables.Fault("$"+name) == "" }); len(unknown) > 0 {
		w.Report.Add(report.Differs, format, "Caddy does not know these, and logs them as empty: $%s", strings.Join(unknown, ", $"))
	}
	if written != "" {
		n.From(format.At).Words = append(n.Words, w.forLog(written))
	}
	return n
}

// forLog spells placeholders out, since the global options have no shorthands.
func (w *writer) forLog(text string) string {
	return strings.ReplaceAll(w.forSettings(text), "{vars.", "{http.vars.")
}
