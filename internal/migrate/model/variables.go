package model

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/migrate/source"
	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/nginxroute"
	"github.com/caddylimits/caddy-limits/internal/variables"
)

// VariableTable knows the variables that a configuration defines, by their names in lower case.
type VariableTable struct {
	Tables      map[string]nginx.Statement // geo, map and split_clients; as in nginx, the last of a name counts
	sets        map[string][]nginx.Statement
	Groups      map[string]string // named groups of regexes outside maps, to their spelling there
	tableGroups map[string]bool   // named groups of the maps' regexes
	// inputs holds the variables that each one is worked out from.
	inputs map[string][]string
	broken map[string]string // why a variable cannot be carried
}

func newVariableTable() VariableTable {
	return VariableTable{
		Tables: map[string]nginx.Statement{}, sets: map[string][]nginx.Statement{}, Groups: map[string]string{},
		tableGroups: map[string]bool{}, inputs: map[string][]string{}, broken: map[string]string{},
	}
}

var reservedVars = NewGlobs(`client_ip root fs trusted_proxy uuid start_time error_pages rewritten stopped matched_if if_proxied
	unhandled limit_* log_* reroute* access_logger* location_*`)

// VarName returns the name under which Caddy's vars holds a variable of set.
func VarName(name string) string {
	if reservedVars.Has(name) {
		return "my_" + name
	}
	return name
}

// Stored returns the placeholder of a variable that a set or a regex has left in Caddy's vars.
func (v *VariableTable) Stored(name string) (string, bool) {
	switch {
	case len(v.sets[name]) > 0:
		return "{vars." + VarName(name) + "}", true
	case IsGroupNumber(name) || name == NeverSet:
		return "{vars.limit_" + strings.Replace(name, "__", "_", 1) + "}", true
	case v.Groups[name] != "":
		return "{vars.limit_" + v.Groups[name] + "}", true
	}
	return "", false
}

// WrittenValues returns the texts that set, geo and map can give a variable.
func (v *VariableTable) WrittenValues(name string) (list []string) {
	for _, s := range slices.Concat(v.sets[name], source.Flatten(v.Tables[name].Block)) {
		if len(s.Args) > 0 && s.Name != "proxy" && s.Name != "delete" {
			list = append(list, s.Args[len(s.Args)-1])
		}
	}
	return list
}

// Values returns all that a variable of set, geo or map can be, if those are a few constants.
func (v *VariableTable) Values(name string) (list []string, known bool) {
	const mostValues = 64
	for _, value := range v.WrittenValues(name) {
		if !IsConstant(value) || len(list) > mostValues {
			return nil, false
		}
		if value != "" && !slices.Contains(list, value) {
			list = append(list, value)
		}
	}
	return list, len(list) > 0
}

func (v *VariableTable) noteGroups(s nginx.Statement, expr string) error {
	regex, err := Compile(s, expr)
	if err != nil {
		return err
	}
	for _, name := range regex.Names() {
		if name != "" {
			v.Groups[strings.ToLower(name)] = name
		}
	}
	return nil
}

func (v *VariableTable) assign(sc *Scope, s nginx.Statement) error {
	if err := checkName(s, s.Args[0]); err != nil {
		return err
	}
	name := VariableName(s.Args[0])
	if name == "args" {
		return nil
	}
	v.sets[name] = append(v.sets[name], s)
	v.inputs[name] = append(v.inputs[name], VariablesIn(s.Args[1])...)
	if sc.Name == "if" {
		c, _ := parseCondition(sc.Statement) // checked when the if was read
		v.inputs[name] = append(v.inputs[name], VariablesIn(c.Texts()...)...)
	}
	return nil
}

// GroupName finds a named group in a regex.
var GroupName = regexp.MustCompile(`\(\?P?[<'](\w+)[>']`)

// DefinedBy returns the variables that a declaration defines, as they are written.
func DefinedBy(s nginx.Statement) (uses []string) {
	switch s.Name {
	case "geo", "map", "split_clients":
		return s.Args[len(s.Args)-1:]
	case "geoip2":
		for _, entry := range source.Flatten(s.Block) {
			if strings.HasPrefix(entry.Name, "$") {
				uses = append(uses, entry.Name)
			}
		}
	}
	return uses
}

func (v *VariableTable) define(name string, s nginx.Statement) {
	v.Tables[name] = s
	v.inputs[name] = VariablesIn(s.Args[:len(s.Args)-1]...)
	delete(v.broken, name)
	if i := slices.IndexFunc(s.Block, func(e nginx.Statement) bool { return e.Name == "include" && e.Block == nil }); i >= 0 {
		v.broken[name] = fmt.Sprintf("$%s needs %s, which cannot be read; supply it and migrate again", name, s.Block[i].Args[0])
	}
	if isBuiltIn(name) && !mayBeDefined.Has(name) {
		v.broken[name] = "$" + name + " is one of nginx's own variables; give the " + s.Name + " another name"
	}
	switch s.Name {
	case "geoip2":
		for _, entry := range s.Block {
			v.inputs[name] = append(v.inputs[name], VariablesIn(entry.Args...)...)
		}
		v.Tables[name] = nginx.Statement{At: s.At, Name: s.Name, Args: s.Args} // its block holds no values
	case "geo":
		if slices.Contains(v.inputs[name], "binary_remote_addr") {
			v.broken[name] = "$" + name + " always has its default, because geo cannot read $binary_remote_addr; write $remote_addr"
		}
	case "map":
		v.defineMap(name, s)
	}
}

func (v *VariableTable) defineMap(name string, s nginx.Statement) {
	own := OwnGroups(s)
	for _, entry := range source.Flatten(s.Block) {
		for _, used := range VariablesIn(entry.Args...) {
			if !own(entry, used) && !slices.Contains(v.inputs[name], used) {
				v.inputs[name] = append(v.inputs[name], used)
			}
		}
		if len(entry.Args) == 1 && strings.Contains(entry.Args[0], "{") && PlaceholderLike.MatchString(VariableUse.ReplaceAllString(entry.Args[0], "$$")) {
			v.broken[name] = fmt.Sprintf("$%s has a value at %s that Caddy would read as a placeholder", name, entry.At)
		}
		for _, group := range namedGroups(entry) {
			v.tableGroups[group], v.inputs[group] = true, []string{name}
		}
	}
}

// RequestParts are the families of variables whose values a client chooses.
var RequestParts = NewGlobs("arg_* http_* cookie_*")

// mayBeDefined are the families of variables that a configuration may also define itself.
var mayBeDefined = slices.Concat(RequestParts, NewGlobs("upstream_http_* upstream_cookie_* sent_http_*"))

func namedGroups(entry nginx.Statement) []string {
	var list []string
	if strings.ContainsAny(entry.Name, "<'") {
		for _, found := range GroupName.FindAllStringSubmatch(entry.Name, -1) {
			list = append(list, strings.ToLower(found[1]))
		}
	}
	return list
}

// IsLookedUp reports whether a variable comes from a geo or map.
func (v *VariableTable) IsLookedUp(name string) bool {
	return v.Tables[name].Name != "" || v.tableGroups[name] && v.Groups[name] == "" && len(v.sets[name]) == 0
}

// findCycles marks the maps that need their own result.
func (v *VariableTable) findCycles() {
	for name := range v.Tables {
		for _, input := range v.inputs[name] {
			if v.IsLookedUp(input) && v.Reads("$" + input)[name] {
				v.broken[name] = "$" + name + " depends on itself"
			}
		}
	}
}

// OwnGroups tells the groups of a map's own regexes, which its values may use. In an entry
// with no regex, a numbered group is that of the location or of an if.
func OwnGroups(table nginx.Statement) func(entry nginx.Statement, name string) bool {
	own := map[string]bool{}
	for _, entry := range source.Flatten(table.Block) {
		for _, group := range namedGroups(entry) {
			own[group] = true
		}
	}
	return func(entry nginx.Statement, name string) bool {
		return own[name] || IsGroupNumber(name) && strings.HasPrefix(entry.Name, "~")
	}
}

// Reads returns every variable that the texts depend on, directly or not.
func (v *VariableTable) Reads(texts ...string) map[string]bool {
	seen := map[string]bool{}
	for queue := VariablesIn(texts...); len(queue) > 0; queue = queue[1:] {
		if name := queue[0]; !seen[name] {
			seen[name] = true
			queue = append(queue, v.inputs[name]...)
		}
	}
	return seen
}

// ReadsURI reports whether an internal redirect may change the texts.
func (v *VariableTable) ReadsURI(texts ...string) bool {
	reads := v.Reads(texts...)
	return slices.ContainsFunc(slices.Collect(maps.Keys(reads)), func(name string) bool {
		return strings.HasPrefix(name, "arg_") ||
			slices.Contains([]string{"uri", "document_uri", "args", "query_string", "is_args", "request_filename", "fastcgi_script_name", "fastcgi_path_info"}, name)
	})
}

// Changes reports whether the texts may change while a request is served.
func (v *VariableTable) Changes(texts ...string) bool {
	for name := range v.Reads(texts...) {
		if _, stored := v.Stored(name); stored || name == "request_method" {
			return true
		}
	}
	return v.ReadsURI(texts...)
}

// ReadsRoot reports whether the texts depend on the root in force.
func (v *VariableTable) ReadsRoot(texts ...string) bool {
	reads := v.Reads(texts...)
	return reads["document_root"] || reads["realpath_root"] || reads["request_filename"]
}

// lateVariables have no value until there is an upstream or a response.
var lateVariables = NewGlobs("status proxy_host proxy_port upstream_* sent_http_* *bytes_sent")

// LimitsFault is Fault for a limit's key or rate, which is worked out before there is an upstream.
func (v *VariableTable) LimitsFault(texts ...string) string {
	for _, name := range slices.Sorted(maps.Keys(v.Reads(texts...))) {
		if _, stored := v.Stored(name); lateVariables.Has(name) && isBuiltIn(name) && !stored && !v.IsLookedUp(name) {
			return "$" + name + " is not known yet when limits are applied"
		}
	}
	return v.Fault(texts...)
}

// Fault says why the texts cannot be carried, or is empty.
func (v *VariableTable) Fault(texts ...string) string {
	for _, name := range slices.Sorted(maps.Keys(v.Reads(texts...))) {
		_, stored := v.Stored(name)
		switch isTable := v.IsLookedUp(name); {
		case v.broken[name] != "":
			return v.broken[name]
		case len(v.sets[name]) > 0 && (isTable || isBuiltIn(name) && !v.isOnlySetByAuth(name) || v.Groups[name] != ""):
			return "$" + name + " is changed by set although it has another definition; give the two different names"
		case v.Tables[name].Name == "split_clients" && v.hidesClock(name):
			return "$" + name + " reads the time through another variable, so in Caddy it could change during a request; name the time in its source"
		case stored || isTable || isBuiltIn(name):
		case strings.Contains(strings.Join(texts, " "), "${"+strings.ToUpper(name)+"}"):
			return "${" + strings.ToUpper(name) + "} looks like a gap in a template; fill it in, as envsubst does, and migrate again"
		default:
			return "$" + name + " is not a variable that Caddy can work out"
		}
	}
	return ""
}

// hidesClock reports whether a table's source depends on the time without naming it.
func (v *VariableTable) hidesClock(name string) bool {
	source := v.Tables[name].Args[0]
	reads := slices.Collect(maps.Keys(v.Reads(source)))
	return !variables.NamesClock(source) && slices.ContainsFunc(reads, func(read string) bool { return variables.NamesClock("$" + read) })
}

// isOnlySetByAuth tells the idiom that keeps a header of the authentication service under its own name.
func (v *VariableTable) isOnlySetByAuth(name string) bool {
	return strings.HasPrefix(name, "upstream_http_") && !slices.ContainsFunc(v.sets[name], Named("set"))
}

// isBuiltIn reports whether a migrated site has the variable with no definition.
func isBuiltIn(name string) bool { return variables.Builtin(name) || nginxroute.HasVariable(name) }
