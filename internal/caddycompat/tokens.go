package caddycompat

import (
	"path/filepath"
	"reflect"
	"regexp"
	"strings"
	"sync"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"

	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/variables"
)

// AllTokens returns the dispenser's remaining tokens.
func AllTokens(d *caddyfile.Dispenser) (tokens []caddyfile.Token) {
	for d.Next() {
		tokens = append(tokens, d.Token())
	}
	return tokens
}

// StatementsOf reads Caddyfile tokens as nginx would read their text. Caddy splits only at
// spaces, so semicolons, single quotes and comments after a semicolon are still in the tokens.
func StatementsOf(tokens []caddyfile.Token) ([]nginx.Statement, error) {
	var text strings.Builder
	var positions []nginx.Position // of each line of the text
	d := caddyfile.NewDispenser(tokens)
	for d.Next() {
		for _, token := range append([]caddyfile.Token{d.Token()}, lineAfter(d)...) {
			word := RestoreVariables(token.Text)
			if isRaw(token) {
				word = strings.ReplaceAll(word, `\`, `\\`)
			}
			if token.Quoted() {
				word = `"` + quoteEscaper.Replace(word) + `"`
			}
			text.WriteString(word + " ")
		}
		text.WriteByte('\n')
		positions = append(positions, nginx.Position{File: d.File(), Line: d.Line()})
	}
	dialect := config.Dialect
	dialect.Locate = func(line int) nginx.Position { return positions[min(line, len(positions))-1] }
	return nginx.Parse(tokens[0].File, text.String(), "", dialect)
}

// isRaw reports whether the token was in backticks or a heredoc, where a backslash is just that.
func isRaw(token caddyfile.Token) bool {
	quote := reflect.ValueOf(token).FieldByName("wasQuoted")
	return token.Quoted() && quote.CanInt() && quote.Int() != '"'
}

// Caddy has taken the backslash from \" and left all others.
var quoteEscaper = strings.NewReplacer(`"`, `\"`, "\n", `\n`)

// lineAfter returns the tokens after the current one on its line, braces too.
func lineAfter(d *caddyfile.Dispenser) (tokens []caddyfile.Token) {
	for !d.NextLine() {
		if !d.Next() {
			return tokens
		}
		tokens = append(tokens, d.Token())
	}
	d.Prev()
	return tokens
}

// BlockOf returns the statements in the braces of a directive that takes no arguments.
func BlockOf(tokens []caddyfile.Token) ([]nginx.Statement, error) {
	statements, err := StatementsOf(tokens)
	if err != nil {
		return nil, err
	}
	if len(statements) > 1 || len(statements[0].Args) > 0 {
		return nil, statements[0].Errorf("takes no arguments, only a block in braces")
	}
	return statements[0].Block, nil
}

// RestoreVariables undoes what Caddy does to nginx's ${host} and the like, whose braces it takes
// for its own shorthands.
func RestoreVariables(text string) string {
	if !strings.Contains(text, "${http.") {
		return text
	}
	return variableRestorer().Replace(text)
}

var variableRestorer = sync.OnceValue(func() *strings.Replacer {
	var pairs []string
	for _, name := range variables.Shorthands {
		pairs = append(pairs, "$"+variables.ExpandShorthands("{"+name+"}"), "${"+name+"}")
	}
	return strings.NewReplacer(pairs...)
})

var importNote = regexp.MustCompile(`^(.*):\d+ \(import ?(.*)\)$`)

// firstImport returns the file whose import line first brought in a token, and the snippet that
// the line named, if any.
func firstImport(token caddyfile.Token) (file, snippet string) {
	if notes := importNotes(token); len(notes) > 0 {
		if note := importNote.FindStringSubmatch(notes[0]); note != nil {
			return note[1], note[2]
		}
	}
	return "", ""
}

// CaddyfileOf returns the Caddyfile that a token is in, or else the file that imported the
// token's. Caddy tells only a site's directives the Caddyfile's own name.
func CaddyfileOf(token caddyfile.Token) string {
	// If it was first imported as a snippet, that is one of the Caddyfile's own.
	if file, snippet := firstImport(token); file != "" && snippet == "" {
		return file
	}
	return token.File
}

// MostWarnings bounds the warnings about one file.
const MostWarnings = 20

// NewReader returns a reader that resolves paths against the Caddyfile's folder.
func NewReader(caddyfilePath string) *config.Reader {
	dir := filepath.Dir(caddyfilePath)
	if absolute, err := filepath.Abs(dir); err == nil {
		dir = absolute
	}
	// Caddy gives a plugin no way to add to the adapter's own warnings.
	warnings := map[string]int{}
	return config.NewReader(&nginx.Files{Dir: dir, Dialect: config.Dialect, Warn: func(at nginx.Position, message string) {
		warnings[at.File]++
		if warnings[at.File] <= MostWarnings {
			caddy.Log().Named("limits").Warn(at.String() + ": " + message)
		}
	}})
}
