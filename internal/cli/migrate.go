package cli

import (
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/caddylimits/caddy-limits/internal/caddyratelimit"
	"github.com/caddylimits/caddy-limits/internal/migrate"
	"github.com/caddylimits/caddy-limits/internal/textfile"
)

func init() { addCommand(migrateCommand) }

func migrateCommand() *cobra.Command {
	var options migrate.Options
	cmd := &cobra.Command{
		Use:   "migrate [--conf-dir DIR] [--limits-only] FILE",
		Short: "Turns an nginx configuration into a Caddyfile",
		Long: `Reads a whole nginx.conf, a site file, a fragment or the output of "nginx -T"
(FILE "-" is standard input), and prints a Caddyfile with the same limit and
access decisions. A report on standard error says what became of every line.

Where a protection cannot be carried, its routes refuse requests until you act
on the TODO beside them. The Caddyfile is still printed, and the exit status is 1.

Given a Caddyfile with the caddy-ratelimit plugin's rate_limit blocks, it prints
that file with those blocks rewritten.`,
		Example: "  nginx -T | caddy limits migrate - > Caddyfile",
		Args:    cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			cmd.SilenceUsage = true
			return runMigrate(cmd, args[0], options)
		},
	}
	cmd.Flags().StringVar(&options.ConfDir, "conf-dir", "", "Folder that stands in for nginx's own, such as /etc/nginx")
	cmd.Flags().BoolVar(&options.LimitsOnly, "limits-only", false, "Print only the global block and a snippet for each server")
	return cmd
}

func runMigrate(cmd *cobra.Command, name string, options migrate.Options) (err error) {
	var input string
	if name == "-" {
		name = "stdin"
		input, err = textfile.ReadAll(cmd.InOrStdin())
	} else {
		input, err = textfile.Read(name)
	}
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
	if n := result.Report.Actions(); n > 0 {
		return fmt.Errorf("the Caddyfile is printed but not finished: see the %d under \"Needs your action\"", n)
	}
	return nil
}
