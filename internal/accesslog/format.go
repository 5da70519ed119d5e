package accesslog

import (
	"errors"
	"fmt"
	"regexp"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/nginx"
)

// Format is a compiled log_format of nginx's. It is safe for concurrent use.
type Format struct {
	// start is the text before the first variable.
	start string
	parts []part
	// unescaped is escape=none: values may hold quotes, and a backslash is only a backslash.
	unescaped bool
	// open is set if a line may go on after the format ends.
	open bool
}

// part is a variable and the text that follows it.
type part struct {
	variable
	after string
	// end is the text before which the value ends. It differs from after where two variables touch.
	end string
	// word is set if the value holds no space, and list if it has items with ", " or " : " between them.
	word, list bool
}

const (
	afterAddress = ` - $remote_user [$time_local] "$request" $status`
	combined     = `$remote_addr` + afterAddress + ` $body_bytes_sent "$http_referer" "$http_user_agent"`
)

// A line in a built-in format has one of these starts, then as many of the later fields as fit.
var (
	builtInStarts = []*Format{
		builtIn(`$remote_addr` + afterAddress),
		builtIn(`$host $remote_addr` + afterAddress),
		builtIn(`$http_x_forwarded_for` + afterAddress),
	}
	builtInSize      = builtIn(` $body_bytes_sent`)
	builtInAgent     = builtIn(` "$http_referer" "$http_user_agent"`)
	builtInForwarded = builtIn(` "$http_x_forwarded_for"`)
)

func builtIn(text string) *Format {
	f, err := compile(text)
	if err != nil {
		panic(err)
	}
	f.open = true
	return f
}

// ParseFormat reads the text of a log_format, or the whole directive as nginx.conf has it.
func ParseFormat(text string) (*Format, error) {
	text, escape, err := formatText(strings.TrimSpace(text))
	if err != nil {
		return nil, err
	}
	f, err := compile(strings.TrimSpace(text))
	if err != nil {
		return nil, err
	}
	if len(f.parts) == 0 {
		return nil, errors.New("has no variable; give the format's text, in single quotes so that the shell leaves each $ alone")
	}
	var variables []variable
	for _, part := range f.parts {
		variables = append(variables, part.variable)
	}
	if what := lacking(variables); what != "" {
		return nil, fmt.Errorf("has no %s", what)
	}
	f.unescaped = escape == "none"
	return f, nil
}

// formatText joins the strings of a directive, and returns them with its escape parameter.
func formatText(text string) (format, escape string, _ error) {
	switch {
	case text == "combined":
		return combined, "", nil
	case strings.HasPrefix(text, "'"), strings.HasPrefix(text, "escape="):
		text = "log_format name " + text
	case !strings.HasPrefix(text, "log_format"):
		return strings.NewReplacer(`\t`, "\t", `\"`, `"`).Replace(text), "", nil
	}
	statements, err := nginx.Parse("log_format", strings.TrimSuffix(text, ";")+";", "", nginx.Dialect{})
	if err != nil {
		return "", "", err
	}
	if len(statements) != 1 || len(statements[0].Args) < 2 {
		return "", "", errors.New("takes one log_format directive, with a name and a format")
	}
	words := statements[0].Args[1:]
	if value, ok := strings.CutPrefix(words[0], "escape="); ok {
		escape, words = value, words[1:]
		if escape != "default" && escape != "json" && escape != "none" {
			return "", "", fmt.Errorf("escape is default, json or none, not %q", escape)
		}
	}
	return strings.Join(words, ""), escape, nil
}

var variablePattern = regexp.MustCompile(`\$(?:\{\w+\}|\w*)`)

func compile(text string) (*Format, error) {
	const maxVariables = 500
	text = strings.ReplaceAll(text, "$uri$is_args$args", "$uri")
	literals, names := variablePattern.Split(text, -1), variablePattern.FindAllString(text, -1)
	if len(names) > maxVariables {
		return nil, fmt.Errorf("has more than %d variables", maxVariables)
	}
	f := &Format{start: literals[0]}
	for i, name := range names {
		if name = strings.Trim(name, "${}"); name == "" {
			return nil, errors.New(`has a "$" with no variable's name after it`)
		}
		next := part{variable: variableNamed(strings.ToLower(name)), after: literals[i+1], end: literals[i+1]}
		next.word = checkedFields[next.field] != "" && next.field != timeField
		next.list = next.key == forwardedFor || strings.HasPrefix(next.name, "upstream_")
		if i > 0 && literals[i] == "" {
			switch previous := &f.parts[len(f.parts)-1]; {
			case next.field == requestURIField || next.field == uriField:
				previous.end = "/"
			case previous.field == unusedField && next.field == unusedField:
				f.parts = f.parts[:len(f.parts)-1]
			default:
				return nil, fmt.Errorf("has nothing between $%s and $%s, so they cannot be told apart", previous.name, next.name)
			}
		}
		f.parts = append(f.parts, next)
	}
	return f, nil
}
