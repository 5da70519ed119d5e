package pattern

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"
)

// target is what a translation is for.
type target int

const (
	forLinear target = iota
	forBacktracking
	// forLiterals gives Go's syntax for an expression that matches at least what
	// the original does. It is only parsed, to find the required literals.
	forLiterals
)

// translator rewrites PCRE into the syntax that both engines read alike.
// Whatever they would read differently from PCRE is spelled out or refused.
type translator struct {
	rest   string // not yet read
	out    []byte
	target target

	names         []string // the output's groups are unnamed, so they count as PCRE's do
	utf8          bool
	multiline     bool // (?m) has been seen
	hasLineAnchor bool
	extended      bool // (?x) is in force
	open          []openGroup
}

// openGroup is a group whose ")" has not been read yet.
type openGroup struct {
	outerExtended bool // (?x) is in force outside it
	lookaround    bool
}

var (
	groupName     = regexp.MustCompile(`^[A-Za-z_]\w*$`)
	lookCondition = regexp.MustCompile(`^\?\(\?<?[=!]`)
	groupFlags    = regexp.MustCompile(`^\?([imsxUJ]*)(?:-([imsxUJ]*))?([:)])`)
)

func translate(expr string, ignoreCase bool, target target) (*translator, error) {
	t := &translator{rest: expr, out: make([]byte, 0, len(expr)+8), target: target, names: []string{""}}
	t.utf8 = t.take("(*UTF8)") || t.take("(*UTF)")
	if ignoreCase {
		t.write("(?i)")
	}
	for t.rest != "" {
		if err := t.item(); err != nil {
			return nil, err
		}
	}
	return t, nil
}

func (t *translator) item() error {
	switch c := t.next(); {
	case c == '\\':
		return t.escape()
	case c == '[':
		return t.class()
	case c == '(':
		return t.startGroup()
	case c == ')':
		return t.endGroup()
	case c == '$':
		t.writeAnchor(`$`, `(?:$|(?=\n\z))`)
	case c == '^' && t.multiline:
		t.writeAnchor(`^`, `(?:\A|^(?!\z))`)
	case t.extended && c == '#':
		_, t.rest, _ = strings.Cut(t.rest, "\n")
	case t.extended && (c == ' ' || '\t' <= c && c <= '\r'):
	case c >= utf8.RuneSelf:
		t.writeChar(c)
	default:
		t.out = utf8.AppendRune(t.out, c)
	}
	return nil
}

// writeAnchor writes an anchor whose plain form is right only for text that
// does not end in a newline.
func (t *translator) writeAnchor(plain, exact string) {
	t.hasLineAnchor = true
	if t.target == forBacktracking {
		t.write(exact)
	} else {
		t.write(plain)
	}
}

func (t *translator) endGroup() error {
	if len(t.open) == 0 {
		return errors.New(`")" closes no group`)
	}
	group := t.open[len(t.open)-1]
	t.extended, t.open = group.outerExtended, t.open[:len(t.open)-1]
	t.write(")")
	if group.lookaround && t.target == forLiterals {
		t.write("{0}")
	}
	return nil
}

func (t *translator) startGroup() error {
	if t.take("?#") {
		_, err := t.until(")")
		return err
	}
	if t.take("?P=") {
		return t.backReference(")")
	}
	t.open = append(t.open, openGroup{outerExtended: t.extended})
	if !strings.HasPrefix(t.rest, "?") && !strings.HasPrefix(t.rest, "*") {
		t.names = append(t.names, "")
		t.write("(")
		return nil
	}
	for _, kind := range []string{"?:", "?=", "?!", "?<=", "?<!", "?>"} {
		if !t.take(kind) {
			continue
		}
		t.open[len(t.open)-1].lookaround = strings.ContainsAny(kind, "=!")
		if t.target == forLiterals {
			kind = "?:"
		}
		t.write("(" + kind)
		return nil
	}
	switch {
	case t.take("?P<"), t.take("?<"):
		return t.namedGroup(">")
	case t.take("?'"):
		return t.namedGroup("'")
	case lookCondition.MatchString(t.rest):
		t.take("?")
		t.write("(?")
		return nil
	case t.take("?("):
		number, err := t.groupNumber(")")
		t.write("(?(" + strconv.Itoa(number) + ")")
		return err
	}
	return t.flags()
}

func (t *translator) namedGroup(end string) error {
	name, err := t.until(end)
	if err != nil {
		return err
	}
	if !groupName.MatchString(name) {
		return fmt.Errorf("%q is not a group name; use letters, digits and _", name)
	}
	if slices.Contains(t.names, name) {
		return fmt.Errorf("two groups are named %q", name)
	}
	t.names = append(t.names, name)
	t.write("(")
	return nil
}

// flags reads the rest of (?i) or (?i: and their like.
func (t *translator) flags() error {
	found := groupFlags.FindStringSubmatch(t.rest)
	if found == nil {
		return fmt.Errorf("%#q is not supported; write the expression without recursion, branch resets and verbs",
			"("+t.rest[:min(len(t.rest), 2)])
	}
	t.take(found[0])
	on, off, end := found[1], found[2], found[3]
	t.multiline = t.multiline || strings.Contains(on, "m")
	t.extended = (t.extended || strings.Contains(on, "x")) && !strings.Contains(off, "x")
	if end == ")" {
		t.open = t.open[:len(t.open)-1]
	}
	flags := strings.TrimSuffix(strings.NewReplacer("x", "", "J", "").Replace(on+"-"+off), "-")
	if flags != "" || end == ":" {
		t.write("(?" + flags + end)
	}
	return nil
}

// escape translates what follows a backslash outside a class.
func (t *translator) escape() error {
	if t.rest == "" {
		return errors.New("it ends in a backslash")
	}
	switch c := t.rest[0]; {
	case c == 'b', c == 'B', c == 'A', c == 'z':
		t.out = append(t.out, '\\', c)
		t.next()
	case t.take("G"):
		t.write(`\A`)
	case t.take("Z"):
		t.writeAnchor(`\z`, `(?=\n?\z)`)
	case !t.utf8 && t.take("C"):
		t.write(`[\s\S]`)
	case t.take("N"):
		t.write(`[^\n]`)
	case t.take("R"):
		t.write(`(?>\r\n|[`)
		t.writeRanges(escapeClasses['v'])
		t.write(`])`)
	case t.take("Q"):
		for t.rest != "" && !t.take(`\E`) {
			t.writeChar(t.next())
		}
	case t.take("E"), t.take("K"): // \K moves only the start of group 0, which nginx cannot name
	case t.take("k<"):
		return t.backReference(">")
	case t.take("k'"):
		return t.backReference("'")
	case t.take("k{"), t.take("g{"):
		return t.backReference("}")
	case t.take("g"), t.atNumberedReference():
		return t.backReference("")
	default:
		return t.escapedCharacters()
	}
	return nil
}

func (t *translator) escapedCharacters() error {
	ranges, err := t.escapedRanges()
	if err != nil {
		return err
	}
	if c, ok := single(ranges); ok {
		t.writeChar(c)
		return nil
	}
	t.write("(?-i:") // \p{Lu} means capitals even where case is ignored
	t.writeClass(ranges, false)
	t.write(")")
	return nil
}

// atNumberedReference tells \1 and \12 with twelve groups from the octal \12.
func (t *translator) atNumberedReference() bool {
	digits := leading(t.rest, decimalDigits, len(t.rest))
	if digits == "" || digits[0] == '0' {
		return false
	}
	number, _ := strconv.Atoi(digits)
	return number < 10 || digits[0] >= '8' || number < len(t.names)
}

func (t *translator) backReference(end string) error {
	number, err := t.groupNumber(end)
	// Go would read \12 as octal; it rejects \k.
	t.write(`\k<` + strconv.Itoa(number) + ">")
	return err
}

// groupNumber reads a group's name or number, up to end or else the last digit.
func (t *translator) groupNumber(end string) (int, error) {
	var name string
	if end == "" {
		name = leading(t.rest, "-", 1)
		name += leading(t.rest[len(name):], decimalDigits, len(t.rest))
		t.take(name)
	} else {
		var err error
		if name, err = t.until(end); err != nil {
			return 0, err
		}
	}
	number, err := strconv.Atoi(name)
	if err != nil {
		number = slices.Index(t.names, strings.Trim(name, "<>'"))
	} else if number < 0 {
		number += len(t.names)
	}
	if number <= 0 {
		return 0, fmt.Errorf("it refers to %q, which is no earlier group", name)
	}
	return number, nil
}

// next reads one byte, or one character under (*UTF8). There must be one.
func (t *translator) next() rune {
	c, size := rune(t.rest[0]), 1
	if t.utf8 {
		c, size = utf8.DecodeRuneInString(t.rest)
	}
	t.rest = t.rest[size:]
	return c
}

func (t *translator) take(prefix string) (found bool) {
	t.rest, found = strings.CutPrefix(t.rest, prefix)
	return found
}

func (t *translator) until(end string) (string, error) {
	text, rest, found := strings.Cut(t.rest, end)
	if !found {
		return "", fmt.Errorf("missing %q", end)
	}
	t.rest = rest
	return text, nil
}

func (t *translator) write(text string) { t.out = append(t.out, text...) }

// writeChar writes c so that it means itself, in a class or outside.
func (t *translator) writeChar(c rune) {
	if !t.utf8 {
		c = encodeByte(c)
	}
	t.out = fmt.Appendf(t.out, `\x{%x}`, c)
}

// leading returns the start of s that consists of chars, at most limit bytes.
func leading(s, chars string, limit int) string {
	return s[:min(limit, len(s)-len(strings.TrimLeft(s, chars)))]
}
