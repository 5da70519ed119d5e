package pattern

import (
	"math"
	"regexp/syntax"
)

// literal is text that a match must contain, in upper or lower case.
type literal struct {
	text string // in lower case

	// These are set if the pattern has \b next to the literal. They keep a header
	// made of many bot names run together from running each of those patterns.
	boundaryBefore, boundaryAfter bool
}

// foundAt reports whether the literal is in text at start.
func (l *literal) foundAt(text string, start int) bool {
	end := start + len(l.text)
	if start < 0 || end > len(text) {
		return false
	}
	for i := range len(l.text) {
		if lower(text[start+i]) != l.text[i] {
			return false
		}
	}
	return (!l.boundaryBefore || isBoundary(text, start)) && (!l.boundaryAfter || isBoundary(text, end))
}

func isBoundary(text string, at int) bool {
	return (at > 0 && syntax.IsWordChar(rune(text[at-1]))) != (at < len(text) && syntax.IsWordChar(rune(text[at])))
}

// requiredLiterals returns literals such that every match of re contains at
// least one of them, or nil if it finds none.
func requiredLiterals(re *syntax.Regexp) []literal {
	switch re.Op {
	case syntax.OpLiteral:
		return []literal{{text: Lower(decodeBytes(string(re.Rune)))}}
	case syntax.OpCapture, syntax.OpPlus:
		return requiredLiterals(re.Sub[0])
	case syntax.OpRepeat:
		if re.Min > 0 {
			return requiredLiterals(re.Sub[0])
		}
	case syntax.OpConcat:
		var best []literal
		for i, part := range re.Sub {
			literals := requiredLiterals(part)
			if part.Op == syntax.OpLiteral {
				literals[0].boundaryBefore = i > 0 && re.Sub[i-1].Op == syntax.OpWordBoundary
				literals[0].boundaryAfter = i+1 < len(re.Sub) && re.Sub[i+1].Op == syntax.OpWordBoundary
			}
			if literals != nil && (best == nil || shortest(literals) > shortest(best)) {
				best = literals
			}
		}
		return best
	case syntax.OpAlternate:
		var all []literal
		for _, branch := range re.Sub {
			literals := requiredLiterals(branch)
			if literals == nil {
				return nil
			}
			all = append(all, literals...)
		}
		return all
	default:
	}
	return nil
}

// unbounded is the reach of a pattern whose matches may start anywhere.
const unbounded = math.MaxInt32

// reachFromEnd returns how many of a text's last bytes can hold a match of re. It is small for the
// commonest kind of location, such as \.(css|js)$.
func reachFromEnd(re *syntax.Regexp) int {
	if re.Op != syntax.OpConcat || re.Sub[len(re.Sub)-1].Op != syntax.OpEndText {
		return unbounded
	}
	return int(min(longestMatch(re)+1, unbounded)) // PCRE's $ also matches before a final newline
}

func longestMatch(re *syntax.Regexp) (length int64) {
	switch re.Op {
	case syntax.OpLiteral:
		return int64(len(re.Rune))
	case syntax.OpCharClass, syntax.OpAnyChar, syntax.OpAnyCharNotNL:
		return 1
	case syntax.OpStar, syntax.OpPlus, syntax.OpRepeat:
		return unbounded
	default:
		for _, sub := range re.Sub {
			if re.Op == syntax.OpAlternate {
				length = max(length, longestMatch(sub))
			} else {
				length += longestMatch(sub)
			}
		}
		return min(length, unbounded)
	}
}

func shortest(literals []literal) int {
	length := math.MaxInt
	for _, literal := range literals {
		length = min(length, len(literal.text))
	}
	return length
}
