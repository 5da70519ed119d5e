// Package nginxcopy runs a harmless copy of an nginx configuration. The copy is written anew from
// an allow-list (directives.go): it listens on loopback, reaches only stand-ins, and writes only in
// the sandbox's folder.
package nginxcopy

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/verify/backend"
	"github.com/caddylimits/caddy-limits/internal/verify/nginxconf"
	"github.com/caddylimits/caddy-limits/internal/verify/sandbox"
)

// RequestHeader numbers a request, so that its Trace can be found.
const RequestHeader = "X-Verify-Request"

const (
	confFile    = "nginx.conf"
	pidFile     = "nginx.pid"
	traceFile   = "nginx.trace"
	traceFormat = "$http_x_verify_request $limit_req_status $verify_blocks"
)

// Copy starts copies of one configuration.
type Copy struct {
	// Omitted lists the lines that are not on the allow-list. It is complete after the first Start.
	Omitted []sandbox.Omission

	config   *nginxconf.Config
	binary   *Binary
	folder   *sandbox.Folder
	backends *backend.Set
	// undefined are the variables that omitted lines would have defined. They are empty.
	undefined []string
}

// New starts nothing yet.
func New(config *nginxconf.Config, binary *Binary, folder *sandbox.Folder, backends *backend.Set) *Copy {
	return &Copy{config: config, binary: binary, folder: folder, backends: backends}
}

// AddSizes adds the configuration's limits to sizes.
func (c *Copy) AddSizes(sizes *sandbox.Sizes) {
	for _, n := range c.config.Nodes {
		switch n.Name {
		case "limit_req":
			burst, _ := strconv.Atoi(n.Param("burst"))
			sizes.AddBurst(RateOf(c.config, n), burst)
		case "limit_conn":
			sizes.Connections = append(sizes.Connections, int(nginxconf.ParseSize(n.Arg(1))))
		case "limit_rate", "proxy_limit_rate", "fastcgi_limit_rate":
			sizes.AddSpeed(n.Arg(0))
		case "limit_rate_after":
			sizes.AddFreeBytes(n.Arg(0))
		}
	}
}

// Server is a running copy.
type Server struct {
	*sandbox.Process
	ports map[listenerKey]int
	trace string
}

var (
	unknownVariable = regexp.MustCompile(`unknown "(\w+)" variable`)
	startError      = regexp.MustCompile(`(?m)\[emerg\] (?:\d+#\d+: )?(.*?)(?: in .*/` + confFile + `:(\d+))?$`)
)

// Start runs a copy with the given limits in force.
func (c *Copy) Start(ctx context.Context, limits sandbox.Limits) (*Server, error) {
	for portsTaken := 0; ; {
		server, err := c.start(ctx, limits)
		if err == nil {
			return server, nil
		}
		unknown := unknownVariable.FindStringSubmatch(err.Error())
		switch {
		case unknown != nil && len(c.Omitted) > 0 && !slices.Contains(c.undefined, unknown[1]):
			c.undefined = append(c.undefined, unknown[1])
		case strings.Contains(err.Error(), "Address already in use") && portsTaken < 3:
			portsTaken++
		default:
			return nil, err
		}
	}
}

func (c *Copy) start(ctx context.Context, limits sandbox.Limits) (*Server, error) {
	w, err := c.write(limits)
	if err != nil {
		return nil, err
	}
	server := &Server{ports: w.ports, trace: c.folder.Path(traceFile)}
	os.Remove(server.trace)
	server.Process, err = c.folder.Start(ctx, c.folder.Path(pidFile), nil, c.binary.path, "-p", c.folder.Dir, "-e", "stderr", "-c", c.folder.Path(confFile))
	if err != nil {
		return nil, w.explain(err)
	}
	return server, nil
}

func (c *Copy) write(limits sandbox.Limits) (*writer, error) {
	w := &writer{Copy: c, limits: limits, ports: map[listenerKey]int{}}
	w.whole()
	for _, ln := range w.reserved {
		ln.Close()
	}
	var modules strings.Builder // on the first line, which keeps the others' numbers
	for _, file := range w.modules {
		modules.WriteString("load_module " + quote(file) + "; ")
	}
	return w, errors.Join(w.err, os.WriteFile(c.folder.Path(confFile), []byte(modules.String()+w.text.String()), 0o600))
}

// explain turns nginx's complaint about the copy into one about the original's line.
func (w *writer) explain(err error) error {
	match := startError.FindStringSubmatch(err.Error())
	if match == nil {
		return fmt.Errorf("nginx does not start: %w", err)
	}
	if line, _ := strconv.Atoi(match[2]); line > 0 && line <= len(w.origins) && w.origins[line-1].File != "" {
		return w.origins[line-1].Errorf("nginx refuses this line: %s", match[1])
	}
	return errors.New("nginx refuses the configuration: " + match[1])
}

// Addr returns where the copy takes the requests for one of the configuration's addresses.
// forwarded asks for the servers that believe a proxy's header.
func (s *Server) Addr(addr netip.AddrPort, forwarded bool) string {
	return fmt.Sprint("127.0.0.1:", s.ports[listenerKey{addr, forwarded}])
}

// Trace is what nginx logged of a request.
type Trace struct {
	// Blocks are the IDs of the server, locations and ifs that it entered, in order.
	Blocks []int
	// Refused is set if a limit_req refused it.
	Refused bool
}

// Traces returns the traces by request number. Call it after Stop.
func (s *Server) Traces() (map[int]Trace, error) {
	text, err := os.ReadFile(s.trace)
	traces := map[int]Trace{}
	for line := range strings.Lines(string(text)) {
		fields := strings.Fields(line)
		if len(fields) < 2 {
			continue
		}
		trace := Trace{Refused: fields[1] == "REJECTED"}
		for _, field := range fields[2:] {
			if id, err := strconv.Atoi(field); err == nil {
				trace.Blocks = append(trace.Blocks, id)
			}
		}
		if number, err := strconv.Atoi(fields[0]); err == nil {
			traces[number] = trace
		}
	}
	return traces, err
}
