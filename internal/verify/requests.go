package verify

import (
	"context"
	"fmt"
	"net/http"
	"net/url"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/caddylimits/caddy-limits/internal/verify/nginxconf"
	"github.com/caddylimits/caddy-limits/internal/verify/probe"
	"github.com/caddylimits/caddy-limits/internal/verify/sandbox"
)

// finding is a mismatch, with the blocks that nginx took its request through.
type finding struct {
	mismatch
	request probe.Request
	blocks  []*nginxconf.Node
	// documented is the manual's text, if it lists this difference.
	documented string
}

// seed is a request that is repeated to find and measure limits.
type seed struct {
	probe.Request
	// unlimited is what nginx answered with every limit lifted.
	unlimited answer
	// refused is what nginx answered once a limit refused it.
	refused answer
	blocks  []*nginxconf.Node
	// agreed is set if Caddy gave it the same status.
	agreed bool
}

// batch is how many requests each server gets before their answers are compared.
const batch = 500

// compareAnswers sends the whole plan with every limit lifted, so that no request affects another.
func (c *comparison) compareAnswers(ctx context.Context) (seeds []seed, _ error) {
	requests := c.plan.Requests
	observed := map[int][]observation{}
	seedNumbers := []int{}
	traces, err := c.withCopies(ctx, sandbox.Limits{}, func(p pair) {
		var reported time.Time
		for first := 0; first < len(requests) && ctx.Err() == nil; first += batch {
			if time.Since(reported) > 2*time.Second {
				c.progress("Comparing answers: %d of %d requests", first, len(requests))
				reported = time.Now()
			}
			part := requests[first:min(first+batch, len(requests))]
			want, got := c.sendAll(p, part, first)
			for i, r := range part {
				observed[first+i] = observe(p, r, want[i], got[i])
				if r.ForLimits {
					seeds = append(seeds, seed{Request: r, unlimited: want[i], agreed: want[i].status == got[i].status})
					seedNumbers = append(seedNumbers, first+i)
				}
			}
		}
	})
	for number := range requests {
		for _, o := range observed[number] {
			c.note(o, c.blocks(traces[number]))
		}
	}
	for i, number := range seedNumbers {
		seeds[i].blocks = c.blocks(traces[number])
	}
	return seeds, err
}

// note records an observation, unless nginx's copy omits one of the location's lines. The report
// then lists that line as not run.
func (c *comparison) note(o observation, blocks []*nginxconf.Node) {
	// nginx leaves no trace in a location whose size limit or limit_except takes the request.
	intended := o.request.Scope
	untraced := o.want.status == http.StatusRequestEntityTooLarge || intended.Own("limit_except") != nil
	if untraced && len(blocks) == 1 && blocks[0] == intended.Enclosing("server") && blocks[0] != intended {
		blocks = append(blocks, intended)
	}
	f := finding{mismatch: o.mismatch, request: o.request, blocks: blocks}
	o.scope = f.scope()
	f.documented = documentedAs(o)
	if o.isLimited {
		f.aspect += ofRefusal
	}
	isOmitted := func(line *nginxconf.Node) bool {
		return slices.Contains(c.nginxCopy.Omitted, sandbox.Omission{Where: line.At.String(), What: line.Name})
	}
	if o.scope.Name == "server" || !slices.ContainsFunc(o.scope.Children, isOmitted) {
		c.found = append(c.found, f)
	}
}

// unnumbered marks a request whose trace is not wanted.
const unnumbered = -1

// sendAll sends the requests to each server in order, numbered from first.
func (c *comparison) sendAll(p pair, requests []probe.Request, first int) (want, got []answer) {
	c.sent += len(requests)
	return both(p, func(server *client) []answer {
		answers := make([]answer, len(requests))
		for i, r := range requests {
			answers[i] = server.do(r, first+i)
		}
		return answers
	})
}

// leastDelay is the smallest difference in time that is looked into.
const leastDelay = 250 * time.Millisecond

func delaysDiffer(want, got time.Duration) bool {
	return (want - got).Abs() > max(leastDelay, max(want, got)/4)
}

// observe returns how two answers differ. It asks again before it believes them, since a busy
// machine delays an answer, and a value such as $request_id is new each time.
func observe(p pair, r probe.Request, want, got answer) (list []observation) {
	found := mismatches(r, want, got)
	// The time for a body depends on the machine.
	isDelayed := func() bool { return r.BodySize == 0 && want.status == got.status && delaysDiffer(want.took, got.took) }
	for try := 0; try < 4 && isDelayed(); try++ {
		a, b := both(p, func(server *client) answer { return server.do(r, unnumbered) })
		want.took, got.took = min(want.took, a.took), min(got.took, b.took)
	}
	if isDelayed() {
		found = append(found, mismatch{aspectDelay, want.took.Round(100 * time.Millisecond).String(), got.took.Round(100 * time.Millisecond).String()})
	}
	var secondAnswer map[string]string
	for _, m := range found {
		o := observation{mismatch: m, request: r, want: want, got: got, scope: r.Scope}
		if r.Odd && want.status == http.StatusBadRequest && !isRefusal(got) {
			plain := p.nginx.do(plainForm(r), unnumbered)
			o.plainFormAgrees = plain.status/100 == got.status/100 && plain.content() == got.content()
		}
		if documentedAs(o) == "" && m.mayVary() {
			if secondAnswer == nil {
				time.Sleep(2 * time.Millisecond) // for $msec to move on
				secondAnswer = p.nginx.do(r, unnumbered).aspects(r)
			}
			if secondAnswer[m.aspect] != m.nginx {
				continue
			}
		}
		list = append(list, o)
	}
	return list
}

// mayVary reports whether the values could be a time or an ID, which is new for each request.
func (m mismatch) mayVary() bool {
	return m.caddy != "" && m.aspect != aspectStatus && m.aspect != aspectDelay && strings.ContainsAny(m.nginx, "0123456789")
}

// plainForm returns a malformed request as Caddy reads it.
func plainForm(r probe.Request) probe.Request {
	if decoded, err := url.PathUnescape(r.Path()); err == nil {
		clean := path.Clean(strings.ReplaceAll(decoded, "\x00", "-"))
		if strings.HasSuffix(decoded, "/") && clean != "/" {
			clean += "/"
		}
		r.Target = (&url.URL{Path: clean}).EscapedPath()
	}
	r.Method, r.Host = strings.ToUpper(r.Method), strings.ReplaceAll(r.Host, "..", ".")
	return r
}

// onePerRoute keeps the first seed of those that take the same way through the configuration.
func onePerRoute(seeds []seed) []seed {
	seen := map[string]bool{}
	return slices.DeleteFunc(slices.Clone(seeds), func(s seed) bool {
		route := ""
		for _, block := range s.blocks {
			route += fmt.Sprint(block.ID, " ")
		}
		repeated := seen[route]
		seen[route] = true
		return repeated
	})
}

// inForce returns the lines of a directive that apply in any location on the seed's way.
func (s seed) inForce(directive string) (lines []*nginxconf.Node) {
	for i, block := range s.blocks {
		if block.Name != "server" || i == len(s.blocks)-1 {
			lines = append(lines, block.Inherited(directive)...)
		}
	}
	return lines
}
