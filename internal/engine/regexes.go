package engine

import (
	"net/http"

	"github.com/caddylimits/caddy-limits/internal/caddycompat"
	"github.com/caddylimits/caddy-limits/internal/pattern"
)

// RegexBudget returns the request's time for regexes, for a module that has no RequestState at
// hand. It is nil, which is a full budget, until the request has met one that has.
func RegexBudget(r *http.Request) *pattern.Budget {
	if s := sharedState(caddycompat.Vars(r)); s != nil {
		return &s.Regexes
	}
	return nil
}
