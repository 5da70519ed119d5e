package variables

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/nginx"
)

// definition is a variable that the config defines. It is compiled at its first mention, so
// the order of blocks does not matter.
type definition struct {
	at        nginx.Position
	compile   func() (part, error)
	compiling bool
	compiled  *part
}

func (d *definition) resolve(name string) (part, error) {
	if d.compiled != nil {
		return *d.compiled, nil
	}
	if d.compiling {
		return part{}, fmt.Errorf("$%s depends on itself", name)
	}
	d.compiling = true
	found, err := d.compile()
	if err != nil {
		return found, d.at.Errorf("$%s: %w", name, err)
	}
	d.compiled = &found
	return found, nil
}

// Define adds the variables of geo, map, split_clients and geoip2 blocks, and the named groups of the
// maps' regexes. It must come before anything is compiled.
func (s *Set) Define(geos []config.Geo, mapBlocks []config.Map, splits []config.Split, lookups ...GeoIP2) error {
	s.defined, s.Headers = map[string]*definition{}, map[string]bool{}
	var names []string
	define := func(name string, at nginx.Position, compile func() (part, error)) error {
		name = strings.ToLower(name)
		switch earlier := s.defined[name]; {
		case name == "" || strings.TrimFunc(name, isNameRune) != "":
			return at.Errorf("%q cannot name a variable; use letters, digits and underscores", name)
		case isReserved(name):
			return at.Errorf("$%s is one of nginx's own variables; choose another name", name)
		case earlier != nil:
			return at.Errorf("$%s is already defined at %s", name, earlier.at)
		}
		s.defined[name], names = &definition{at: at, compile: compile}, append(names, name)
		return nil
	}
	for _, geo := range geos {
		if err := define(geo.Name, geo.At, func() (part, error) { return s.compileGeo(&geo) }); err != nil {
			return err
		}
	}
	for _, v := range lookups {
		if err := define(v.Name, v.At, func() (part, error) { return s.compileGeoIP2(&v) }); err != nil {
			return err
		}
	}
	for _, split := range splits {
		if err := define(split.Name, split.At, func() (part, error) { return s.compileSplit(&split) }); err != nil {
			return err
		}
	}
	var tables []*mapTable
	for _, m := range mapBlocks {
		table, err := s.newMapTable(&m)
		if err != nil {
			return m.At.Errorf("map: %w", err)
		}
		tables = append(tables, table)
		if err := define(m.Name, m.At, table.compile); err != nil {
			return err
		}
	}
	s.defineGroups(tables)
	// The blocks go first, in their order, so that the first fault is the one reported.
	for _, name := range slices.AppendSeq(names, maps.Keys(s.defined)) {
		if _, err := s.variable(name); err != nil {
			return err
		}
	}
	return nil
}

// DefinitionsReadResponse reports whether any geo or map depends on the response.
func (s *Set) DefinitionsReadResponse() bool {
	for _, d := range s.defined {
		if d.compiled.Needs&NeedsResponse != 0 {
			return true
		}
	}
	return false
}

// appendSource appends the text that a geo or map looks up. That text is not part of the key, so
// its addresses are not cut to the key's prefix. It also reports whether the text may be secret.
func (r *Request) appendSource(dst []byte, source *Template) (_ []byte, secret bool) {
	key := r.key
	r.key = keyState{}
	dst = source.Append(dst, r)
	secret, r.key = r.key.secret, key
	return dst, secret
}
