package variables

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/lookup"
	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/pattern"
)

// mapTable is a compiled map block.
type mapTable struct {
	set        *Set
	config     *config.Map
	number     int // its index in Request.matches
	table      *lookup.Map
	patterns   []*pattern.Pattern // by entry; nil for a plain string
	source     *Template
	results    []*Template // by entry, and last the default
	usesGroups []bool      // by entry: whether anything uses its regex's groups

	files        []*MapFile
	checkedRoles []string // see Set.RequireValues
}

func (s *Set) newMapTable(m *config.Map) (*mapTable, error) {
	t := &mapTable{set: s, config: m, number: len(s.maps), table: lookup.NewMap(m.Hostnames)}
	s.maps = append(s.maps, t)
	for i, entry := range m.Entries {
		regex, err := t.table.Add(entry[0], i)
		if err != nil {
			return nil, err
		}
		t.patterns = append(t.patterns, regex)
		t.usesGroups = append(t.usesGroups, regex != nil && len(regex.Names()) > 1 && strings.Contains(entry[1], "$"))
	}
	t.table.Seal()
	return t, t.openFiles()
}

// defineGroups makes a variable of each named group, as nginx does. Reading it searches the maps
// that have such a group, until one gives it a value.
func (s *Set) defineGroups(tables []*mapTable) {
	owners := map[string][]*mapTable{}
	for _, t := range tables {
		for entry, regex := range t.patterns {
			if regex == nil {
				continue
			}
			for _, name := range regex.Names() {
				if name = strings.ToLower(name); name != "" {
					t.usesGroups[entry] = true
					if !slices.Contains(owners[name], t) {
						owners[name] = append(owners[name], t)
					}
				}
			}
		}
	}
	for name, tables := range owners {
		if s.defined[name] == nil && !isReserved(name) && !isRequestField(name) {
			s.defined[name] = &definition{at: tables[0].config.At, compile: func() (part, error) { return s.compileGroup(name, tables) }}
		}
	}
}

func (s *Set) compileGroup(name string, tables []*mapTable) (part, error) {
	uses := Uses{Needs: NeedsSecrecy}
	for _, t := range tables {
		whole, err := s.variable(strings.ToLower(t.config.Name))
		if err != nil {
			return part{}, err
		}
		uses.Add(whole.Uses)
	}
	return part{Uses: uses, append: func(dst []byte, r *Request) []byte {
		for _, t := range tables {
			if m, _ := t.search(dst, r); m.groups != nil {
				if number := groupNumber(t.patterns[m.entry].Names(), name); number > 0 && m.groups[number] != "" {
					return r.appendSecret(dst, m.groups[number])
				}
			}
		}
		return dst
	}}, nil
}

// groupNumber returns the number of the named group, or -1.
func groupNumber(names []string, name string) int {
	return slices.IndexFunc(names, func(group string) bool { return strings.EqualFold(group, name) })
}

func (t *mapTable) compile() (_ part, err error) {
	if t.config.Source == "" {
		return part{}, errors.New("a map needs a source")
	}
	if t.source, err = t.set.CompileSource(t.config.Source); err != nil {
		return part{}, err
	}
	uses, shared := t.source.lookedUp(), map[string]*Template{}
	for i, entry := range append(slices.Clip(t.config.Entries), [2]string{"default", t.config.Default}) {
		result := shared[entry[1]]
		if grouped := i < len(t.usesGroups) && t.usesGroups[i]; grouped {
			result, err = t.set.compile(entry[1], t.patterns[i].Names())
			uses.Needs |= t.source.Needs
		} else if result == nil {
			result, err = t.set.Compile(entry[1])
			shared[entry[1]] = result
		}
		if err != nil {
			return part{}, fmt.Errorf("in the entry %q: %w", nginx.Excerpt(entry[0]), err)
		}
		t.results = append(t.results, result)
		uses.Add(result.Uses)
	}
	return part{Uses: uses, append: t.append}, nil
}

// append keeps its stack frame small, since maps often read other maps.
func (t *mapTable) append(dst []byte, r *Request) []byte {
	text, secret := r.appendSource(dst, t.source)
	m := t.lookUp(text[len(dst):], r)
	return t.appendResult(dst, &m, secret, r)
}

func (t *mapTable) appendResult(dst []byte, m *match, secret bool, r *Request) []byte {
	r.mapped = m.fromFile != "" || t.results[m.entry].parts == nil
	if m.fromFile != "" {
		return append(dst, m.fromFile...)
	}
	if m.groups == nil {
		return t.results[m.entry].Append(dst, r)
	}
	outer := r.groups
	r.groups, r.key.secret = m.groups, r.key.secret || secret
	dst = t.results[m.entry].Append(dst, r)
	r.groups = outer
	return dst
}

// match is the entry that a map chose.
type match struct {
	entry  int      // one past the last entry for the default
	groups []string // nil unless the entry's regex groups are used
	// fromFile, unless it is empty, is the value that a file gives in place of any entry.
	fromFile string
}

// cachedMatch is the last result of a map with regexes, for one request. It is used only while the
// source is unchanged, because authentication may replace a header that the client sent.
type cachedMatch struct {
	match
	valid  bool
	source []byte
}

// search finds the request's entry, and reports whether the source may be secret. It may write to
// the unused capacity of scratch.
func (t *mapTable) search(scratch []byte, r *Request) (_ match, secret bool) {
	text, secret := r.appendSource(scratch, t.source)
	return t.lookUp(text[len(scratch):], r), secret
}

func (t *mapTable) lookUp(source []byte, r *Request) match {
	if value, found := t.findInFiles(View(source)); found {
		return match{fromFile: value}
	}
	if !t.table.HasRegexes() {
		found, _ := t.find(View(source), nil) // only a regex can fail
		return found
	}
	return t.lookUpOnce(source, r)
}

// lookUpOnce runs the regexes only if the request has not met them with this source before.
func (t *mapTable) lookUpOnce(source []byte, r *Request) match {
	if missing := t.number + 1 - len(r.matches); missing > 0 {
		r.matches = append(r.matches, make([]cachedMatch, missing)...)
	}
	cached := &r.matches[t.number]
	if !cached.valid || !bytes.Equal(cached.source, source) {
		var err error
		cached.source = append(cached.source[:0], source...)
		cached.match, err = t.find(View(cached.source), &r.Regexes)
		cached.valid = err == nil
		if err != nil {
			r.Err = fmt.Errorf("map $%s: %w", t.config.Name, err)
		}
	}
	return cached.match
}

// find looks up the source. The groups that it returns are slices of the source.
func (t *mapTable) find(source string, budget *pattern.Budget) (match, error) {
	entry, found, err := t.table.Find(source, budget)
	if !found {
		return match{entry: len(t.patterns)}, err
	}
	if !t.usesGroups[entry] {
		return match{entry: entry}, nil
	}
	groups, err := t.patterns[entry].GroupsWithin(t.table.Subject(source), budget)
	return match{entry: entry, groups: groups}, err
}

// group is $1 and the like in a map entry's value: a group of that entry's regex.
func group(number int) part {
	return part{append: func(dst []byte, r *Request) []byte {
		if number < len(r.groups) {
			return append(dst, r.groups[number]...)
		}
		return dst
	}}
}
