package config

import (
	"errors"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddylimits/caddy-limits/internal/nginx"
)

// Reader turns statements into config, following includes. It is not safe for concurrent use.
type Reader struct {
	// Matcher resolves a Caddy matcher's token. Without it, lines take no matchers.
	Matcher func(token string) (caddy.ModuleMap, error)

	files  *nginx.Files
	global *Global
	lists  map[string]*Include // long lists already read, by path
	depth  int                 // of includes
}

// NewReader returns a reader that finds includes, and reports warnings, through files.
func NewReader(files *nginx.Files) *Reader {
	return &Reader{files: files, lists: map[string]*Include{}}
}

// positionedError marks an error that already says where it is.
type positionedError struct{ error }

func (l *positionedError) Unwrap() error { return l.error }

func (r *Reader) warn(at nginx.Position, message string) {
	if r.files.Warn != nil {
		r.files.Warn(at, message)
	}
}

// Global adds the statements of a global limits block to global.
func (r *Reader) Global(global *Global, statements []nginx.Statement) error {
	r.global = global
	rules, err := r.Rules(InGlobal, statements)
	global.Rules = append(global.Rules, rules...)
	return err
}

// Rules reads the statements of a block. For the global block, call Global.
func (r *Reader) Rules(context Context, statements []nginx.Statement) ([]Rule, error) {
	var rules []Rule
	for _, s := range statements {
		var err error
		if rules, err = r.read(rules, context, s); err != nil {
			if _, ok := errors.AsType[*positionedError](err); !ok {
				err = &positionedError{s.Errorf("%w", err)}
			}
			return nil, err
		}
	}
	return rules, nil
}

func (r *Reader) read(rules []Rule, context Context, s nginx.Statement) ([]Rule, error) {
	if err := checkContext(s.Name, context); err != nil {
		return nil, err
	}
	d := directives[s.Name]
	switch {
	case d.block && s.Block == nil:
		return nil, errors.New("needs a block in braces")
	case !d.block && s.Block != nil && s.Name != "store":
		return nil, errTakesNoBlock(s)
	case s.Name == "include":
		return r.include(rules, context, s)
	}
	rule := Rule{At: s.At}
	if d.matcher {
		if err := checkMatcherPlace(s); err != nil {
			return nil, err
		}
	}
	if d.matcher && len(s.Args) > 0 && isMatcher(s.Args[0]) {
		if r.Matcher == nil || context != Site || r.depth > 0 {
			return nil, errors.New("takes a Caddy matcher only on a line that stands directly in a site, handle or route")
		}
		var err error
		if rule.Match, err = r.Matcher(s.Args[0]); err != nil {
			return nil, err
		}
		s.Args = s.Args[1:]
	}
	if err := d.read(r, s, &rule); err != nil || len(rule.names()) == 0 {
		return rules, err
	}
	return append(rules, rule), rule.check()
}
