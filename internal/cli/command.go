// Package cli is the "caddy limits" command.
package cli

import (
	"encoding/json"
	"fmt"
	"io"
	"strings"

	caddycmd "github.com/caddyserver/caddy/v2/cmd"
	"github.com/spf13/cobra"

	"github.com/caddylimits/caddy-limits/internal/offline"
	"github.com/caddylimits/caddy-limits/internal/textfile"
)

var subcommands []func() *cobra.Command

// addCommand adds a subcommand to "caddy limits". Call it from init.
func addCommand(build func() *cobra.Command) { subcommands = append(subcommands, build) }

func init() {
	caddycmd.RegisterCommand(caddycmd.Command{
		Name:  "limits",
		Usage: "<command>",
		Short: "Migrates, explains, shows and steers request limits",
		CobraFunc: func(cmd *cobra.Command) {
			for _, build := range subcommands {
				cmd.AddCommand(withPlainWarnings(build()))
			}
		},
	})
}

// withPlainWarnings makes a command print Caddy's warnings after its own output, and not as log lines.
func withPlainWarnings(cmd *cobra.Command) *cobra.Command {
	run := cmd.RunE
	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		if warnings := offline.CollectWarnings(func() { err = run(cmd, args) }); len(warnings) > 0 {
			cmd.PrintErrf("\nWarnings from loading the config:\n  %s\n", strings.Join(warnings, "\n  "))
		}
		return err
	}
	return cmd
}

// readInput returns the text of a file, or for "-" of standard input, and its name for messages.
func readInput(cmd *cobra.Command, path string) (name, text string, err error) {
	if path == "-" {
		text, err = textfile.ReadAll(cmd.InOrStdin())
		return "stdin", text, err
	}
	text, err = textfile.Read(path)
	return path, text, err
}

// printResult prints a command's result as text or as JSON.
func printResult(cmd *cobra.Command, result fmt.Stringer, asJSON bool) error {
	if !asJSON {
		_, err := io.WriteString(cmd.OutOrStdout(), result.String())
		return err
	}
	encoder := json.NewEncoder(cmd.OutOrStdout())
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	return encoder.Encode(result)
}
