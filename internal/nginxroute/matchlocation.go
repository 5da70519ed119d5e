package nginxroute

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddylimits/caddy-limits/internal/app"
	"github.com/caddylimits/caddy-limits/internal/caddycompat"
	"github.com/caddylimits/caddy-limits/internal/engine"
	"github.com/caddylimits/caddy-limits/internal/location"
	"github.com/caddylimits/caddy-limits/internal/pattern"
)

func init() {
	caddy.RegisterModule(MatchLocation{})
}

// MatchLocation matches a request's path as an nginx location does: decoded, normalised and
// in its own letter case. Every test must pass. A path that ends in a dot segment, or climbs
// above the root, is refused with status 400.
//
// A regex leaves its groups in {vars.limit_1} and {vars.limit_NAME}, and a prefix leaves what
// follows it in {vars.limit_rest}. {location.1}, {location.NAME} and {location.rest} are the
// same values escaped for a URI, and {location.path} is the whole normalised path, escaped.
// {location.query.1} is a group escaped for a query. Any other placeholder is escaped by "location." before its full name.
type MatchLocation []LocationTest

// LocationTest passes if any of its patterns matches.
type LocationTest struct {
	// Empty for prefixes, "=" for whole paths, "~" for regexes, "~*" for regexes that ignore case.
	Modifier string `json:"modifier,omitempty"`

	// Tried in order.
	Patterns []string `json:"patterns"`

	regexes []*pattern.Pattern
}

var locationMatcherModifiers = []string{"=", "~", "~*"}

// CaddyModule returns the Caddy module information.
func (MatchLocation) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.matchers.location", New: func() caddy.Module { return new(MatchLocation) }}
}

// UnmarshalCaddyfile reads lines of "location [=|~|~*] PATTERN...".
func (m *MatchLocation) UnmarshalCaddyfile(d *caddyfile.Dispenser) error {
	for d.Next() {
		test := LocationTest{Patterns: d.RemainingArgs()}
		if len(test.Patterns) > 0 && slices.Contains(locationMatcherModifiers, test.Patterns[0]) {
			test.Modifier, test.Patterns = test.Patterns[0], test.Patterns[1:]
		}
		if d.NextBlock(0) {
			return d.Err("the location matcher takes no block")
		}
		if err := test.compile(); err != nil {
			return d.WrapErr(err)
		}
		*m = append(*m, test)
	}
	return nil
}

// Provision compiles the regexes.
func (m MatchLocation) Provision(ctx caddy.Context) error {
	if _, err := app.Of(ctx); err != nil {
		return err
	}
	for i := range m {
		if err := m[i].compile(); err != nil {
			return err
		}
	}
	return nil
}

func (t *LocationTest) compile() error {
	if len(t.Patterns) == 0 || t.Patterns[0] == "^~" || t.Modifier != "" && !slices.Contains(locationMatcherModifiers, t.Modifier) {
		return errors.New("write the matcher as: location [=|~|~*] PATTERN, with as many patterns as you need")
	}
	if !strings.HasPrefix(t.Modifier, "~") {
		return nil
	}
	for _, expr := range t.Patterns {
		regex, err := pattern.Compile(expr, t.Modifier == "~*")
		if err != nil {
			return fmt.Errorf("location matcher: %w", err)
		}
		t.regexes = append(t.regexes, regex)
	}
	return nil
}

// MatchWithError reports whether the path passes every test.
func (m MatchLocation) MatchWithError(r *http.Request) (bool, error) {
	if err := readPathAsNginx(r); err != nil {
		return false, err
	}
	path := location.Normalize(r.URL.Path)
	for _, test := range m {
		if passed, err := test.pass(r, path); !passed {
			return false, err
		}
	}
	return true, nil
}

var errAmbiguousPath = errors.New("the path ends in a dot segment or climbs above the root")

func endsInDotSegment(path string) bool {
	return strings.HasSuffix(path, "/.") || strings.HasSuffix(path, "/..")
}

func climbsAboveRoot(path string) bool {
	const root = "/\x00" // no file is under this folder, so a path that leaves it cannot come back
	return strings.Contains(path, "/..") && !strings.HasPrefix(location.Normalize(root+path), root+"/")
}

// readPathAsNginx offers {location.*}, and refuses a path that no one reading is safe for. nginx
// takes /config.php/. for a folder, so it passes the route for PHP; file_server would send the file.
func readPathAsNginx(r *http.Request) error {
	if endsInDotSegment(r.URL.Path) || climbsAboveRoot(r.URL.Path) {
		return caddyhttp.Error(http.StatusBadRequest, errAmbiguousPath)
	}
	offerLocationPlaceholders(r)
	return nil
}

const (
	// groupVar starts the names of the Caddy variables that hold a regex's groups.
	groupVar           = "limit_"
	locationOfferedVar = "location_placeholders"
)

func (t LocationTest) pass(r *http.Request, path string) (bool, error) {
	switch t.Modifier {
	case "=":
		return slices.Contains(t.Patterns, path), nil
	case "":
		for _, prefix := range t.Patterns {
			if rest, ok := strings.CutPrefix(path, prefix); ok {
				caddyhttp.SetVar(r.Context(), groupVar+"rest", rest)
				return true, nil
			}
		}
		return false, nil
	}
	budget := engine.RegexBudget(r)
	for _, regex := range t.regexes {
		groups, err := regex.GroupsWithin(path, budget)
		if err != nil {
			return false, caddyhttp.Error(http.StatusInternalServerError, err)
		}
		if groups != nil {
			keepLocationGroups(r, groups, regex.Names())
			return true, nil
		}
	}
	return false, nil
}

func keepLocationGroups(r *http.Request, groups, names []string) {
	for i := 1; i < len(groups); i++ {
		caddyhttp.SetVar(r.Context(), groupVar+strconv.Itoa(i), groups[i])
		if names[i] != "" {
			caddyhttp.SetVar(r.Context(), groupVar+names[i], groups[i])
		}
	}
}

// offerLocationPlaceholders adds {location.*}. Caddy's rewrite decodes its result, so a value
// that is not escaped would be decoded twice, and %252e%252e would climb a folder.
func offerLocationPlaceholders(r *http.Request) {
	ctx := r.Context()
	if caddyhttp.GetVar(ctx, locationOfferedVar) != nil {
		return
	}
	caddyhttp.SetVar(ctx, locationOfferedVar, true)
	repl := caddycompat.Replacer(r)
	repl.Map(func(key string) (any, bool) {
		name, ours := strings.CutPrefix(key, "location.")
		if !ours {
			return nil, false
		}
		if group, inQuery := strings.CutPrefix(name, "query."); inQuery {
			return groupForQuery(r, group), true
		}
		value, _ := caddyhttp.GetVar(ctx, groupVar+name).(string)
		if name == "path" {
			value = location.Normalize(r.URL.Path)
		} else if strings.Contains(name, ".") {
			value, _ = repl.GetString(name)
		}
		return escapeBytes(value, unsafeInPath), true
	})
}

// groupForQuery follows nginx's rewrite, which escapes a group only if the path came with escapes.
func groupForQuery(r *http.Request, group string) string {
	value, _ := caddyhttp.GetVar(r.Context(), groupVar+group).(string)
	sent, _ := r.Context().Value(caddyhttp.OriginalRequestCtxKey).(http.Request)
	if path, _, _ := strings.Cut(sent.RequestURI, "?"); strings.ContainsAny(path, "%+") {
		return escapeBytes(value, unsafeInArgument)
	}
	return value
}

// Interface guards
var (
	_ caddyhttp.RequestMatcherWithError = MatchLocation{}
	_ caddy.Provisioner                 = MatchLocation{}
	_ caddyfile.Unmarshaler             = (*MatchLocation)(nil)
)
