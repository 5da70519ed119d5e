package pattern

import (
	"errors"
	"fmt"
	"regexp"
	"regexp/syntax"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"
)

// ranges is a set of characters, as pairs of first and last.
type ranges []rune

const (
	octalDigits   = "01234567"
	decimalDigits = "0123456789"
	hexDigits     = "0123456789abcdefABCDEF"
)

// escapeClasses holds \d and its like. Go's \s lacks the vertical tab, and its
// \v is nothing else.
var escapeClasses = map[rune]ranges{
	'd': {'0', '9'},
	'w': {'0', '9', 'A', 'Z', '_', '_', 'a', 'z'},
	's': {'\t', '\r', ' ', ' '},
	'v': {'\n', '\r', 0x85, 0x85, 0x2028, 0x2029},
	'h': {
		'\t', '\t', ' ', ' ', 0xA0, 0xA0, 0x1680, 0x1680, 0x180E, 0x180E,
		0x2000, 0x200A, 0x202F, 0x202F, 0x205F, 0x205F, 0x3000, 0x3000,
	},
}

var controlEscapes = map[rune]rune{'a': '\a', 'b': '\b', 'e': 0x1B, 'f': '\f', 'n': '\n', 'r': '\r', 't': '\t'}

var posixClass = regexp.MustCompile(`^\[:\^?[a-z]+:\]`)

// class translates what follows "[".
func (t *translator) class() error {
	negated := t.take("^")
	var all ranges
	for first := true; first || !t.take("]"); first = false {
		if t.take(`\Q`) {
			for t.rest != "" && !t.take(`\E`) {
				c := t.next()
				all = append(all, c, c)
			}
			continue
		}
		member, err := t.classMember()
		if err != nil {
			return err
		}
		if low, ok := single(member); ok && !strings.HasPrefix(t.rest, "-]") && t.take("-") {
			if member, err = t.rangeFrom(low); err != nil {
				return err
			}
		}
		all = append(all, member...)
	}
	t.writeClass(all, negated)
	return nil
}

func (t *translator) rangeFrom(low rune) (ranges, error) {
	member, err := t.classMember()
	if err != nil {
		return nil, err
	}
	high, ok := single(member)
	if !ok { // [a-\d] is a, a hyphen or a digit
		return append(ranges{low, low, '-', '-'}, member...), nil
	}
	if high < low {
		return nil, fmt.Errorf("the range %q-%q runs backwards", low, high)
	}
	return ranges{low, high}, nil
}

func (t *translator) classMember() (ranges, error) {
	if t.rest == "" || t.rest == `\` {
		return nil, errors.New(`missing "]"`)
	}
	if name := posixClass.FindString(t.rest); name != "" {
		t.take(name)
		return namedClass(name)
	}
	if t.take(`\`) {
		return t.escapedRanges()
	}
	c := t.next()
	return ranges{c, c}, nil
}

// escapedRanges reads an escape that stands for one character or a set of them.
func (t *translator) escapedRanges() (ranges, error) {
	if digits := leading(t.rest, octalDigits, 3); digits != "" {
		t.take(digits)
		return t.numbered(digits, 8)
	}
	c := t.next()
	if control, ok := controlEscapes[c]; ok {
		return ranges{control, control}, nil
	}
	switch {
	case c >= utf8.RuneSelf || !unicode.IsLetter(c):
		return ranges{c, c}, nil
	case escapeClasses[c] != nil:
		return escapeClasses[c], nil
	case escapeClasses[unicode.ToLower(c)] != nil:
		return escapeClasses[unicode.ToLower(c)].complement(), nil
	case c == 'o' && t.take("{"):
		return t.braced(8)
	case c == 'x' && t.take("{"):
		return t.braced(16)
	case c == 'x':
		digits := leading(t.rest, hexDigits, 2)
		t.take(digits)
		return t.numbered("0"+digits, 16)
	case c == 'c' && t.rest != "" && t.rest[0] < utf8.RuneSelf:
		control := unicode.ToUpper(t.next()) ^ 0x40
		return ranges{control, control}, nil
	case c == 'C':
		return nil, errors.New(`\C, any one byte, cannot be used in a class or with (*UTF8)`)
	case (c == 'p' || c == 'P') && t.rest != "":
		return t.property(c)
	}
	return nil, fmt.Errorf(`\%c is not supported; for the letter itself, drop the backslash`, c)
}

func (t *translator) property(letter rune) (ranges, error) {
	if !t.take("{") {
		return namedClass(fmt.Sprintf(`\%c%c`, letter, t.next()))
	}
	name, err := t.until("}")
	if err != nil {
		return nil, err
	}
	return namedClass(fmt.Sprintf(`\%c{%s}`, letter, name))
}

func (t *translator) braced(base int) (ranges, error) {
	digits, err := t.until("}")
	if err != nil {
		return nil, err
	}
	return t.numbered(digits, base)
}

func (t *translator) numbered(digits string, base int) (ranges, error) {
	code, err := strconv.ParseInt(digits, base, 32)
	if err != nil || code < 0 || code > int64(t.maxChar()) {
		return nil, fmt.Errorf("%q is not a character code; codes above ff need (*UTF8) at the start", digits)
	}
	return ranges{rune(code), rune(code)}, nil
}

// namedClass looks up [:alpha:] or \p{Greek} in Go's tables.
func namedClass(name string) (ranges, error) {
	tree, err := syntax.Parse("["+name+"]", syntax.Perl)
	switch {
	case err != nil:
		return nil, fmt.Errorf("unknown class %s", name)
	case tree.Op == syntax.OpAnyChar:
		return ranges{0, unicode.MaxRune}, nil
	case tree.Op == syntax.OpLiteral:
		return ranges{tree.Rune[0], tree.Rune[0]}, nil
	}
	return tree.Rune, nil
}

func (t *translator) maxChar() rune {
	if t.utf8 {
		return unicode.MaxRune
	}
	return 0xFF
}

func (t *translator) writeClass(members ranges, negated bool) {
	t.write("[")
	if negated {
		t.write("^")
	}
	start := len(t.out)
	t.writeRanges(members)
	if len(t.out) == start { // no byte is a member, and "[]" is not a class
		t.write(`\x{e000}`)
	}
	t.write("]")
}

func (t *translator) writeRanges(members ranges) {
	write := func(low, high rune) {
		if low <= high {
			t.writeChar(low)
			t.write("-")
			t.writeChar(high)
		}
	}
	for i := 0; i+1 < len(members); i += 2 {
		// ASCII and the encoded bytes are far apart, with cased letters between them.
		write(members[i], min(members[i+1], unicode.MaxASCII))
		write(max(members[i], utf8.RuneSelf), min(members[i+1], t.maxChar()))
	}
}

// complement returns every other character. r must be sorted.
func (r ranges) complement() ranges {
	others := ranges{0}
	for i := 0; i+1 < len(r); i += 2 {
		others = append(others, r[i]-1, r[i+1]+1)
	}
	return append(others, unicode.MaxRune)
}

func single(r ranges) (rune, bool) {
	if len(r) == 2 && r[0] == r[1] {
		return r[0], true
	}
	return 0, false
}
