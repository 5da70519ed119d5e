package cli

import (
	"errors"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"

	caddycmd "github.com/caddyserver/caddy/v2/cmd"
	"github.com/spf13/cobra"

	"github.com/caddylimits/caddy-limits/internal/verify"
	"github.com/caddylimits/caddy-limits/internal/verify/caddycopy"
)

func init() {
	addCommand(verifyCommand)
	addCommand(verifyCopyCommand)
}

// cannotCompare is the exit status of every failure, since 1 means that there are differences.
const cannotCompare = 2

func verifyCommand() *cobra.Command {
	var options verify.Options
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "verify [--config FILE] [--conf-dir DIR] [--nginx BINARY] [--log FILE] [--json] NGINX_CONF",
		Short: "Checks that a Caddyfile answers as an nginx configuration does",
		Long: `Runs nginx on its configuration and this binary on the Caddyfile, sends both
the same requests, and prints each difference with its request and its lines.

It is safe beside a live nginx. Both run as copies on loopback in a temporary
folder, every upstream is a stand-in, and no code from either config is run.

The exit status is 0 for no difference beyond the documented ones, 1 if there
are some, and 2 if it could not compare.`,
		Example: "  caddy limits verify --config Caddyfile /etc/nginx/nginx.conf",
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) != 1 {
				return exitWith(cmd, cannotCompare, errors.New("name one file, nginx's configuration; see caddy limits verify --help"))
			}
			report, err := runVerify(cmd, args[0], options)
			if err == nil {
				err = printResult(cmd, report, asJSON)
			}
			if err != nil {
				return exitWith(cmd, cannotCompare, err)
			}
			return exitWith(cmd, report.ExitStatus(), nil)
		},
	}
	cmd.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error { return exitWith(cmd, cannotCompare, err) })
	cmd.Flags().StringVarP(&options.Caddy.Name, "config", "c", "Caddyfile", "The Caddyfile, or a JSON config")
	cmd.Flags().StringVar(&options.ConfDir, "conf-dir", "", "Folder that stands in for nginx's own, such as /etc/nginx")
	cmd.Flags().StringVar(&options.Nginx, "nginx", "", "The nginx binary (default: the one on the PATH)")
	cmd.Flags().StringVar(&options.Log, "log", "", "An access log from which to add a sample of real requests")
	cmd.Flags().BoolVar(&asJSON, "json", false, "Print the report as JSON")
	return cmd
}

func runVerify(cmd *cobra.Command, path string, options verify.Options) (_ *verify.Report, err error) {
	options.Progress = cmd.ErrOrStderr()
	if options.NginxConf, options.NginxText, err = readInput(cmd, path); err != nil {
		return nil, err
	}
	adapter := "caddyfile"
	if filepath.Ext(options.Caddy.Name) == ".json" {
		adapter = ""
	}
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	options.Caddy.Command = []string{self, "limits", verifyCopyName}
	if options.Caddy.JSON, _, _, err = caddycmd.LoadConfig(options.Caddy.Name, adapter); err != nil {
		return nil, err
	}
	// A closed pipe must not end the process before it has cleaned up.
	signal.Ignore(syscall.SIGPIPE)
	ctx, stop := signal.NotifyContext(cmd.Context(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	report, err := verify.Run(ctx, options)
	if ctx.Err() != nil {
		return nil, errors.New("interrupted")
	}
	return report, err
}

// exitWith prints err, if there is one, and returns what makes Caddy exit with the status.
func exitWith(cmd *cobra.Command, status int, err error) error {
	cmd.SilenceErrors = true
	if err != nil {
		cmd.PrintErrln("Error:", err)
	}
	if status == 1 {
		return errors.New("there are differences")
	}
	return caddycmd.WrapCommandFuncForCobra(func(caddycmd.Flags) (int, error) { return status, nil })(cmd, nil)
}

const verifyCopyName = "verify-copy"

// verifyCopyCommand is the process in which verify runs its copy of the Caddyfile.
func verifyCopyCommand() *cobra.Command {
	return &cobra.Command{
		Use: verifyCopyName, Hidden: true, Args: cobra.ExactArgs(1),
		RunE: func(_ *cobra.Command, args []string) error { return caddycopy.Serve(args[0]) },
	}
}
