package cli

import (
	"cmp"
	"fmt"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/engine"
	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/offline"
	"github.com/caddylimits/caddy-limits/internal/table"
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

func explainedRequest(target, client, method string, headers []string) (_ *offline.Request, secure bool, _ error) {
	if !strings.HasPrefix(target, "/") && !strings.Contains(target, "://") {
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

// explanation is what explain has to say, a line each.
type explanation struct {
	nopObserver
	lines []string
	// results has the index of the line that is to hold each rule's result.
	results map[*engine.Line]int
	client  string
}

func (e *explanation) say(format string, args ...any) {
	e.lines = append(e.lines, fmt.Sprintf(format, args...))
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
	result, err := server.Run(request)
	if err != nil {
		return err
	}
	if len(e.lines) == 0 && result.Status == http.StatusBadRequest {
		e.say("\nThe method, the target or the host is malformed.")
	} else if len(e.lines) == 0 {
		e.say("\nThe request meets no limits and no access rules.")
	}
	for _, list := range loaded.engine.Lists.All() {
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
	switch {
	case result.FixedStatus != "":
		e.say("\nResult: not limited; the config answers %s", result.FixedStatus)
	case result.AnsweredBy != "":
		e.say("\nResult: passed on to %s", result.AnsweredBy)
	case result.Status != 0:
		e.say("\nResult: refused with %d", result.Status)
	default:
		e.say("\nResult: passed, and no handler of Caddy's own answers it")
	}
	_, err = fmt.Fprintf(cmd.OutOrStdout(), "%s %s%s%s, on %s\n%s\n", request.Method, request.Host, request.Target, e.client,
		strings.Join(server.Listen, " "), strings.Join(e.lines, "\n"))
	return err
}

func (e *explanation) Entered(entry engine.Entry) {
	state, rules, settings := entry.Request, entry.Scope, entry.Settings
	e.client = " from " + state.Client().String()
	heading := "in no location block"
	if rules.Location != "" {
		heading = fmt.Sprintf("location %s (%s)", rules.Location, rules.At)
	}
	if entry.SecondReading {
		heading += ", which Caddy's reading of the path chooses too"
	}
	subject, whole := "path", rules
	if entry.Whole != nil {
		subject, whole = "file", entry.Whole
	}
	e.say("\n%s, for the %s %s", heading, subject, nginx.Excerpt(state.HTTP.URL.Path))
	for _, l := range whole.Lines() {
		if slices.Contains(rules.Lines(), l) {
			e.describe(state, l, &settings.Kinds[l.Zone.Kind])
		} else {
			e.say("  limit_%s zone=%s (%s)\n    does not apply: the request has been counted already", l.Zone.Kind, l.Zone.Name, l.At)
		}
	}
	e.describeFlood(settings.Flood)
	if rate, after, refused := state.Bandwidth(settings); rate > 0 && refused == nil {
		e.say("  limit_rate: %d bytes a second, after %d", rate, after)
	}
	if whole.AccessFor(state.HTTP.Method) == nil {
		e.say("  access: allowed, as there are no rules")
	} else if rules.AccessFor(state.HTTP.Method) == nil {
		e.say("  access: allowed, by the same rules as above")
	}
}

func (e *explanation) describe(state *engine.RequestState, l *engine.Line, kind *engine.KindSettings) {
	declared := &l.Zone.Declared
	text := "limit_req zone=" + declared.Name
	switch l.Zone.Kind {
	case zone.Req:
		limit := l.Claim.Limit
		if l.Burst != nil { // as it is for this request
			burst, _ := config.Whole(l.Burst.Value(&state.Request))
			limit += algo.Cost(min(burst, algo.MaxCapacity))
		}
		text += fmt.Sprintf(" rate=%s burst=%d", declared.Rate, limit-1)
		if l.Claim.DelayAbove > 1 && l.Claim.DelayAbove >= limit {
			text += " nodelay"
		} else if l.Claim.DelayAbove > 1 {
			text += fmt.Sprintf(" delay=%d", l.Claim.DelayAbove-1)
		}
	case zone.Window:
		text = fmt.Sprintf("limit_window zone=%s limit=%s window=%s", declared.Name, declared.Limit, declared.Window)
	case zone.Conn:
		text = "limit_conn " + declared.Name
		if l.Tier == nil {
			text += fmt.Sprint(" ", l.Claim.Limit)
		}
	}
	e.say("  %s (%s)", text, l.At)
	defer func() { state.Err = nil }() // the handler meets the same fault, and reports it
	if matches, _ := l.Match.MatchWithError(state.HTTP); !matches {
		e.say("    does not apply: its matcher does not match")
		return
	}
	var key table.Key
	switch counted := l.Zone.Key.Of(&state.Request, &key); {
	case !counted:
		e.say("    does not apply: the key %s is empty", declared.Key)
		return
	case l.Zone.Key.IsMissing(&state.Request):
		e.say("    key %s is missing, so the client address counts: %s", declared.Key, l.Zone.Key.Spell(key))
	default:
		e.say("    key %s is %s", declared.Key, l.Zone.Key.Spell(key))
	}
	if l.Tier != nil {
		e.say("    this request's limit is %q", l.Tier.Value(&state.Request))
	}
	if kind.DryRun() {
		e.say("    in dry run, so it refuses nothing")
	} else {
		e.say("    over the limit it answers %d%s", kind.Status, andBlocks(l.Block))
	}
	e.results[l] = len(e.lines) - 1
}

func (e *explanation) Judged(j engine.Judgement) {
	if i, ok := e.results[j.Line]; ok {
		e.lines[i] = "    " + j.Claim.Result().String() + "; " + strings.TrimSpace(e.lines[i]) + describeCharge(j.Line, j.Claim)
	}
}

func (e *explanation) Faulted(f engine.Fault) {
	e.say("  cannot apply the rule at %s: %v", f.At, f.Err)
}

func (e *explanation) AccessChecked(check engine.AccessCheck) {
	switch {
	case !check.Matched:
		e.say("  access: allowed, as no rule matches")
	case check.Rule.Allow:
		e.say("  access: allowed by the allow at %s", check.Rule.At)
	default:
		e.say("  access: denied by the deny at %s", check.Rule.At)
	}
}
