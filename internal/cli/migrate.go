package cli

import (
	"encoding/json"
	"fmt"
	"io"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/spf13/cobra"

	"github.com/caddylimits/caddy-limits/internal/caddyratelimit"
	"github.com/caddylimits/caddy-limits/internal/migrate"
	"github.com/caddylimits/caddy-limits/internal/offline"
)

func init() { addCommand(migrateCommand) }

func migrateCommand() *cobra.Command {
	options := migrate.Options{Load: tryLoading}
	var verbose bool
	cmd := &cobra.Command{
		Use:   "migrate [--conf-dir DIR] [--limits-only] [--verbose] FILE",
		Short: "Turns an nginx configuration into a Caddyfile",
		Long: `Reads a whole nginx.conf, a site file, a fragment or the output of "nginx -T"
(FILE "-" is standard input), and prints a Caddyfile that answers as nginx did.
A report on standard error says what differs and what is left for you to do.

Where a protection cannot be carried, its routes refuse requests until you act
on the TODO beside them. The Caddyfile is still printed, and the exit status is 1.

Given a Caddyfile with the caddy-ratelimit plugin's rate_limit blocks, it prints
that file with those blocks rewritten.`,
		Example: "  nginx -T | caddy limits migrate - > Caddyfile",
		Args:    cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			return runMigrate(cmd, args[0], options, verbose)
		},
	}
	cmd.Flags().StringVar(&options.ConfDir, "conf-dir", "", "Folder that stands in for nginx's own, such as /etc/nginx")
	cmd.Flags().BoolVar(&options.LimitsOnly, "limits-only", false, "Print only the global block and a snippet for each server")
	cmd.Flags().BoolVar(&verbose, "verbose", false, "Also list the lines that were carried")
	return cmd
}

func runMigrate(cmd *cobra.Command, path string, options migrate.Options, verbose bool) error {
	name, input, err := readInput(cmd, path)
	if err != nil {
		return err
	}
	if caddyratelimit.IsIn(input) {
		return migrateRateLimit(cmd, name, input)
	}
	result, err := migrate.Run(name, input, options)
	if err != nil {
		return err
	}
	if _, err := io.WriteString(cmd.OutOrStdout(), result.Caddyfile); err != nil {
		return err
	}
	fmt.Fprint(cmd.ErrOrStderr(), result.Report)
	if verbose {
		fmt.Fprint(cmd.ErrOrStderr(), result.Report.Carried())
	}
	if n := result.Report.Actions(); n > 0 {
		return fmt.Errorf("the Caddyfile is printed but not finished: see the %d under \"Needs your action\"", n)
	}
	return nil
}

// tryLoading provisions a Caddyfile as caddy validate does. It leaves out the certificates and the
// logs, which only the server need have, and which loading would create.
func tryLoading(text string) error {
	adapted, _, err := caddyconfig.GetAdapter("caddyfile").Adapt([]byte(text), map[string]any{"filename": "Caddyfile"})
	if err != nil {
		return err
	}
	var config caddy.Config
	if err := json.Unmarshal(adapted, &config); err != nil {
		return err
	}
	config.Logging = offline.Logging()
	delete(config.AppsRaw, "tls")
	if raw, ok := config.AppsRaw["http"]; ok {
		var app caddyhttp.App
		if err := json.Unmarshal(raw, &app); err != nil {
			return err
		}
		for _, server := range app.Servers {
			server.TLSConnPolicies, server.AutoHTTPS = nil, &caddyhttp.AutoHTTPSConfig{Disabled: true}
		}
		config.AppsRaw["http"] = caddyconfig.JSON(&app, nil)
	}
	return caddy.Validate(&config)
}
