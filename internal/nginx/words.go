package nginx

import "strings"

func isSpace(c byte) bool { return c == ' ' || c == '\t' || c == '\n' || c == '\r' }

// advance moves to offset end, or to the end of the text, counting lines.
func (p *parser) advance(end int) {
	end = min(end, len(p.text))
	p.line += strings.Count(p.text[p.offset:end], "\n")
	p.offset = end
}

// after returns the offset just past the next closer from offset from on, or the end of the text.
func (p *parser) after(from int, closer string) int {
	if i := strings.Index(p.text[from:], closer); i >= 0 {
		return from + i + len(closer)
	}
	return len(p.text)
}

func (p *parser) skipSpace() {
	for p.offset < len(p.text) {
		switch c := p.text[p.offset]; {
		case c == '#':
			p.advance(p.after(p.offset, "\n"))
		case c == '\n':
			p.line++
			p.offset++
		case isSpace(c):
			p.offset++
		default:
			return
		}
	}
}

// placeholderLength measures the {placeholder} at offset start; 0 means that there is none.
func (p *parser) placeholderLength(start int) int {
	if !p.lenient() {
		return 0
	}
	rest := p.text[start+1:]
	if end := strings.IndexAny(rest, " \t\r\n;{}"); end > 0 && rest[end] == '}' {
		return end + 2
	}
	return 0
}

func (p *parser) word() (string, error) {
	at := p.line
	var raw string
	if c := p.text[p.offset]; c == '"' || c == '\'' {
		end := p.closingQuote(p.offset)
		if end >= len(p.text) {
			return "", p.position(at).Errorf("the quote %c is never closed", c)
		}
		raw = p.text[p.offset+1 : end]
		p.advance(end + 1)
		if rest := p.text[p.offset:]; rest != "" && !isSpace(rest[0]) && !strings.Contains(";{)", rest[:1]) {
			return "", p.position(p.line).Errorf("unexpected %q after a quoted string; put a space between them", rest[:1])
		}
	} else {
		end, escapes := p.bareWordEnd()
		raw = p.text[p.offset:end]
		if !escapes && len(raw) <= MaxWordLength { // nor, then, a line break
			p.offset = end
			return raw, nil
		}
		p.advance(end)
	}
	if len(raw) > MaxWordLength {
		return "", p.position(at).Errorf("a word of more than %d KiB, starting %s", MaxWordLength>>10, Excerpt(raw))
	}
	return unescape(raw), nil
}

func (p *parser) closingQuote(start int) int {
	i := start + 1
	for ; i < len(p.text) && p.text[i] != p.text[start]; i++ {
		if p.text[i] == '\\' {
			i++
		}
	}
	return i
}

// bareWordEnd follows nginx: "}" and "#" do not end a word, and "${" opens no block.
func (p *parser) bareWordEnd() (end int, escapes bool) {
	text := p.text
	for i := p.offset; i < len(text); i++ {
		switch c := text[i]; {
		case !mayEndWord[c]:
		case c == '\\':
			i, escapes = i+1, true
		case c != '{' || (i == p.offset || text[i-1] != '$') && p.placeholderLength(i) == 0:
			return i, escapes
		}
	}
	return len(text), escapes
}

var mayEndWord = [256]bool{' ': true, '\t': true, '\n': true, '\r': true, ';': true, '{': true, '\\': true}

var unescaper = strings.NewReplacer(`\\`, `\`, `\"`, `"`, `\'`, `'`, `\n`, "\n", `\r`, "\r", `\t`, "\t")

func unescape(raw string) string {
	if strings.IndexByte(raw, '\\') < 0 {
		return raw
	}
	return unescaper.Replace(raw)
}

// skipLua stops at the brace that closes a Lua block, passing over Lua's strings and comments.
func (p *parser) skipLua() {
	for depth := 0; p.offset < len(p.text); {
		rest := p.text[p.offset:]
		code, comment := strings.CutPrefix(rest, "--")
		next := p.offset + 1
		switch closer := luaLongCloser(code); {
		case closer != "":
			next = p.after(p.offset, closer)
		case comment:
			next = p.after(p.offset, "\n")
		case rest[0] == '"' || rest[0] == '\'':
			next = p.closingQuote(p.offset) + 1
		case rest[0] == '{':
			depth++
		case rest[0] == '}' && depth == 0:
			return
		case rest[0] == '}':
			depth--
		}
		p.advance(next)
	}
}

// luaLongCloser returns "]==]" for text that starts with "[==[".
func luaLongCloser(text string) string {
	rest, ok := strings.CutPrefix(text, "[")
	if inner := strings.TrimLeft(rest, "="); ok && strings.HasPrefix(inner, "[") {
		return "]" + rest[:len(rest)-len(inner)] + "]"
	}
	return ""
}
