package engine

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/variables"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// A line's cost, its burst and its zone's rate or limit may be variables, which give each plan its own.

// Number compiles a parameter of a line. It returns a number, or else the variable that gives one.
func (c *Compiler) Number(l *Line, value config.Value) (algo.Cost, *variables.Template, error) {
	if n, fixed := config.Whole(value); fixed {
		return algo.Cost(n), nil, nil
	}
	template, err := c.Engine.Variables.Compile(string(value))
	if err != nil {
		return 0, nil, err
	}
	l.needs |= template.Needs
	return 0, template, c.Engine.requireNumbers(value)
}

// requireNumbers keeps a mistake in a map's file from refusing a customer's requests.
func (e *Engine) requireNumbers(variable config.Value) error {
	return e.Variables.RequireValues(string(variable), "number", func(value string) error {
		if _, ok := config.Whole(value); !ok {
			return fmt.Errorf("the value is not a whole number, which %s must be; write only digits", variable)
		}
		return nil
	})
}

func (e *Engine) requireRates(variable config.Value) error {
	return e.Variables.RequireValues(string(variable), "rate", func(value string) error {
		if _, ok := config.Rate(value); !ok {
			return fmt.Errorf("the value is not a rate, which %s must be; write one such as 10r/s", variable)
		}
		return nil
	})
}

// compileTier compiles a zone's rate or limit, if that is a variable.
func (e *Engine) compileTier(z *Zone) (err error) {
	tier := cmp.Or(z.Declared.Rate, z.Declared.Limit)
	if !tier.Varies() {
		return nil
	}
	if z.tier, err = e.Variables.Compile(string(tier)); err != nil {
		return err
	}
	if z.Declared.Rate != "" {
		return e.requireRates(tier)
	}
	z.Tiered, z.tierOfKey = true, e.Variables.Derive(string(tier), z.Declared.Key)
	return e.requireNumbers(tier)
}

// LimitOfKey returns the present limit of the key with the given text, if maps lead from the zone's
// key to its limit.
func (z *Zone) LimitOfKey(text string) (algo.Cost, bool) {
	if z.tierOfKey == nil {
		return 0, false
	}
	value, known := z.tierOfKey(text)
	limit, usable := parseLimit(value)
	return limit, known && usable
}

// LimitOfRequest returns the limit that a request has in a tiered window zone.
func (z *Zone) LimitOfRequest(r *variables.Request) (algo.Cost, bool) {
	if !z.Tiered {
		return 0, false
	}
	return parseLimit(z.tier.Value(r))
}

func parseLimit[T config.Text](text T) (algo.Cost, bool) {
	limit, ok := config.Whole(text)
	return algo.Cost(min(limit, algo.MaxLimit)), ok
}

// evaluate fills in the parts of a claim that are variables. Its errors leave out the values, which
// may come from headers.
func (s *RequestState) evaluate(l *Line, c *zone.Claim) {
	if l.Cost != nil {
		value, mapped := l.Cost.MappedValue(&s.Request)
		cost, usable := config.Whole(value)
		c.Cost = algo.Cost(min(max(cost, 1), algo.MaxLimit+1))
		if mapped && usable && cost == 0 { // a 0 that the client sent frees nothing
			c.Cost, c.Tentative = 0, false
		}
	}
	if l.Burst != nil {
		burst, usable := config.Whole(l.Burst.Value(&s.Request))
		c.Limit = min(c.Limit+algo.Cost(min(burst, algo.MaxCapacity)), algo.MaxCapacity)
		if !usable && s.Err == nil {
			s.Err = errors.New("the variable that gives the line its burst or capacity holds no whole number; give its map a default")
		}
	}
	if l.Tier == nil {
		return
	}
	var usable bool
	if value := l.Tier.Value(&s.Request); l.Zone.Kind == zone.Req {
		c.Rate, usable = config.Rate(value)
	} else {
		c.Limit, usable = parseLimit(value)
	}
	if !usable && s.Err == nil {
		s.Err = fmt.Errorf("the variable that gives zone %q its limit holds no usable value; give its map a default", l.Zone.Name)
	}
}
