package cli

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strconv"
	"strings"

	caddycmd "github.com/caddyserver/caddy/v2/cmd"
	"github.com/spf13/cobra"

	"github.com/caddylimits/caddy-limits/internal/admin"
	"github.com/caddylimits/caddy-limits/internal/status"
)

func init() {
	addCommand(statusCommand)
	addCommand(topCommand)
}

// adminCall is a request to a route under /limits/: a POST if it has a body, and else a GET.
type adminCall struct {
	route string
	body  any
}

// adminCommand returns a command that asks the running server, and prints an answer of type T.
// The words of use after the first name its arguments.
func adminCommand[T fmt.Stringer](use, short string, call func(*cobra.Command, []string) (adminCall, error)) *cobra.Command {
	cmd := &cobra.Command{Use: use, Short: short}
	asJSON := cmd.Flags().Bool("json", false, "Print JSON instead of tables")
	findEndpoint := addEndpointFlags(cmd)
	cmd.Args = argsAsIn(use)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		request, err := call(cmd, args)
		if err != nil {
			return err
		}
		endpoint, err := findEndpoint()
		if err != nil {
			return err
		}
		var answer T
		if err := request.send(endpoint, &answer); err != nil {
			return err
		}
		return printResult(cmd, answer, *asJSON)
	}
	return cmd
}

// addEndpointFlags adds the flags that say where the admin endpoint is, and returns a function that reads them.
func addEndpointFlags(cmd *cobra.Command) func() (string, error) {
	address := cmd.Flags().String("address", "", "Address of the admin endpoint, if it is not the default")
	file := cmd.Flags().StringP("config", "c", "", "Config file to find the admin endpoint's address in")
	adapter := cmd.Flags().StringP("adapter", "a", "", "Name of that file's config adapter")
	return func() (string, error) { return caddycmd.DetermineAdminAPIAddress(*address, nil, *file, *adapter) }
}

// argsAsIn asks for an argument for each word of use after the first. Headers take the place of KEY.
func argsAsIn(use string) cobra.PositionalArgs {
	return func(cmd *cobra.Command, args []string) error {
		form := use
		if cmd.Flags().Changed("header") {
			form = strings.Replace(use, " KEY", "", 1)
		}
		if len(args) == len(strings.Fields(form))-1 {
			return nil
		}
		if form != use {
			form += " -H HEADER"
		}
		return fmt.Errorf("write it as: caddy limits %s", form)
	}
}

func (c adminCall) send(endpoint string, answer any) error {
	method, body := http.MethodGet, io.Reader(nil)
	if c.body != nil {
		encoded, err := json.Marshal(c.body)
		if err != nil {
			return err
		}
		method, body = http.MethodPost, bytes.NewReader(encoded)
	}
	response, err := caddycmd.AdminAPIRequest(endpoint, method, "/limits/"+c.route, nil, body)
	if err != nil {
		return explainAdminError(endpoint, err)
	}
	defer response.Body.Close()
	if err := json.NewDecoder(response.Body).Decode(answer); err != nil {
		return fmt.Errorf("the answer from %s is not that of Caddy's admin endpoint: %w", endpoint, err)
	}
	return nil
}

// explainAdminError takes the server's own words out of Caddy's error, which has them only as text.
func explainAdminError(endpoint string, err error) error {
	text := err.Error()
	var failure struct{ Error string }
	_, rest, _ := strings.Cut(text, "{")
	switch {
	case json.Unmarshal([]byte("{"+rest), &failure) == nil && failure.Error != "":
		return errors.New(failure.Error)
	case strings.Contains(text, "HTTP 404"):
		return fmt.Errorf("the server at %s was built without the limits plugin; restart it with this binary", endpoint)
	case strings.HasPrefix(text, "performing request"):
		return fmt.Errorf("cannot reach Caddy's admin endpoint at %s; if Caddy is running, name its endpoint with --address or --config (%w)", endpoint, err)
	}
	return err
}

func statusCommand() *cobra.Command {
	return adminCommand[status.Server]("status", "Shows each zone's counts and size, and the state of lists, store and upstreams",
		func(*cobra.Command, []string) (adminCall, error) { return adminCall{route: "status"}, nil })
}

func topCommand() *cobra.Command {
	var count int
	var period string
	cmd := adminCommand[status.Top]("top ZONE", "Shows who is limited most, who has used most, and who is banned",
		func(_ *cobra.Command, args []string) (adminCall, error) {
			query := url.Values{"zone": args, "period": {period}, "count": {strconv.Itoa(count)}}
			return adminCall{route: "top?" + query.Encode()}, nil
		})
	cmd.Flags().IntVarP(&count, "count", "n", admin.DefaultTopKeys, "How many keys of each sort to show")
	cmd.Flags().StringVar(&period, "period", "hour", "How far back to look for limited keys: hour or day")
	return cmd
}
