package engine

import (
	"net/http"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/caddycompat"
	"github.com/caddylimits/caddy-limits/internal/nginx"
)

const placeholderPrefix = "limits."

// offerPlaceholders lets the request's other handlers read any variable as {limits.NAME}.
func (e *Engine) offerPlaceholders(r *http.Request, vars map[string]any) {
	repl := caddycompat.Replacer(r)
	if repl == nil {
		return
	}
	repl.Map(func(key string) (any, bool) {
		name, ours := strings.CutPrefix(key, placeholderPrefix)
		if !ours {
			return nil, false
		}
		template := e.Variables.Named(name)
		if template == nil {
			return nil, false
		}
		s := sharedState(vars)
		if s == nil { // the access log asks after the request has left our handlers
			s = e.NewState(r, vars)
			defer s.Close()
		}
		value := string(template.Append(nil, &s.Request))
		if s.Err != nil {
			s.Fault(nginx.Position{}, s.Err, 0)
		}
		return value, true
	})
}
