package translate

import (
	"cmp"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/migrate/emit"
	"github.com/caddylimits/caddy-limits/internal/migrate/model"
	"github.com/caddylimits/caddy-limits/internal/migrate/report"
	"github.com/caddylimits/caddy-limits/internal/migrate/source"
	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/nginxroute"
)

// A site's nginx block has all the settings in force in its server. A location's has those that
// differ from the server's.

const bodySize = "client_max_body_size"

var (
	fileSettings = []string{"types", "default_type", "index", "autoindex", "etag"}
	// refusalSettings are those that bear on a request that a limit refuses.
	refusalSettings = slices.Concat([]string{"add_header", model.MoreHeaders, "access_log"}, realIPDirectives)
	// plainSettings take no variables, so a "$" or a brace in them is just that.
	plainSettings = model.NewGlobs("server_name valid_referers fastcgi_split_path_info fastcgi_index default_type *real_ip* *_hide_header *_pass_header")
)

// settingsOf returns the names of the settings in force at sc, the outer levels' first.
func settingsOf(sc *model.Scope) []string {
	if sc == nil {
		return nil
	}
	list := settingsOf(sc.Parent)
	for _, name := range sc.Settings {
		list = append(slices.DeleteFunc(list, func(outer string) bool { return outer == name }), name)
	}
	return list
}

// findUsefulSettings notes which families of settings can matter in the server.
func (s *site) findUsefulSettings() {
	s.useful = map[string]bool{}
	if st, leaves := s.server.AlwaysLeaves(); leaves && !model.HasBody(st) && len(s.server.All("error_page")) == 0 && len(s.server.Script) == 1 {
		return
	}
	s.useful["locations"] = true
	for _, sc := range s.scopes {
		if sc.Handler != nil {
			s.useful[model.ProtocolOf(sc.Handler.Name)] = true
		}
		s.useful["files"] = s.useful["files"] || sc.ServesFiles() || slices.ContainsFunc(sc.Script, model.HasBody)
	}
}

// isUseful leaves out the settings that no request of the site can meet.
func (s *site) isUseful(name string) bool {
	switch {
	case model.ProtocolOf(name) != "":
		return s.useful[model.ProtocolOf(name)]
	case slices.Contains(fileSettings, name):
		return s.useful["files"]
	case name == bodySize:
		return s.useful["locations"]
	case name == "valid_referers":
		return s.Needed["invalid_referer"]
	}
	return name != "server_name"
}

// siteSettings writes the site's nginx block.
func (s *site) siteSettings() *emit.Node {
	// The http level's lines go by family, so that sites which need only some still share snippets.
	outer, own := map[string][]*emit.Node{}, []*emit.Node(nil)
	for _, name := range settingsOf(s.server) {
		family := cmp.Or(model.ProtocolOf(name), "http")
		if slices.Contains(fileSettings, name) {
			family = "file"
		}
		switch {
		case !s.isUseful(name):
		case s.server.Owner(name) == s.HTTP && name != "access_log" && name != bodySize:
			outer[family] = append(outer[family], s.settingLines(s.server, name)...)
		default:
			own = append(own, s.settingLines(s.server, name)...)
		}
	}
	if len(s.logs) > 0 && s.server.Owner("access_log") == nil {
		own = append(own, emit.Line("access_log", "off"))
	}
	lines := s.nameLine()
	for _, family := range slices.Sorted(maps.Keys(outer)) {
		lines = append(lines, emit.Group(family+" settings", outer[family])...)
	}
	return emit.LineOrBlock(append(lines, s.byFile(s.server, own)...), "nginx")
}

// nameLine writes server_name if anything reads it. $host falls back on it.
func (s *site) nameLine() []*emit.Node {
	if !s.Needed["server_name"] && !s.Needed["host"] && !slices.ContainsFunc(s.scopes, func(sc *model.Scope) bool { return sc.IsOn("server_name_in_redirect") }) {
		return nil
	}
	return emit.Nodes(emit.Line("server_name", model.ServerNames(s.server)[0]))
}

// useSettings writes the nginx block of a location, or of an if or limit_except in one, unless it
// is in force already.
func (s *site) useSettings(sc *model.Scope, p *routePoint) []*emit.Node {
	var lines []*emit.Node
	if prefix := model.RootOf(sc).Prefix; prefix != "" {
		lines = emit.Nodes(emit.Line("root_for", prefix))
	}
	onlyRefuses := sc.DeniesAll() && len(sc.Script) == 0 && !p.isSubrequest
	if onlyRefuses {
		lines = nil
	}
	for _, name := range settingsOf(sc) {
		switch {
		case onlyRefuses && (!slices.Contains(refusalSettings, name) || s.refusesAsServer(sc)):
		case name == bodySize && len(p.through) > 0:
		case s.isUseful(name) && s.differsFromServer(sc, name):
			lines = append(lines, s.settingLines(sc, name)...)
		}
	}
	if len(p.through) > 0 && s.differsFromServer(p.through[0], bodySize) { // nginx does not check again in a named location
		lines = append(lines, s.settingLines(p.through[0], bodySize)...)
	}
	written := emit.Text(lines)
	if written == p.settings {
		return nil
	}
	p.settings = written
	return emit.Group(hintOf(sc)+" settings", emit.Nodes(emit.LineOrBlock(s.byFile(sc, lines), "nginx")))
}

func (s *site) differsFromServer(sc *model.Scope, name string) bool {
	if name == "types" {
		return sc.Owner(name) != s.server.Owner(name)
	}
	return !model.SameStatements(sc.All(name), s.server.All(name))
}

// refusesAsServer reports whether a refusal in loc is the same under the server's settings.
func (s *site) refusesAsServer(loc *model.Scope) bool {
	isAlways := func(st nginx.Statement) bool { return len(st.Args) == 3 }
	return !slices.ContainsFunc(refusalSettings, func(name string) bool {
		if name == "add_header" && !slices.ContainsFunc(slices.Concat(loc.All(name), s.server.All(name)), isAlways) {
			return false
		}
		return s.differsFromServer(loc, name) && (name != "access_log" || len(s.logs) > 0)
	})
}

// byFile groups the lines that come from one included file, and the runs of one directive, so that
// they become a snippet if they are repeated.
func (s *site) byFile(sc *model.Scope, lines []*emit.Node) (grouped []*emit.Node) {
	nameOf := func(n *emit.Node) string {
		if len(n.Sources) > 0 && n.Sources[0].File != sc.At.File && n.Sources[0].File != s.HTTP.At.File && n.Sources[0].File != s.server.At.File {
			base := filepath.Base(n.Sources[0].File)
			return cmp.Or(strings.TrimSuffix(base, filepath.Ext(base)), "included")
		}
		if len(n.Words) == 0 {
			return "notes"
		}
		return hintOf(sc) + " " + strings.NewReplacer("add_", "", "_set_", "_").Replace(n.Words[0]) + "s"
	}
	for len(lines) > 0 {
		name := nameOf(lines[0])
		end := slices.IndexFunc(lines, func(n *emit.Node) bool { return nameOf(n) != name })
		if end < 0 {
			end = len(lines)
		}
		grouped, lines = append(grouped, emit.Group(name, lines[:end])...), lines[end:]
	}
	return grouped
}

// settingLines writes the lines of one setting that are in force at sc.
func (s *site) settingLines(sc *model.Scope, name string) (lines []*emit.Node) {
	statements := sc.All(name)
	switch {
	case name == "types":
		return typeLines(sc)
	case name == "access_log":
		return s.logLine(statements)
	case slices.Contains(realIPDirectives, name) && sc.ReadsProxyProtocol():
		return nil // the listener does it
	case strings.HasSuffix(name, "_param"):
		statements = withStandardParams(statements)
	case name == "valid_referers" && slices.ContainsFunc(statements, func(st nginx.Statement) bool { return slices.Contains(st.Args, "server_names") }):
		lines = emit.Nodes(emit.Line(append([]string{"server_name"}, model.ServerNames(s.server)...)...))
	}
	for _, st := range statements {
		words := []string{st.Name}
		for _, arg := range st.Args {
			words = append(words, s.settingArg(st, arg))
		}
		lines = append(lines, emit.Line(words...).From(st.At))
	}
	return lines
}

func (s *site) settingArg(st nginx.Statement, arg string) string {
	if plainSettings.Has(st.Name) || strings.HasPrefix(arg, "~") && model.ProtocolOf(st.Name) == "proxy" && st.Args[0] == arg {
		return arg
	}
	why := s.Variables.Fault(arg)
	switch {
	case why == "":
		return s.forSettings(arg)
	case st.Name == "index" || st.Args[0] == "SCRIPT_FILENAME":
		s.Report.Add(report.Action, st, "%s; the value is left empty until you write one", why)
	default:
		s.Report.Add(report.Differs, st, "%s, so the value is left empty", why)
	}
	if st.Name == "expires" {
		return "off"
	}
	if field, _, hasValue := strings.Cut(arg, ":"); hasValue && st.Name == model.MoreHeaders {
		return field
	}
	return ""
}

// withStandardParams writes the parameters that come with nginx as one line, if all are there.
func withStandardParams(params []nginx.Statement) []nginx.Statement {
	standard := nginxroute.StandardParams(model.ProtocolOf(params[0].Name))
	isStandard := func(st nginx.Statement) bool {
		return slices.ContainsFunc(standard, func(args []string) bool { return slices.Equal(args, st.Args) })
	}
	// Of two with one name a backend takes the later, so the standard ones can go first only if they are.
	for _, args := range standard {
		sameName := slices.DeleteFunc(slices.Clone(params), func(st nginx.Statement) bool { return st.Args[0] != args[0] })
		if len(sameName) == 0 || !isStandard(sameName[0]) || slices.ContainsFunc(sameName[1:], isStandard) {
			return params
		}
	}
	first := nginx.Statement{At: params[0].At, Name: params[0].Name, Args: []string{source.StandardParams}}
	return append([]nginx.Statement{first}, slices.DeleteFunc(slices.Clone(params), isStandard)...)
}

// typeLines writes the table of media types, by how it differs from the standard one if that is shorter.
func typeLines(sc *model.Scope) []*emit.Node {
	table, standard := sc.MediaTypes(), nginxroute.StandardTypes()
	listed := func(changes map[string]string) (lines []*emit.Node) {
		byType := map[string][]string{}
		for _, extension := range slices.Sorted(maps.Keys(changes)) {
			byType[changes[extension]] = append(byType[changes[extension]], extension)
		}
		for _, media := range slices.Sorted(maps.Keys(byType)) {
			lines = append(lines, emit.Line(append([]string{"types", media}, byType[media]...)...))
		}
		return lines
	}
	changes := maps.Clone(table)
	for extension, media := range standard {
		switch table[extension] {
		case media:
			delete(changes, extension)
		case "":
			changes[extension] = "none"
		}
	}
	lines := listed(table)
	switch {
	case len(table) == 0:
		lines = emit.Nodes(emit.Line("types", "none"))
	case len(changes) == 0 && sc.Context == model.InServer:
		return nil
	case len(changes) < len(table):
		lines = append(emit.Nodes(emit.Line("types", "standard")), listed(changes)...)
	}
	lines[0].From(sc.All("types")[0].At)
	return lines
}

// timeouts writes client_body_timeout and send_timeout where sc's differ from the outer level's.
func timeouts(sc, outer *model.Scope) []*emit.Node {
	var options []*emit.Node
	for _, pair := range [][2]string{{"client_body_timeout", "read_timeout"}, {"send_timeout", "write_timeout"}} {
		before := "60"
		if outer != nil {
			before = outer.Value(pair[0], before)
		}
		if st, ok := sc.Last(pair[0]); ok && duration(st.Args[0]) != duration(before) {
			options = append(options, emit.Line(pair[1], duration(st.Args[0])).From(st.At))
		}
	}
	if options == nil {
		return nil
	}
	return emit.Group("timeouts", emit.Nodes(emit.Block(options, "timeouts")))
}

// duration writes one of nginx's times as Caddy reads it.
func duration(text string) string {
	d, _ := nginxroute.ParseTime(text) // checked when it was read
	written := d.String()
	for _, zero := range []string{"m0s", "h0m"} {
		if strings.HasSuffix(written, zero) {
			written = written[:len(written)-len("0s")]
		}
	}
	return written
}

// encode writes gzip, unless the site has it for all.
func (s *site) encode(sc *model.Scope) []*emit.Node {
	if s.compressesAll || !sc.IsOn("gzip") {
		return nil
	}
	return emit.Nodes(encodeLine(sc))
}

func encodeLine(sc *model.Scope) *emit.Node {
	st, _ := sc.Last("gzip")
	return emit.Line("encode", "gzip").From(st.At)
}
