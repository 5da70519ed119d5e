package emit

import (
	"regexp"
	"slices"
	"strings"
	"unicode"

	"github.com/caddylimits/caddy-limits/internal/nginx"
)

// Text prints nodes as caddy fmt would, without the comments of their sources.
func Text(list []*Node) string {
	var b printer
	b.write(list, 0)
	return b.String()
}

// Print is Text with each source's comments, above the first line that was written from it.
func Print(list []*Node, comments func(nginx.Position) []string) string {
	b := printer{comments: comments, printed: map[nginx.Position]bool{}}
	b.write(list, 0)
	return b.String()
}

type printer struct {
	strings.Builder
	comments func(nginx.Position) []string
	printed  map[nginx.Position]bool
}

// withComments returns the nodes with their comments before them. Those of a route go above its matcher.
func (b *printer) withComments(list []*Node) (out []*Node) {
	for i, n := range list {
		sources := n.Sources
		if n.DefinesMatcher() && i+1 < len(list) && list[i+1].HasMatcher() {
			sources = slices.Concat(sources, list[i+1].Sources)
		}
		for _, at := range sources {
			if !b.printed[at] {
				b.printed[at] = true
				for _, text := range b.comments(at) {
					out = append(out, Comment(strings.TrimSpace(strings.TrimLeft(text, "#"))))
				}
			}
		}
		out = append(out, n)
	}
	return out
}

func (b *printer) write(list []*Node, depth int) {
	const deepestIndent = 10 // caddy fmt goes no further
	indent := strings.Repeat("\t", min(depth, deepestIndent))
	list = Ungroup(list)
	if b.comments != nil {
		list = b.withComments(list)
	}
	for i, n := range list {
		if i > 0 && wantsGap(list, i, depth) {
			b.WriteByte('\n')
		}
		b.WriteString(indent)
		if n.Comment != "" {
			b.WriteString("# " + commentText(n.Comment) + "\n")
			continue
		}
		for j, word := range n.Words {
			if j > 0 {
				b.WriteByte(' ')
			}
			// caddy fmt would join a line that starts with a backslash to the line before.
			if word = quote(word); n.Quoted && j == len(n.Words)-1 || j == 0 && word[0] == '\\' {
				word = `"` + word + `"`
			}
			b.WriteString(word)
		}
		if n.Braces {
			if len(n.Words) > 0 {
				b.WriteByte(' ')
			}
			b.WriteString("{\n")
			b.write(n.Children, depth+1)
			b.WriteString(indent + "}")
		}
		b.WriteByte('\n')
	}
}

// wantsGap sets sites and routes apart by an empty line, keeping each with its comments and matcher.
func wantsGap(list []*Node, i, depth int) bool {
	standsApart := func(n *Node) bool {
		return n.Braces && (depth == 0 || slices.Contains([]string{"handle", "route", "handle_errors", "location"}, n.Words[0]))
	}
	leadsIn := func(n *Node) bool { return n.Comment != "" || n.DefinesMatcher() }
	if leadsIn(list[i-1]) {
		return false
	}
	next := i
	for next < len(list)-1 && leadsIn(list[next]) {
		next++
	}
	return standsApart(list[i-1]) || standsApart(list[next])
}

// commentText keeps text on its line: a final backslash would join the next one to it.
func commentText(text string) string {
	text = strings.Map(func(r rune) rune {
		if unicode.IsControl(r) || unicode.IsSpace(r) {
			return ' '
		}
		return r
	}, text)
	return strings.TrimRight(strings.ReplaceAll(text, "{$", "{ $"), `\ `)
}

var (
	plainBraces            = regexp.MustCompile(`\{[\w.?,%-]+\}`)
	backslashesBeforeQuote = regexp.MustCompile(`(\\+)("|$)`)
)

// quote writes a word so that Caddy reads back exactly that word.
func quote(word string) string {
	bare := word
	if strings.Contains(word, "{") {
		bare = plainBraces.ReplaceAllString(word, "_")
	}
	if bare != "" && !strings.ContainsAny(bare, "\"'`#;{}") && !strings.ContainsFunc(bare, unicode.IsSpace) &&
		!strings.HasPrefix(bare, "<") && !strings.HasPrefix(bare, `\{`) && !strings.Contains(bare, `\<`) && !strings.HasSuffix(bare, `\`) {
		return word
	}
	// Caddy puts the environment in place of {$NAME} before it reads quotes. {$:} comes out empty.
	word = strings.ReplaceAll(word, "{$", "{{$:}$")
	if needsBackticks(word) {
		return "`" + word + "`"
	}
	// With both kinds of quote, a backslash before a double quote has no spelling: it is doubled.
	return `"` + strings.ReplaceAll(backslashesBeforeQuote.ReplaceAllString(word, "$1$1$2"), `"`, `\"`) + `"`
}

func needsBackticks(word string) bool {
	return (strings.Contains(word, `"`) || strings.HasSuffix(word, `\`)) && !strings.Contains(word, "`")
}
