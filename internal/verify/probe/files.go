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

// fileFor returns the real path that a scope serves a request's path from, or "" if it cannot tell.
func (p *Plan) fileFor(scope *nginxconf.Node, requested, host string) string {
	root := p.defaultRoot
	if lines := scope.Inherited("root", "alias"); lines != nil {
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
			if set.Enclosing("server") == scope.Enclosing("server") {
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

// addFile makes a path exist where the scope looks for it, and under the server's root, so that
// serving it from the wrong one shows. A folder gets its index files.
func (p *Plan) addFile(scope *nginxconf.Node, requested, host string) {
	if strings.Contains(requested, missing) {
		if strings.HasSuffix(requested, "/") {
			p.keepFile(p.fileFor(scope, requested, host))
		}
		return
	}
	names := []string{""}
	if strings.HasSuffix(requested, "/") {
		names = []string{"index.html"}
		for _, line := range scope.Inherited("index") {
			names = append(names, line.Args...)
		}
	}
	for _, name := range names {
		if !strings.ContainsAny(name, "$/") {
			p.keepFile(p.fileFor(scope, requested+name, host))
			p.keepFile(p.fileFor(scope.Enclosing("server"), requested+name, host))
		}
	}
}

// hasFileAbove reports whether the path goes on after a file's name. The rest is then path info, which
// must not turn that file into a folder. A name with no extension may still become one.
func (p *Plan) hasFileAbove(file string) bool {
	for folder := path.Dir(file); len(folder) > 1; folder = path.Dir(folder) {
		if p.files[folder] && (strings.LastIndex(path.Base(folder), ".") > 0 || strings.HasSuffix(file, "/a/b")) {
			return true
		}
	}
	return false
}

// maxRealFiles bounds the files of each real root that are asked for by name.
const maxRealFiles = 200

// serverFiles makes the files that a server's lines name, one of each type, and a stand-in for
// some that are really in its roots.
func (p *Plan) serverFiles(server *nginxconf.Node) {
	all := scopes(server)
	host := p.base[server].Host
	for _, target := range p.namedPaths(server) {
		for _, scope := range all {
			if scope == server || scope.Own("root") != nil {
				p.addFile(scope, target, host)
			}
		}
		p.add(p.base[server].withPath(target))
	}
	for condition := range server.All("if") {
		if words := condition.Condition(); len(words) == 2 {
			p.keepIfReal(strings.Replace(words[1], "$document_root", p.fileFor(condition, "", host), 1))
		}
	}
	for _, scope := range all {
		base, ok := p.base[scope]
		if modifier, _ := scope.Pattern(); !ok || isRegex(scope) || modifier == "=" && scope != server {
			continue
		}
		if scope == server || scope.Own("types", "default_type") != nil {
			p.types(base)
		}
		if scope == server || scope.Own("root", "alias") != nil {
			p.realFiles(base)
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

func (p *Plan) types(base Request) {
	extensions := []string{"css", "js", "json", "svg", "png", "txt"}
	for _, types := range base.Scope.Inherited("types") {
		for _, entry := range types.Block {
			extensions = append(extensions, entry.Args...)
		}
	}
	for _, extension := range extensions {
		p.addPath(base, folderOf(base.Scope)+"verify."+extension)
	}
}

// realFiles reads only the names of files, never what is in them.
func (p *Plan) realFiles(base Request) {
	folder := folderOf(base.Scope)
	root := p.fileFor(base.Scope, folder, base.Host)
	if root == "" {
		return
	}
	pending, count := []string{"."}, 0
	for ; len(pending) > 0 && count < maxRealFiles; pending = pending[1:] {
		entries, _ := fs.ReadDir(os.DirFS(root), pending[0]) // the root need not be on this machine
		for _, entry := range pickEvenly(entries, 30) {
			name := path.Join(pending[0], entry.Name())
			count++
			if entry.IsDir() {
				pending, name = append(pending, name), name+"/"
			}
			p.keepFile(root + name)
			p.add(base.withPath(folder + name))
		}
	}
}

// copyRealFile gives a logged request's file a stand-in, if the file is really there.
func (p *Plan) copyRealFile(r Request) {
	requested, err := url.PathUnescape(r.Path())
	if err != nil || r.Odd {
		return
	}
	for _, scope := range scopes(r.Scope) {
		if scope == r.Scope || scope.Own("root", "alias") != nil {
			p.keepIfReal(p.fileFor(scope, requested, r.Host))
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
