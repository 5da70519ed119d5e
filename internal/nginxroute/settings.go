package nginxroute

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/pattern"
	"github.com/caddylimits/caddy-limits/internal/suggest"
)

// Line is one line of an nginx block.
type Line struct {
	// The directive, such as "add_header".
	Name string `json:"name"`
	// Its arguments. Values may hold nginx's variables and Caddy's placeholders.
	Args []string `json:"args,omitempty"`
	// Where it was written, as "file:line", for messages.
	At nginx.Position `json:"at,omitzero"`
}

// settings holds one block's compiled lines by the index of their directive, with nil for the others.
type settings []any

// A setting is a directive of the nginx block, whose lines compile to a T.
type setting[T any] struct {
	index   int
	initial T
}

// of returns the value in force: the latest block's, or else the site's.
func (s setting[T]) of(req *request) T {
	for _, level := range [...]settings{req.block, req.site} {
		if level != nil && level[s.index] != nil {
			return level[s.index].(T)
		}
	}
	return s.initial
}

type directive struct {
	index, least, most int
	add                func(c *compiler, earlier any, args []string) any
}

const many = 1 << 30

var directives = map[string]directive{}

// define adds a directive. add gets what the block's earlier lines gave, or the zero value.
func define[T any](name string, least, most int, initial T, add func(c *compiler, earlier T, args []string) T) setting[T] {
	d := directive{len(directives), least, most, func(c *compiler, earlier any, args []string) any {
		before, _ := earlier.(T)
		return add(c, before, args)
	}}
	directives[name] = d
	return setting[T]{d.index, initial}
}

// defineList adds a directive of which every line counts.
func defineList[T any](name string, least, most int, read func(c *compiler, args []string) T) setting[[]T] {
	return define(name, least, most, nil, func(c *compiler, earlier []T, args []string) []T { return append(earlier, read(c, args)) })
}

// defineValue adds a directive with one argument.
func defineValue[T any](name string, initial T, read func(c *compiler, arg string) T) setting[T] {
	return define(name, 1, 1, initial, func(c *compiler, _ T, args []string) T { return read(c, args[0]) })
}

func defineFlag(name string, initial bool) setting[bool] {
	return defineValue(name, initial, (*compiler).flag)
}

// words is a list in which letter case does not count.
type words []string

func (list words) has(word string) bool {
	return slices.ContainsFunc(list, func(listed string) bool { return strings.EqualFold(listed, word) })
}

// defineWords adds a directive whose lines all add words to one list.
func defineWords(name string, initial ...string) setting[words] {
	return define(name, 1, many, words(initial), func(_ *compiler, list words, args []string) words { return append(list, args...) })
}

// A compiler reads arguments. It keeps the first fault, so that readers need not return errors.
type compiler struct {
	// knows tells the variables of the limits app. It is nil where lines are only being checked.
	knows func(name string) bool
	// serverNames are those of the block, for valid_referers.
	serverNames []string
	err         error
}

func (c *compiler) failf(format string, args ...any) { c.check(fmt.Errorf(format, args...)) }
func (c *compiler) check(err error)                  { c.err = cmp.Or(c.err, err) }

func (c *compiler) block(lines []Line) (settings, error) {
	compiled := make(settings, len(directives))
	for _, line := range lines {
		switch d, known := directives[line.Name]; {
		case !known:
			c.check(unknownDirective(line.Name))
		case len(line.Args) < d.least || len(line.Args) > d.most:
			c.failf("wrong number of arguments")
		default:
			compiled[d.index] = d.add(c, compiled[d.index], line.Args)
		}
		if c.err != nil {
			return nil, line.At.Errorf("%s: %w", nginx.Excerpt(line.Name), c.err)
		}
	}
	return compiled, nil
}

func unknownDirective(name string) error {
	if closest := suggest.Closest(name, slices.Sorted(maps.Keys(directives))); closest != "" {
		return fmt.Errorf("not a line of the nginx block; did you mean %s?", closest)
	}
	return errors.New("not a line of the nginx block")
}

// IsSetting reports whether the nginx block takes a directive.
func IsSetting(name string) bool {
	_, known := directives[name]
	return known
}

// CheckLines finds the faults in lines that need no loaded config to see.
func CheckLines(lines ...Line) error {
	_, err := new(compiler).block(lines)
	return err
}

func (c *compiler) flag(arg string) bool {
	if !strings.EqualFold(arg, "on") && !strings.EqualFold(arg, "off") {
		c.failf("takes on or off, not %q", arg)
	}
	return strings.EqualFold(arg, "on")
}

func (c *compiler) size(arg string) int64 {
	size, ok := config.Size(arg)
	if !ok {
		c.failf("%q is not a size, such as 10m", arg)
	}
	return size
}

func (c *compiler) duration(arg string) time.Duration {
	d, ok := ParseTime(arg)
	if !ok {
		c.failf("%q is not a time, such as 30s or 1h", arg)
	}
	return d
}

// regex compiles an argument that starts with "~" or "~*". It returns nil for any other.
func (c *compiler) regex(arg string) *pattern.Pattern {
	expr, isRegex := strings.CutPrefix(arg, "~")
	if !isRegex {
		return nil
	}
	regex, err := pattern.Compile(strings.CutPrefix(expr, "*"))
	c.check(err)
	return regex
}

const day = 24 * time.Hour

var timeUnits = map[string]time.Duration{
	"y": 365 * day, "M": 30 * day, "w": 7 * day, "d": day, "h": time.Hour, "m": time.Minute, "s": time.Second, "": time.Second, "ms": time.Millisecond,
}

// ParseTime reads a time as nginx writes it, such as 90, 500ms, "1h 30m" or 1y.
func ParseTime(text string) (total time.Duration, ok bool) {
	const longest = 200 * 365 * day
	for rest := text; rest != ""; rest = strings.TrimLeft(rest, " ") {
		var digits, letters string
		digits, rest = cutRun(rest, "0123456789")
		letters, rest = cutRun(rest, "yMwdhms")
		count, err := strconv.ParseInt(digits, 10, 64)
		unit, known := timeUnits[letters]
		if err != nil || !known || count > int64((longest-total)/unit) {
			return 0, false
		}
		total += time.Duration(count) * unit
	}
	return total, text != ""
}

// cutRun splits text after its leading run of the given characters.
func cutRun(text, characters string) (run, rest string) {
	rest = strings.TrimLeft(text, characters)
	return text[:len(text)-len(rest)], rest
}
