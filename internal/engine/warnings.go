package engine

import (
	"net/netip"
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/config"
)

// These lines are valid, and mean what they do in nginx, but are seldom what their author meant.

// Warn logs a warning about the config, once however often a snippet repeats its line.
func (c *Compiler) Warn(warning error) {
	e, text := c.Engine, warning.Error()
	if e.warned == nil {
		e.warned = map[string]bool{}
	}
	if !e.warned[text] {
		e.warned[text] = true
		e.logger.Warn(text)
	}
}

// warnOfLikelyMistakes looks at a block's rules and those inside it. global has the global block's
// access lines, if this block inherits them.
func (c *Compiler) warnOfLikelyMistakes(rules, global []config.Rule) {
	lines := accessLinesOf(rules)
	replaces := slices.ContainsFunc(lines, func(line config.Rule) bool { return line.Match == nil })
	if replaces {
		c.warnOfDroppedDeny(lines, global)
		global = nil
	}
	c.warnOfIdleLines(lines, slices.ContainsFunc(global, mayDeny) || c.Engine.LongestBlock > 0 || slices.ContainsFunc(rules, mayBlock))
	for _, rule := range rules {
		if rule.Location != nil {
			c.warnOfLikelyMistakes(rule.Location.Rules, nil)
		} else if rule.Except != nil {
			c.warnOfLikelyMistakes(rule.Except.Rules, nil)
		}
		if rate, fixed := config.Size(rule.Settings["limit_rate"]); fixed && rate > 0 && rate < 1024 {
			c.Warn(rule.Errorf("this is %d bytes a second; for kilobytes write %[1]dk", rate))
		}
	}
}

func accessLinesOf(rules []config.Rule) (lines []config.Rule) {
	for _, rule := range rules {
		if rule.Allow != "" || mayDeny(rule) {
			lines = append(lines, rule)
		}
	}
	return lines
}

func mayDeny(line config.Rule) bool { return line.Deny != "" || line.Include != nil }

// mayBlock reports a rule from which an allow line spares its clients.
func mayBlock(rule config.Rule) bool {
	return len(rule.Block) > 0 || rule.Flood != nil || rule.Location != nil && slices.ContainsFunc(rule.Location.Rules, mayBlock)
}

func takesEveryone(line config.Rule) bool {
	clients, _ := line.Access()
	return clients == "all" && line.Match == nil
}

// warnOfIdleLines warns of a line that is never reached, and of an allow that keeps nobody out.
func (c *Compiler) warnOfIdleLines(lines []config.Rule, allowMatters bool) {
	if last := slices.IndexFunc(lines, takesEveryone); last >= 0 && last+1 < len(lines) {
		c.Warn(lines[last+1].Errorf("is never reached, because the line at %s decides for all clients; move it above that line", lines[last].At))
		return
	}
	idle := len(lines)
	for idle > 0 && !mayDeny(lines[idle-1]) {
		idle--
	}
	if !allowMatters && idle < len(lines) && !slices.ContainsFunc(lines[idle:], takesEveryone) && lines[idle].Allow != "all" {
		c.Warn(lines[idle].Errorf(`keeps nobody out, because a client that no line matches is allowed too; add "deny all" after it`))
	}
}

// warnOfDroppedDeny warns if a site's access lines may admit a client that the global ones deny.
func (c *Compiler) warnOfDroppedDeny(lines, global []config.Rule) {
	closed := slices.ContainsFunc(lines, func(line config.Rule) bool { return takesEveryone(line) && line.Deny != "" })
	opened := slices.ContainsFunc(lines, func(line config.Rule) bool { return takesEveryone(line) && line.Allow != "" })
	repeated := map[string]bool{}
	for _, line := range lines {
		repeated[deniedBy(line)] = line.Match == nil || repeated[deniedBy(line)]
	}
	for _, deny := range global {
		admits := func(line config.Rule) bool { return line.Allow != "" && mayOverlap(line.Allow, deny.Deny) }
		switch {
		case !mayDeny(deny), repeated[deniedBy(deny)]:
		case opened && deny.Deny == "all": // that can only be meant
		case !closed || slices.ContainsFunc(lines, admits):
			c.Warn(lines[0].Errorf("a site's allow and deny lines replace all of the global ones, so the line at %s does not apply here; "+
				"to keep it, repeat it before this line", deny.At))
			return
		}
	}
}

// deniedBy names the clients that a line denies.
func deniedBy(line config.Rule) string {
	if line.Include != nil {
		return "include " + line.Include.Path
	}
	return line.Deny
}

// mayOverlap reports false only for two lines of plain ranges that share no address.
func mayOverlap(a, b string) bool {
	rangeOf := func(word string) netip.Prefix {
		clients, _, _ := config.ParseClients(word) // the range of anything else is not valid
		return clients.Range
	}
	for first := range strings.SplitSeq(a, " ") {
		for second := range strings.SplitSeq(b, " ") {
			if x, y := rangeOf(first), rangeOf(second); !x.IsValid() || !y.IsValid() || x.Overlaps(y) {
				return true
			}
		}
	}
	return false
}
