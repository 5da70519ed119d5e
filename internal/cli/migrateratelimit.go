package cli

import (
	"errors"
	"fmt"
	"io"

	"github.com/caddyserver/caddy/v2/caddyconfig"
	"github.com/spf13/cobra"

	"github.com/caddylimits/caddy-limits/internal/caddyratelimit"
	"github.com/caddylimits/caddy-limits/internal/offline"
)

// migrateRateLimit is migrate for a Caddyfile that uses the caddy-ratelimit plugin.
func migrateRateLimit(cmd *cobra.Command, name, input string) error {
	result, err := caddyratelimit.Rewrite(name, input)
	if err != nil {
		return err
	}
	if result.HasSite {
		if err := loadsOffline(name, result.Caddyfile); err != nil {
			result.Actions = append(result.Actions, "the printed Caddyfile does not load: "+err.Error())
		}
	}
	if _, err := io.WriteString(cmd.OutOrStdout(), result.Caddyfile); err != nil {
		return err
	}
	fmt.Fprint(cmd.ErrOrStderr(), result.Report())
	if result.Actions != nil {
		return errors.New(`the Caddyfile is printed but not finished: see "Needs your action"`)
	}
	return nil
}

// loadsOffline loads a Caddyfile's routes, as if it were the named file, and starts nothing.
func loadsOffline(name, caddyfile string) error {
	config, _, err := caddyconfig.GetAdapter("caddyfile").Adapt([]byte(caddyfile), map[string]any{"filename": name})
	if err != nil {
		return err
	}
	_, err = offline.Load(config)
	return err
}
