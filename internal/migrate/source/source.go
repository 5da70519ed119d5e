// Package source reads an nginx configuration with all that it includes, from files or from the
// output of nginx -T.
package source

import (
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/textfile"
)

// Source is a configuration that has been read.
type Source struct {
	// Statements holds the main file's statements, with those of included files in their place. An
	// include stays among them in two cases: with its statements as its block if the file is a plain
	// list that a Caddyfile can include too, and with no block if the file cannot be read.
	Statements []nginx.Statement
	// Includes are the include statements that were followed.
	Includes []nginx.Statement
	// Notes say what was assumed.
	Notes []Note
	// Incomplete is set if a file that may hold anything is missing.
	Incomplete bool

	files   nginx.Files
	confDir string              // stands in for nginx's folder in absolute paths, if set
	dump    map[string]string   // the files that nginx -T printed; nil for other input
	lines   map[string][]string // of each file, for its comments
}

// Note is an assumption about a statement.
type Note struct {
	nginx.Statement
	Text string
}

var dumpHeader = regexp.MustCompile(`(?m)^# configuration file (.+):[ \t]*(?:\n|\z)`)

// Read reads input, the text of the named file. confDir stands in for nginx's own folder; by default
// that is the file's folder, or the one above sites-enabled and the like.
func Read(name, input, confDir string) (*Source, error) {
	src := &Source{confDir: confDir, lines: map[string][]string{}}
	name, src.files.Dir = filepath.Clean(name), src.confDir
	if headers := dumpHeader.FindAllStringSubmatchIndex(input, -1); isDump(input, headers) {
		name = src.splitDump(input, headers)
		input = src.dump[name]
		src.files.Dir = filepath.Dir(name)
	} else if src.confDir == "" {
		src.files.Dir = guessConfDir(name)
	}
	statements, err := nginx.Parse(name, input, "", nginx.Dialect{})
	if err != nil {
		return nil, err
	}
	src.keepComments(name, input)
	src.Statements, err = src.expand(statements, "")
	return src, err
}

// isDump accepts only nginx's own messages before the first file.
func isDump(input string, headers [][]int) bool {
	if len(headers) == 0 {
		return false
	}
	before := input[:headers[0][0]]
	return strings.TrimSpace(before) == "" || strings.Contains(before, "nginx: ") || !strings.ContainsAny(before, ";{")
}

// splitDump returns the name of the main file.
func (src *Source) splitDump(input string, headers [][]int) string {
	src.dump = map[string]string{}
	for i, h := range headers {
		end := len(input)
		if i+1 < len(headers) {
			end = headers[i+1][0]
		}
		src.dump[filepath.Clean(input[h[2]:h[3]])] = nginxMessage.ReplaceAllString(input[h[1]:end], "")
	}
	src.files.Read = func(name string) (string, error) {
		if content, ok := src.dump[name]; ok {
			return content, nil
		}
		return "", fs.ErrNotExist
	}
	src.files.Glob = func(glob string) ([]string, error) {
		return slices.DeleteFunc(slices.Collect(maps.Keys(src.dump)), func(name string) bool {
			matched, _ := filepath.Match(glob, name)
			return !matched
		}), nil
	}
	return filepath.Clean(input[headers[0][2]:headers[0][3]])
}

// nginxMessage is a line of standard error, which may land anywhere in the output of nginx -T.
var nginxMessage = regexp.MustCompile(`(?m)^nginx: .*$`)

// guessConfDir returns the folder that a file's relative includes start from: its own, or for a
// site file the one above.
func guessConfDir(name string) string {
	dir := filepath.Dir(name)
	if slices.Contains([]string{"sites-available", "sites-enabled", "conf.d", "http.d", "servers", "vhosts.d"}, filepath.Base(dir)) {
		return filepath.Dir(dir)
	}
	return dir
}

var nginxFolder = regexp.MustCompile(`^(/etc/nginx|/usr/local/etc/nginx|/opt/homebrew/etc/nginx|/etc/openresty|.*/nginx/conf)/`)

// localPath returns where a path that the configuration names is on this machine. Without
// --conf-dir, a copy of nginx's folder around the input is preferred to the machine's own.
func (src *Source) localPath(name string) string {
	folder := nginxFolder.FindString(name)
	if folder == "" {
		return name
	}
	inCopy := name[len(folder):]
	if src.confDir != "" {
		return inCopy
	}
	if found, _ := filepath.Glob(src.files.Resolve(inCopy)); len(found) > 0 {
		return inCopy
	}
	return name
}

// DataFile returns the absolute path here of a file that the configuration names and that is no
// configuration, such as a password file.
func (src *Source) DataFile(name string) string {
	local := src.localPath(name)
	if src.dump != nil && src.confDir != "" && !filepath.IsAbs(local) {
		local, _ = filepath.Abs(filepath.Join(src.confDir, local)) // fails only with no working folder
	}
	return src.Absolute(local)
}

func (src *Source) expand(statements []nginx.Statement, block string) ([]nginx.Statement, error) {
	out := make([]nginx.Statement, 0, len(statements))
	for _, s := range statements {
		var err error
		if s.Name == "include" {
			out, err = src.include(out, s, block)
		} else {
			if s.Block != nil {
				s.Block, err = src.expand(s.Block, s.Name)
			}
			out = append(out, s)
		}
		if err != nil {
			return nil, err
		}
	}
	return out, nil
}

func (src *Source) include(out []nginx.Statement, s nginx.Statement, block string) ([]nginx.Statement, error) {
	local := s
	if len(s.Args) == 1 && src.dump == nil {
		local.Args = []string{src.localPath(s.Args[0])}
	}
	paths, err := src.files.Paths(local)
	if err != nil {
		return nil, err
	}
	if len(paths) == 0 {
		src.Notes = append(src.Notes, Note{s, "no file matches " + s.Args[0] + "; if one does on the server, copy it here and migrate again"})
	}
	var included []nginx.Statement
	keep := len(paths) > 0
	for _, name := range paths {
		// In a copy of nginx's folder, the links in sites-enabled still point into the original.
		if link, err := os.Readlink(name); err == nil && src.dump == nil && src.localPath(link) != link {
			name, keep = src.files.Resolve(src.localPath(link)), false
		}
		entered := false
		err := src.files.Enter(local, name, block, func(content string, statements []nginx.Statement) error {
			entered = true
			src.keepComments(name, content)
			keep = keep && isList(content, statements, block) && src.isOnDisk(name, content)
			expanded, err := src.expand(statements, block)
			included = append(included, expanded...)
			return err
		})
		if !entered && (errors.Is(err, fs.ErrNotExist) || errors.Is(err, os.ErrPermission)) {
			keep = false
			included = append(included, src.standIn(s, name)...)
		} else if err != nil {
			return nil, err
		}
	}
	src.Includes = append(src.Includes, s)
	if !keep {
		return append(out, included...), nil
	}
	kept := nginx.Statement{At: s.At, Name: s.Name, Args: []string{src.Absolute(local.Args[0])}, Block: append([]nginx.Statement{}, included...)}
	return append(out, kept), nil
}

// Absolute returns a path that names the same file wherever the Caddyfile is put.
func (src *Source) Absolute(name string) string {
	name = src.files.Resolve(name)
	if absolute, err := filepath.Abs(name); err == nil {
		return absolute
	}
	return name
}

// isOnDisk reports whether a file that nginx -T printed is also here for Caddy to include.
func (src *Source) isOnDisk(name, content string) bool {
	if src.dump == nil {
		return true
	}
	onDisk, err := textfile.Read(name)
	return err == nil && strings.TrimSpace(onDisk) == strings.TrimSpace(content)
}

var variableValue = regexp.MustCompile(`(?m)^[^#\n]*\s["']?[^\s"'~]*\$\{?[a-zA-Z_]`)

// isList reports whether a file holds only addresses or table entries, which need no translating.
func isList(content string, statements []nginx.Statement, block string) bool {
	if slices.ContainsFunc(statements, func(s nginx.Statement) bool { return s.Name == "include" }) {
		return false
	}
	if block == "geo" || block == "map" {
		return !strings.Contains(content, "$") || !variableValue.MatchString(content)
	}
	return len(statements) > 0 && !slices.ContainsFunc(statements, func(s nginx.Statement) bool { return s.Name != "allow" && s.Name != "deny" })
}

// Flatten puts the statements of each kept include in its place.
func Flatten(statements []nginx.Statement) []nginx.Statement {
	out := make([]nginx.Statement, 0, len(statements))
	for _, s := range statements {
		if s.Name == "include" {
			out = append(out, s.Block...)
		} else {
			out = append(out, s)
		}
	}
	return out
}
