package emit

import (
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
)

func FuzzQuote(f *testing.F) {
	for _, word := range []string{"", "a b", "{", "}", "{$HOME}", "{$}", "#a", `a"b`, "a`b", "\"`", `a\`, `\"`, "<<EOF", `\<a`, "a\nb", "a\rb", "{host}", `\{a\}`, "\u00a0"} {
		f.Add(word)
	}
	f.Fuzz(func(t *testing.T, word string) {
		if !utf8.ValidString(word) {
			return // Caddy reads its input as UTF-8
		}
		blocks, err := caddyfile.Parse("Caddyfile", []byte(Text(Nodes(Block(Nodes(Line("a", word, "z")), "site")))))
		if err != nil || len(blocks) != 1 || len(blocks[0].Segments) != 1 || len(blocks[0].Segments[0]) != 3 {
			t.Fatalf("%q as %s: %v, %v", word, quote(word), blocks, err)
		}
		unspellable := strings.Contains(word, "`") && backslashesBeforeQuote.MatchString(word)
		if got := blocks[0].Segments[0][1].Text; got != word && !unspellable {
			t.Fatalf("%q as %s is read as %q", word, quote(word), got)
		}
	})
}
