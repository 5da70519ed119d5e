// Package emit holds the lines of a Caddyfile, knows how Caddy will sort and read them, and prints them.
package emit

import (
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/nginx"
)

// A Node is a line of a Caddyfile with its block, a comment, or a group of nodes.
type Node struct {
	Words    []string
	Children []*Node
	Braces   bool
	Comment  string
	// group names a run of lines, held in Children, that becomes a snippet if it is repeated.
	group string
	// Sets is the variable that a vars line takes over from nginx's set.
	Sets string
	// Quoted asks for quotes around the last word.
	Quoted bool
	// Sources are the statements that it was written from, whose comments go above it.
	Sources []nginx.Position
}

// From adds statements to those that n was written from.
func (n *Node) From(sources ...nginx.Position) *Node {
	n.Sources = append(slices.Clip(n.Sources), sources...)
	return n
}

// FirstFrom is From for the first of some lines, if there are any.
func FirstFrom(list []*Node, sources ...nginx.Position) []*Node {
	if lines := Ungroup(list); len(lines) > 0 {
		lines[0].From(sources...)
	}
	return list
}

// Line is a line with no block.
func Line(words ...string) *Node { return &Node{Words: words} }

var escapeLike = regexp.MustCompile(`\\+(["'nrt]|$)|\\{2,}`)

// NginxLine is a line that the plugin reads, which takes backslashes outside backticks as nginx does.
func NginxLine(words ...string) *Node {
	for i, word := range words {
		if strings.Contains(word, `\`) && !needsBackticks(word) {
			words[i] = escapeLike.ReplaceAllStringFunc(word, func(run string) string { return strings.ReplaceAll(run, `\`, `\\`) })
		}
	}
	return Line(words...)
}

// Block is a line with braces, even if they are empty.
func Block(children []*Node, words ...string) *Node {
	return &Node{Words: words, Children: children, Braces: true}
}

// LineOrBlock leaves out braces that would be empty.
func LineOrBlock(children []*Node, words ...string) *Node {
	return &Node{Words: words, Children: children, Braces: len(children) > 0}
}

// Comment is a line of text for the reader.
func Comment(text string) *Node { return &Node{Comment: text} }

// Group names a run of lines, so that it becomes a snippet if it is repeated.
func Group(name string, children []*Node) []*Node {
	if len(children) == 0 {
		return nil
	}
	if len(children) == 1 && children[0].group != "" {
		return children
	}
	return []*Node{{group: name, Children: children}}
}

// Nodes makes a list.
func Nodes(list ...*Node) []*Node { return list }

// Ungroup puts each group's lines in its place.
func Ungroup(list []*Node) []*Node {
	var out []*Node
	for _, n := range list {
		if n.group != "" {
			out = append(out, Ungroup(n.Children)...)
		} else {
			out = append(out, n)
		}
	}
	return out
}

// DefinesMatcher reports whether n starts with a matcher's name.
func (n *Node) DefinesMatcher() bool { return len(n.Words) > 0 && strings.HasPrefix(n.Words[0], "@") }

// HasMatcher reports whether n is a directive with a named matcher.
func (n *Node) HasMatcher() bool { return len(n.Words) > 1 && strings.HasPrefix(n.Words[1], "@") }

// DirectivesIn returns a block's own directives, without comments and matcher definitions.
func DirectivesIn(list []*Node) []*Node {
	return slices.DeleteFunc(Ungroup(list), func(n *Node) bool { return len(n.Words) == 0 || n.DefinesMatcher() })
}

// HasDirective reports whether a block has the directive as one of its own.
func HasDirective(list []*Node, name string) bool {
	return slices.ContainsFunc(DirectivesIn(list), func(n *Node) bool { return n.Words[0] == name })
}

// Matcher defines a named matcher that needs all of its tests.
func Matcher(name string, tests ...*Node) *Node {
	if len(tests) == 1 && slices.Equal(tests[0].Words, []string{"not", "not"}) {
		tests = tests[0].Children
	}
	if len(tests) == 1 {
		return &Node{Words: append([]string{name}, tests[0].Words...), Children: tests[0].Children, Braces: tests[0].Braces, Sources: tests[0].Sources}
	}
	return Block(tests, name)
}

// Not is the test that passes unless all of the tests do.
func Not(tests ...*Node) *Node {
	if len(tests) == 1 && tests[0].Words[0] == "not" && len(tests[0].Words) > 1 {
		return &Node{Words: tests[0].Words[1:], Children: tests[0].Children, Braces: tests[0].Braces}
	}
	return Matcher("not", tests...)
}

// When runs body, in written order, for the requests that a named matcher matches.
func When(name string, body []*Node) *Node {
	only := Ungroup(body)[0]
	if len(Ungroup(body)) > 1 || len(only.Words) == 0 || only.HasMatcher() || !slices.Contains(takesMatcher, only.Words[0]) {
		return Block(body, "route", name)
	}
	args := only.Words[1:]
	if len(args) > 0 && args[0] == "*" {
		args = args[1:]
	}
	matched := *only
	matched.Words = append([]string{only.Words[0], name}, args...)
	return &matched
}

// takesMatcher lacks rewrite, because only the first matching rewrite of a block runs.
var takesMatcher = []string{"abort", "error", "nginx_rewrite", "redir", "reroute", "respond", "vars"}

// caddyOrder is the order that Caddy sorts directives into, outside a route block.
var caddyOrder = []string{
	"nginx", "reroute_point", "vars", "root", "header", "timeouts", "limits", "redir", "method", "rewrite", "nginx_rewrite", "reroute",
	"nginx_auth", "encode", "handle", "route", "abort", "error", "respond", "nginx_proxy", "reverse_proxy", "nginx_files", "file_server",
}

func rank(n *Node) int {
	if slices.Contains([]string{"nginx_grpc", "nginx_fastcgi", "nginx_uwsgi", "nginx_scgi"}, n.Words[0]) {
		return slices.Index(caddyOrder, "nginx_proxy")
	}
	if i := slices.Index(caddyOrder, n.Words[0]); i >= 0 {
		return i
	}
	return slices.Index(caddyOrder, "limits")
}

// KeepsOrder reports whether Caddy's sorting would leave the lines as they are.
func KeepsOrder(list []*Node) bool {
	list = DirectivesIn(list)
	for i := 1; i < len(list); i++ {
		a, b := list[i-1], list[i]
		switch {
		case rank(a) > rank(b):
			return false
		case rank(a) < rank(b) || a.HasMatcher() == b.HasMatcher() || caddyOrder[rank(a)] == "limits":
		case b.HasMatcher() != (b.Words[0] == "vars"): // lines with a matcher go first, but last among vars
			return false
		}
	}
	return true
}

// InOrder returns lines that run as written in any block.
func InOrder(list []*Node) []*Node {
	if KeepsOrder(list) {
		return list
	}
	return Nodes(Block(list, "route"))
}

// Names hands out identifiers that differ from all those handed out before. It holds,
// for each, the last number that was tried after it.
type Names map[string]int

var nameWords = regexp.MustCompile(`[a-z0-9]+`)

// Fresh makes a name out of the first words of hint.
func (used Names) Fresh(hint string) string {
	base := strings.Join(nameWords.FindAllString(strings.ToLower(hint), 4), "_")
	if base == "" {
		base = "match"
	}
	name := base
	for used[name] > 0 {
		used[base]++
		name = base + "_" + strconv.Itoa(used[base])
	}
	used[name] = 1
	return name
}

// Matcher is Fresh for a matcher's name.
func (used Names) Matcher(hint string) string { return "@" + used.Fresh(hint) }
