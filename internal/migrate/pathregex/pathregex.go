// Package pathregex answers cautious questions about the paths that a regex can match. Where the
// answer is not certain, it is the one that makes the Caddyfile longer, never the one that makes it wrong.
package pathregex

import (
	"regexp"
	resyntax "regexp/syntax"
	"slices"
	"strings"
	"unicode/utf8"
)

// MatchesAll reports whether a regex is one of the usual spellings of "any path".
func MatchesAll(expr string) bool {
	return slices.Contains([]string{"", "/", ".", ".*", ".+", "(.*)", "(.+)", "/.*", "/(.*)", "/?(.*)", "(/.*)"},
		strings.TrimSuffix(strings.TrimPrefix(expr, "^"), "$")) && !slices.Contains([]string{"^$", "^/$", "/$", "^.$"}, expr)
}

// literalExclusion is a lookahead such as (?!well-known). Without it a regex matches more, and
// more text never turns its failure into a match.
var literalExclusion = regexp.MustCompile(`\(\?!(?:[\w/|-]|\\[./-])*\)`)

func parseRegex(expr string, ignoreCase bool) *resyntax.Regexp {
	flags := resyntax.Perl
	if ignoreCase {
		flags |= resyntax.FoldCase
	}
	re, err := resyntax.Parse(literalExclusion.ReplaceAllString(expr, ""), flags)
	if err != nil {
		return nil
	}
	return re
}

// AnchoredPrefix returns text that every matching path starts with.
func AnchoredPrefix(expr string) string {
	re := parseRegex(expr, false)
	if re == nil || re.Op != resyntax.OpConcat || re.Sub[0].Op != resyntax.OpBeginText || re.Sub[1].Op != resyntax.OpLiteral {
		return ""
	}
	if re.Sub[1].Flags&resyntax.FoldCase != 0 {
		return ""
	}
	return string(re.Sub[1].Rune)
}

// automaton runs a regex from any of its states, which stands for any text before.
type automaton struct{ *resyntax.Prog }

func newAutomaton(expr string, ignoreCase bool) (automaton, bool) {
	re := parseRegex(expr, ignoreCase)
	if re == nil {
		return automaton{}, false
	}
	prog, err := resyntax.Compile(re.Simplify())
	return automaton{prog}, err == nil
}

// afterSlash returns each state that the regex can be in just after a "/".
func (a automaton) afterSlash() []uint32 {
	states := []uint32{uint32(a.Start)}
	for i := range a.Inst {
		if a.consumes(uint32(i), '/') {
			states = append(states, a.Inst[i].Out)
		}
	}
	return states
}

func (a automaton) consumes(state uint32, r rune) bool {
	inst := &a.Inst[state]
	return inst.Op == resyntax.InstRuneAny || inst.Op == resyntax.InstRuneAnyNotNL ||
		(inst.Op == resyntax.InstRune || inst.Op == resyntax.InstRune1) && inst.MatchRune(r)
}

// matchesFrom reports whether a match goes on from state in rest, the end of a path, or starts there.
func (a automaton) matchesFrom(state uint32, rest string) bool {
	states, before := []uint32{state}, '/'
	for {
		r, size := utf8.DecodeRuneInString(rest)
		if size == 0 {
			r = -1
		}
		var next []uint32
		seen := map[uint32]bool{}
		for states = append(states, uint32(a.Start)); len(states) > 0; {
			state, states = states[len(states)-1], states[:len(states)-1]
			if seen[state] {
				continue
			}
			seen[state] = true
			switch inst := &a.Inst[state]; inst.Op {
			case resyntax.InstMatch:
				return true
			case resyntax.InstAlt, resyntax.InstAltMatch:
				states = append(states, inst.Out, inst.Arg)
			case resyntax.InstCapture, resyntax.InstNop:
				states = append(states, inst.Out)
			case resyntax.InstEmptyWidth:
				if inst.MatchEmptyWidth(before, r) {
					states = append(states, inst.Out)
				}
			default:
				if size > 0 && a.consumes(state, r) {
					next = append(next, inst.Out)
				}
			}
		}
		if size == 0 {
			return false
		}
		states, before, rest = next, r, rest[size:]
	}
}

// MayNoticeFile reports whether a regex may judge some folder's path and the path of the
// named file in that folder differently.
func MayNoticeFile(expr string, ignoreCase bool, name string) bool {
	a, ok := newAutomaton(expr, ignoreCase)
	return !ok || slices.ContainsFunc(a.afterSlash(), func(state uint32) bool {
		return a.matchesFrom(state, "") != a.matchesFrom(state, name)
	})
}

// MayMatchFolder reports whether a regex may match a path that ends in "/".
func MayMatchFolder(expr string, ignoreCase bool) bool {
	a, ok := newAutomaton(expr, ignoreCase)
	return !ok || !endsAtEnd(parseRegex(expr, ignoreCase)) ||
		slices.ContainsFunc(a.afterSlash(), func(state uint32) bool { return a.matchesFrom(state, "") })
}

// MayStartWith reports whether a regex may match a path that starts with prefix.
func MayStartWith(expr string, ignoreCase bool, prefix string) bool {
	a, ok := newAutomaton(expr, ignoreCase)
	if !ok || a.StartCond()&resyntax.EmptyBeginText == 0 {
		return true
	}
	seen := map[[2]int]bool{}
	var survives func(state uint32, at int) bool // takes every assertion for true
	survives = func(state uint32, at int) bool {
		if seen[[2]int{int(state), at}] {
			return false
		}
		seen[[2]int{int(state), at}] = true
		switch inst := &a.Inst[state]; {
		case at == len(prefix) || prefix[at] >= utf8.RuneSelf || inst.Op == resyntax.InstMatch:
			return true
		case inst.Op == resyntax.InstAlt || inst.Op == resyntax.InstAltMatch:
			return survives(inst.Out, at) || survives(inst.Arg, at)
		case inst.Op == resyntax.InstCapture || inst.Op == resyntax.InstNop || inst.Op == resyntax.InstEmptyWidth:
			return survives(inst.Out, at)
		default:
			return a.consumes(state, rune(prefix[at])) && survives(inst.Out, at+1)
		}
	}
	return survives(uint32(a.Start), 0)
}

func endsAtEnd(re *resyntax.Regexp) bool {
	switch re.Op {
	case resyntax.OpConcat, resyntax.OpCapture:
		return endsAtEnd(re.Sub[len(re.Sub)-1])
	case resyntax.OpAlternate:
		return !slices.ContainsFunc(re.Sub, func(sub *resyntax.Regexp) bool { return !endsAtEnd(sub) })
	}
	return re.Op == resyntax.OpEndText
}
