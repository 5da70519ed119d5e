package lookup

import (
	"errors"
	"fmt"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/pattern"
)

// Referers is the list of a valid_referers line. It is safe for concurrent use.
type Referers struct {
	none, blocked bool
	hosts         *Map     // to an index of paths
	paths         []string // what the path must start with
	regexes       *pattern.Set
}

// NewReferers compiles the arguments of valid_referers. The word server_names stands for serverNames.
func NewReferers(args, serverNames []string) (*Referers, error) {
	list := &Referers{hosts: NewMap(true)}
	var regexes []*pattern.Pattern
	var names []string
	for _, arg := range args {
		switch {
		case arg == "" || arg == "~":
			return nil, errors.New(`a referer is empty; to accept requests without one, write "none"`)
		case arg == "none":
			list.none = true
		case arg == "blocked":
			list.blocked = true
		case arg == "server_names":
			names = serverNames
		case arg[0] == '~':
			regex, err := pattern.Compile(arg[1:], true)
			if err != nil {
				return nil, err
			}
			regexes = append(regexes, regex)
		case strings.Contains(arg, "://"):
			return nil, fmt.Errorf("%q never matches; leave out the scheme, as in example.com/path", arg)
		default:
			if err := list.addHost(arg); err != nil {
				return nil, err
			}
		}
	}
	for _, name := range names {
		_ = list.addHost(name) // it fails for a name that is already listed, or that no referer can have
	}
	list.hosts.Seal()
	list.regexes = pattern.NewSet(regexes)
	return list, nil
}

func (l *Referers) addHost(arg string) error {
	host, _, _ := strings.Cut(arg, "/")
	_, err := l.hosts.Add(host, len(l.paths))
	l.paths = append(l.paths, arg[len(host):])
	return err
}

// Accepts reports whether the lines of a request's Referer header are valid. Only the first counts.
func (l *Referers) Accepts(lines []string, budget *pattern.Budget) (bool, error) {
	if len(lines) == 0 {
		return l.none, nil
	}
	scheme, rest, _ := strings.Cut(lines[0], "://")
	if len(lines[0]) < len("http://i.ru") || !strings.EqualFold(scheme, "http") && !strings.EqualFold(scheme, "https") {
		return l.blocked, nil
	}
	hostAndPort, _, _ := strings.Cut(rest, "/")
	host, _, _ := strings.Cut(hostAndPort, ":")
	if len(host) > 256 {
		return false, nil
	}
	if index, found := l.hosts.findText(host); found {
		return strings.HasPrefix(rest[len(hostAndPort):], l.paths[index]), nil
	}
	index, err := l.regexes.First(rest, budget)
	return index >= 0, err
}
