package model

import (
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/caddylimits/caddy-limits/internal/migrate/report"
	"github.com/caddylimits/caddy-limits/internal/nginx"
)

// checkCharacters finds what pasting, or saving in another encoding, has done to some directives
// and to all that is in their blocks.
func (cfg *Config) checkCharacters(directives []nginx.Statement) error {
	for _, s := range directives {
		if r, found := findRune(s.Name, func(r rune) bool { return r < ' ' || r > '~' }); found {
			return s.Errorf("no directive's name holds %U; if the line was pasted from a web page or a terminal, type it again", r)
		}
		if syntaxOf(s.Name).where == 0 && !IsLimitDirective(s.Name) && !IsDeclaration(s.Name) && s.Name != "http" {
			continue // it becomes a comment at most
		}
		if err := checkUTF8(s); err != nil {
			return err
		}
		cfg.findPastedCharacter(s)
		var err error
		if IsDeclaration(s.Name) || s.Name == "types" {
			err = checkUTF8(s.Block...)
		} else if s.Name != "include" { // a list that stays a file is read as nginx reads it
			err = cfg.checkCharacters(s.Block)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// checkUTF8 refuses the bytes that Caddy would read as U+FFFD, so that a rule would match nothing.
func checkUTF8(statements ...nginx.Statement) error {
	for _, s := range statements {
		for _, word := range append([]string{s.Name}, s.Args...) {
			if !utf8.ValidString(word) {
				return s.Errorf(`%q is not UTF-8, which a Caddyfile must be; save the file as UTF-8, or write such a byte in a regex, as \xE9`, word)
			}
		}
	}
	return nil
}

// findPastedCharacter reports a pattern that does not match what it seems to.
func (cfg *Config) findPastedCharacter(s nginx.Statement) {
	if !slices.Contains([]string{"location", "if", "rewrite", "server_name"}, s.Name) {
		return
	}
	isPasted := func(r rune) bool {
		return r > unicode.MaxASCII && unicode.In(r, unicode.Zs, unicode.Cf) || r == '“' || r == '‘'
	}
	if r, found := findRune(strings.Join(s.Args, " "), isPasted); found {
		cfg.Report.Add(report.Trap, s, "holds %U, which nginx takes for part of the text and not for a space or a quote; type the line again", r)
	}
}

func findRune(text string, matches func(rune) bool) (rune, bool) {
	for _, r := range text {
		if matches(r) {
			return r, true
		}
	}
	return 0, false
}
