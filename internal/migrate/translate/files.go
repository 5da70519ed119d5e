package translate

import (
	"cmp"
	"path"
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/migrate/emit"
	"github.com/caddylimits/caddy-limits/internal/migrate/model"
	"github.com/caddylimits/caddy-limits/internal/migrate/pathregex"
	"github.com/caddylimits/caddy-limits/internal/migrate/report"
	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/nginxroute"
)

// useRoot writes sc's root, unless it is in force already.
func (s *site) useRoot(sc *model.Scope, p *routePoint) []*emit.Node {
	root := model.RootOf(sc)
	if why := s.Variables.Fault(root.Folder); why != "" {
		return s.refuse(root.Statement, why)
	}
	if p.root == root.Folder {
		return nil
	}
	if !model.IsConstant(root.Folder) { // Caddy runs only one root line of a block, and this may have to be worked out again
		p.root = ""
		return emit.Nodes(emit.Line("vars", "root", s.expand(root.Folder, asValue)).From(root.At))
	}
	p.root = root.Folder
	return emit.Nodes(s.rootLine(root))
}

func (s *site) rootLine(root model.DocumentRoot) *emit.Node {
	switch {
	case root.Name == "":
		s.Report.Add(report.Remark, s.server.Statement, "with no root, nginx served html in its prefix folder; Caddy will look for html in its working folder")
	case !strings.HasPrefix(root.Folder, "/"):
		s.Report.Add(report.Remark, root.Statement, "nginx looked for %s in its prefix folder, and Caddy will look in its working folder", root.Folder)
	}
	return emit.Line("root", "*", escape(root.Folder, asValue)).From(root.At)
}

// needsRoot reports whether a request that sc serves may need its root.
func (s *site) needsRoot(sc *model.Scope) bool {
	texts := []string{sc.Value("auth_basic_user_file", "")}
	if handler := sc.Content(); handler != nil {
		texts = append(texts, handler.Args...)
		for _, name := range settingsOf(sc) {
			if protocol := model.ProtocolOf(name); protocol == "" || protocol == model.ProtocolOf(handler.Name) {
				for _, st := range sc.All(name) {
					texts = append(texts, st.Args...)
				}
			}
		}
		if model.IsGateway(handler) && !sc.DeniesAll() {
			return true
		}
	}
	return sc.ServesFiles() || len(sc.Own["try_files"]) > 0 && !sc.DeniesAll() || s.Variables.ReadsRoot(append(texts, s.Keys(sc)...)...)
}

// sharesRoot reports whether the server's root is worth writing once for all its locations.
func (s *site) sharesRoot() bool {
	folder := model.RootOf(s.server).Folder
	reads := s.Variables.Reads(folder)
	changes := func(st model.Step) bool {
		expr, _ := model.RegexOf(st)
		return st.Name == "set" && reads[model.VariableName(st.Args[0])] || !model.IsConstant(folder) && model.GroupName.MatchString(expr)
	}
	if !s.useful["locations"] || s.Variables.Fault(folder) != "" || s.Variables.ReadsURI(folder) || len(model.NumberedGroups(folder)) > 0 ||
		slices.ContainsFunc(s.scopes[1:], func(sc *model.Scope) bool {
			return sc.Context != model.InServerIf && slices.ContainsFunc(sc.Script, changes) || !model.IsConstant(folder) && model.GroupName.MatchString(sc.Pattern)
		}) {
		return false
	}
	return slices.ContainsFunc(s.scopes[1:], func(sc *model.Scope) bool { return s.needsRoot(sc) && model.RootOf(sc).Folder == folder })
}

// tryFiles writes sc's try_files. never says that it sends every request to its fallback.
func (s *site) tryFiles(sc *model.Scope, p routePoint) (lines []*emit.Node, never bool) {
	if len(sc.Own["try_files"]) == 0 {
		return nil, false
	}
	st, _ := sc.Last("try_files")
	if why := s.Variables.Fault(st.Args...); why != "" {
		return s.refuse(st, why), false
	}
	candidates, fallback := s.tryNames(sc, st)
	if len(candidates) == 0 {
		lines = s.fallback(sc, st, fallback, p)
		if strings.HasPrefix(fallback, "@") {
			lines = emit.Nodes(emit.Block(lines, "route")) // or its rules would join those of this location
		}
		return lines, true
	}
	test := emit.Line("nginx_try_files")
	for _, name := range candidates {
		test.Words = append(test.Words, s.forSettings(name))
	}
	name := p.names.Matcher("missing")
	return emit.Nodes(emit.Matcher(name, emit.Not(test)).From(st.At), emit.When(name, s.fallback(sc, st, fallback, p))), false
}

// tryNames returns the names of a try_files as nginx reads them, less those that no file has.
func (s *site) tryNames(sc *model.Scope, st nginx.Statement) (candidates []string, fallback string) {
	last, prefix := len(st.Args)-1, model.RootOf(sc).Prefix
	candidates = slices.DeleteFunc(slices.Clone(st.Args[:last]), func(name string) bool {
		if strings.HasPrefix(name, "@") || strings.Contains(name, "?") {
			s.Report.Add(report.Trap, st, "only the last name is a redirect, so nginx takes %s for a file's name; it is left out", nginx.Excerpt(name))
			return true
		}
		if prefix == nginxroute.WholePath && strings.HasPrefix(name, "$uri") {
			s.Report.Add(report.Trap, st, `in a regex location nginx adds the whole path to the alias; for the file that the alias names, write "" in the place of $uri`)
		}
		return name == "/dev/null"
	})
	fallback = st.Args[last]
	if last > 1 && st.Args[last-1] == "=" && model.IsStatus(fallback) {
		s.Report.Add(report.Trap, st, `with a space after "=", the fallback is a path that is not there; it is carried as =404`)
		return candidates[:len(candidates)-1], "=404"
	}
	if cut, found := strings.CutPrefix(fallback, prefix); found && prefix != "" && !model.IsConstant(fallback) {
		fallback = cut
		if !strings.Contains(cut, prefix) {
			s.Report.Add(report.Trap, st, "under an alias nginx cuts %s from the fallback, which becomes %s", prefix, cut)
		}
	}
	if strings.IndexAny(fallback, "/@=$") != 0 {
		s.Report.Add(report.Differs, st, "the fallback %s lacks its first slash, so nginx looked for it beside the root folder; Caddy looks inside", nginx.Excerpt(fallback))
	}
	return candidates, fallback
}

func (s *site) fallback(sc *model.Scope, st nginx.Statement, target string, p routePoint) []*emit.Node {
	if code, ok := strings.CutPrefix(target, "="); ok {
		return s.fail(sc, code, p)
	}
	if strings.HasPrefix(target, "@") {
		p.through = append(slices.Clip(p.through), sc)
		return s.named(st, target, p)
	}
	c, known := s.choose(withoutQuery(target))
	if !known || !model.IsConstant(target) || c.Location != sc || !s.meetsSameLimits(sc, path.Base(withoutQuery(target))) || p.inError {
		s.noteRedirectFrom(sc)
	}
	return emit.Nodes(emit.Line("reroute", "*", s.withOwnQuery(target)))
}

// meetsSameLimits reports whether a request that comes back to loc for the named file meets its limits
// as it did the first time, so that they need no care.
func (s *site) meetsSameLimits(loc *model.Scope, name string) bool {
	return !s.scriptNotices(s.server, name) && !s.scriptNotices(loc, name) && !s.Variables.Changes(s.Keys(loc)...)
}

// noteRedirectFrom records that requests which have met the limits of from are sent on to choose again.
func (s *site) noteRedirectFrom(from *model.Scope) {
	s.reroutes = true
	if !slices.Contains(s.redirectSources, from) {
		s.redirectSources = append(s.redirectSources, from)
	}
}

// withOwnQuery writes the target of an internal redirect, which drops the request's query.
func (s *site) withOwnQuery(target string) string {
	path, query, _ := strings.Cut(model.QueryUse.ReplaceAllLiteralString(target, "?${args}"), "?")
	if query = s.expand(query, asValue); query == "{query}" {
		return s.expand(path, asPath)
	}
	return s.expand(path, asPath) + "?" + query
}

func withoutQuery(target string) string {
	name, _, _ := strings.Cut(model.QueryUse.ReplaceAllString(target, ""), "?")
	return name
}

func indexNames(sc *model.Scope) []string {
	var list []string
	for _, st := range sc.All("index") {
		list = append(list, st.Args...)
	}
	if list == nil {
		return []string{"index.html"}
	}
	return list
}

// mayServeFolder reports whether the path may end in a slash when sc looks for its file.
func mayServeFolder(sc *model.Scope) bool {
	loc := sc.Location()
	if st, tries := sc.Own["try_files"]; tries && len(st) > 0 {
		names := st[0].Args[:len(st[0].Args)-1]
		return slices.ContainsFunc(names, func(name string) bool { return strings.HasSuffix(name, "/") })
	}
	switch {
	case slices.ContainsFunc(loc.Steps(), model.IsInternalRewrite):
		return true
	case loc.IsRegex():
		return pathregex.MayMatchFolder(loc.Pattern, loc.Modifier == "~*")
	}
	return !loc.IsExact() || strings.HasSuffix(loc.Pattern, "/")
}

// indexMayChangeRules reports whether an index file may be served otherwise than its folder is. nginx
// chooses a location for it afresh.
func (s *site) indexMayChangeRules(sc *model.Scope) bool {
	loc := sc.Location()
	own := slices.IndexFunc(s.choices, func(c model.Choice) bool { return c.Location == loc && !c.AddsSlash })
	tryFiles := loc.Own["try_files"]
	if own < 0 || loc.IsExact() || len(tryFiles) > 0 && (tryFiles[0].Args[0] != "$uri" || slices.ContainsFunc(tryFiles[0].Args[:len(tryFiles[0].Args)-1],
		func(name string) bool { return strings.HasSuffix(name, "/") && name != "$uri/" })) {
		return true
	}
	return slices.ContainsFunc(indexNames(sc), func(name string) bool {
		return strings.Contains(name, "/") || !model.IsConstant(name) || !s.meetsSameLimits(loc, name) ||
			slices.ContainsFunc(s.choices[:own+1], func(c model.Choice) bool { return c.Overlaps(s.choices[own]) && c.MayNoticeFile(name) })
	})
}

// scriptNotices reports whether a script, which runs again after an internal redirect, may then
// act on the named file.
func (s *site) scriptNotices(sc *model.Scope, name string) bool {
	return slices.ContainsFunc(sc.Steps(), func(st model.Step) bool {
		switch st.Name {
		case "rewrite":
			return !model.IsRedirect(st) || pathregex.MayNoticeFile(st.Args[0], false, name)
		case "set":
			return s.Variables.ReadsURI(st.Args[1])
		case "if":
			return s.Variables.ReadsURI(st.Condition().Texts()...)
		}
		return false
	})
}

func (s *site) fileServer(sc *model.Scope, p routePoint) []*emit.Node {
	var options []*emit.Node
	if !p.isFile && mayServeFolder(sc) {
		if p.inError || s.indexMayChangeRules(sc) {
			s.noteRedirectFrom(sc)
		}
		if sc.IsOn("autoindex") {
			options = emit.Nodes(emit.Line("browse"), emit.Line("index", "")) // nginx_files has looked for one
		}
	}
	if st, ok := sc.Last("gzip_static"); ok && st.Args[0] != "off" {
		options = append(options, emit.Line("precompressed", "gzip").From(st.At))
		if st.Args[0] == "always" {
			s.Report.Add(report.Differs, st, "a client that does not accept gzip gets the plain file")
		}
	}
	if p.inError && !p.isSubrequest && p.status != model.ErrorStatus {
		options = append(options, emit.Line("status", cmp.Or(p.status, "200")))
	}
	return emit.Nodes(emit.Line("nginx_files"), emit.LineOrBlock(options, "file_server"))
}
