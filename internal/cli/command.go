// Package cli is the "caddy limits" command.
package cli

import (
	caddycmd "github.com/caddyserver/caddy/v2/cmd"
	"github.com/spf13/cobra"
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
				cmd.AddCommand(build())
			}
		},
	})
}
