package verify

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/verify/nginxconf"
	"github.com/caddylimits/caddy-limits/internal/verify/probe"
	"github.com/caddylimits/caddy-limits/internal/verify/sandbox"
)

// Report is what a comparison found.
type Report struct {
	// Requests is how many each server got.
	Requests    int          `json:"requests"`
	Differences []Difference `json:"differences"`
	// Documented are the differences that the manual lists.
	Documented []Documented `json:"documented"`
	// NotRun is what the copies left out, though it may change an answer.
	NotRun []sandbox.Omission `json:"not_run"`
	// NotReached are the lines of nginx's configuration that no request reached.
	NotReached []Line `json:"not_reached"`
}

// Difference is one way in which the servers differ, with the first request that showed it.
type Difference struct {
	What    string `json:"what"`
	Request string `json:"request"`
	Nginx   string `json:"nginx"`
	Caddy   string `json:"caddy"`
	// Requests is how many showed it.
	Requests int `json:"requests"`
	// Lines are those of nginx that acted on the request, and those of the Caddyfile that seem to answer them.
	Lines []Line `json:"lines"`
}

// Documented counts the requests that showed one of the manual's differences.
type Documented struct {
	What     string `json:"what"`
	Requests int    `json:"requests"`
}

// Line is a line of either configuration.
type Line struct {
	Where string `json:"where"`
	Text  string `json:"text"`
}

func lineOf(n *nginxconf.Node) Line { return Line{n.At.String(), n.String()} }

func (c *comparison) report() *Report {
	report := &Report{
		Requests: c.sent, Differences: []Difference{}, Documented: []Documented{}, NotReached: c.notReached(c.config.HTTP),
		NotRun: append([]sandbox.Omission{}, slices.Concat(c.nginxCopy.Omitted, c.caddyCopy.Omitted, c.unmeasured())...),
	}
	// Findings are one difference if they have the same values, or if they are alike and in one scope.
	type cause struct {
		mismatch
		scope *nginxconf.Node
	}
	indexes := map[cause]int{}
	caddyfile := readCaddyfile(c.Caddy.Name)
	slices.SortStableFunc(c.found, func(a, b finding) int { return cmp.Compare(rank(a), rank(b)) })
	for _, f := range c.found {
		if f.documented != "" {
			report.countDocumented(f.documented)
			continue
		}
		byValues, byScope := cause{mismatch: f.mismatch}, cause{mismatch{aspect: f.aspect}, f.scope()}
		if f.aspect == aspectStatus {
			byScope.caddy, _, _ = strings.Cut(f.caddy, " ")
		}
		if f.aspect == aspectStatus && !f.request.Odd || f.isOfLimit() {
			byValues.scope = f.scope() // the same status in two scopes has two causes
		}
		if f.aspect == aspectLimitReq { // and each rate is a cause of its own
			byScope = byValues
		}
		i, ok := indexes[byValues]
		if !ok {
			i, ok = indexes[byScope]
		}
		if !ok {
			i = len(report.Differences)
			report.Differences = append(report.Differences, Difference{
				What: f.aspect, Request: f.request.String(), Nginx: cmp.Or(f.nginx, "none"), Caddy: cmp.Or(f.caddy, "none"),
				Lines: append(c.nginxLines(f), caddyfile.lines(f)...),
			})
		}
		indexes[byValues], indexes[byScope] = i, i
		report.Differences[i].Requests++
	}
	return report
}

// rank puts statuses, backends and limits before details, and plain requests before odd ones.
func rank(f finding) (n int) {
	if f.aspect != aspectStatus && f.aspect != aspectBackend && !f.isOfLimit() {
		n += 2
	}
	if f.request.Odd {
		n++
	}
	return n
}

func (r *Report) countDocumented(what string) {
	i := slices.IndexFunc(r.Documented, func(d Documented) bool { return d.What == what })
	if i < 0 {
		i, r.Documented = len(r.Documented), append(r.Documented, Documented{What: what})
	}
	r.Documented[i].Requests++
}

// notReached returns the blocks that nginx took no request into, and in the others the entries and
// ranges for which none could be made.
func (c *comparison) notReached(block *nginxconf.Node) []Line {
	lines := []Line{}
	for _, n := range block.Children {
		switch {
		case n.IsContext() && n.Name != "limit_except" && !c.entered[n]:
			lines = append(lines, lineOf(n))
		case n.IsContext():
			lines = append(lines, c.notReached(n)...)
		case n.Name == "allow" || n.Name == "deny":
			if !c.plan.HasRequestFor(n.At) {
				lines = append(lines, lineOf(n))
			}
		case n.Name == "map" || n.Name == "geo":
			entries := probe.Entries(n)
			var missed []Line
			for _, entry := range entries {
				if !c.plan.HasRequestFor(entry.At) {
					missed = append(missed, Line{entry.At.String(), entry.String()})
				}
			}
			if len(missed) == len(entries) && len(entries) > 0 {
				missed = []Line{lineOf(n)}
			}
			lines = append(lines, missed...)
		}
	}
	return lines
}

// ExitStatus is 1 if there are differences, and otherwise 2 if a part was not run.
func (r *Report) ExitStatus() int {
	switch {
	case len(r.Differences) > 0:
		return 1
	case len(r.NotRun) > 0:
		return 2
	}
	return 0
}

// Verdict says the result in one sentence.
func (r *Report) Verdict() string {
	switch r.ExitStatus() {
	case 1:
		return fmt.Sprintf("%s in %s.", plural(len(r.Differences), "difference"), plural(r.Requests, "request"))
	case 2:
		return fmt.Sprintf("No difference in %s, but a part was not run: check that by hand.", plural(r.Requests, "request"))
	}
	return fmt.Sprintf("No difference in %s.", plural(r.Requests, "request"))
}

func plural(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprint(n, " ", noun)
}

// maxListed bounds the unreached lines in the text. JSON has them all.
const maxListed = 40

// String is the report as text.
func (r *Report) String() string {
	var out strings.Builder
	line := func(format string, args ...any) { out.WriteString(printable(fmt.Sprintf(format, args...)) + "\n") }
	line("%s", r.Verdict())
	for i, d := range r.Differences {
		line("")
		line("%d. %s (%s)", i+1, d.What, plural(d.Requests, "request"))
		line("   %s", d.Request)
		line("   nginx: %s", d.Nginx)
		line("   Caddy: %s", d.Caddy)
		for _, l := range d.Lines {
			line("   %s: %s", l.Where, l.Text)
		}
	}
	heading := func(count int, text string) {
		if count > 0 {
			out.WriteString("\n" + text + "\n")
		}
	}
	heading(len(r.NotRun), "Not run, and so not compared:")
	for _, omission := range r.NotRun {
		line("   %s: %s", omission.Where, omission.What)
	}
	heading(len(r.NotReached), "No request reached:")
	for _, l := range r.NotReached[:min(len(r.NotReached), maxListed)] {
		line("   %s: %s", l.Where, l.Text)
	}
	if more := len(r.NotReached) - maxListed; more > 0 {
		line("   and %d more, which --json lists", more)
	}
	heading(len(r.Documented), "Documented differences:")
	for _, d := range r.Documented {
		line("   %s (%s)", d.What, plural(d.Requests, "request"))
	}
	return out.String()
}

// printable keeps text from a config or a log on one line of sensible length, and from steering the terminal.
func printable(text string) string {
	const longest = 400
	var out strings.Builder
	for i, c := range text {
		switch {
		case i > longest:
			return out.String() + "..."
		case strconv.IsPrint(c):
			out.WriteRune(c)
		default:
			out.WriteString(strings.Trim(strconv.QuoteRune(c), "'"))
		}
	}
	return out.String()
}
