package probe

import (
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/pattern"
	"github.com/caddylimits/caddy-limits/internal/verify/nginxconf"
)

// No file is made for a path with this in it.
const missing = "verify-missing"

func isRegex(scope *nginxconf.Node) bool {
	modifier, _ := scope.Pattern()
	return scope.Name == "location" && strings.HasPrefix(modifier, "~")
}

// folderOf returns a folder that is inside a prefix location, or else around the scope.
func folderOf(scope *nginxconf.Node) string {
	for ; scope.Name == "location"; scope = scope.Parent {
		if modifier, prefix := scope.Pattern(); modifier == "" || modifier == "^~" {
			return strings.TrimSuffix(prefix, "/") + "/"
		}
	}
	return "/"
}

// pathsOf returns paths that are meant for a scope, the plainest first.
func pathsOf(scope *nginxconf.Node) []string {
	modifier, text := scope.Pattern()
	folder := folderOf(scope)
	switch {
	case isRegex(scope):
		return pathsMatching(text, modifier == "~*", folder)
	case scope.Name == "location" && modifier == "=":
		return []string{text}
	}
	paths := []string{folder + "verify.html", folder}
	for _, name := range []string{"verify.php", "verify.php/a/b", "verify.unknown", "verify-folder", "verify-folder/", "a b+ü.txt", missing, missing + ".php", missing + "-index/"} {
		paths = append(paths, folder+name)
	}
	if bare := strings.TrimSuffix(folder, "/"); bare != "" {
		paths = append(paths, bare, bare+"x")
	}
	return paths
}

// pathsMatching returns paths that a regex matches, inside the folder if it can.
func pathsMatching(expr string, ignoreCase bool, folder string) (paths []string) {
	regex, err := pattern.Compile(expr, ignoreCase)
	for _, sample := range samples(expr) {
		name := strings.TrimPrefix(sample, "/")
		candidates := []string{folder + "verify" + sample, folder + name, "/" + name, folder + name + "x", "/" + name + "x"}
		if !strings.HasPrefix(sample, ".") {
			candidates = append(candidates[1:], candidates[0])
		}
		if strings.HasPrefix(sample, folder) {
			candidates = append([]string{sample}, candidates...)
		}
		i := slices.IndexFunc(candidates, func(path string) bool {
			if err != nil || isOdd(path) || !strings.HasPrefix(path, strings.TrimSuffix(folder, "/")) {
				return false
			}
			matched, _ := regex.Match(path)
			return matched
		})
		if path := candidates[max(i, 0)]; !slices.Contains(paths, path) {
			paths = append(paths, path)
		}
	}
	return paths
}

func isOdd(target string) bool {
	lower := strings.ToLower(target)
	return strings.TrimSuffix(path.Clean(target), "/") != strings.TrimSuffix(target, "/") || strings.Contains(lower, "%2f") || strings.Contains(lower, "%2e")
}

// addPath adds a request for a path, with a file behind it.
func (p *Plan) addPath(base Request, path string) {
	r := base.withPath(path)
	r.Odd = r.Odd || isOdd(path)
	p.add(r)
	p.addFile(r.Scope, path, base.Host)
}

func (p *Plan) paths(base Request, paths []string) {
	for _, path := range paths {
		p.addPath(base, path)
	}
	first := paths[0]
	folder, name := path.Split(first)
	if modifier, _ := base.Scope.Pattern(); isRegex(base.Scope) || modifier == "=" {
		for _, near := range []string{first + "x", first + "/a/b", "/verify-folder" + first, folder + missing + "-" + name} {
			p.addPath(base, near)
		}
	}
	// Limits must also meet a request that a missing file sends elsewhere.
	p.addForLimits(base.withPath(folder + missing + path.Ext(name)))

	target := base.Target
	oddTargets := []string{"/" + target, "/." + target, "/x/.." + target, "/x/%2e%2e" + target, "/.." + target, target + "/.", target + "%00"}
	if len(target) > 1 && target[1] != '%' {
		oddTargets = append(oddTargets, fmt.Sprintf("/%%%02X%s", target[1], target[2:]), "/"+strings.Replace(target[1:], "/", "%2F", 1))
	}
	for _, oddTarget := range oddTargets {
		p.add(base.withTarget(oddTarget).odd())
	}
	p.addPath(base.odd(), strings.ToUpper(first))
}

// maxOverlaps bounds the pairs of locations that are tried for one server.
const maxOverlaps = 1500

// overlaps asks for paths that two locations match, which shows the order in which they are tried.
func (p *Plan) overlaps(server *nginxconf.Node) {
	type overlap struct {
		base Request
		path string
	}
	var list []overlap
	all := scopes(server)
	paths := map[*nginxconf.Node][]string{}
	for _, scope := range all {
		paths[scope] = pathsOf(scope)
	}
	for _, inner := range all {
		if !isRegex(inner) || len(paths[inner]) == 0 {
			continue
		}
		_, expr := inner.Pattern()
		for _, outer := range all[1:] {
			modifier, _ := outer.Pattern()
			if outer == inner || modifier == "=" || len(paths[outer]) == 0 || strings.HasPrefix(expr, "^/") {
				continue
			}
			folder := folderOf(outer)
			if isRegex(outer) {
				folder = paths[outer][0]
			}
			list = append(list, overlap{p.base[outer], strings.TrimSuffix(folder, "/") + paths[inner][0]})
		}
	}
	for _, c := range pickEvenly(list, maxOverlaps) {
		p.addPath(c.base, c.path)
	}
}

// pickEvenly keeps at most the given number of items, evenly spread.
func pickEvenly[T any](list []T, most int) []T {
	if len(list) <= most {
		return list
	}
	kept := make([]T, most)
	for i := range kept {
		kept[i] = list[int64(i)*int64(len(list))/int64(most)]
	}
	return kept
}
