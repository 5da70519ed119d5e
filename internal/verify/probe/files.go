package probe

import (
	"io/fs"
	"net/url"
	"os"
	"path"
	"strconv"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/pattern"
	"github.com/caddylimits/caddy-limits/internal/verify/nginxconf"
)

// fileFor returns the real path that a place serves a request's path from, or "" if it cannot tell.
func (p *Plan) fileFor(place *nginxconf.Node, requested, host string) string {
	root := p.defaultRoot
	if lines := place.Inherited("root", "alias"); lines != nil {
		root = lines[0].Arg(0)
		if _, prefix := lines[0].Parent.Pattern(); lines[0].Name == "alias" && isRegex(lines[0].Parent) {
			root, requested = withGroups(root, lines[0].Parent, requested), ""
		} else if lines[0].Name == "alias" {
			requested = strings.TrimPrefix(requested, prefix)
		}
	}
	root = nginxconf.VariablePattern.ReplaceAllStringFunc(root, func(variable string) string {
		name := nginxconf.Variables(variable)[0]
		if name == "host" || name == "server_name" || name == "http_host" {
			return host
		}
		for _, set := range p.config.Sets(name) {
			if set.Enclosing("server") == place.Enclosing("server") {
				return set.Arg(1)
			}
		}
		return variable
	})
	if root == "" || strings.Contains(root, "$") {
		return ""
	}
	if !path.IsAbs(root) {
		root = p.prefix + "/" + root
	}
	return strings.ReplaceAll(root+requested, "//", "/")
}

// defaultRoot returns nginx's own html folder, or "" if nothing was added to its welcome pages.
func defaultRoot(prefix string) string {
	entries, _ := os.ReadDir(prefix + "/html") // it need not be on this machine
	for _, entry := range entries {
		if entry.Name() != "index.html" && entry.Name() != "50x.html" {
			return "html"
		}
	}
	return ""
}

// withGroups fills in the groups of a regex location.
func withGroups(text string, location *nginxconf.Node, requested string) string {
	modifier, expr := location.Pattern()
	regex, err := pattern.Compile(expr, modifier == "~*")
	if err != nil {
		return text
	}
	groups, _ := regex.Groups(requested)
	return nginxconf.VariablePattern.ReplaceAllStringFunc(text, func(variable string) string {
		name := strings.Trim(variable, "${}")
		for i, group := range groups {
			if name == strconv.Itoa(i) || i < len(regex.Names()) && name == regex.Names()[i] {
				return group
			}
		}
		return variable
	})
}

func (p *Plan) keepFile(file string) {
	if file != "" && !p.files[file] && !p.hasFileAbove(file) {
		p.files[file], p.Files = true, append(p.Files, file)
	}
}

// addFile makes a path exist where the place looks for it, and under the server's root, so that
// serving it from the wrong one shows. A folder gets its index files.
func (p *Plan) addFile(place *nginxconf.Node, requested, host string) {
	if strings.Contains(requested, missing) {
		if strings.HasSuffix(requested, "/") {
			p.keepFile(p.fileFor(place, requested, host))
		}
		return
	}
	// What follows a file's name is its path info, which must not make a folder of it.
	names := []string{""}
	if strings.HasSuffix(requested, "/") {
		names = []string{"index.html"}
		for _, line := range place.Inherited("index") {
			names = append(names, line.Args...)
		}
	}
	for _, name := range names {
		if !strings.ContainsAny(name, "$/") {
			p.keepFile(p.fileFor(place, requested+name, host))
			p.keepFile(p.fileFor(place.Enclosing("server"), requested+name, host))
		}
	}
}

// hasFileAbove reports whether the path goes on after a file's name. A name with no extension may
// still become a folder.
func (p *Plan) hasFileAbove(file string) bool {
	for folder := path.Dir(file); len(folder) > 1; folder = path.Dir(folder) {
		if p.files[folder] && (strings.LastIndex(path.Base(folder), ".") > 0 || strings.HasSuffix(file, "/a/b")) {
			return true
		}
	}
	return false
}

// mostRealFiles bounds the files of each real root that are asked for by name.
const mostRealFiles = 200

// serverFiles makes the files that a server's lines name, one of each type, and a stand-in for
// some that are really in its roots.
func (p *Plan) serverFiles(server *nginxconf.Node) {
	all := places(server)
	host := p.usual[server].Host
	for _, target := range p.namedPaths(server) {
		for _, place := range all {
			if place == server || place.Own("root") != nil {
				p.addFile(place, target, host)
			}
		}
		p.add(p.usual[server].withPath(target))
	}
	for condition := range server.All("if") {
		if words := condition.Condition(); len(words) == 2 {
			p.keepIfReal(strings.Replace(words[1], "$document_root", p.fileFor(condition, "", host), 1))
		}
	}
	for _, place := range all {
		usual, ok := p.usual[place]
		if modifier, _ := place.Pattern(); !ok || isRegex(place) || modifier == "=" && place != server {
			continue
		}
		if place == server || place.Own("types", "default_type") != nil {
			p.types(usual)
		}
		if place == server || place.Own("root", "alias") != nil {
			p.realFiles(usual)
		}
	}
}

// namedPaths returns the fixed paths to which a server's lines send requests.
func (p *Plan) namedPaths(server *nginxconf.Node) (paths []string) {
	lines := p.config.HTTP.Own("error_page")
	for line := range server.All("try_files", "error_page", "index", "rewrite") {
		lines = append(lines, line)
	}
	for _, line := range lines {
		for i, arg := range line.Args {
			target, _, _ := strings.Cut(arg, "?")
			if target, _, _ = strings.Cut(target, "$"); strings.HasPrefix(target, "/") && (line.Name != "rewrite" || i == 1) {
				paths = append(paths, target)
			}
		}
	}
	return paths
}

func (p *Plan) types(usual Request) {
	extensions := []string{"css", "js", "json", "svg", "png", "txt"}
	for _, types := range usual.Place.Inherited("types") {
		for _, entry := range types.Block {
			extensions = append(extensions, entry.Args...)
		}
	}
	for _, extension := range extensions {
		p.addPath(usual, folderOf(usual.Place)+"verify."+extension)
	}
}

// realFiles reads only the names of files, never what is in them.
func (p *Plan) realFiles(usual Request) {
	folder := folderOf(usual.Place)
	root := p.fileFor(usual.Place, folder, usual.Host)
	if root == "" {
		return
	}
	pending, count := []string{"."}, 0
	for ; len(pending) > 0 && count < mostRealFiles; pending = pending[1:] {
		entries, _ := fs.ReadDir(os.DirFS(root), pending[0]) // the root need not be on this machine
		for _, entry := range thin(entries, 30) {
			name := path.Join(pending[0], entry.Name())
			count++
			if entry.IsDir() {
				pending, name = append(pending, name), name+"/"
			}
			p.keepFile(root + name)
			p.add(usual.withPath(folder + name))
		}
	}
}

// copyRealFile gives a logged request's file a stand-in, if the file is really there.
func (p *Plan) copyRealFile(r Request) {
	requested, err := url.PathUnescape(r.Path())
	if err != nil || r.Odd {
		return
	}
	for _, place := range places(r.Place) {
		if place == r.Place || place.Own("root", "alias") != nil {
			p.keepIfReal(p.fileFor(place, requested, r.Host))
		}
	}
}

func (p *Plan) keepIfReal(file string) {
	if info, err := os.Stat(file); err == nil && info.IsDir() {
		p.keepFile(file + "/")
	} else if err == nil {
		p.keepFile(file)
	}
}
