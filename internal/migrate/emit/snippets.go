package emit

import (
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/nginx"
)

// shortestSnippet is the number of lines from which an import reads better than a copy.
const shortestSnippet = 4

// snippets turns groups of lines that are repeated into snippets.
type snippets struct {
	keys    map[*Node]string
	uses    map[string]int
	named   map[string]string
	names   Names
	defined []*Node
}

// WithSnippets returns the sites, after the definitions of the snippets that they now import.
func WithSnippets(sites []*Node) []*Node {
	s := snippets{keys: map[*Node]string{}, uses: map[string]int{}, named: map[string]string{}, names: Names{}}
	s.count(sites)
	sites = s.replace(sites)
	return append(s.defined, sites...)
}

// count passes over the inside of a repeat, which will be written only once.
func (s *snippets) count(list []*Node) {
	for _, n := range list {
		if n.group != "" {
			if _, known := s.keys[n]; !known {
				s.keys[n] = Text(n.Children)
			}
			key := s.keys[n]
			s.uses[key]++
			if s.shared(n) {
				continue
			}
		}
		s.count(n.Children)
	}
}

func (s *snippets) shared(n *Node) bool {
	return n.group != "" && s.uses[s.keys[n]] > 1 && length(n.Children) >= shortestSnippet
}

// length counts lines. An inner group counts as one, since it is repeated whenever they are.
func length(list []*Node) (lines int) {
	const longLine = 100
	for _, n := range list {
		switch {
		case n.group != "":
			if inner := length(n.Children); inner < shortestSnippet {
				lines += inner - 1
			}
		case n.Braces:
			lines += length(n.Children) + 1
		}
		lines += 1 + len(strings.Join(n.Words, " "))/longLine
	}
	return lines
}

func (s *snippets) replace(list []*Node) []*Node {
	out := make([]*Node, len(list))
	for i, n := range list {
		key := s.keys[n]
		if !s.shared(n) {
			copied := *n
			copied.Children = s.replace(n.Children)
			out[i] = &copied
			continue
		}
		if s.named[key] == "" {
			body := s.replace(n.Children)
			s.named[key] = s.names.Fresh(n.group)
			s.defined = append(s.defined, Block(body, "("+s.named[key]+")"))
		}
		out[i] = Line("import", s.named[key]).From(sourcesIn(n)...)
	}
	return out
}

// sourcesIn keeps the comments of a repeat that is now only an import.
func sourcesIn(n *Node) []nginx.Position {
	sources := slices.Clone(n.Sources)
	for _, child := range n.Children {
		sources = append(sources, sourcesIn(child)...)
	}
	return sources
}
