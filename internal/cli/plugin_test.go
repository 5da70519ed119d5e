package cli_test

// The commands load configs, so the tests need the plugin's modules and Caddy's own.
import (
	_ "github.com/caddyserver/caddy/v2/modules/standard"

	_ "github.com/caddylimits/caddy-limits"
)
