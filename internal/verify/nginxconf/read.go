package nginxconf

import (
	"path/filepath"
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/migrate/source"
	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/textfile"
)

// Read reads a configuration as migrate does: input is the text of the named file, and confDir, if
// set, stands in for nginx's own folder. stockDir is the folder of the installed nginx.
func Read(name, input, confDir, stockDir string) (*Config, error) {
	src, err := source.Read(name, input, confDir)
	if err != nil {
		return nil, err
	}
	statements, err := complete(withUsualTypes(src.Statements), stockDir)
	if err != nil {
		return nil, err
	}
	c := New(statements)
	c.Resolve = src.DataFile
	return c, nil
}

// withUsualTypes gives a part of a configuration what the nginx.conf around it usually has.
func withUsualTypes(statements []nginx.Statement) []nginx.Statement {
	if !slices.ContainsFunc(statements, named("server", "location")) {
		return statements
	}
	for _, usual := range []nginx.Statement{
		{Name: "types", Block: []nginx.Statement{{Name: source.StandardParams}}},
		{Name: "default_type", Args: []string{"application/octet-stream"}},
	} {
		usual.At = statements[0].At
		if !slices.ContainsFunc(statements, named(usual.Name)) {
			statements = append(statements, usual)
		}
	}
	return statements
}

// complete leaves only statements that nginx can read. Where a stock file is missing, package source
// leaves a marker, which is replaced here with the installed nginx's file.
func complete(statements []nginx.Statement, stockDir string) ([]nginx.Statement, error) {
	out := make([]nginx.Statement, 0, len(statements))
	for _, s := range statements {
		lines, err := []nginx.Statement{s}, error(nil)
		switch {
		case s.Name == "include" && s.Block == nil:
			err = s.Errorf("%s cannot be read; run verify on the server, or name a copy of nginx's folder with --conf-dir", strings.Join(s.Args, " "))
		case s.Name == "include":
			lines, err = complete(s.Block, stockDir)
		case s.Name == "types" && len(s.Block) == 1 && s.Block[0].String() == source.StandardParams:
			lines, err = readStock(s, filepath.Join(stockDir, "mime.types"))
		case strings.HasSuffix(s.Name, "_param") && slices.Equal(s.Args, []string{source.StandardParams}):
			lines, err = readStock(s, filepath.Join(stockDir, s.Name+"s"))
			// These two are a distribution's additions, which the missing file need not have had.
			lines = slices.DeleteFunc(lines, func(line nginx.Statement) bool {
				return len(line.Args) > 0 && (line.Args[0] == "REMOTE_USER" || line.Args[0] == "HTTP_HOST")
			})
		case isAssumedRepeat(s, statements):
			continue
		case s.Block != nil:
			lines[0].Block, err = complete(s.Block, stockDir)
		}
		if err != nil {
			return nil, err
		}
		out = append(out, lines...)
	}
	return out, nil
}

func readStock(s nginx.Statement, path string) ([]nginx.Statement, error) {
	text, err := textfile.Read(path)
	if err != nil {
		return nil, s.At.Errorf("the file is missing, and so is nginx's own: %w", err)
	}
	return nginx.Parse(path, text, "", nginx.Dialect{})
}

// isAssumedRepeat reports whether s stands in for a line of a missing fastcgi-php.conf, and the
// block has that directive itself. nginx refuses two, so the missing file cannot have had it.
func isAssumedRepeat(s nginx.Statement, block []nginx.Statement) bool {
	if !named("try_files", "fastcgi_index", "fastcgi_split_path_info")(s) {
		return false
	}
	isAssumed := slices.ContainsFunc(block, func(other nginx.Statement) bool {
		return other.At == s.At && other.Name == "fastcgi_param" && slices.Equal(other.Args, []string{source.StandardParams})
	})
	return isAssumed && slices.ContainsFunc(block, func(other nginx.Statement) bool { return other.Name == s.Name && other.At != s.At })
}
