package cli

import (
	"errors"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/spf13/cobra"

	"github.com/caddylimits/caddy-limits/internal/status"
	"github.com/caddylimits/caddy-limits/internal/textfile"
)

func init() {
	addCommand(keyCommand("show ZONE KEY", "Shows what a key has used and has left, and whether it is banned"))
	addCommand(keyCommand("reset ZONE KEY", "Forgets what a key has used, and lifts its ban"))
	addCommand(keyCommand("ban ZONE KEY DURATION", "Refuses a key for a time, such as 15m or 7d"))
	addCommand(keyCommand("unban ZONE KEY", "Lifts a key's ban"))
	addCommand(keyCommand("grant ZONE KEY N", `Adds N to a key's limit for the present window; "-- -N" takes it back`))
}

func keyCommand(use, short string) func() *cobra.Command {
	return func() *cobra.Command {
		order := new(status.Order)
		cmd := adminCommand[status.Detail](use, short, func(cmd *cobra.Command, args []string) (adminCall, error) {
			return adminCall{cmd.Name(), order}, completeOrder(order, cmd, args)
		})
		cmd.Long = short + `.

KEY is a client address, the key's own text, or a key as "caddy limits top" and
the log print it. In its place, -H gives a request's headers, from which the
zone's key is worked out. A KEY or header of "-" is read from standard input,
which keeps a secret out of the shell's history. In a shared zone the command
acts for all nodes.`
		cmd.Flags().StringArrayVarP(&order.Headers, "header", "H", nil, `A header that gives the key, as "Name: value"`)
		if !strings.HasSuffix(use, "KEY") {
			cmd.Flags().BoolVar(&order.Force, "force", false, "Act on a key that a map makes, though the zone has never seen it")
		}
		return cmd
	}
}

func completeOrder(order *status.Order, cmd *cobra.Command, args []string) (err error) {
	order.Zone = args[0]
	switch last := args[len(args)-1]; cmd.Name() {
	case "ban":
		order.Duration = last
	case "grant":
		if order.Amount, err = strconv.ParseInt(last, 10, 64); err != nil { // its text may be the key
			return errors.New("the amount must be a whole number, written with only digits")
		}
	}
	for i, header := range order.Headers {
		if order.Headers[i], err = orInput(cmd, header); err != nil {
			return err
		}
	}
	if len(order.Headers) == 0 {
		order.Key, err = orInput(cmd, args[1])
	}
	if !utf8.ValidString(order.Key) { // JSON would replace the odd bytes
		order.Key = strconv.Quote(order.Key)
	}
	return err
}

// orInput returns an argument, or for "-" the standard input.
func orInput(cmd *cobra.Command, arg string) (string, error) {
	if arg != "-" {
		return arg, nil
	}
	input, err := textfile.ReadAll(cmd.InOrStdin())
	return strings.TrimRight(input, "\r\n"), err
}
