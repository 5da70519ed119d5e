package nginx

import (
	"strings"
)

// Limits on what is read, far above any real configuration.
const (
	MaxNesting    = 64
	MaxWordLength = 64 << 10
	MaxStatements = 10_000_000
)

// Dialect says how text is read. Its zero value is nginx's own strict syntax.
type Dialect struct {
	// EndsAtLineBreak makes semicolons optional. It is asked whether the words read so far
	// are a whole statement of the given block, now that a later line starts with next.
	// With it set, a Caddy placeholder such as {client_ip} is also part of a word.
	EndsAtLineBreak func(block string, words []string, next string) bool
	// Locate, if set, maps a line of the text to where it came from.
	Locate func(line int) Position
}

// Parse reads the statements of a file. block names the directive whose braces the text
// stands in, if that matters to the dialect.
func Parse(file, text, block string, dialect Dialect) ([]Statement, error) {
	p := parser{Dialect: dialect, file: file, text: text, line: 1}
	if err := p.checkText(); err != nil {
		return nil, err
	}
	return p.statements(block, 0, 0)
}

// Scan is Parse for a file too long to hold as statements. It calls visit with each in turn.
// The statement and its Args are good only until visit returns.
func Scan(file, text, block string, dialect Dialect, visit func(*Statement) error) error {
	p := parser{Dialect: dialect, file: file, text: text, line: 1}
	if err := p.checkText(); err != nil {
		return err
	}
	return p.scan(block, 0, 0, visit)
}

func (p *parser) checkText() error {
	if nul := strings.IndexByte(p.text, 0); nul >= 0 {
		return p.position(1 + strings.Count(p.text[:nul], "\n")).Errorf("a NUL byte: this is not text; save the file as UTF-8")
	}
	return nil
}

type parser struct {
	Dialect
	file, text   string
	offset, line int
	count        int
	words        []string // backs every statement's Args, to spare an allocation each
}

func (p *parser) position(line int) Position {
	if p.Locate != nil {
		return p.Locate(line)
	}
	return Position{p.file, line}
}

func (p *parser) lenient() bool { return p.EndsAtLineBreak != nil }

// statements collects what scan reads.
func (p *parser) statements(block string, depth, opened int) ([]Statement, error) {
	list := []Statement{}
	err := p.scan(block, depth, opened, func(s *Statement) error {
		s.Args = p.keep(s.Args)
		list = append(list, *s)
		return nil
	})
	if err != nil {
		return nil, err
	}
	return list, nil
}

// scan reads up to the brace that closes the block opened at line opened, or to the end
// of the text at depth 0.
func (p *parser) scan(block string, depth, opened int, visit func(*Statement) error) error {
	var s Statement
	var words []string
	var firstLine, lastLine int
	// finish ends the statement at a ";", a "{", or with 0 where neither is written.
	finish := func(closer byte) error {
		if len(words) == 0 {
			return nil
		}
		s = Statement{At: p.position(firstLine), Name: words[0], Args: words[1:], Loose: closer == 0 && lastLine > firstLine}
		words = words[:0]
		p.count++
		if p.count > MaxStatements {
			return s.At.Errorf("more than %d statements", MaxStatements)
		}
		if closer == '{' {
			if err := p.block(&s, depth+1, firstLine); err != nil {
				return err
			}
		}
		return visit(&s)
	}
	for {
		p.skipSpace()
		var err error
		switch atEnd := p.offset == len(p.text); {
		case atEnd || p.text[p.offset] == '}':
			if len(words) > 0 && !p.lenient() {
				return p.position(firstLine).Errorf("%s: the statement lacks its \";\"", Excerpt(words[0]))
			}
			if err := finish(0); err != nil {
				return err
			}
			return p.closeBlock(block, atEnd, depth, opened)
		case p.text[p.offset] == ';':
			if len(words) == 0 && !p.lenient() {
				return p.position(p.line).Errorf(`unexpected ";"`)
			}
			p.offset++
			err = finish(';')
		case p.text[p.offset] == '{' && p.placeholderLength(p.offset) == 0:
			if len(words) == 0 {
				return p.position(p.line).Errorf(`unexpected "{": a block needs a directive before it`)
			}
			p.offset++
			err = finish('{')
		default:
			line := p.line
			var word string
			if word, err = p.word(); err != nil {
				return err
			}
			if len(words) > 0 && line > lastLine && p.lenient() && p.EndsAtLineBreak(block, words, word) {
				err = finish(0)
			}
			if len(words) == 0 {
				firstLine = line
			}
			words, lastLine = append(words, word), p.line
		}
		if err != nil {
			return err
		}
	}
}

func (p *parser) block(s *Statement, depth, opened int) (err error) {
	if depth > MaxNesting {
		return s.Errorf("blocks are nested more than %d deep", MaxNesting)
	}
	if strings.HasSuffix(s.Name, "_by_lua_block") {
		s.Block = []Statement{}
		p.skipLua()
		return p.closeBlock(s.Name, p.offset == len(p.text), depth, opened)
	}
	s.Block, err = p.statements(s.Name, depth, opened)
	return err
}

func (p *parser) closeBlock(block string, atEnd bool, depth, opened int) error {
	switch {
	case atEnd && depth > 0:
		return p.position(opened).Errorf(`%s: the block lacks its closing "}"`, Excerpt(block))
	case !atEnd && depth == 0:
		return p.position(p.line).Errorf(`unexpected "}": no block is open`)
	case !atEnd:
		p.offset++
	}
	return nil
}

func (p *parser) keep(words []string) []string {
	if len(words) > cap(p.words)-len(p.words) {
		p.words = make([]string, 0, max(len(words), min(4096, 8+2*cap(p.words))))
	}
	start := len(p.words)
	p.words = append(p.words, words...)
	return p.words[start:len(p.words):len(p.words)]
}
