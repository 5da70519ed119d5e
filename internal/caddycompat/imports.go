package caddycompat

import (
	"cmp"
	"errors"
	"fmt"
	"reflect"
	"strings"

	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"

	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/nginx"
)

// Imports has the first and the latest import line that brought in each line of a Caddyfile.
type Imports map[nginx.Position]struct{ first, latest string }

// Note records where the tokens were imported.
func (m Imports) Note(tokens []caddyfile.Token) {
	for _, token := range tokens {
		notes := importNotes(token)
		if len(notes) == 0 {
			continue
		}
		at := nginx.Position{File: token.File, Line: token.Line}
		lines := m[at]
		lines.latest, _, _ = strings.Cut(notes[len(notes)-1], " (import")
		lines.first = cmp.Or(lines.first, lines.latest)
		m[at] = lines
	}
}

// Explain adds the import lines to the error of a zone that is declared twice.
func (m Imports) Explain(err error) error {
	twice, ok := errors.AsType[*config.RedeclaredError](err)
	if !ok {
		return err
	}
	first, second := m[twice.First].first, m[twice.Second].latest
	if first == "" || second == "" || first == second {
		return err
	}
	return fmt.Errorf("%w; the two declarations come from the imports at %s and %s", err, first, second)
}

// importNotes returns Caddy's notes of the import lines that a token came through, earliest first.
func importNotes(token caddyfile.Token) (notes []string) {
	if imports := reflect.ValueOf(token).FieldByName("imports"); imports.Kind() == reflect.Slice {
		for i := range imports.Len() {
			notes = append(notes, imports.Index(i).String())
		}
	}
	return notes
}
