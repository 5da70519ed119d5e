package cli

import (
	"strconv"

	"github.com/spf13/cobra"

	"github.com/caddylimits/caddy-limits/internal/admin"
	"github.com/caddylimits/caddy-limits/internal/status"
)

func init() {
	addCommand(blocksCommand)
	addCommand(func() *cobra.Command {
		return adminCommand[status.Blocks]("block ADDRESS|CIDR DURATION", "Shuts an address or range out of every site for a time, such as 15m or 7d",
			func(_ *cobra.Command, args []string) (adminCall, error) {
				return adminCall{route: "block", body: &status.BlockOrder{Address: args[0], Duration: args[1]}}, nil
			})
	})
	addCommand(func() *cobra.Command {
		return adminCommand[status.Unblocked]("unblock ADDRESS|CIDR", "Lifts all blocks within an address or range, and forgets their offences",
			func(_ *cobra.Command, args []string) (adminCall, error) {
				return adminCall{route: "unblock", body: &status.BlockOrder{Address: args[0]}}, nil
			})
	})
}

func blocksCommand() *cobra.Command {
	var count int
	cmd := adminCommand[status.Blocks]("blocks", "Shows who is blocked, for how long and why",
		func(*cobra.Command, []string) (adminCall, error) {
			return adminCall{route: "blocks?count=" + strconv.Itoa(count)}, nil
		})
	cmd.Flags().IntVarP(&count, "count", "n", admin.DefaultBlocks, "How many blocks to show")
	return cmd
}
