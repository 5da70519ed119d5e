package source

import (
	"regexp"
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/nginx"
)

func (src *Source) keepComments(name, content string) {
	if strings.Contains(content, "#") {
		src.lines[name] = strings.Split(content, "\n")
	}
}

// finalComment finds a comment after a statement, passing over any "#" inside quotes or a word.
var finalComment = regexp.MustCompile(`^(?:[^"'\\]|\\.|"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')*?[\s;{}]#(.*)$`)

// Comments returns the comments between the statement at a line and the one before it, and that at
// the end of its line, without their "#".
func (src *Source) Comments(at nginx.Position) []string {
	lines := src.lines[at.File]
	if at.Line < 1 || at.Line > len(lines) {
		return nil
	}
	var found []string
	if final := finalComment.FindStringSubmatch(lines[at.Line-1]); final != nil {
		found = append(found, final[1])
	}
	for _, line := range slices.Backward(lines[:at.Line-1]) {
		line = strings.TrimSpace(line)
		if text, isComment := strings.CutPrefix(line, "#"); isComment {
			found = append(found, text)
		} else if line != "" {
			break
		}
	}
	slices.Reverse(found)
	return slices.DeleteFunc(found, func(text string) bool { return strings.Trim(text, "#-=* \t\r") == "" })
}
