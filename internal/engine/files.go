package engine

import (
	"net/http"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddylimits/caddy-limits/internal/caddycompat"
	"github.com/caddylimits/caddy-limits/internal/location"
	"github.com/caddylimits/caddy-limits/internal/variables"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// In nginx, index and try_files choose a location again, for the file that they pick. Here each
// block that the request is in does so, once Caddy has picked the file.

// locationTrail is what a block with locations remembers of a request, in a site that picks files.
type locationTrail struct {
	// path is the request's as it entered, and strippedBefore how much had been taken off it by then.
	path           string
	strippedBefore int
	met            []metScope
}

// metScope is a scope whose rules the request has been through.
type metScope struct {
	scope         *Scope
	settings      *Settings
	secondReading bool
}

// fileState is a request's room for working out its file's rules.
type fileState struct {
	// stripped is all that handle_path and the like have taken off the path.
	stripped []byte
	buffer   []byte
	// path is the last file's. It stays for the next request, whose file is often the same.
	path  string
	unmet Scope
}

// fileGuard implements caddycompat.FileGuard.
type fileGuard struct{}

func (fileGuard) Stripped(r *http.Request, prefix string) {
	if s := sharedState(caddycompat.Vars(r)); s != nil {
		s.files.stripped = append(s.files.stripped, prefix...)
	}
}

func (fileGuard) Guards(r *http.Request, file caddycompat.File) bool {
	s := sharedState(caddycompat.Vars(r))
	return s != nil && slices.ContainsFunc(s.frames[:s.depth], func(outer *Frame) bool {
		chosen, second, err := outer.unmetLocations(file)
		return chosen != nil || second != nil || err != nil
	})
}

func (fileGuard) ServeFile(w http.ResponseWriter, r *http.Request, file caddycompat.File, handler caddyhttp.MiddlewareHandler, next caddyhttp.Handler) error {
	s := sharedState(caddycompat.Vars(r))
	if s == nil || s.depth == 0 {
		return handler.ServeHTTP(w, r, next)
	}
	frame := s.frames[0].block.Enter(r)
	defer frame.Leave()
	w, refused := frame.judgeFile(w, file)
	if refused != nil {
		return frame.Refuse(w, refused)
	}
	return frame.Finish(handler.ServeHTTP(w, r, next))
}

// judgeFile takes the request through its file's location in each block that it is in.
func (f *Frame) judgeFile(w http.ResponseWriter, file caddycompat.File) (_ http.ResponseWriter, refused *Refusal) {
	s := f.state
	for _, outer := range s.frames[:s.depth-1] {
		chosen, second, err := outer.unmetLocations(file)
		f.block = outer.block
		if err != nil {
			refused = s.Fault(f.block.scope.At, err, http.StatusServiceUnavailable)
		}
		if chosen != nil {
			w, refused = f.enforceForFile(w, &outer.trail, chosen, false)
		}
		if refused == nil && second != nil {
			w, refused = f.enforceForFile(w, &outer.trail, second, true)
		}
		if refused != nil {
			break
		}
	}
	return w, s.endJudging(refused)
}

// unmetLocations returns the scopes that the two readings of a file's path choose in the frame's
// block, or nil for one that the request has met. It leaves that path in the state's buffer.
func (f *Frame) unmetLocations(file caddycompat.File) (chosen, second *Scope, err error) {
	s, trail := f.state, &f.trail
	if len(trail.met) == 0 || file.AfterContent && !f.block.position.AfterContent {
		return nil, nil, nil
	}
	s.files.buffer = appendFilePath(append(s.files.buffer[:0], s.files.stripped[trail.strippedBefore:]...), file)
	path := variables.View(s.files.buffer)
	if path == trail.path {
		return nil, nil, nil
	}
	chosen, second, err = f.block.findScopes(s, path)
	if trail.hasMet(chosen) {
		chosen = nil
	}
	if trail.hasMet(second) {
		second = nil
	}
	return chosen, second, err
}

func appendFilePath(prefix []byte, file caddycompat.File) []byte {
	path := file.Path
	if strings.Contains(path, "..") {
		path = location.Normalize(path) // it cannot climb into the prefix
	}
	whole := append(append(prefix, '/'), strings.TrimPrefix(path, "/")...)
	if file.Index != "" && whole[len(whole)-1] != '/' {
		whole = append(whole, '/')
	}
	return append(whole, file.Index...)
}

func (trail *locationTrail) hasMet(scope *Scope) bool {
	return slices.ContainsFunc(trail.met, func(met metScope) bool { return met.scope == scope })
}

// enforceForFile applies what a file's location adds to the rules that the request has met.
// Meanwhile $uri is the file's path.
func (f *Frame) enforceForFile(w http.ResponseWriter, trail *locationTrail, scope *Scope, secondReading bool) (http.ResponseWriter, *Refusal) {
	s := f.state
	if s.files.path != string(s.files.buffer) {
		s.files.path = string(s.files.buffer)
	}
	url, current := s.HTTP.URL, s.HTTP.URL.Path
	url.Path = s.files.path
	defer func() { url.Path = current }()

	settings := s.settingsFor(f.block, scope, true)
	unmet := &s.files.unmet
	rates, conns := s.appendUnmet(unmet.Rates[:0], trail, scope.Rates, settings), s.appendUnmet(unmet.Conns[:0], trail, scope.Conns, settings)
	*unmet = *scope
	unmet.Rates, unmet.Conns, unmet.Access, unmet.Except = rates, conns, scope.AccessFor(s.HTTP.Method), nil
	if slices.ContainsFunc(trail.met, func(met metScope) bool { return met.scope.AccessFor(s.HTTP.Method) == unmet.Access }) {
		unmet.Access = nil
	}
	defer func() {
		clear(rates) // so that the pool keeps no config alive
		clear(conns)
		*unmet = Scope{Rates: rates, Conns: conns}
	}()
	s.engine.Observer.Entered(Entry{Request: s, Scope: unmet, Settings: settings, SecondReading: secondReading, Whole: scope})

	// A setting that a block further in has made stays.
	first, last, innermost := trail.met[0].settings, trail.met[len(trail.met)-1].settings, s.inherited[len(s.inherited)-1].settings
	trail.met = append(trail.met, metScope{scope, settings, secondReading})
	if !secondReading && innermost.headers == first.headers {
		s.headers = settings.headers
	}
	if !secondReading && settings.referers != nil && innermost.referers == first.referers {
		s.Vars[variables.ReferersVar] = settings.referers.list
	}
	w, refused := f.limit(w, unmet, settings)
	if refused == nil && innermost.rate == first.rate && (settings.rate != last.rate || settings.rateAfter != last.rateAfter) {
		w, refused = f.limitRate(w, settings, secondReading)
	}
	return w, refused
}

// appendUnmet appends the lines that are still to be applied to the request.
func (s *RequestState) appendUnmet(unmet []*Line, trail *locationTrail, lines []*Line, settings *Settings) []*Line {
	for _, l := range lines {
		if !slices.ContainsFunc(trail.met, func(met metScope) bool { return s.covers(met, l, settings) }) {
			unmet = append(unmet, l)
		}
	}
	return unmet
}

// covers reports whether a scope that the request has met leaves a line nothing to do. It does if it
// had the same line. With nginx's own zones it also does if any line of the kind has counted the
// request, since nginx applies limit_req and limit_conn in one location at most.
func (s *RequestState) covers(met metScope, l *Line, settings *Settings) bool {
	kind, lines := l.Zone.Kind, met.scope.Rates
	if kind == zone.Conn {
		lines = met.scope.Conns
	}
	counted := func(earlier *Line) bool {
		return earlier.Zone.Kind == kind && earlier.Zone.isNginxs() && slices.Contains(s.lines, earlier)
	}
	if l.Zone.isNginxs() && !met.secondReading && slices.ContainsFunc(lines, counted) {
		return true
	}
	return slices.Contains(lines, l) && (settings.Kinds[kind].DryRun() || !met.settings.Kinds[kind].DryRun())
}

// isNginxs reports whether the zone is from a limit_req_zone or limit_conn_zone line.
func (z *Zone) isNginxs() bool { return z.global && z.Kind != zone.Window }
