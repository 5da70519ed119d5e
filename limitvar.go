package limits

import (
	"fmt"
	"net/http"
	"strconv"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddylimits/caddy-limits/internal/app"
	"github.com/caddylimits/caddy-limits/internal/caddycompat"
	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/engine"
	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/pattern"
	"github.com/caddylimits/caddy-limits/internal/variables"
)

func init() { caddy.RegisterModule(new(MatchVariable)) }

// MatchVariable matches when a geo, a map or any other nginx variable has one of some values.
type MatchVariable struct {
	// Text with variables, such as "$blocked".
	Variable string `json:"variable"`
	// Exact strings, or "~" or "~*" and a regex, whose groups become {vars.limit_1} and
	// {vars.limit_NAME}. A backslash in front makes the rest an exact string.
	Values []string `json:"values"`
	// Where the matcher was written, as "file:line", for messages.
	At nginx.Position `json:"at,omitzero"`

	engine   *engine.Engine
	template *variables.Template
	exact    map[string]bool
	regexes  []*pattern.Pattern
}

// CaddyModule returns the Caddy module information.
func (*MatchVariable) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.matchers.limit_var", New: func() caddy.Module { return new(MatchVariable) }}
}

// UnmarshalCaddyfile reads:
//
//	limit_var $name VALUE...
func (m *MatchVariable) UnmarshalCaddyfile(d *caddyfile.Dispenser) error {
	for d.Next() {
		at := nginx.Position{File: d.File(), Line: d.Line()}
		args, err := matcherArgs(d)
		if err != nil {
			return err
		}
		if len(args) < 2 || d.NextBlock(0) {
			return at.Errorf(`limit_var: takes a variable and the values that match, such as: limit_var $blocked 1`)
		}
		variable := caddycompat.RestoreVariables(args[0])
		if m.Variable != "" && m.Variable != variable {
			return at.Errorf(`limit_var: a matcher can test only one variable; test them together, as in: limit_var "$a:$b" 1:1`)
		}
		m.Variable, m.Values, m.At = variable, append(m.Values, args[1:]...), at
	}
	return nil
}

// matcherArgs reads a line's arguments as Caddy does, unless they are punctuated as for nginx.
func matcherArgs(d *caddyfile.Dispenser) (args []string, _ error) {
	tokens := append([]caddyfile.Token{d.Token()}, d.RemainingArgsAsTokens()...)
	pasted := false
	for _, token := range tokens[1:] {
		args = append(args, token.Text)
		pasted = pasted || (!token.Quoted() && (strings.HasSuffix(token.Text, ";") || strings.HasPrefix(token.Text, "'")))
	}
	if !pasted {
		return args, nil
	}
	statements, err := caddycompat.StatementsOf(tokens)
	if err != nil {
		return nil, err
	}
	if len(statements) > 1 {
		return nil, statements[0].Errorf("has more after its semicolon; quote a value that holds one")
	}
	return statements[0].Args, nil
}

// Provision compiles the variable and the values.
func (m *MatchVariable) Provision(ctx caddy.Context) error {
	runtime, err := app.Of(ctx)
	if err != nil {
		return err
	}
	m.engine = runtime.Engine
	c := m.engine.Compiler(ctx)
	if err := m.compile(c); err != nil {
		return m.At.Errorf("limit_var: %w", err)
	}
	return c.CheckClientAddress()
}

func (m *MatchVariable) compile(c *engine.Compiler) (err error) {
	if !config.Value(m.Variable).Varies() || len(m.Values) == 0 {
		return fmt.Errorf("takes a variable, such as $%s, and the values that match", m.Variable)
	}
	if m.template, err = m.engine.Variables.CompileCondition(m.Variable); err != nil {
		return err
	}
	m.exact = map[string]bool{}
	for _, value := range m.Values {
		expr, isRegex := strings.CutPrefix(value, "~")
		if !isRegex {
			m.exact[strings.TrimPrefix(value, `\`)] = true
			continue
		}
		expr, ignoreCase := strings.CutPrefix(expr, "*")
		regex, err := pattern.Compile(expr, ignoreCase)
		if err != nil {
			return err
		}
		m.regexes = append(m.regexes, regex)
	}
	return c.Require(m.template.Needs, m.At)
}

// MatchWithError implements caddyhttp.RequestMatcherWithError.
func (m *MatchVariable) MatchWithError(r *http.Request) (bool, error) {
	if refused := engine.CheckEarlyData(r, m.template.Needs); refused != nil {
		return false, refused.AsError()
	}
	state, _ := m.engine.StateOf(r)
	if m.template.Needs&variables.NeedsClient != 0 {
		state.NoticeUndeclaredProxy()
	}
	value := variables.View(m.template.Value(&state.Request))
	matches, err := m.exact[value], state.Err
	for i := 0; i < len(m.regexes) && !matches && err == nil; i++ {
		if matches, err = m.regexes[i].MatchWithin(value, &state.Regexes); matches {
			err = setGroups(state, m.regexes[i], value)
		}
	}
	if err != nil {
		return false, state.Fault(m.At, err, http.StatusServiceUnavailable).AsError()
	}
	return matches, nil
}

func setGroups(state *engine.RequestState, regex *pattern.Pattern, value string) error {
	names, vars := regex.Names(), state.Vars
	if len(names) < 2 {
		return nil
	}
	groups, err := regex.GroupsWithin(strings.Clone(value), &state.Regexes)
	for i := 1; i < len(groups); i++ {
		vars["limit_"+strconv.Itoa(i)] = groups[i]
		if names[i] != "" {
			vars["limit_"+names[i]] = groups[i]
		}
	}
	return err
}

// Interface guards
var (
	_ caddy.Provisioner                 = (*MatchVariable)(nil)
	_ caddyfile.Unmarshaler             = (*MatchVariable)(nil)
	_ caddyhttp.RequestMatcherWithError = (*MatchVariable)(nil)
)
