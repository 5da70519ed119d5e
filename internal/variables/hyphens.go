package variables

import (
	"fmt"
	"regexp"
	"strings"
)

// A hyphen ends a variable's name, so nginx reads $http_x-api-key as the header X and then the text
// "-api-key". The author almost always meant the header X-Api-Key.
var (
	hyphenated     = regexp.MustCompile(`(?i)\$((?:http|arg|cookie)_\w+)((?:-\w+)+)`)
	loneHyphenated = regexp.MustCompile(`(?i)^\$(?:arg|cookie)_[\w-]+$`)
)

// mayHaveHyphens reports whether a name in braces may go on after a hyphen, as ${arg_my-action} does.
func mayHaveHyphens(name string) bool {
	name = strings.ToLower(name)
	return strings.HasPrefix(name, "arg_") || strings.HasPrefix(name, "cookie_")
}

func isFieldRune(r rune) bool { return r == '-' || isNameRune(r) }

// checkHyphens refuses a name that a hyphen seems to cut short. It looks at arguments and cookies
// only in a key, where that would put all clients under one.
func checkHyphens(text string, isKey bool) error {
	for _, found := range hyphenated.FindAllStringSubmatch(text, -1) {
		written, name, rest := found[0], found[1], found[2]
		meant := "${" + name + rest + "}"
		if !mayHaveHyphens(name) {
			meant = "$" + strings.ToLower(name+strings.ReplaceAll(rest, "-", "_"))
		} else if !isKey {
			continue
		}
		if strings.EqualFold(name, "http_host") { // no header's name goes on from there
			continue
		}
		return fmt.Errorf("%s is $%s followed by the text %q; write %s, or ${%[2]s}%[3]s if that is what you mean", written, name, rest, meant)
	}
	return nil
}

// CompileSource compiles the text that a map looks up.
func (s *Set) CompileSource(text string) (*Template, error) {
	if err := checkHyphens(text, false); err != nil {
		return nil, err
	}
	return s.Compile(text)
}

// CompileCondition compiles the subject of limit_var or geo. As in nginx's if and geo, a lone
// $arg_my-action is one variable there.
func (s *Set) CompileCondition(text string) (*Template, error) {
	if loneHyphenated.MatchString(text) {
		text = "${" + text[1:] + "}"
	}
	return s.CompileSource(text)
}
