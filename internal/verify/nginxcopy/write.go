package nginxcopy

import (
	"cmp"
	"fmt"
	"net"
	"slices"
	"strconv"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/verify/nginxconf"
	"github.com/caddylimits/caddy-limits/internal/verify/sandbox"
)

// writer writes one copy of the configuration, a statement to a line.
type writer struct {
	*Copy
	limits sandbox.Limits
	// forwarded is set while the second copy of a server is written. See server.
	forwarded bool
	ports     map[listenerKey]int
	reserved  []net.Listener

	text    strings.Builder
	origins []nginx.Position // by line of text
	at      nginx.Position
	// later holds statements for the end of the http block.
	later   []nginx.Statement
	modules []string
	err     error
}

// renamed has the variables whose real values reach the copy only in the PROXY header.
var renamed = map[string]string{
	"server_port": "proxy_protocol_server_port", "server_addr": "proxy_protocol_server_addr",
	"realip_remote_addr": "proxy_protocol_addr", "realip_remote_port": "proxy_protocol_port",
}

// quote is used on every word, so that nginx reads exactly the words that were checked.
func quote(word string) string {
	if strings.Contains(word, "$") {
		word = nginxconf.VariablePattern.ReplaceAllStringFunc(word, func(variable string) string {
			if name, ok := renamed[nginxconf.Variables(variable)[0]]; ok {
				return "${" + name + "}"
			}
			return variable
		})
	}
	return `"` + escaper.Replace(word) + `"`
}

var escaper = strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", `\n`, "\r", `\r`)

func (w *writer) put(end string, words ...string) {
	for _, word := range words {
		w.text.WriteString(quote(word) + " ")
	}
	w.text.WriteString(end + "\n")
	w.origins = append(w.origins, w.at)
}

func (w *writer) line(name string, args ...string) { w.put(";", append([]string{name}, args...)...) }
func (w *writer) open(name string, args ...string) { w.put("{", append([]string{name}, args...)...) }
func (w *writer) close()                           { w.put("}") }

// verbatim writes a statement, and its entries if it is a table.
func (w *writer) verbatim(s nginx.Statement) {
	w.at = s.At
	if s.Block == nil {
		w.line(s.Name, s.Args...)
		return
	}
	w.open(s.Name, s.Args...)
	for _, entry := range s.Block {
		w.at = entry.At
		if entry.Name == "include" {
			w.err = cmp.Or(w.err, entry.Errorf("takes one file"))
			continue
		}
		w.line(entry.Name, entry.Args...)
	}
	w.close()
}

func (w *writer) omit(s nginx.Statement) {
	omission := sandbox.Omission{Where: s.At.String(), What: nginx.Excerpt(s.Name)}
	if !slices.Contains(w.Omitted, omission) {
		w.Omitted = append(w.Omitted, omission)
	}
}

// whole writes everything but the load_module lines.
func (w *writer) whole() {
	for _, s := range w.config.Outside {
		if !isIgnored(s.Name) {
			w.omit(s)
		}
	}
	// With no master there is one process to end, and it stays the user who ran verify.
	w.line("daemon", "off")
	w.line("master_process", "off")
	w.line("pid", w.folder.Path(pidFile))
	w.line("lock_file", w.folder.Path("nginx.lock"))
	w.line("error_log", "stderr", "emerg")
	w.open("events")
	w.line("worker_connections", "8192")
	w.close()

	w.open("http")
	for _, module := range []string{"client_body", "proxy", "fastcgi", "uwsgi", "scgi"} {
		if !strings.Contains(w.binary.options, "--without-http_"+module+"_module") {
			w.line(module+"_temp_path", w.folder.Path(module))
		}
	}
	w.line("log_format", "verify", traceFormat)
	w.line("access_log", w.folder.Path(traceFile), "verify")
	w.line("uninitialized_variable_warn", "off")
	w.line("keepalive_timeout", "1h")
	w.line("set_real_ip_from", "127.0.0.1")
	w.line("real_ip_header", "proxy_protocol")
	if strings.Contains(w.binary.options, "--with-http_ssl_module") {
		w.line("ssl_protocols", "TLSv1.2", "TLSv1.3")
		w.line("ssl_certificate", w.folder.CertFile)
		w.line("ssl_certificate_key", w.folder.KeyFile)
	}
	if w.config.HTTP.Own("root") == nil {
		w.line("root", w.folder.StandIn("html", w.binary.Prefix))
	}
	w.children(w.config.HTTP)
	for _, s := range w.later {
		w.verbatim(s)
	}
	for _, name := range w.undefined {
		w.verbatim(nginx.Statement{Name: "map", Args: []string{"", "$" + name}, Block: []nginx.Statement{}})
	}
	w.close()
}

func (w *writer) children(block *nginxconf.Node) {
	if block.Name != "http" && block.Name != "limit_except" {
		w.line("set", "$verify_blocks", "$verify_blocks "+strconv.Itoa(block.ID))
	}
	w.addUpstreamHeader(block)
	for _, n := range block.Children {
		w.at = n.At
		if n.Block != nil {
			w.block(n)
		} else {
			w.statement(n)
		}
	}
}

func (w *writer) block(n *nginxconf.Node) {
	switch {
	case n.Name == "server":
		w.server(n)
	case n.IsContext():
		w.open(n.Name, w.contextArgs(n)...)
		if w.forwarded && n.Own("set_real_ip_from") != nil {
			w.line("set_real_ip_from", "127.0.0.1")
		}
		w.children(n)
		w.close()
	case n.Name == "upstream":
		w.upstream(n)
	case n.Name == "split_clients" && sandbox.IsRandom(n.Arg(0)):
		w.omit(n.Statement)
		w.verbatim(nginx.Statement{At: n.At, Name: n.Name, Args: []string{sandbox.FixedSource, n.Arg(1)}, Block: n.Block})
	case keptTables[n.Name]:
		w.verbatim(n.Statement)
	case n.Name == "geoip2" && len(n.Args) == 1 && w.load(geoIP2):
		w.verbatim(nginx.Statement{At: n.At, Name: n.Name, Args: []string{absolute(w.config.Resolve(n.Arg(0)))}, Block: n.Block})
	case !isIgnored(n.Name):
		w.omit(n.Statement)
	}
}

// contextArgs points a test of a file at its stand-in.
func (w *writer) contextArgs(n *nginxconf.Node) []string {
	if words := n.Condition(); n.Name == "if" && len(words) == 2 && strings.Contains(words[0], "-") {
		return []string{"(", words[0], w.folder.StandIn(words[1], w.binary.Prefix), ")"}
	}
	return n.Args
}

func (w *writer) statement(n *nginxconf.Node) {
	switch n.Name {
	case "listen": // see server
	case "root", "alias":
		w.line(n.Name, w.folder.StandIn(n.Arg(0), w.binary.Prefix))
	case "proxy_pass", "grpc_pass", "fastcgi_pass":
		w.pass(n)
	case "auth_basic_user_file":
		standIn, err := w.folder.PasswordFile(w.config.Resolve(n.Arg(0)))
		w.err = cmp.Or(w.err, err)
		w.line(n.Name, standIn)
	case "set_real_ip_from", "real_ip_header", "real_ip_recursive":
		if _, isRange := nginxconf.ParseRange(n.Arg(0)); n.Name == "set_real_ip_from" && !isRange {
			if n.Arg(0) != "unix:" { // nginx would resolve it
				w.omit(n.Statement)
			}
		} else if w.forwarded && n.Parent.Name == "location" {
			w.verbatim(n.Statement)
		}
	case "limit_req_zone":
		args := slices.DeleteFunc(slices.Clone(n.Args), func(arg string) bool { return arg == "sync" || strings.HasPrefix(arg, "rate=") })
		w.line(n.Name, append(args, "rate="+sandbox.SlowestRate)...)
	case "limit_req":
		w.limitReq(n)
	case "limit_conn":
		if w.limits.Connections {
			w.verbatim(n.Statement)
		} else {
			w.line(n.Name, n.Arg(0), strconv.Itoa(sandbox.LiftedConnections))
		}
	case "ssl_verify_client":
		if n.Arg(0) != "off" {
			w.omit(n.Statement)
		}
	default:
		if kept[n.Name] || modules[n.Name] != "" && w.load(modules[n.Name]) {
			w.verbatim(n.Statement)
		} else if !isIgnored(n.Name) {
			w.omit(n.Statement)
		}
	}
}

// load reports whether this nginx has the module, and has it loaded if it must be.
func (w *writer) load(module string) bool {
	file, builtIn := w.binary.findModule(module)
	if file != "" && !slices.Contains(w.modules, file) {
		w.modules = append(w.modules, file)
	}
	return builtIn || file != ""
}

// RateOf returns the rate of a limit_req line's zone.
func RateOf(config *nginxconf.Config, limit *nginxconf.Node) sandbox.Rate {
	if zone := config.Zone(limit); zone != nil && zone.Param("rate") != "" {
		return sandbox.ParseRate(zone.Param("rate"))
	}
	return "1r/s" // nginx's default
}

func (w *writer) limitReq(n *nginxconf.Node) {
	zone := "zone=" + n.Param("zone")
	switch {
	case RateOf(w.config, n) != w.limits.Rate:
		w.line(n.Name, zone, fmt.Sprint("burst=", sandbox.LiftedBurst), "nodelay")
	case w.limits.NoBurst:
		w.line(n.Name, zone)
	default:
		w.verbatim(n.Statement)
	}
}
