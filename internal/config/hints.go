package config

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/nginx"
)

// People who know Caddy write our lines as they would write Caddy's. These errors show the right line.

func isMatcher(word string) bool { return word == "*" || strings.IndexAny(word, "@/") == 0 }

func lineOf(name string, args ...string) string {
	words := []string{name}
	for _, arg := range args {
		if strings.ContainsAny(arg, " \t\n") {
			arg = fmt.Sprintf("%q", arg)
		}
		words = append(words, nginx.Excerpt(arg))
	}
	return strings.Join(words, " ")
}

// checkMatcherPlace looks at a line that may have a matcher, for one that is not first or stands alone.
func checkMatcherPlace(s nginx.Statement) error {
	// "/24" is what is left of a range with a space in it, and "*" is more likely meant as "all".
	late := slices.IndexFunc(s.Args, func(arg string) bool { return isMatcher(arg) && strings.Trim(arg, "*/0123456789") != "" })
	switch {
	case late > 0 && !isMatcher(s.Args[0]):
		reordered := slices.Concat(s.Args[late:late+1], s.Args[:late], s.Args[late+1:])
		return errors.New("a matcher comes first; write: " + lineOf(s.Name, reordered...))
	case len(s.Args) != 1 || !isMatcher(s.Args[0]) || s.Name != "allow" && s.Name != "deny":
		return nil
	case s.Args[0] == "*":
		return errors.New("needs its clients; write: " + lineOf(s.Name, "all"))
	}
	return errors.New("a matcher chooses requests, and the line still needs its clients; write: " + lineOf(s.Name, s.Args[0], "all"))
}

// errTakesNoBlock is the error of a line with a block that it cannot have.
func errTakesNoBlock(s nginx.Statement) error {
	args := slices.Clone(s.Args)
	hasParameters := strings.HasPrefix(s.Name, "limit_") && (directives[s.Name].matcher || strings.HasSuffix(s.Name, "_zone"))
	for _, inner := range s.Block {
		switch _, isDirective := directives[inner.Name]; {
		case inner.Block != nil, isDirective:
			return errors.New("takes no block")
		case hasParameters && len(inner.Args) > 0 && !strings.Contains(inner.Name, "="):
			args = append(args, inner.Name+"="+strings.Join(inner.Args, ","))
		default:
			args = append(append(args, inner.Name), inner.Args...)
		}
	}
	if len(s.Block) == 0 || len(args) > 20 {
		return errors.New("takes no block")
	}
	if s.Name == "limit_conn" { // its zone and its number have no names
		args = toFront(toFront(args, "limit="), "zone=")
	} else if strings.HasSuffix(s.Name, "_zone") {
		args = toFront(args, "key=")
	}
	return errors.New("takes no block; write one line: " + lineOf(s.Name, args...))
}

// toFront moves a parameter's bare value to the front of the arguments, after any matcher.
func toFront(args []string, name string) []string {
	i := slices.IndexFunc(args, func(arg string) bool { return strings.HasPrefix(arg, name) })
	if i < 0 {
		return args
	}
	value, front := args[i][len(name):], 0
	if isMatcher(args[0]) {
		front = 1
	}
	return slices.Insert(slices.Delete(args, i, i+1), front, value)
}
