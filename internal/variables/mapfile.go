package variables

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/follow"
	"github.com/caddylimits/caddy-limits/internal/keytable"
)

// MapFile is a file= line of a map block.
type MapFile struct {
	*follow.File[keytable.Table]
	// checks are what the lines that use the map ask of its values. A version that fails one is not adopted.
	checks []func(value string) error
}

func openMapFile(path string) (f *MapFile, err error) {
	f = new(MapFile)
	f.File, err = follow.Open(path, func(text follow.Text) (*keytable.Table, error) { return f.parse(path, text) })
	return f, err
}

func (f *MapFile) parse(path string, text follow.Text) (*keytable.Table, error) {
	if text.MayBeCut {
		return nil, fmt.Errorf("%s: %w", path, follow.ErrUnfinished)
	}
	table, err := keytable.Parse(path, text.Content)
	if err == nil && table.Len() == 0 && f.File != nil && f.Current().Len() > 0 && !strings.Contains(text.Content, "#") {
		return nil, fmt.Errorf("%s: the file has no rows, as after an export that failed; to empty the table, leave a # comment in it", path)
	}
	for i := 0; err == nil && i < len(f.checks); i++ {
		err = table.Check(f.checks[i])
	}
	return table, err
}

func (t *mapTable) openFiles() error {
	for _, path := range t.config.Files {
		file, err := openMapFile(path)
		if err != nil {
			return err
		}
		t.files = append(t.files, file)
	}
	return nil
}

func (t *mapTable) findInFiles(source string) (value string, found bool) {
	for i := 0; !found && i < len(t.files); i++ {
		value, found = t.files[i].Current().Find(source)
	}
	return value, found
}

// WatchFiles follows the maps' files until ctx ends, and tells report of each change.
func (s *Set) WatchFiles(ctx context.Context, report func(*MapFile, error)) {
	for _, t := range s.maps {
		for _, file := range t.files {
			go file.Watch(ctx, func(err error) { report(file, err) })
		}
	}
}

// mapNamedBy returns the map whose variable is all of the text, or nil.
func (s *Set) mapNamedBy(text string) *mapTable {
	for _, t := range s.maps {
		if isVariable(text, t.config.Name) {
			return t
		}
	}
	return nil
}

func isVariable(text, name string) bool {
	return slices.ContainsFunc([]string{"$" + name, "${" + name + "}", "{limits." + name + "}"}, func(form string) bool { return strings.EqualFold(text, form) })
}

// RequireValues makes check a condition on the values in a map's files, now and as they change, if
// the text is that map's variable. role tells one check from another.
func (s *Set) RequireValues(text, role string, check func(value string) error) error {
	t := s.mapNamedBy(text)
	if t == nil || slices.Contains(t.checkedRoles, role) {
		return nil
	}
	t.checkedRoles = append(t.checkedRoles, role)
	for _, file := range t.files {
		file.checks = append(file.checks, check)
		if err := file.Current().Check(check); err != nil {
			return err
		}
	}
	return nil
}

// Derive returns a function that gives the value of text from that of the text from, with no request.
// It returns nil unless maps lead from the one to the other. The function reports false where a map's
// result is not plain text.
func (s *Set) Derive(text, from string) func(string) (string, bool) {
	if strings.EqualFold(ExpandShorthands(text), from) {
		return func(value string) (string, bool) { return value, true }
	}
	t := s.mapNamedBy(text)
	if t == nil {
		return nil
	}
	sourceOf := s.Derive(t.config.Source, from)
	if sourceOf == nil {
		return nil
	}
	return func(value string) (string, bool) {
		source, known := sourceOf(value)
		if !known {
			return "", false
		}
		if value, found := t.findInFiles(source); found {
			return value, true
		}
		m, err := t.find(source, nil)
		result := t.results[m.entry]
		return result.text, err == nil && result.parts == nil
	}
}

// MappedValue is Value that also reports whether a geo or map gave the value as plain text of its
// own, so that the operator wrote it and not a client.
func (t *Template) MappedValue(r *Request) (value []byte, mapped bool) {
	r.mapped = false
	value = t.Value(r)
	return value, r.mapped && len(t.parts) == 1
}

// MayHaveNames reports whether some of the zone's keys may be digests of text that is no secret.
func (k *Key) MayHaveNames() bool { return !k.isClient && k.Needs&NeedsSecrecy == 0 }
