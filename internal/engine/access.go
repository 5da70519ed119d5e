package engine

import (
	"cmp"
	"errors"
	"net/http"
	"net/netip"
	"slices"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddylimits/caddy-limits/internal/addrlist"
	"github.com/caddylimits/caddy-limits/internal/caddycompat"
	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/variables"
)

// AccessList is a block's allow and deny lines. The first that matches decides.
type AccessList struct {
	engine *Engine // set for a list that stands by itself
	at     nginx.Position
	parts  []accessPart
}

// AccessRule is one allow or deny line.
type AccessRule struct {
	Allow bool
	At    nginx.Position
	// Block is nil without block=.
	Block *Penalty
}

// accessPart is a run of lines that are searched at once, or one file= or url= line.
type accessPart struct {
	match caddyhttp.MatcherSet
	lines *AccessLines
	// extendable is set if the next line may join the run.
	extendable bool

	file     *LiveList
	fileRule AccessRule
}

// AddClients adds a line that names its clients. match may be nil.
func (l *AccessList) AddClients(clients []config.Clients, rule AccessRule, match caddyhttp.MatcherSet) {
	plain := match == nil && rule.Block == nil
	if len(l.parts) == 0 || !l.parts[len(l.parts)-1].extendable || !plain {
		l.parts = append(l.parts, accessPart{match: match, lines: &AccessLines{block: rule.Block}, extendable: plain})
	}
	for _, some := range clients {
		l.parts[len(l.parts)-1].lines.add(some, rule)
	}
}

// AddFile adds a file= or url= line. match may be nil.
func (l *AccessList) AddFile(file *LiveList, rule AccessRule, match caddyhttp.MatcherSet) {
	l.parts = append(l.parts, accessPart{match: match, file: file, fileRule: rule})
}

// AddIncluded adds the lines of an included file.
func (l *AccessList) AddIncluded(lines *AccessLines) {
	l.parts = append(l.parts, accessPart{lines: lines})
}

// CompileAccessList compiles a list that stands by itself, outside any block.
func (e *Engine) CompileAccessList(ctx caddy.Context, rules []config.Rule) (*AccessList, error) {
	c := e.Compiler(ctx)
	c.inMatcher = true
	scope, err := c.Scope(rules, config.AccessOnly, &Scope{})
	if err != nil {
		return nil, err
	}
	list := cmp.Or(scope.Access, &AccessList{}) // an included file may be empty
	list.engine = e
	return list, c.CheckClientAddress()
}

// Allows reports whether the first rule that matches the request is an allow.
func (l *AccessList) Allows(r *http.Request) (bool, error) {
	vars := caddycompat.Vars(r)
	s := sharedState(vars)
	if s == nil {
		s = l.engine.NewState(r, vars)
		defer s.Close()
	}
	s.Point(r, vars)
	s.NoticeUndeclaredProxy()
	rule, found, err := l.find(&s.Request)
	return found && rule.Allow, err
}

// find returns the first rule that matches the request.
func (l *AccessList) find(r *variables.Request) (_ AccessRule, found bool, _ error) {
	for i := range l.parts {
		part := &l.parts[i]
		if part.match != nil {
			if matches, err := part.match.MatchWithError(r.HTTP); err != nil {
				return AccessRule{}, false, err
			} else if !matches {
				continue
			}
		}
		if refused := CheckEarlyData(r.HTTP, variables.NeedsClient); refused != nil {
			return AccessRule{}, false, refused.AsError()
		}
		if part.file == nil {
			if rule, found := part.lines.find(r); found {
				return rule, true, nil
			}
		} else if part.file.Current().Contains(r.Client()) {
			return part.fileRule, true, nil
		}
	}
	return AccessRule{}, false, nil
}

// AccessLines is a run of lines. It holds them without pointers, since there may be millions.
type AccessLines struct {
	ranges addrlist.Ordered
	rules  []packedRule
	files  []string
	// The first rule for a Unix socket and the first for any client, counted from 1.
	unix, all int32
	// block is that of a line with block=, which is a run by itself.
	block *Penalty
}

type packedRule struct {
	file, line      int32
	allow, everyone bool
}

var everyone = []netip.Prefix{netip.MustParsePrefix("0.0.0.0/0"), netip.MustParsePrefix("::/0")}

func (l *AccessLines) add(clients config.Clients, rule AccessRule) {
	if len(l.files) == 0 || l.files[len(l.files)-1] != rule.At.File {
		l.files = append(l.files, rule.At.File)
	}
	l.rules = append(l.rules, packedRule{int32(len(l.files) - 1), int32(rule.At.Line), rule.Allow, namesEveryone(clients)})
	id := int32(len(l.rules))
	switch {
	case clients.All:
		l.unix, l.all = cmp.Or(l.unix, id), cmp.Or(l.all, id)
		for _, prefix := range everyone {
			l.ranges.Add(prefix, id)
		}
	case clients.Unix:
		l.unix = cmp.Or(l.unix, id)
	case clients.Private:
		for _, text := range caddyhttp.PrivateRangesCIDR() {
			if prefix, _, err := addrlist.ParseRange(text); err == nil {
				l.ranges.Add(prefix, id)
			}
		}
	default:
		l.ranges.Add(clients.Range, id)
	}
}

func (l *AccessLines) find(r *variables.Request) (AccessRule, bool) {
	id := l.all
	if client := r.Client(); client.IsValid() {
		id, _ = l.ranges.Match(client)
	} else if r.OverUnixSocket() {
		id = l.unix
	}
	if id == 0 {
		return AccessRule{}, false
	}
	rule := l.rules[id-1]
	return AccessRule{rule.allow, nginx.Position{File: l.files[rule.file], Line: int(rule.line)}, l.block}, true
}

// MethodException is a limit_except block: the access rules for all methods but some.
type MethodException struct {
	Methods []string
	Access  *AccessList
}

// AccessFor returns the access rules for a method, or nil if there are none.
func (s *Scope) AccessFor(method string) *AccessList {
	if e := s.Except; e != nil && e.Access != nil && !slices.Contains(e.Methods, method) {
		return e.Access
	}
	return s.Access
}

var forbidden = &Refusal{Status: http.StatusForbidden, Cause: errors.New("access forbidden by rule")}

func (s *RequestState) checkAccess(scope *Scope) *Refusal {
	list := scope.AccessFor(s.HTTP.Method)
	if list == nil {
		return nil
	}
	rule, matched, err := list.find(&s.Request)
	if err != nil {
		return &Refusal{Status: StatusOf(err), Cause: err}
	}
	check := AccessCheck{s, rule, matched}
	s.engine.Observer.AccessChecked(check)
	if check.Denied() {
		s.denial = rule.Block
		return forbidden
	}
	return nil
}
