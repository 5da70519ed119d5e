package verify

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/caddylimits/caddy-limits/internal/verify/backend"
	"github.com/caddylimits/caddy-limits/internal/verify/nginxconf"
	"github.com/caddylimits/caddy-limits/internal/verify/probe"
	"github.com/caddylimits/caddy-limits/internal/verify/sandbox"
)

const (
	// stalledSize is more than the sockets between a server and its client can hold.
	stalledSize = 4 << 20
	// maxConnections and maxBytes bound the limit_conn and the limit_rate that are measured.
	maxConnections = 500
	maxBytes       = 64 << 20
	// downloadTime is how long a download runs. nginx sends in steps of a second, so it ends between two.
	downloadTime = 2500 * time.Millisecond
)

// compareTransfers compares limit_conn and limit_rate, at the scopes where an answer can be made
// to last: those that serve a file or have a backend.
func (c *comparison) compareTransfers(ctx context.Context, seeds []seed) error {
	if c.sizes.Speed == 0 && c.sizes.Connections == nil {
		return nil
	}
	size := min(maxBytes, max(stalledSize, c.sizes.FreeBytes+10*c.sizes.Speed))
	var holdable []seed
	for _, s := range seeds {
		file, isFile := strings.CutPrefix(s.unlimited.content(), sandbox.FileMark)
		if !s.agreed || s.blocks == nil || s.Method != "GET" || s.unlimited.status != http.StatusOK || !isFile && s.unlimited.content() != backend.Body {
			continue
		}
		if isFile {
			if err := c.folder.Grow(file, size); err != nil {
				return err
			}
		}
		holdable = append(holdable, s)
	}
	if c.sizes.Connections != nil {
		c.progress("Comparing limit_conn")
		if _, err := c.withCopies(ctx, sandbox.Limits{Connections: true}, func(p pair) { c.compareConnections(p, holdable) }); err != nil {
			return err
		}
	}
	if c.sizes.Speed == 0 {
		return nil
	}
	c.progress("Comparing limit_rate")
	_, err := c.withCopies(ctx, sandbox.Limits{}, func(p pair) { c.compareSpeeds(p, onePerRoute(holdable), size) })
	return err
}

func (c *comparison) compareConnections(p pair, seeds []seed) {
	// A seed that was made for a key's table may be exempt where the plain one is not.
	forTables := slices.DeleteFunc(slices.Clone(seeds), func(s seed) bool { return s.For == s.Scope.At || s.inForce("limit_conn") == nil })
	// Where nginx has no limit, Caddy is tried for a small one, and for any of a size that nginx lacks.
	least := 1 + min(slices.Max(c.sizes.Connections), 32)
	for _, size := range without(c.caddyCopy.Sizes.Connections, c.nginxSizes.Connections) {
		least = max(least, 1+min(size, maxConnections))
	}
	measured := map[string]bool{}
	for _, s := range append(onePerRoute(seeds), forTables[:min(len(forTables), 30)]...) {
		lines := s.inForce("limit_conn")
		count := least
		for _, line := range lines {
			count = max(count, 1+min(int(nginxconf.ParseSize(line.Arg(1))), maxConnections))
		}
		requests := slices.Repeat([]probe.Request{s.Request}, count)
		c.compareHeld(p, s, "one client", requests)
		if key := fmt.Sprint(lines); lines != nil && !measured[key] && !s.FixedClient && s.Scope.Inherited("allow", "deny") == nil {
			measured[key] = true
			for i := range requests {
				requests[i] = s.WithClient(c.plan.FreshClient())
			}
			c.compareHeld(p, s, "different clients", requests)
		}
	}
}

// compareHeld tries again after a difference, since a server may not yet have seen that the
// clients of the last try have left.
func (c *comparison) compareHeld(p pair, s seed, who string, requests []probe.Request) {
	var want, got string
	for try := range 3 {
		time.Sleep(time.Duration(try) * 300 * time.Millisecond)
		c.sent += len(requests)
		want, got = both(p, func(server *client) string { return hold(server, requests, s.unlimited.content() == backend.Body) })
		if want == got {
			return
		}
	}
	c.found = append(c.found, finding{mismatch: mismatch{aspectLimitConn, who + ": " + want, who + ": " + got}, request: s.Request, blocks: s.blocks})
}

// hold starts the requests one by one and lets none finish, and says how many were admitted.
func hold(server *client, requests []probe.Request, atBackend bool) string {
	arrived, release := make(chan struct{}), make(chan struct{})
	if atBackend {
		server.backends.Expect(backend.Reply{Arrived: arrived, Release: release})
	} else {
		server.backends.Expect(backend.Reply{})
	}
	var open []*connection
	var readers sync.WaitGroup
	defer func() {
		close(release)
		if atBackend {
			readers.Wait() // an answer that has come has given back its slot
		}
		for _, conn := range open {
			conn.close()
		}
		time.Sleep(20 * time.Millisecond)
	}()
	for i, r := range requests {
		conn, err := server.dial(r)
		if err != nil {
			return fmt.Sprintf("%d at a time, then a closed connection", i)
		}
		open = append(open, conn)
		conn.send(r, unnumbered)
		answered := make(chan answer, 1)
		readers.Go(func() {
			_, a := conn.readHead(r)
			answered <- a
		})
		select {
		case <-arrived:
		case a := <-answered:
			if atBackend || a.status != http.StatusOK {
				return fmt.Sprintf("%d at a time, then %s", i, server.restore(a, r).summary())
			}
		}
	}
	return fmt.Sprintf("at least %d at a time", len(requests))
}

func (c *comparison) compareSpeeds(p pair, seeds []seed, size int64) {
	p.nginx.backends.Expect(backend.Reply{Size: size})
	p.caddy.backends.Expect(backend.Reply{Size: size})
	// Beyond this, a download was not paced by any limit of either server.
	enough := min(size, c.sizes.FreeBytes+6*c.sizes.Speed)
	want, got := make([]int64, len(seeds)), make([]int64, len(seeds))
	// The two may be a second apart, since Caddy paces evenly.
	differs := func(i int) bool {
		free := nginxconf.ParseSize(seeds[i].blocks[len(seeds[i].blocks)-1].Value("limit_rate_after", "0"))
		low, high := min(want[i], got[i]), max(want[i], got[i])
		return high-low > max(16<<10, (high-min(free, low))*3/10)
	}
	// A busy machine only slows a download, so the best of three counts.
	for try := range 3 {
		var wg sync.WaitGroup
		for i, s := range seeds {
			if try == 0 || differs(i) {
				c.sent++
				wg.Go(func() {
					a, b := both(p, func(server *client) int64 { return download(server, s.Request, enough) })
					want[i], got[i] = max(want[i], a), max(got[i], b)
				})
			}
		}
		wg.Wait()
	}
	describe := func(bytes int64) string {
		if bytes == enough {
			return "no limit"
		}
		return fmt.Sprintf("%d kB in %s", bytes>>10, downloadTime)
	}
	for i, s := range seeds {
		if differs(i) {
			c.found = append(c.found, finding{mismatch: mismatch{aspectLimitRate, describe(want[i]), describe(got[i])}, request: s.Request, blocks: s.blocks})
		}
	}
}

// download returns how many bytes of an answer come in downloadTime.
func download(server *client, r probe.Request, enough int64) int64 {
	conn, err := server.dial(r)
	if err != nil {
		return 0
	}
	defer conn.close()
	conn.send(r, unnumbered)
	response, _ := conn.readHead(r)
	if response == nil {
		return 0
	}
	conn.setTimeout(downloadTime)
	n, _ := io.CopyN(io.Discard, response.Body, enough) // the deadline is the expected end
	return n
}
