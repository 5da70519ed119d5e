package cli

import (
	"cmp"
	"fmt"
	"maps"
	"net/http"
	"net/netip"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/engine"
	"github.com/caddylimits/caddy-limits/internal/offline"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

func init() { addCommand(explainCommand) }

func explainCommand() *cobra.Command {
	var client, method string
	var headers []string
	cmd := &cobra.Command{
		Use:   "explain [--config FILE] [--client ADDR] [-X METHOD] [-H HEADER]... URL",
		Short: "Says which locations and rules a request meets",
		Long: `Takes one request through the config's real routes and limits, as a client's first, and
says which location and rules it meets, with their keys and the access verdict.
It listens on nothing and contacts nothing.`,
		Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			request, secure, err := explainedRequest(args[0], client, method, headers)
			if err != nil {
				return err
			}
			return explain(cmd, request, secure)
		},
	}
	addConfigFlags(cmd)
	cmd.Flags().StringVar(&client, "client", "192.0.2.1", "The address that the connection comes from")
	cmd.Flags().StringVarP(&method, "request", "X", http.MethodGet, "The method")
	cmd.Flags().StringArrayVarP(&headers, "header", "H", nil, `A header, as "Name: value"`)
	return cmd
}

var urlScheme = regexp.MustCompile(`^\w+://`)

func explainedRequest(target, client, method string, headers []string) (_ *offline.Request, secure bool, _ error) {
	if !strings.HasPrefix(target, "/") && !urlScheme.MatchString(target) {
		target = "https://" + target
	}
	parsed, err := url.Parse(target)
	if err != nil {
		return nil, false, err
	}
	address, err := netip.ParseAddr(client)
	if err != nil {
		return nil, false, fmt.Errorf("--client: %q is not an IP address", client)
	}
	r := &http.Request{Header: http.Header{}}
	for _, header := range headers {
		name, value, ok := strings.Cut(header, ":")
		if !ok {
			return nil, false, fmt.Errorf(`-H: %q is not of the form "Name: value"`, header)
		}
		r.Header.Add(strings.TrimSpace(name), strings.TrimSpace(value))
	}
	if parsed.User != nil {
		password, _ := parsed.User.Password()
		r.SetBasicAuth(parsed.User.Username(), password)
	}
	user, _, _ := r.BasicAuth()
	return &offline.Request{
		Method: method, Host: cmp.Or(r.Header.Get("Host"), parsed.Host), Target: parsed.RequestURI(), Header: r.Header,
		Peer: netip.AddrPortFrom(address, 49152).String(), User: user, Status: http.StatusOK,
	}, parsed.Scheme != "http", nil
}

func explain(cmd *cobra.Command, request *offline.Request, secure bool) error {
	e := &explanation{results: map[*engine.Line]int{}}
	sim := &simulation{now: clock.Now(), ledger: zone.Local{}}
	loaded, err := loadConfig(cmd, sim.env(e))
	if err != nil {
		return err
	}
	if names := loaded.siteNames(); request.Host == "" && len(names) == 1 {
		request.Host = names[0]
	}
	server := loaded.serverFor(request.Host, secure)
	if server == nil && loaded.serverFor(request.Host, true) != nil {
		return fmt.Errorf("%s is an HTTPS site; Caddy redirects plain requests for it before any limit", request.Host)
	} else if server == nil {
		return loaded.noSiteFor(request.Host)
	}
	dropped := slices.DeleteFunc(slices.Sorted(maps.Keys(request.Header)), server.KeepsHeader)
	for _, name := range dropped {
		delete(request.Header, name)
	}
	result, err := server.Run(request)
	if err != nil {
		return err
	}
	e.addRemarks(result, loaded.engine, dropped)
	_, err = fmt.Fprintf(cmd.OutOrStdout(), "%s %s%s%s, on %s\n%s\n\nResult: %s\n", request.Method, request.Host, request.Target, e.client,
		strings.Join(server.Listen, " "), strings.Join(e.lines, "\n"), e.verdict(result))
	return err
}

// addRemarks says what the rules' own lines do not: that there were none, and what was assumed.
func (e *explanation) addRemarks(result offline.Result, limits *engine.Engine, droppedHeaders []string) {
	if len(e.lines) == 0 && result.Status == http.StatusBadRequest {
		e.say("\nThe method, the target or the host is malformed.")
	} else if len(e.lines) == 0 {
		e.say("\nThe request meets no limits and no access rules.")
	}
	for _, name := range droppedHeaders {
		e.say("\nCaddy drops the header %s, as its name has an underscore or a dot.", name)
	}
	for _, list := range limits.Lists.All() {
		if list.LoadedAt().IsZero() {
			e.say("\n%s has not been downloaded here, so it is taken to be empty.", list.Name)
		}
	}
	if result.PassedAuth != "" {
		e.say("\nIt is taken to pass %s.", result.PassedAuth)
	}
	if result.AnsweredBy == "limits_dashboard" {
		e.say("\nA viewer whom the dashboard admits meets the access rules above, but none of the limits.")
	}
}

func (e *explanation) verdict(result offline.Result) string {
	switch {
	case result.FixedStatus != "":
		return "not limited; the config answers " + result.FixedStatus
	case result.AnsweredBy != "":
		return "passed on to " + result.AnsweredBy
	case result.Status == 0:
		return "passed, and no handler of Caddy's own answers it"
	case e.refused || result.Status == http.StatusBadRequest:
		return fmt.Sprint("refused with ", result.Status)
	}
	return fmt.Sprint("not limited; the config answers ", result.Status) // as for a missing file
}
