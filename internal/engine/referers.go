package engine

import (
	"slices"

	"github.com/caddylimits/caddy-limits/internal/caddycompat"
	"github.com/caddylimits/caddy-limits/internal/lookup"
)

// referers is a block's valid_referers lines, which add up to one list.
type referers struct {
	args []string
	list *lookup.Referers
}

func (c *Compiler) addReferers(s *Settings, args []string) error {
	if s.referers != nil {
		args = slices.Concat(s.referers.args, args)
	}
	list, err := lookup.NewReferers(args, caddycompat.SiteHosts(c.ctx))
	s.referers = &referers{args, list}
	return err
}
