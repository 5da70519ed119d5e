// Package nginx reads nginx's configuration syntax: statements, blocks and includes.
// It knows no directive's meaning.
package nginx

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// Position is a line of a file. As text it is "file:line".
type Position struct {
	File string
	Line int
}

func (p Position) String() string {
	if p.File == "" {
		return "JSON config"
	}
	return p.File + ":" + strconv.Itoa(p.Line)
}

// Errorf returns an error that starts with the position.
func (p Position) Errorf(format string, args ...any) error {
	return fmt.Errorf("%s: %w", p, fmt.Errorf(format, args...))
}

// MarshalText implements encoding.TextMarshaler.
func (p Position) MarshalText() ([]byte, error) { return []byte(p.String()), nil }

// UnmarshalText implements encoding.TextUnmarshaler.
func (p *Position) UnmarshalText(text []byte) error {
	colon := strings.LastIndexByte(string(text), ':')
	line, err := strconv.Atoi(string(text[colon+1:]))
	if colon < 0 || err != nil {
		return fmt.Errorf("%q is not of the form file:line", text)
	}
	*p = Position{File: string(text[:colon]), Line: line}
	return nil
}

// Statement is a directive with its arguments, unquoted. In a geo or map block,
// Name is an entry's first word.
type Statement struct {
	At   Position
	Name string
	Args []string
	// Block is nil if the statement has no braces. The body of a Lua block is skipped.
	Block []Statement
	// Loose is set if it spans lines and has no semicolon, and so may be two statements that are cut short.
	Loose bool
}

// Errorf returns an error that starts with the statement's position and name.
func (s Statement) Errorf(format string, args ...any) error {
	return s.At.Errorf("%s: %w", Excerpt(s.Name), fmt.Errorf(format, args...))
}

// Clone returns a copy of a statement from Scan that may be kept.
func (s Statement) Clone() Statement {
	s.Args = slices.Clone(s.Args)
	return s
}

// String writes the statement back without its block or semicolon.
func (s Statement) String() string {
	words := []string{Quote(s.Name)}
	for _, arg := range s.Args {
		words = append(words, Quote(arg))
	}
	return strings.Join(words, " ")
}

// Quote returns word as it must be written for Parse to read it back.
func Quote(word string) string {
	if word != "" && !strings.ContainsAny(word, " \t\r\n;{}\"'#") && unescape(word) == word && !strings.HasSuffix(word, `\`) {
		return word
	}
	return `"` + escaper.Replace(word) + `"`
}

var escaper = strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", `\n`, "\r", `\r`, "\t", `\t`)

// Excerpt makes a word from a file safe and short enough for a message.
func Excerpt(word string) string {
	const longest = 80
	if len(word) > longest {
		word = word[:longest] + "..."
	}
	quoted := strconv.Quote(word)
	return quoted[1 : len(quoted)-1]
}
