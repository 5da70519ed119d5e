package cli

import (
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/caddylimits/caddy-limits/internal/admin"
	"github.com/caddylimits/caddy-limits/internal/blocklist"
	"github.com/caddylimits/caddy-limits/internal/engine"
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

// spellPenalty writes the durations of a block=.
func spellPenalty(p *engine.Penalty) string {
	var words []string
	for _, duration := range p.Durations {
		words = append(words, status.Span(duration.Seconds()))
	}
	return strings.Join(words, ", then ")
}

// andBlocks ends a sentence about a line with its block=, if it has one.
func andBlocks(p *engine.Penalty) string {
	if p == nil {
		return ""
	}
	return " and blocks the client for " + spellPenalty(p)
}

func (r *replayer) BlockBegan(*engine.RequestState, blocklist.Block) { r.blocksBegun++ }

func (r *replayer) RefusedForBlock(blocklist.Block) { r.blockedRequests++ }

func (e *explanation) describeFlood(flood *engine.Flood) {
	if flood.IsOn() {
		e.say("  limit_flood (%s): %d refusals in %s block the client for %s", flood.At, flood.Refusals, flood.Within, spellPenalty(flood.Block))
	}
}

func (e *explanation) BlockBegan(_ *engine.RequestState, b blocklist.Block) {
	e.say("  this request blocks %s from every site for %s", blocklist.Spell(b.Network), status.Span(b.Until.Sub(b.Changed).Seconds()))
}
