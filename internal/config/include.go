package config

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/nginx"
)

// An included file may have millions of allow and deny lines. A long run of them is never held
// as statements or rules: the JSON names it, and the server reads it straight into its table.
const (
	// minLongRun is the length from which a run stays out of the JSON.
	minLongRun = 200
	// maxLongRuns bounds such runs in one file, since each costs the server a pass over the file.
	maxLongRuns = 16
	// MaxCopiedRules bounds the other rules that one block takes from included files.
	MaxCopiedRules = 1_000_000
)

// run is some consecutive statements of a file.
type run struct{ skip, count int }

func (r *Reader) include(rules []Rule, context Context, s nginx.Statement) ([]Rule, error) {
	paths, err := r.files.Paths(s)
	if err != nil {
		return nil, &positionedError{err}
	}
	r.depth++
	defer func() { r.depth-- }()
	for _, path := range paths {
		if list := r.lists[path]; list != nil {
			rules = append(rules, Rule{Include: list, At: s.At})
			continue
		}
		err := r.files.EnterText(s, path, func(text string) (err error) {
			rules, err = r.includeText(rules, context, s, path, text)
			return err
		})
		if err != nil {
			return nil, &positionedError{err}
		}
	}
	return rules, nil
}

func (r *Reader) includeText(rules []Rule, context Context, include nginx.Statement, path, text string) ([]Rule, error) {
	runs, total, err := longRuns(path, text, r.files.Dialect)
	if err != nil {
		return nil, err
	}
	var digest string
	if len(runs) > 0 {
		digest = digestOf(text)
	}
	if len(runs) == 1 && runs[0].count == total {
		r.lists[path] = &Include{Path: path, SHA256: digest}
		return append(rules, Rule{Include: r.lists[path], At: include.At}), nil
	}
	number := 0
	err = nginx.Scan(path, text, "", r.files.Dialect, func(s *nginx.Statement) error {
		number++
		if len(runs) > 0 && number > runs[0].skip {
			if current := runs[0]; number == current.skip+current.count {
				rules = append(rules, Rule{Include: &Include{Path: path, SHA256: digest, Skip: current.skip, Count: current.count}, At: include.At})
				runs = runs[1:]
			}
			return nil
		}
		if len(rules) >= MaxCopiedRules {
			return s.Errorf("more than %d rules are included, apart from long runs of plain allow and deny lines", MaxCopiedRules)
		}
		read, err := r.Rules(context, []nginx.Statement{s.Clone()})
		rules = append(rules, read...)
		return err
	})
	return rules, err
}

// longRuns returns a file's longest runs of plain allow and deny lines, in their order, and
// the number of its statements.
func longRuns(path, text string, dialect nginx.Dialect) (runs []run, total int, err error) {
	var current run
	endRun := func() {
		if current.count >= minLongRun {
			runs = append(runs, current)
		}
		current = run{skip: total}
	}
	err = nginx.Scan(path, text, "", dialect, func(s *nginx.Statement) error {
		total++
		if !plainAccess(s) {
			endRun()
		} else if err := EachClients(s.Args, func(Clients, string) {}); err == nil {
			current.count++
		} else {
			endRun() // reading it as a rule words the error
		}
		return nil
	})
	endRun()
	slices.SortStableFunc(runs, func(a, b run) int { return cmp.Compare(b.count, a.count) })
	runs = runs[:min(len(runs), maxLongRuns)]
	slices.SortFunc(runs, func(a, b run) int { return cmp.Compare(a.skip, b.skip) })
	return runs, total, err
}

// plainAccess reports whether a statement is an allow or deny with no list and no parameter.
func plainAccess(s *nginx.Statement) bool {
	return (s.Name == "allow" || s.Name == "deny") && s.Block == nil &&
		!slices.ContainsFunc(s.Args, func(arg string) bool { return strings.IndexByte(arg, '=') >= 0 })
}

// digestOf hashes a text through a small buffer, since converting it to bytes would copy all of it.
func digestOf(text string) string {
	digest, buffer := sha256.New(), make([]byte, 32<<10)
	for text != "" {
		n := copy(buffer, text)
		digest.Write(buffer[:n])
		text = text[n:]
	}
	return hex.EncodeToString(digest.Sum(nil))
}

var errRunEnded = errors.New("the run has ended")

// Each reads the included lines, and calls visit with the clients of each.
func (inc *Include) Each(at nginx.Position, visit func(clients Clients, allow bool, at nginx.Position, warning string)) error {
	include := nginx.Statement{At: at, Name: "include"}
	return new(nginx.Files).EnterText(include, inc.Path, func(text string) error {
		if (inc.Skip != 0 || inc.Count != 0) && digestOf(text) != inc.SHA256 {
			return include.Errorf("%s has changed since this JSON was made; adapt the Caddyfile again", inc.Path)
		}
		number := 0
		err := nginx.Scan(inc.Path, text, "", Dialect, func(s *nginx.Statement) error {
			switch number++; {
			case number <= inc.Skip:
				return nil
			case inc.Count != 0 && number > inc.Skip+inc.Count:
				return errRunEnded
			case !plainAccess(s):
				return s.Errorf("a file included in JSON may hold only allow and deny lines with addresses")
			}
			if err := EachClients(s.Args, func(clients Clients, warning string) { visit(clients, s.Name == "allow", s.At, warning) }); err != nil {
				return s.Errorf("%w", err)
			}
			return nil
		})
		if errors.Is(err, errRunEnded) {
			return nil
		}
		return err
	})
}
