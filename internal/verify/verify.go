// Package verify runs nginx on its configuration and Caddy on a Caddyfile, sends both the same
// requests, and reports where they differ.
//
// Neither configuration runs as it stands: nginxcopy and caddycopy write harmless copies, which
// live in a sandbox and whose upstreams are the stand-ins of package backend. Package probe makes
// the requests. This package sends them (answers in requests.go, limits in rates.go and
// transfers.go), compares what comes back (answer.go, documented.go), and reports (report.go).
package verify

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"sync"

	"github.com/caddylimits/caddy-limits/internal/verify/backend"
	"github.com/caddylimits/caddy-limits/internal/verify/caddycopy"
	"github.com/caddylimits/caddy-limits/internal/verify/nginxconf"
	"github.com/caddylimits/caddy-limits/internal/verify/nginxcopy"
	"github.com/caddylimits/caddy-limits/internal/verify/probe"
	"github.com/caddylimits/caddy-limits/internal/verify/sandbox"
)

// Options say what to compare.
type Options struct {
	// NginxConf names the main file and NginxText is its text, or the output of nginx -T.
	NginxConf, NginxText string
	// ConfDir, if set, stands in for nginx's own folder.
	ConfDir string
	// Nginx is the binary. By default it is the machine's own.
	Nginx string
	Caddy caddycopy.Source
	// Log, if set, is an access log from which to add a sample.
	Log string
	// Progress gets a line for each step.
	Progress io.Writer
}

// comparison is one run of verify.
type comparison struct {
	Options
	config *nginxconf.Config
	plan   *probe.Plan
	folder *sandbox.Folder
	// sizes has the limits of both configurations.
	sizes, nginxSizes sandbox.Sizes

	nginxCopy                    *nginxcopy.Copy
	caddyCopy                    *caddycopy.Copy
	nginxBackends, caddyBackends *backend.Set

	// sent counts the requests to nginx, and entered holds the blocks that they entered.
	sent    int
	entered map[*nginxconf.Node]bool
	found   []finding
}

// Run compares the two. An error means that it could not. No process or file outlasts it.
func Run(ctx context.Context, options Options) (*Report, error) {
	binary, err := nginxcopy.FindBinary(ctx, options.Nginx)
	if err != nil {
		return nil, err
	}
	c := &comparison{Options: options, entered: map[*nginxconf.Node]bool{}}
	if c.config, err = nginxconf.Read(options.NginxConf, options.NginxText, options.ConfDir, binary.ConfDir); err != nil {
		return nil, err
	}
	c.plan = probe.New(c.config, binary.Prefix, options.Caddy.JSON)
	if len(c.plan.Requests) == 0 {
		return nil, fmt.Errorf("%s has no server to send a request to; give the whole nginx.conf", options.NginxConf)
	}
	if err := c.addLogged(); err != nil {
		return nil, err
	}
	if c.folder, err = sandbox.NewFolder(); err != nil {
		return nil, err
	}
	defer c.folder.Remove()
	headers := hiddenHeaders(c.config)
	c.nginxBackends, c.caddyBackends = backend.NewSet(c.folder, headers), backend.NewSet(c.folder, headers)
	defer c.nginxBackends.Close()
	defer c.caddyBackends.Close()
	if err := c.prepare(binary); err != nil {
		return nil, err
	}
	seeds, err := c.compareAnswers(ctx)
	if err != nil {
		return nil, err
	}
	if len(c.entered) == 0 {
		return nil, errors.New("no request reached any of nginx's servers")
	}
	if err := c.compareRates(ctx, seeds); err != nil {
		return nil, err
	}
	if err := c.compareTransfers(ctx, seeds); err != nil {
		return nil, err
	}
	return c.report(), nil
}

func (c *comparison) prepare(binary *nginxcopy.Binary) (err error) {
	var names []string
	for _, r := range c.plan.Requests {
		names = append(names, serverName(r))
	}
	slices.Sort(names)
	if err := c.folder.MakeCertificate(slices.Compact(names)); err != nil {
		return err
	}
	c.folder.AddFiles(c.plan.Files)
	c.nginxCopy = nginxcopy.New(c.config, binary, c.folder, c.nginxBackends)
	if c.caddyCopy, err = caddycopy.New(c.Caddy, c.config.Echoed, c.folder, c.caddyBackends); err != nil {
		return err
	}
	c.sizes = c.caddyCopy.Sizes
	c.nginxCopy.AddSizes(&c.sizes)
	c.nginxCopy.AddSizes(&c.nginxSizes)
	return nil
}

// hiddenHeaders returns the headers that a backend must send for the lines that hide them to show.
func hiddenHeaders(config *nginxconf.Config) []string {
	names := []string{"X-Powered-By"}
	for line := range config.HTTP.All("proxy_hide_header", "fastcgi_hide_header", "grpc_hide_header") {
		if name := http.CanonicalHeaderKey(line.Arg(0)); !slices.Contains(transportHeaders, name) && name != "Content-Encoding" && name != "Location" {
			names = append(names, name)
		}
	}
	return names
}

func (c *comparison) progress(format string, args ...any) {
	fmt.Fprintf(c.Progress, format+"\n", args...)
}

// pair is the clients of two running copies.
type pair struct{ nginx, caddy *client }

// both runs f for each server at the same time, and returns nginx's result and then Caddy's.
func both[T any](p pair, f func(*client) T) (want, got T) {
	var wg sync.WaitGroup
	wg.Go(func() { want = f(p.nginx) })
	got = f(p.caddy)
	wg.Wait()
	return want, got
}

// withCopies starts both copies with the given limits, calls use, and stops them. It returns
// nginx's traces of the numbered requests.
func (c *comparison) withCopies(ctx context.Context, limits sandbox.Limits, use func(pair)) (map[int]nginxcopy.Trace, error) {
	nginx, err := c.nginxCopy.Start(ctx, limits)
	if err != nil {
		return nil, err
	}
	defer nginx.Stop()
	caddy, err := c.caddyCopy.Start(ctx, limits)
	if err != nil {
		return nil, err
	}
	defer caddy.Stop()
	interrupted := ctx.Err
	ctx, abort := context.WithCancelCause(ctx)
	defer abort(nil)
	p := pair{
		nginx: &client{ctx: ctx, abort: abort, folder: c.folder, backends: c.nginxBackends, addr: func(r probe.Request) string { return nginx.Addr(r.Socket.Addr, r.Forwarded) }},
		caddy: &client{ctx: ctx, abort: abort, folder: c.folder, backends: c.caddyBackends, addr: func(probe.Request) string { return caddy.Addr }, isCaddy: true},
	}
	use(p)
	p.nginx.closeIdle()
	p.caddy.closeIdle()
	if err := interrupted(); err != nil {
		return nil, err
	}
	if err := errors.Join(nginx.Failure(), caddy.Failure()); err != nil {
		return nil, fmt.Errorf("a server ended early: %w", err)
	}
	if err := context.Cause(ctx); err != nil {
		return nil, err
	}
	nginx.Stop()
	traces, err := nginx.Traces()
	for _, trace := range traces {
		for _, block := range c.blocks(trace) {
			c.entered[block] = true
		}
	}
	return traces, err
}

// blocks returns the server, locations and ifs that a request entered.
func (c *comparison) blocks(trace nginxcopy.Trace) (blocks []*nginxconf.Node) {
	for _, id := range trace.Blocks {
		if id < len(c.config.Nodes) {
			blocks = append(blocks, c.config.Nodes[id])
		}
	}
	return blocks
}
