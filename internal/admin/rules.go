package admin

import (
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddylimits/caddy-limits/internal/caddycompat"
	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/dashboard"
	"github.com/caddylimits/caddy-limits/internal/engine"
	"github.com/caddylimits/caddy-limits/internal/status"
)

// inventory is where a loaded config's rules apply.
type inventory struct {
	rules  map[*engine.Zone]dashboard.Rules
	scopes []placedScope
}

// placedScope is a scope, with its site and paths in words.
type placedScope struct {
	*engine.Scope
	place string
}

// placedBlock is a block at the end of one way to it.
type placedBlock struct {
	*engine.Block
	way caddycompat.Way
	// outer are the settings that it inherits.
	outer engine.Settings
}

// ruleID is what makes a line's use in one place differ from that in another.
type ruleID struct {
	line   *engine.Line
	status int
	dryRun bool
}

func takeInventory(e *engine.Engine, servers map[string]*caddyhttp.Server) *inventory {
	inv := &inventory{rules: map[*engine.Zone]dashboard.Rules{}}
	indexes := map[ruleID]int{}
	add := func(id ruleID, place string) {
		z := id.line.Zone
		if _, listed := indexes[id]; !listed {
			indexes[id] = len(inv.rules[z])
			inv.rules[z] = append(inv.rules[z], dashboard.Rule{Text: lineText(id.line), At: id.line.At.String(), Status: id.status, DryRun: id.dryRun})
		}
		rule := &inv.rules[z][indexes[id]]
		rule.Places = append(rule.Places, place)
	}
	for _, name := range slices.Sorted(maps.Keys(servers)) {
		for _, b := range blocksOf(servers[name], e.Global.Settings) {
			inv.addBlock(b, siteName(servers[name], b.way), add)
		}
	}
	for _, scope := range e.OutboundScopes() {
		for _, id := range rulesOf(scope, scope.Settings) {
			add(id, "calls to an upstream")
		}
	}
	return inv
}

// blocksOf returns a server's blocks, with the settings that a request brings to each.
func blocksOf(server *caddyhttp.Server, global engine.Settings) (blocks []placedBlock) {
	var around []placedBlock
	caddycompat.EachWay(server, func(handler caddyhttp.MiddlewareHandler, way caddycompat.Way) {
		limits, ok := handler.(limitsHandler)
		if !ok {
			return
		}
		b := placedBlock{limits.Block(), way, global}
		around = slices.DeleteFunc(around, func(outer placedBlock) bool { return !outer.way.Encloses(way) })
		if len(around) > 0 {
			outer, path := around[len(around)-1], "/"
			if paths := way.Paths(); len(paths) > 0 {
				path = strings.TrimSuffix(paths[0], "*")
			}
			b.outer = outer.ScopeAt(path).Settings.Within(outer.outer)
		}
		around, blocks = append(around, b), append(blocks, b)
	})
	return blocks
}

func siteName(server *caddyhttp.Server, way caddycompat.Way) string {
	names := way.Hosts()
	if len(names) == 0 {
		names = server.Listen
	}
	return strings.Join(slices.Concat(names, way.Paths()), " ")
}

// addBlock adds a block's rules. One that the whole block has is not listed again for each location.
func (inv *inventory) addBlock(b placedBlock, site string, add func(ruleID, string)) {
	var everywhere []ruleID
	exceptions := map[ruleID][]string{}
	for _, scope := range b.Scopes() {
		place, rules := strings.TrimSpace(site+" "+scope.Location), rulesOf(scope, b.outer)
		inv.scopes = append(inv.scopes, placedScope{scope, place})
		if scope.Location == "" {
			everywhere = rules
		}
		for _, id := range rules {
			if !slices.Contains(everywhere, id) {
				add(id, place)
			}
		}
		for _, id := range everywhere {
			if !slices.Contains(rules, id) {
				exceptions[id] = append(exceptions[id], scope.Location)
			}
		}
	}
	for _, id := range everywhere {
		switch except := exceptions[id]; {
		case len(except) == 0:
			add(id, site)
		case len(except) <= 3:
			add(id, site+" except "+strings.Join(except, ", "))
		default:
			add(id, fmt.Sprintf("%s except %d locations", site, len(except)))
		}
	}
}

func rulesOf(scope *engine.Scope, outer engine.Settings) (rules []ruleID) {
	settings := scope.Settings.Within(outer)
	for _, l := range scope.Lines() {
		kind := &settings.Kinds[l.Zone.Kind]
		rules = append(rules, ruleID{l, kind.Status, kind.DryRun()})
	}
	return rules
}

// lineText writes a line as a Caddyfile would, without its zone.
func lineText(l *engine.Line) string {
	words := slices.Concat([]string{"limit_" + l.Zone.Kind.String()}, caddycompat.PathsOf(l.Match))
	for _, matcher := range l.Match {
		if name := caddy.GetModuleName(matcher); !strings.HasPrefix(name, "path") {
			words = append(words, "@("+name+")") // its values may be secret
		}
	}
	for _, line := range []any{l.Written.Req, l.Written.Window, l.Written.Conn} {
		if value := reflect.ValueOf(line); !value.IsNil() {
			words = append(words, parametersOf(value.Elem())...)
		}
	}
	if len(l.Written.Block) > 0 {
		words = append(words, "block="+valueText(reflect.ValueOf(l.Written.Block)))
	}
	return strings.Join(words, " ")
}

// parametersOf writes the parameters that a line's JSON form has, so that none can be forgotten here.
func parametersOf(line reflect.Value) (words []string) {
	for _, field := range reflect.VisibleFields(line.Type()) {
		name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
		switch value := line.FieldByIndex(field.Index); {
		case name == "" || name == "zone" || name == "declare" || value.IsZero():
		case value.Kind() == reflect.Bool:
			words = append(words, name)
		case name == "limit":
			words = append(words, valueText(value))
		default:
			words = append(words, name+"="+valueText(value))
		}
	}
	return words
}

func valueText(value reflect.Value) string {
	switch v := value.Interface().(type) {
	case caddy.Duration:
		if d := time.Duration(v); d%time.Second != 0 {
			return d.String()
		}
		return strings.ReplaceAll(status.Span(time.Duration(v).Seconds()), " ", "")
	case config.Statuses:
		return statusesText(v)
	}
	if value.Kind() != reflect.Slice {
		return fmt.Sprint(value)
	}
	var items []string
	for i := range value.Len() {
		items = append(items, valueText(value.Index(i)))
	}
	return strings.Join(items, ",")
}

// statusesText writes a whole class of statuses as one, such as 4xx.
func statusesText(statuses []int) string {
	statuses = slices.Compact(slices.Sorted(slices.Values(statuses)))
	var items []string
	for i := 0; i < len(statuses); i++ {
		if first := statuses[i]; first%100 == 0 && i+99 < len(statuses) && statuses[i+99] == first+99 {
			items, i = append(items, fmt.Sprint(first/100, "xx")), i+99
		} else {
			items = append(items, fmt.Sprint(first))
		}
	}
	return strings.Join(items, ",")
}
