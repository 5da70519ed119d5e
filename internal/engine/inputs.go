package engine

import (
	"cmp"
	"errors"
	"fmt"
	"sync"

	"github.com/caddylimits/caddy-limits/internal/caddycompat"
	"github.com/caddylimits/caddy-limits/internal/variables"
)

// inputChecker finds the lines of one module that read something which cannot have the intended
// value there. Such a line would limit nobody, or limit by text that the client chose.
type inputChecker struct {
	compiler *Compiler
	// before and after look at the routes only when a line reads something that depends on them.
	before, after func() *caddycompat.Effects
}

// checkInputs checks the scopes that were compiled, with the lines that they inherit.
func (c *Compiler) checkInputs() error {
	checker := inputChecker{
		compiler: c,
		before:   sync.OnceValue(func() *caddycompat.Effects { return caddycompat.EffectsBefore(c.ctx) }),
		after:    sync.OnceValue(func() *caddycompat.Effects { return caddycompat.EffectsAfter(c.ctx) }),
	}
	for _, scope := range c.scopes {
		for _, l := range scope.Lines() {
			if err := cmp.Or(checker.checkKey(l.Zone.Key), checker.check("its limit", l.Tier), checker.check("cost=", l.Cost), checker.check("its burst", l.Burst)); err != nil {
				return l.At.Errorf("limit_%s: zone %q: %w", l.Zone.Kind, l.Zone.Name, err)
			}
		}
		if rate := scope.Settings.rate; rate != nil {
			if err := checker.check("the rate", rate.variable); err != nil {
				return rate.at.Errorf("limit_rate: %w", err)
			}
		}
	}
	return nil
}

func (k *inputChecker) checkKey(key *variables.Key) error {
	if key.CountsMissingByAddress() {
		if why := caddycompat.WhyAddressIsForgeable(k.compiler.ctx); why != "" {
			return fmt.Errorf("a request without the key counts by its client address, which any client can forge: %s. "+
				"Or, to leave such requests uncounted, add empty=skip to the zone", why)
		}
	}
	for _, input := range key.Inputs {
		if input.Kind == variables.PeerAndPortInput {
			return errors.New("the key reads {remote}, which has the port, so each new connection would get a new allowance; write {client_ip}")
		}
		if input.Kind != variables.PeerInput {
			continue
		}
		if caddycompat.TrustsProxies(k.compiler.ctx) {
			return errors.New("the key reads {remote_host}, which is the proxy's address on a server with trusted_proxies; " +
				"write {client_ip}, or $realip_remote_addr if you mean the proxy")
		}
		if why := caddycompat.WhyAddressIsForgeable(k.compiler.ctx); why != "" {
			return fmt.Errorf("the key reads {remote_host}, which any client can forge: %s", why)
		}
	}
	return k.check("the key", key.Template)
}

// check checks one of a line's texts, which may be nil. role names it in the error.
func (k *inputChecker) check(role string, text *variables.Template) error {
	if text == nil {
		return nil
	}
	if text.Needs&variables.NeedsResponse != 0 {
		return fmt.Errorf("%s reads the response, %s", role, noResponseYet)
	}
	for _, input := range text.Inputs {
		if why := k.whyUnusable(input); why != "" {
			return fmt.Errorf("%s reads %s", role, why)
		}
	}
	return nil
}

const (
	noResponseYet = "but limits act before there is one. To charge a request by its response, use settle= or count="
	moveToHandle  = " Put the line, with the directive that serves the request, in a handle block, which runs later:\n\n" +
		"\thandle {\n\t\tTHIS LINE\n\t\treverse_proxy ...\n\t}"
)

// whyUnusable names the input and says what is wrong with reading it here, or returns "".
func (k *inputChecker) whyUnusable(input variables.Input) string {
	switch name := input.Name; input.Kind {
	case variables.HeaderInput:
		if by := k.after().IdentityHeaders[name]; by != "" && k.before().IdentityHeaders[name] == "" {
			return fmt.Sprintf("the header %s before %s has set it, so it is missing or is the client's own text.", name, by) + moveToHandle
		}
	case variables.UserInput:
		if k.after().User && !k.before().User {
			return fmt.Sprintf("{%s} before basic_auth or another authentication has found the user.", name) + moveToHandle
		}
	case variables.CaddyVarInput:
		return k.whyUnset(name)
	case variables.ProxyResponseInput:
		if !k.before().ProxyResponse && k.after().ProxyResponse {
			return fmt.Sprintf("{%s} before forward_auth or reverse_proxy has a response.", name) + moveToHandle
		} else if !k.before().ProxyResponse {
			return fmt.Sprintf("the response, as {%s}, %s", name, noResponseYet)
		}
	case variables.InterceptedInput:
		if !k.before().Intercepted {
			return fmt.Sprintf("the response, as {%s}, %s", name, noResponseYet)
		}
	case variables.PeerInput, variables.PeerAndPortInput: // these matter only in a key
	}
	return ""
}

// whyUnset accepts a variable that only another site sets, since sites may share a line.
func (k *inputChecker) whyUnset(name string) string {
	if k.before().MaySet(name) {
		return ""
	}
	if k.after().Names(name) {
		return fmt.Sprintf("{vars.%s} before it is set. Set it outside any handle or route, or move this line into the block that sets it", name)
	}
	e := k.compiler.Engine
	if e.effectsAnywhere == nil {
		e.effectsAnywhere = caddycompat.EffectsAnywhere(k.compiler.ctx)
	}
	if e.effectsAnywhere.MaySet(name) {
		return ""
	}
	return fmt.Sprintf("{vars.%s}, which nothing sets; add a line such as: vars %[1]s VALUE", name)
}
