package addrlist

import (
	"errors"
	"fmt"
	"slices"
	"strings"
)

// Pick chooses a part of a JSON list or a table. The zero value chooses all of it.
//
// Its text is terms with commas between them. NAME keeps the addresses in members or columns of
// that name. NAME=VALUE keeps those whose row, object or any object around it has that value.
// Terms about different NAME= must all hold; other terms are alternatives.
type Pick struct {
	terms []pickTerm
	// A set of terms is a bit for each. One term of each group must hold.
	groups []termSet
	names  termSet // the terms that have no value
}

type termSet uint64

type pickTerm struct {
	text, name, value string
	path              []string // name, split at its dots
}

// ParsePick reads the value of pick=.
func ParsePick(text string) (Pick, error) {
	var p Pick
	if text == "" {
		return p, nil
	}
	groups := map[string]termSet{}
	for term := range strings.SplitSeq(text, ",") {
		name, value, hasValue := strings.Cut(term, "=")
		if name == "" || hasValue && value == "" {
			return Pick{}, fmt.Errorf("%s is not NAME or NAME=VALUE, such as hooks or service=CLOUDFRONT", quote(term))
		}
		if len(p.terms) == 64 {
			return Pick{}, errors.New("has more than 64 terms")
		}
		bit := termSet(1) << len(p.terms)
		p.terms = append(p.terms, pickTerm{term, name, value, strings.Split(name, ".")})
		if hasValue {
			groups[strings.ToLower(name)] |= bit
		} else {
			p.names |= bit
		}
	}
	for _, group := range groups {
		p.groups = append(p.groups, group)
	}
	return p, nil
}

// byValue returns the NAME=VALUE terms that a member or cell meets.
func (p *Pick) byValue(name, value string) (met termSet) {
	for i, term := range p.terms {
		if term.value != "" && strings.EqualFold(term.name, name) && strings.EqualFold(term.value, value) {
			met |= 1 << i
		}
	}
	return met
}

// byName returns the NAME terms that a member meets. outer is the names of the members around it.
func (p *Pick) byName(outer []string, name string) (met termSet) {
	for i, term := range p.terms {
		parents := len(term.path) - 1
		if term.value == "" && (strings.EqualFold(term.name, name) || parents <= len(outer) &&
			strings.EqualFold(term.path[parents], name) &&
			slices.EqualFunc(term.path[:parents], outer[len(outer)-parents:], strings.EqualFold)) {
			met |= 1 << i
		}
	}
	return met
}

// keeps reports whether an address is chosen, given the terms that hold where it stands.
func (p *Pick) keeps(met termSet) bool {
	for _, group := range p.groups {
		if met&group == 0 {
			return false
		}
	}
	return p.names == 0 || met&p.names != 0
}

// check names a term that chose no address, since it is probably misspelt.
func (p *Pick) check(used termSet) error {
	for i, term := range p.terms {
		if used&(1<<i) != 0 {
			continue
		}
		if used == 0 && len(p.terms) > 1 {
			return errors.New("no address meets all of pick=; check the names and values against the list")
		}
		return fmt.Errorf("pick=%s chooses no address; it must name a member of the JSON or a column of the table", term.text)
	}
	return nil
}
