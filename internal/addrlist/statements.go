package addrlist

import (
	"errors"
	"fmt"
	"strings"
)

func startsWithVerb(line string) bool {
	if line[0] != 'a' && line[0] != 'd' {
		return false
	}
	word, _ := cutColumn(line)
	return word == "allow" || word == "deny"
}

// readStatements reads a line of nginx's allow or deny statements. It takes
// lines from following while a statement lacks its address, and returns the rest.
func (r *listReader) readStatements(line, following string) (string, error) {
	for line != "" {
		verb, rest := cutColumn(line)
		if err := r.setVerb(verb); err != nil {
			return "", err
		}
		for rest == "" && following != "" {
			r.line++
			rest, following, _ = strings.Cut(following, "\n")
			rest, _, _ = strings.Cut(rest, "#")
			rest = strings.TrimSpace(rest)
		}
		entry, rest := cutColumn(rest)
		var err error
		if entry == "all" {
			err = errors.Join(r.addEntry("0.0.0.0/0"), r.addEntry("::/0"))
		} else {
			err = r.addEntry(entry)
		}
		if err != nil {
			return "", err
		}
		line = strings.TrimLeft(rest, "; \t")
	}
	return following, nil
}

func (r *listReader) setVerb(verb string) error {
	switch {
	case verb != "allow" && verb != "deny":
		return fmt.Errorf("expected %q, as in the rest of the file, but found %s", r.verb, quote(verb))
	case r.verb == "" && r.set.entries > 0:
		return fmt.Errorf("%q follows bare addresses; write the whole file one way", verb)
	case r.verb != "" && r.verb != verb:
		return errors.New("the file has both allow and deny lines, whose order matters; use include instead of file=")
	}
	r.verb = verb
	return nil
}
