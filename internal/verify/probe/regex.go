package probe

import (
	"regexp"
	"regexp/syntax"
	"slices"
	"strings"
)

// maxSamples bounds the texts made for one regex, and so the branches of it that are tried.
const maxSamples = 24

var (
	// What Go's parser lacks only narrows a match, or is another spelling.
	assertion  = regexp.MustCompile(`^\(\?<?[=!]`)
	pcreSyntax = strings.NewReplacer(`\\`, `\\`, `\+`, `\+`, `\*`, `\*`, `\?`, `\?`, `(?>`, `(?:`, `++`, `+`, `*+`, `*`, `?+`, `?`, `\h`, ` `, `\Z`, `$`, `\C`, `.`, `\K`, ``)
)

// samples returns texts that a PCRE regex probably matches, one for each of its branches.
func samples(expr string) []string {
	tree, err := syntax.Parse(pcreSyntax.Replace(withoutAssertions(expr)), syntax.Perl)
	if err != nil {
		return nil
	}
	return sampleTree(tree)
}

func withoutAssertions(expr string) string {
	var out strings.Builder
	depth := 0 // of parentheses inside an assertion
	for i := 0; i < len(expr); i++ {
		token := expr[i : i+1]
		if token == `\` && i+1 < len(expr) {
			token = expr[i : i+2]
			i++
		}
		switch {
		case token == "(" && (depth > 0 || assertion.MatchString(expr[i:])):
			depth++
		case token == ")" && depth > 0:
			depth--
		case depth == 0:
			out.WriteString(token)
		}
	}
	return out.String()
}

func sampleTree(tree *syntax.Regexp) (texts []string) {
	switch tree.Op {
	case syntax.OpLiteral:
		if tree.Flags&syntax.FoldCase != 0 {
			return []string{strings.ToLower(string(tree.Rune))}
		}
		return []string{string(tree.Rune)}
	case syntax.OpCharClass:
		return sampleClass(tree.Rune)
	case syntax.OpAnyChar, syntax.OpAnyCharNotNL:
		return []string{"a"}
	case syntax.OpCapture, syntax.OpPlus:
		return sampleTree(tree.Sub[0])
	case syntax.OpStar, syntax.OpQuest:
		texts = append(sampleTree(tree.Sub[0]), "")
	case syntax.OpRepeat:
		for _, text := range sampleTree(tree.Sub[0]) {
			if count := max(tree.Min, min(1, tree.Max)); len(text)*count <= longestSample {
				texts = append(texts, strings.Repeat(text, count))
			}
		}
	case syntax.OpAlternate:
		for _, branch := range tree.Sub {
			texts = append(texts, sampleTree(branch)...)
		}
	case syntax.OpConcat:
		return sampleSequence(tree.Sub)
	default:
		return []string{""}
	}
	return texts[:min(len(texts), maxSamples)]
}

const longestSample = 2000

// sampleSequence uses each sample of each part at least once, but not every combination.
func sampleSequence(parts []*syntax.Regexp) []string {
	texts := []string{""}
	for _, part := range parts {
		endings := sampleTree(part)
		if len(endings) == 0 {
			return nil
		}
		longer := make([]string, max(len(texts), len(endings)))
		for i := range longer {
			longer[i] = texts[i%len(texts)] + endings[i%len(endings)]
		}
		texts = longer
	}
	return texts
}

// sampleClass prefers characters that are common in paths. The parser turns a|b into a class,
// so a small one gives all of its members.
func sampleClass(ranges []rune) (texts []string) {
	for _, c := range "a1bcdefghijklmnopqrstuvwxyz234567890ABCDEFGHIJKLMNOPQRSTUVWXYZ-_./~=&,;: " {
		for pair := range slices.Chunk(ranges, 2) {
			if pair[0] <= c && c <= pair[1] {
				texts = append(texts, string(c))
			}
		}
	}
	if len(texts) > 3 {
		return texts[:1]
	}
	if len(texts) == 0 && len(ranges) > 0 {
		return []string{string(ranges[0])}
	}
	return texts
}
