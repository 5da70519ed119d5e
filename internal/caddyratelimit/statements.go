package caddyratelimit

import (
	"iter"
	"strings"

	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"

	"github.com/caddylimits/caddy-limits/internal/nginx"
)

// statement is a line of a Caddyfile with its block. Caddy's own parser would fill in environment
// variables and imports, and forget the lines, so only its lexer is used.
type statement struct {
	words []caddyfile.Token
	// first and last are the lines that it spans.
	first, last int
	hasBlock    bool
	parent      *statement
	block       []*statement
}

// parse returns a statement with no words, whose block is the file.
func parse(name, text string) (*statement, error) {
	tokens, err := caddyfile.Tokenize([]byte(text), name)
	if err != nil {
		return nil, err
	}
	file := &statement{}
	open := file
	var current *statement
	depth := 0
	for _, token := range tokens {
		if token.Text == "}" && !token.Quoted() {
			if open == file {
				return nil, nginx.Position{File: name, Line: token.Line}.Errorf(`unexpected "}"`)
			}
			open.last, open, current = token.Line, open.parent, nil
			depth--
			continue
		}
		if current == nil || token.Line > current.last {
			current = &statement{first: token.Line, parent: open}
			open.block = append(open.block, current)
		}
		current.last = token.Line + token.NumLineBreaks()
		if token.Text != "{" || token.Quoted() {
			current.words = append(current.words, token)
			continue
		}
		depth++
		if depth > nginx.MaxNesting {
			return nil, nginx.Position{File: name, Line: token.Line}.Errorf("blocks are nested more than %d deep", nginx.MaxNesting)
		}
		current.hasBlock, open, current = true, current, nil
	}
	if open != file {
		return nil, nginx.Position{File: name, Line: open.first}.Errorf(`this block lacks its "}"`)
	}
	return file, nil
}

func (s *statement) word(i int) string {
	if i >= len(s.words) {
		return ""
	}
	return s.words[i].Text
}

// all yields the statements at any depth, in written order.
func (s *statement) all() iter.Seq[*statement] {
	return func(yield func(*statement) bool) { s.walk(yield) }
}

func (s *statement) walk(yield func(*statement) bool) bool {
	for _, child := range s.block {
		if !yield(child) || !child.walk(yield) {
			return false
		}
	}
	return true
}

// quote writes a word so that Caddy reads it back.
func quote(word string) string {
	switch {
	case word != "" && !strings.ContainsAny(word, " \t\r\n\"`") && word[0] != '#' && word != "{" && word != "}":
		return word
	case strings.Contains(word, `"`) && !strings.Contains(word, "`"):
		return "`" + word + "`"
	}
	return `"` + strings.ReplaceAll(word, `"`, `\"`) + `"`
}

// linesFrom writes the statement back from one of its words on, with its block.
func (s *statement) linesFrom(start int) []string {
	var words []string
	for _, word := range s.words[start:] {
		words = append(words, quote(word.Text))
	}
	if !s.hasBlock {
		return []string{strings.Join(words, " ")}
	}
	return braces(strings.Join(words, " "), s.blockLines())
}

func (s *statement) blockLines() (lines []string) {
	for _, child := range s.block {
		lines = append(lines, child.linesFrom(0)...)
	}
	return lines
}

func braces(head string, body []string) []string {
	lines := []string{strings.TrimSpace(head + " {")}
	for _, line := range body {
		lines = append(lines, "\t"+line)
	}
	return append(lines, "}")
}
