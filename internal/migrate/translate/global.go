package translate

import (
	"github.com/caddylimits/caddy-limits/internal/migrate/emit"
	"github.com/caddylimits/caddy-limits/internal/migrate/model"
	"github.com/caddylimits/caddy-limits/internal/migrate/report"
	"github.com/caddylimits/caddy-limits/internal/nginx"
)

// limitsBlock returns the global limits option. It holds the http level's rules if every site
// is to inherit them, and its settings in any case.
func (w *writer) limitsBlock(withRules bool) []*emit.Node {
	var body []*emit.Node
	for _, s := range w.Declarations {
		why := w.Variables.Fault(model.DefinedBy(s)...)
		if model.IsZone(s) {
			why = w.Variables.LimitsFault(s.Args[0])
		}
		if why != "" {
			w.Report.Add(report.Left, s, "%s", why)
			body = append(body, notCarried(s))
			continue
		}
		body = append(body, w.declaration(s))
	}
	for _, k := range model.Kinds {
		if withRules {
			body = append(body, w.ruleLines(w.HTTP.Rules(k), "")...)
		}
		for _, setting := range k.Settings {
			body = append(body, w.ruleLines(w.HTTP.Own[setting.Name], "")...)
		}
	}
	if len(body) == 0 {
		return nil
	}
	return emit.Nodes(emit.Block(body, "limits"))
}

func (w *writer) declaration(s nginx.Statement) *emit.Node {
	n := w.ruleLine(s)
	if n.Words[1] == "" { // the plugin takes no empty key or source
		n.Words[1] = w.placeholder(model.NeverSet)
	}
	if s.Name == "geoip2" {
		n.Words = emit.NginxLine(s.Name, w.Source.DataFile(s.Args[0])).Words
	}
	if n.Braces = s.Block != nil; !n.Braces {
		return n
	}
	own := model.OwnGroups(s)
	for _, entry := range s.Block {
		words := append([]string{entry.Name}, entry.Args...)
		if s.Name == "map" && len(words) == 2 && entry.Name != "include" {
			words[1] = w.forLimits(words[1], func(name string) bool { return own(entry, name) })
			if words[0] == "import" {
				words[0] = `\import` // or Caddy would import a file
			}
		}
		n.Children = append(n.Children, emit.NginxLine(words...).From(entry.At))
	}
	return n
}
