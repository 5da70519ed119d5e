package nginxroute

import (
	"errors"
	"io/fs"
	"net/http"
	"os"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

func init() {
	caddy.RegisterModule(new(MatchTryFiles))
	caddy.RegisterModule(new(MatchFile))
}

// MatchTryFiles is nginx's try_files without its fallback. It matches if one of the names is under
// the root, and makes the first such name the request's path.
type MatchTryFiles struct {
	// Tried in order. One that ends in a slash must be a folder, and any other must not.
	Names []string `json:"names"`

	candidates []candidate
}

type candidate struct {
	name             text
	varies, isFolder bool
}

// CaddyModule returns the Caddy module information.
func (*MatchTryFiles) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.matchers.nginx_try_files", New: func() caddy.Module { return new(MatchTryFiles) }}
}

// UnmarshalCaddyfile reads "nginx_try_files NAME...".
func (m *MatchTryFiles) UnmarshalCaddyfile(d *caddyfile.Dispenser) error {
	for d.Next() {
		if m.Names = append(m.Names, d.RemainingArgs()...); len(m.Names) == 0 || d.NextBlock(0) {
			return d.Err("write: nginx_try_files NAME...")
		}
	}
	return nil
}

// Provision compiles the names.
func (m *MatchTryFiles) Provision(ctx caddy.Context) error {
	return compileWith(ctx, func(c *compiler) {
		for _, written := range m.Names {
			bare, isFolder := strings.CutSuffix(written, "/")
			name := c.text(bare)
			m.candidates = append(m.candidates, candidate{name, name.varies(), isFolder})
		}
	})
}

// MatchWithError implements caddyhttp.RequestMatcherWithError.
func (m *MatchTryFiles) MatchWithError(r *http.Request) (bool, error) {
	req, err := needRequest(r)
	if err != nil {
		return false, err
	}
	prefix := rootFor.of(req)
	for _, c := range m.candidates {
		name := c.name.value(req)
		if c.varies && prefix != WholePath {
			name = strings.TrimPrefix(name, prefix)
		}
		file := req.underRoot(name)
		if info, err := os.Stat(file); err != nil || info.IsDir() != c.isFolder {
			continue
		}
		path := prefix + name
		if prefix == WholePath {
			if c.isFolder {
				return true, nil
			}
			req.found.name, path = file, name
		}
		if path != req.uri() && (path != "" || prefix == "") { // or the path would lose the way it was escaped
			req.setPath(path)
		}
		return true, nil
	}
	return false, nil
}

// MatchFile is the test of a file in nginx's if.
type MatchFile struct {
	// -f for a file, -d for a folder, -e for either, or -x for one that its owner may run.
	Test string `json:"test"`
	// The file's whole path, such as $request_filename.
	Path string `json:"path"`

	path text
}

var fileTests = map[string]func(fs.FileMode) bool{
	"-f": fs.FileMode.IsRegular,
	"-d": fs.FileMode.IsDir,
	"-e": func(mode fs.FileMode) bool { return mode.IsRegular() || mode.IsDir() },
	"-x": func(mode fs.FileMode) bool { return mode&0o100 != 0 },
}

var errFileTest = errors.New("write the matcher as: nginx_file -f|-d|-e|-x PATH")

// CaddyModule returns the Caddy module information.
func (*MatchFile) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.matchers.nginx_file", New: func() caddy.Module { return new(MatchFile) }}
}

// UnmarshalCaddyfile reads "nginx_file -f|-d|-e|-x PATH".
func (m *MatchFile) UnmarshalCaddyfile(d *caddyfile.Dispenser) error {
	d.Next()
	if !d.AllArgs(&m.Test, &m.Path) || fileTests[m.Test] == nil || d.Next() {
		return d.WrapErr(errFileTest)
	}
	return nil
}

// Provision compiles the path.
func (m *MatchFile) Provision(ctx caddy.Context) error {
	if fileTests[m.Test] == nil {
		return errFileTest
	}
	return compileWith(ctx, func(c *compiler) { m.path = c.text(m.Path) })
}

// MatchWithError implements caddyhttp.RequestMatcherWithError.
func (m *MatchFile) MatchWithError(r *http.Request) (bool, error) {
	req, err := needRequest(r)
	if err != nil {
		return false, err
	}
	info, missing := os.Stat(m.path.value(req))
	return missing == nil && fileTests[m.Test](info.Mode()), nil
}

// Interface guards
var (
	_ caddyhttp.RequestMatcherWithError = (*MatchTryFiles)(nil)
	_ caddyfile.Unmarshaler             = (*MatchTryFiles)(nil)
	_ caddyhttp.RequestMatcherWithError = (*MatchFile)(nil)
	_ caddyfile.Unmarshaler             = (*MatchFile)(nil)
)
