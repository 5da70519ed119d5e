package nginx

import (
	"path/filepath"
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/textfile"
)

// Limits on includes. The totals stop files that include each other many times over.
const (
	MaxIncludeDepth = 32
	MaxIncludes     = 100_000
)

// Files follows include statements. It is not safe for concurrent use.
type Files struct {
	// Dir is the folder that relative paths resolve against, in nested includes too.
	Dir     string
	Dialect Dialect
	// Warn is told of a glob that matches nothing.
	Warn func(at Position, message string)
	// Read and Glob stand in for the file system, if set.
	Read func(path string) (string, error)
	Glob func(pattern string) ([]string, error)

	open            []string
	includes, bytes int
}

// Resolve returns the path that name stands for.
func (f *Files) Resolve(name string) string {
	if filepath.IsAbs(name) {
		return filepath.Clean(name)
	}
	return filepath.Join(f.Dir, name)
}

// Include calls visit with the statements of each file that an include statement names, one at
// a time. block is the directive in whose braces the include stands. A missing file's error wraps
// fs.ErrNotExist.
func (f *Files) Include(include Statement, block string, visit func([]Statement) error) error {
	paths, err := f.Paths(include)
	if err != nil {
		return err
	}
	for _, path := range paths {
		err := f.EnterText(include, path, func(text string) error {
			return Scan(path, text, block, f.Dialect, func(s *Statement) error { return visit([]Statement{s.Clone()}) })
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// Paths lists the files that an include statement names, in nginx's order.
func (f *Files) Paths(include Statement) ([]string, error) {
	if len(include.Args) != 1 || include.Args[0] == "" || include.Block != nil {
		return nil, include.Errorf("takes one file or glob; quote a path that has spaces")
	}
	name := include.Args[0]
	if !strings.ContainsAny(name, "*?[") {
		return []string{f.Resolve(name)}, nil
	}
	pattern := strings.ReplaceAll(name, "[!", "[^")
	if !filepath.IsAbs(name) {
		pattern = filepath.Join(globEscaper.Replace(f.Dir), pattern)
	}
	glob := f.Glob
	if glob == nil {
		glob = filepath.Glob
	}
	paths, err := glob(pattern)
	if err != nil {
		return nil, include.Errorf("%q: %w", name, err)
	}
	// As in nginx, a wildcard passes over dotfiles, such as an editor's swap files.
	if !strings.HasPrefix(filepath.Base(name), ".") {
		paths = slices.DeleteFunc(paths, func(path string) bool { return strings.HasPrefix(filepath.Base(path), ".") })
	}
	if len(paths) == 0 && f.Warn != nil {
		f.Warn(include.At, "include: no file matches "+f.Resolve(name))
	}
	slices.Sort(paths)
	return paths, nil
}

var globEscaper = strings.NewReplacer("[", "[[]", "*", "[*]", "?", "[?]")

// Enter reads one of an include statement's files and calls visit with its text and statements.
// Includes that visit follows are nested in this one.
func (f *Files) Enter(include Statement, path, block string, visit func(text string, statements []Statement) error) error {
	return f.EnterText(include, path, func(text string) error {
		statements, err := Parse(path, text, block, f.Dialect)
		if err != nil {
			return err
		}
		return visit(text, statements)
	})
}

// EnterText is Enter for a caller that reads the statements itself, with Scan.
func (f *Files) EnterText(include Statement, path string, visit func(text string) error) error {
	f.includes++
	switch {
	case slices.Contains(f.open, path):
		return include.Errorf("a cycle: %s includes %s", strings.Join(f.open, " includes "), path)
	case len(f.open) == MaxIncludeDepth:
		return include.Errorf("files are nested more than %d deep", MaxIncludeDepth)
	case f.includes > MaxIncludes:
		return include.Errorf("more than %d files are included in all", MaxIncludes)
	}
	read := f.Read
	if read == nil {
		read = textfile.Read
	}
	text, err := read(path)
	if err != nil {
		return include.Errorf("%w", err)
	}
	if f.bytes += len(text); f.bytes > textfile.MaxSize {
		return include.Errorf("more than %d MiB are included in all", textfile.MaxSize>>20)
	}
	f.open = append(f.open, path)
	defer func() { f.open = f.open[:len(f.open)-1] }()
	return visit(text)
}
