package config

import (
	"errors"

	"github.com/caddylimits/caddy-limits/internal/lookup"
	"github.com/caddylimits/caddy-limits/internal/nginx"
)

func readReferers(_ *Reader, s nginx.Statement, rule *Rule) error {
	if len(s.Args) == 0 {
		return errors.New("takes the referers to accept, such as: valid_referers none server_names *.example.com")
	}
	rule.ValidReferers = s.Args
	_, err := lookup.NewReferers(s.Args, nil)
	return err
}
