// Package caddyratelimit rewrites the rate_limit blocks of the caddy-ratelimit plugin as
// limit_window lines, and leaves the rest of the Caddyfile as it is.
package caddyratelimit

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/nginx"
)

const directive = "rate_limit"

// Result is the rewritten Caddyfile, and what its owner should know of it.
type Result struct {
	Caddyfile string
	// Actions are what the owner must still do, and Notes what now behaves differently.
	Actions, Notes []string
	// HasSite is false for a file of snippets or directives, which Caddy cannot load by itself.
	HasSite bool
}

// IsIn reports whether text is a Caddyfile with a rate_limit line, and no nginx configuration.
func IsIn(text string) bool {
	if !strings.Contains(text, directive) {
		return false
	}
	if _, err := nginx.Parse("", text, "", nginx.Dialect{}); err == nil {
		return false
	}
	for line := range strings.Lines(text) {
		words := strings.Fields(line)
		if len(words) > 1 && !strings.Contains(line, ";") && (words[0] == directive || words[0] == "order" && words[1] == directive) {
			return true
		}
	}
	return false
}

// edit puts lines in place of those from first to last. With last before first it only inserts.
type edit struct {
	first, last int
	lines       []string
}

type rewriter struct {
	Result
	name  string
	lines []string
	file  *statement
	edits []edit
	// zones holds the parameters with which each zone's name was declared.
	zones map[string]string
	// matchers holds the names of the named matchers, old and new.
	matchers map[string]bool
}

// Rewrite converts text, the contents of the named file.
func Rewrite(name, text string) (*Result, error) {
	file, err := parse(name, text)
	if err != nil {
		return nil, err
	}
	r := &rewriter{name: name, lines: strings.SplitAfter(text, "\n"), file: file, zones: map[string]string{}, matchers: map[string]bool{}}
	for s := range file.all() {
		if strings.HasPrefix(s.word(0), "@") {
			r.matchers[s.word(0)] = true
		}
		if s.word(0) == "import" && strings.ContainsAny(s.word(1), "./*") {
			r.note(s, "%s is not read; if it has rate_limit blocks, migrate it too", s.word(1))
		}
	}
	r.HasSite = slices.ContainsFunc(file.block, func(s *statement) bool {
		return strings.ContainsAny(s.word(0), ".:") && !strings.HasPrefix(s.word(0), "(") || s.word(0) == "localhost"
	})
	for s := range file.all() {
		if s.word(0) == directive && !r.isOption(s) {
			if err := r.block(s); err != nil {
				return nil, err
			}
		}
	}
	r.keepOrder()
	r.Caddyfile = strings.ReplaceAll(r.apply(), "{http.rate_limit.exceeded.name}", "{vars.limit_zone}")
	return &r.Result, nil
}

func (r *rewriter) at(s *statement) nginx.Position {
	return nginx.Position{File: r.name, Line: s.first}
}

func (r *rewriter) note(s *statement, format string, args ...any) {
	r.Notes = append(r.Notes, fmt.Sprint(r.at(s), ": ", fmt.Sprintf(format, args...)))
}

// isOption reports whether a line is in the block of some other directive, where rate_limit may
// be any word, such as a header's name.
func (r *rewriter) isOption(s *statement) bool {
	return !s.hasBlock && s.parent != r.file && s.parent.parent != r.file && !slices.Contains(routingBlocks, s.parent.word(0))
}

var routingBlocks = []string{"route", "handle", "handle_path", "handle_errors", "handle_response"}

// block rewrites one rate_limit block.
func (r *rewriter) block(s *statement) error {
	if !s.hasBlock || len(s.words) > 2 {
		return r.at(s).Errorf("this is not caddy-ratelimit's rate_limit, which takes a block of zones; write a limit_req line in its place")
	}
	lines := r.comments(s)
	for _, option := range s.block {
		switch option.word(0) {
		case "zone":
			zone, err := r.zone(s, option)
			if err != nil {
				return err
			}
			lines = append(lines, zone...)
		case "distributed":
			const todo = "each node now counts alone; to share the counts, add a store to the global limits block and sync to these lines"
			r.Actions = append(r.Actions, fmt.Sprint(r.at(option), ": distributed: ", todo))
			lines = append([]string{"# TODO " + todo}, lines...)
		case "jitter", "sweep_interval", "log_key", "disable_metrics", "storage":
			r.note(option, "%s has no equal, and is left out", option.word(0))
		default:
			return r.at(option).Errorf("%s is not an option of rate_limit", nginx.Excerpt(option.word(0)))
		}
	}
	// A block's lines act together where the first stands, and in a route each has its own place.
	isEarlier := func(other *statement) bool { return other.word(0) == directive && other.first < s.first }
	if s.parent.word(0) == "route" && slices.ContainsFunc(s.parent.block, isEarlier) {
		lines = braces("route", lines)
	}
	r.edits = append(r.edits, edit{s.first, s.last, lines})
	return nil
}

// comments returns the comments in a block that is about to be replaced.
func (r *rewriter) comments(s *statement) (comments []string) {
	for _, line := range r.lines[s.first-1 : s.last] {
		line = " " + strings.ReplaceAll(line, "\t", " ")
		if before, comment, ok := strings.Cut(line, " #"); ok && strings.Count(before, `"`)%2 == 0 && strings.Count(before, "`")%2 == 0 {
			comments = append(comments, "#"+strings.TrimRight(comment, " \r\n\\"))
		}
	}
	return comments
}

// keepOrder runs limit_window where rate_limit ran. By default both run before basic_auth, but
// rate_limit runs after redirects and rewrites, which matters only if there are any.
func (r *rewriter) keepOrder() {
	var global *statement
	if len(r.file.block) > 0 && len(r.file.block[0].words) == 0 {
		global = r.file.block[0]
	}
	isOrdered, hasRewrites := false, false
	for s := range r.file.all() {
		if s.parent == global && s.word(0) == "order" && (s.word(1) == directive || s.word(3) == directive) {
			isOrdered = isOrdered || s.word(1) == directive
			r.edits = append(r.edits, edit{s.first, s.first, []string{strings.Replace(strings.TrimSpace(r.lines[s.first-1]), directive, "limit_window", 1)}})
		}
		inMatcher := s.parent.word(0) == "match" || s.parent.word(0) == "not" || strings.HasPrefix(s.parent.word(0), "@")
		hasRewrites = hasRewrites || !inMatcher && slices.Contains([]string{"redir", "method", "rewrite", "uri", "try_files"}, s.word(0))
	}
	const order = "order limit_window before basic_auth"
	switch {
	case isOrdered || !hasRewrites || len(r.zones) == 0:
	case global != nil:
		r.edits = append(r.edits, edit{global.first + 1, global.first, []string{order}})
	case r.HasSite:
		first := r.file.block[0].first
		r.edits = append(r.edits, edit{first, first - 1, append(braces("", []string{order}), "")})
	default:
		r.Notes = append(r.Notes, "to count requests after redirects and rewrites, as rate_limit did, add the global option: "+order)
	}
}

// apply makes the edits. New lines take the indent of the line that they replace or precede.
func (r *rewriter) apply() string {
	newline := "\n"
	if strings.HasSuffix(r.lines[0], "\r\n") {
		newline = "\r\n"
	}
	slices.SortStableFunc(r.edits, func(a, b edit) int { return cmp.Or(a.first-b.first, a.last-b.last) })
	var out strings.Builder
	next := 1
	for _, e := range r.edits {
		if e.first < next || e.first > len(r.lines) { // inside a block that is already replaced
			continue
		}
		out.WriteString(strings.Join(r.lines[next-1:e.first-1], ""))
		old := r.lines[e.first-1]
		indent := old[:len(old)-len(strings.TrimLeft(old, " \t"))]
		for _, line := range e.lines {
			out.WriteString(strings.TrimRight(indent+line, " \t") + newline)
		}
		next = e.last + 1
	}
	return out.String() + strings.Join(r.lines[next-1:], "")
}

// Report is the text for standard error: the verdict first.
func (r *Result) Report() string {
	text := "The rate_limit blocks are now limit_window lines. Check the result with caddy validate.\n"
	return text + section("Needs your action", r.Actions) + section("Notes", r.Notes)
}

func section(heading string, lines []string) string {
	if len(lines) == 0 {
		return ""
	}
	return "\n" + heading + "\n  " + strings.Join(lines, "\n  ") + "\n"
}
