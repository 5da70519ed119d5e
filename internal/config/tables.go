package config

import (
	"errors"
	"fmt"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/addrlist"
	"github.com/caddylimits/caddy-limits/internal/lookup"
	"github.com/caddylimits/caddy-limits/internal/nginx"
)

// The entries of geo and map blocks carry no positions in JSON, so each is tried on a table
// here, where a fault can still be given its line.

// variableName returns the name that a geo or map defines.
func variableName(arg string) (string, error) {
	name, ok := strings.CutPrefix(arg, "$")
	if !ok || name == "" {
		return "", fmt.Errorf("%q is not a variable's name, such as $limited", arg)
	}
	return name, nil
}

// entries calls visit with each entry of a geo or map block, and of the files that it includes.
func (r *Reader) entries(block string, statements []nginx.Statement, visit func(nginx.Statement) error) error {
	for _, s := range statements {
		var err error
		switch {
		case s.Block != nil:
			err = errors.New(`unexpected "{"; quote a regex that has braces`)
		case s.Loose:
			err = fmt.Errorf(`%q has no value on its line; write one after it, such as 1`, nginx.Excerpt(s.Name))
		case s.Name == "include":
			err = r.files.Include(s, block, func(included []nginx.Statement) error { return r.entries(block, included, visit) })
			if err != nil {
				return &positionedError{err}
			}
		default:
			err = visit(s)
		}
		if err != nil {
			return &positionedError{s.At.Errorf("%s: %w", block, err)}
		}
	}
	return nil
}

func notAPair(s nginx.Statement) error {
	return fmt.Errorf("an entry is two words, and %q has %d; quote a word that has spaces, and write an empty value as \"\"",
		nginx.Excerpt(s.String()), 1+len(s.Args))
}

func readGeo(r *Reader, s nginx.Statement, _ *Rule) (err error) {
	if len(s.Args) != 1 && len(s.Args) != 2 {
		return errors.New("takes the variable to define, after the one that holds the address if that is not the client's")
	}
	geo := Geo{At: s.At}
	if geo.Name, err = variableName(s.Args[len(s.Args)-1]); err != nil {
		return err
	}
	if len(s.Args) == 2 {
		geo.Address = s.Args[0]
	}
	table := lookup.NewGeo(false)
	err = r.entries("geo", s.Block, func(s nginx.Statement) (err error) {
		switch {
		case s.Name == "ranges" && len(s.Args) == 0:
			if len(geo.Entries) > 0 {
				return errors.New("ranges must come before the entries")
			}
			geo.Ranges, table = true, lookup.NewGeo(true)
		case s.Name == "proxy_recursive" && len(s.Args) == 0:
			geo.ProxyRecursive = true
		case s.Name == "volatile" && len(s.Args) == 0: // every geo follows its address
		case len(s.Args) != 1:
			return notAPair(s)
		case s.Name == "default":
			geo.Default = s.Args[0]
		case s.Name == "proxy":
			geo.Proxies = append(geo.Proxies, s.Args[0])
			_, _, err = addrlist.ParseRange(s.Args[0])
		default:
			entry := [2]string{s.Name, s.Args[0]}
			geo.Entries = append(geo.Entries, entry)
			var warning string
			if warning, err = ApplyGeoEntry(table, entry, 0); warning != "" {
				r.warn(s.At, "geo: "+warning)
			}
		}
		return err
	})
	r.global.Geos = append(r.global.Geos, geo)
	return err
}

// ApplyGeoEntry adds one of a geo's entries to its table, or carries out a deletion.
func ApplyGeoEntry(table *lookup.Geo, entry [2]string, value int) (warning string, err error) {
	if entry[0] == "delete" {
		return table.Delete(entry[1])
	}
	return table.Add(entry[0], value)
}

func readMap(r *Reader, s nginx.Statement, _ *Rule) (err error) {
	if len(s.Args) != 2 {
		return errors.New("takes a source and the variable to define, such as: map $http_x_plan $rate")
	}
	m := Map{Source: s.Args[0], At: s.At}
	if m.Name, err = variableName(s.Args[1]); err != nil {
		return err
	}
	table, defaulted := lookup.NewMap(false), false
	err = r.entries("map", s.Block, func(s nginx.Statement) (err error) {
		switch {
		case s.Name == "hostnames" && len(s.Args) == 0:
			for _, entry := range m.Entries {
				if key := entry[0]; !strings.HasPrefix(key, "~") && (strings.HasPrefix(key, ".") || strings.Contains(key, "*")) {
					return fmt.Errorf("hostnames must come before %q", key)
				}
			}
			m.Hostnames, table = true, lookup.NewMap(true)
		case s.Name == "volatile" && len(s.Args) == 0: // every map follows its source
		case strings.HasPrefix(s.Name, "file=") && len(s.Args) == 0:
			path := strings.TrimPrefix(s.Name, "file=")
			if path == "" || strings.ContainsAny(path[:1], `"'`) {
				return errors.New(`file= needs a path; if that has spaces, quote all of the word: "file=my plans.csv"`)
			}
			m.Files = append(m.Files, r.files.Resolve(path))
		case len(s.Args) != 1:
			return notAPair(s)
		case s.Name == "default" && defaulted:
			return errors.New("default is given twice")
		case s.Name == "default":
			m.Default, defaulted = s.Args[0], true
		default:
			m.Entries = append(m.Entries, [2]string{s.Name, s.Args[0]})
			_, err = table.Add(s.Name, 0)
		}
		return err
	})
	r.global.Maps = append(r.global.Maps, m)
	return err
}
