package config

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddylimits/caddy-limits/internal/addrlist"
	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/suggest"
)

// Clients is one word of an allow or deny line, other than a list. One of the fields is set.
type Clients struct {
	All, Unix bool
	// Private stands for Caddy's private_ranges.
	Private bool
	Range   netip.Prefix
}

// ParseClients reads one word of an allow or deny line. A range with host bits gives a warning.
func ParseClients(word string) (clients Clients, warning string, err error) {
	switch word {
	case "all":
		clients.All = true
	case "unix:":
		clients.Unix = true
	case "private_ranges":
		clients.Private = true
	default:
		var hostBits bool
		if clients.Range, hostBits, err = addrlist.ParseRange(word); hostBits {
			warning = addrlist.HostBitsWarning(word, clients.Range)
		} else if err != nil {
			err = fmt.Errorf("%w%s", err, clientsHint(word))
		}
	}
	return clients, warning, err
}

func clientsHint(word string) string {
	_, isDirective := directives[word]
	switch {
	case isDirective:
		return `; put a ";" or a line break before it`
	case strings.HasPrefix(word, "@"):
		return "; a matcher comes first on the line"
	case strings.Contains(word, "://"):
		return "; to download a list, write url= before it"
	case strings.Contains(word, ","):
		return "; put spaces between addresses, not commas"
	}
	return suggest.Hint(word, []string{"all", "unix:", "private_ranges"})
}

// EachClients reads the words of an allow or deny line that names no list, and calls visit with each.
func EachClients(words []string, visit func(clients Clients, warning string)) error {
	if len(words) == 0 {
		return errors.New("takes addresses, CIDR ranges, private_ranges, unix:, all, file=PATH or url=URL")
	}
	for i, word := range words {
		clients, warning, err := ParseClients(word)
		if err != nil {
			return err
		}
		// An inverted mask such as 0.0.0.255 is no client's address either.
		if i > 0 && (addrlist.IsNetmask(word) || strings.HasPrefix(word, "0.") && !strings.Contains(word, "/")) {
			return fmt.Errorf("%s looks like a netmask; write a CIDR range such as 192.0.2.0/24", word)
		}
		visit(clients, warning)
	}
	if len(words) > 1 && slices.Contains(words, "all") {
		return errors.New("all leaves no client for the line's other words; give it a line of its own")
	}
	return nil
}

// ListOptions are the parameters of an allow or deny line with file= or url=.
type ListOptions struct {
	// The part of a JSON list or a table to use, such as "service=CLOUDFRONT". Default: all of it.
	Pick string `json:"pick,omitempty"`
	// How often a URL is downloaded. Default: once a day.
	Refresh caddy.Duration `json:"refresh,omitempty"`
}

// List is the list that an allow or deny line names. Either Path or URL is set.
type List struct {
	Path    string
	URL     *url.URL
	Refresh time.Duration
	// PickText is the text of Options.Pick.
	PickText string
	Options  addrlist.Options
}

// Access returns an allow or deny rule's argument, or "" if it is another kind of rule.
func (r *Rule) Access() (clients string, allow bool) { return r.Allow + r.Deny, r.Allow != "" }

func namesList(word string) bool {
	return strings.HasPrefix(word, "file=") || strings.HasPrefix(word, "url=")
}

// NamedList returns the list of an allow or deny rule, or nil if the rule has no file= or url=.
func (r *Rule) NamedList() (_ *List, err error) {
	text, allow := r.Access()
	if !namesList(text) {
		if r.List != (ListOptions{}) {
			return nil, errors.New("pick= and refresh= go with file= or url=")
		}
		return nil, nil
	}
	list := &List{PickText: r.List.Pick, Options: addrlist.Options{Verb: "deny"}}
	if allow {
		list.Options.Verb = "allow"
	}
	if list.Options.Pick, err = addrlist.ParsePick(r.List.Pick); err != nil {
		return nil, fmt.Errorf("pick: %w", err)
	}
	switch kind, value, _ := strings.Cut(text, "="); {
	case kind == "url":
		if list.Refresh = cmp.Or(time.Duration(r.List.Refresh), 24*time.Hour); list.Refresh < time.Second || list.Refresh > MaxDuration {
			return nil, errors.New("refresh must be from 1s to ten years")
		}
		list.URL, err = parseListURL(value)
	case value == "":
		err = errors.New("file= needs a path, with no space before it")
	case r.List.Refresh != 0:
		err = errors.New("refresh= goes with url=; a file is read whenever it changes")
	default:
		list.Path = value
	}
	return list, err
}

// parseListURL does not repeat the URL in an error, since it may hold a token.
func parseListURL(text string) (*url.URL, error) {
	parsed, err := url.Parse(text)
	switch {
	case strings.Contains(text, "{"):
		return nil, errors.New("url= takes no placeholders; in a Caddyfile, {$NAME} gives an environment variable")
	case err != nil || parsed.Scheme != "https" && parsed.Scheme != "http" || parsed.Hostname() == "":
		return nil, errors.New("url= needs a URL such as https://example.com/list.txt, with no space before it")
	}
	return parsed, nil
}

func readAccess(r *Reader, s nginx.Statement, rule *Rule) error {
	var words, parameters []string
	for _, arg := range s.Args {
		if strings.Contains(arg, "=") && !namesList(arg) {
			parameters = append(parameters, arg)
		} else {
			words = append(words, arg)
		}
	}
	err := Params{
		"block=":   rule.Block.read,
		"pick=":    TextParam(&rule.List.Pick),
		"refresh=": DurationParam(&rule.List.Refresh),
	}.Read(parameters)
	if err != nil {
		return err
	}
	text, err := r.accessText(s, words)
	if err != nil {
		return err
	}
	if s.Name == "allow" {
		rule.Allow = text
	} else {
		rule.Deny = text
	}
	_, err = rule.NamedList()
	return err
}

// accessText returns a line's clients or list as JSON has them.
func (r *Reader) accessText(s nginx.Statement, words []string) (string, error) {
	if i := slices.IndexFunc(words, namesList); i >= 0 {
		path, isFile := strings.CutPrefix(words[i], "file=")
		switch {
		case strings.HasSuffix(words[i], "=") && strings.Count(words[i], "=") == 1: // NamedList says what is missing
		case len(words) > 1:
			return "", errors.New("a line takes one file= or url= and no other clients; write a line for each")
		case isFile && strings.Contains(path, "://"):
			return "", errors.New("file= takes a path; to download a list, write url=")
		case isFile:
			return "file=" + r.files.Resolve(path), nil
		}
		return words[i], nil
	}
	cleaned := make([]string, 0, len(words))
	err := EachClients(words, func(clients Clients, warning string) {
		word := words[len(cleaned)]
		if warning != "" {
			r.warn(s.At, s.Name+": "+warning)
			word = clients.Range.String()
		}
		cleaned = append(cleaned, word)
	})
	return strings.Join(cleaned, " "), err
}
