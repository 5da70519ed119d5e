package engine

import (
	"net/http"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/caddycompat"
	"github.com/caddylimits/caddy-limits/internal/nginx"
)

const placeholderPrefix = "limits."

// OfferPlaceholders lets the request's other handlers read any variable as {limits.NAME}.
func (e *Engine) OfferPlaceholders(r *http.Request) {
	repl, vars := caddycompat.Replacer(r), caddycompat.Vars(r)
	if repl == nil {
		return
	}
	repl.Map(func(key string) (any, bool) {
		name, ours := strings.CutPrefix(key, placeholderPrefix)
		if !ours {
			return nil, false
		}
		template := e.Variables.Named(name)
		z, field := e.parseZonePlaceholder(name)
		if template == nil && z == nil {
			return nil, false
		}
		s := sharedState(vars)
		// The access log asks after the request has left our handlers, and a subrequest has a replacer of its own.
		if s == nil || caddycompat.Replacer(s.HTTP) != repl {
			s = e.NewState(r, vars)
			defer s.Close()
		}
		var value string
		if z != nil {
			value = s.zonePlaceholder(z, field)
		} else {
			value = template.Text(&s.Request)
		}
		if s.Err != nil {
			s.Fault(nginx.Position{}, s.Err, 0)
		}
		return value, true
	})
}
