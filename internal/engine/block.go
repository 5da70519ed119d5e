package engine

import (
	"cmp"
	"errors"
	"net/http"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddylimits/caddy-limits/internal/caddycompat"
	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/location"
	"github.com/caddylimits/caddy-limits/internal/variables"
)

// Block is the compiled lines of one site, handle or route, with its locations.
type Block struct {
	engine     *Engine
	position   caddycompat.RoutePosition
	scope      *Scope
	locations  *location.Tree[*Scope] // nil if there are none
	usesClient bool
	// everywhere has the rate lines whose bans are looked at before regex locations.
	everywhere []*Scope
	// followsFiles is set if there are locations, and the site picks files.
	followsFiles bool
	exemption    *Exemption // nil unless a dashboard stands after the block
	scopes       []*Scope   // all that it has, for operators
}

// CompileBlock compiles the rules of the handler that is being provisioned.
func (e *Engine) CompileBlock(ctx caddy.Context, rules []config.Rule) (*Block, error) {
	position, err := caddycompat.PositionOf(ctx)
	if err != nil {
		return nil, err
	}
	if position.Unreachable && len(rules) > 0 {
		return nil, rules[0].Errorf("no request gets this far, because a handler before it answers them all; move the line up, or drop the order option")
	}
	outer, outerAccess := &Scope{}, []config.Rule(nil)
	if position.InSite {
		outer, outerAccess = e.Global, e.globalAccess
	}
	b, c := &Block{engine: e, position: position}, e.Compiler(ctx)
	c.warnOfLikelyMistakes(rules, outerAccess) // first, since loading a matcher takes it out of its rule
	var specs []locationSpec
	if b.scope, specs, err = c.scopeAndLocations(rules, config.Site, outer); err != nil {
		return nil, err
	}
	if err := b.addLocations(c, specs); err != nil {
		return nil, err
	}
	if flood := cmp.Or(b.scope.Settings.Flood, e.Global.Settings.Flood); flood.IsOn() {
		c.clientAddressUse = cmp.Or(c.clientAddressUse, &flood.At)
	}
	b.usesClient, b.scopes = c.clientAddressUse != nil, c.scopes
	return b, cmp.Or(c.checkInputs(), c.CheckClientAddress())
}

func (b *Block) addLocations(c *Compiler, specs []locationSpec) (err error) {
	if len(specs) == 0 {
		return nil
	}
	b.scope.At = specs[0].Value.At
	if b.locations, err = newLocationTree(specs); err != nil {
		return err
	}
	if b.locations.HasRegexes() {
		b.everywhere = linesInEveryLocation(b.scope, specs)
	}
	servers, fileSystems := &b.engine.Servers, c.ctx.FileSystems()
	servers.WhenLoaded(func() { b.followsFiles = servers.GuardFiles(&b.position, fileGuard{}, fileSystems) })
	bounds := b.position.PathBounds()
	if err := checkStrippedPrefixes(specs, bounds); err != nil {
		return err
	}
	c.warnOfExcluded(specs, bounds)
	return nil
}

func newLocationTree(specs []locationSpec) (*location.Tree[*Scope], error) {
	tree, err := location.New(specs)
	if fault, ok := errors.AsType[*location.SpecError[*Scope]](err); ok {
		return nil, fault.Value.At.Errorf("location: %w", fault.Err)
	}
	return tree, err
}

// Frame is one request's time in one block: what the block must undo when the request leaves it.
type Frame struct {
	block        *Block
	state        *RequestState
	watcher      *watcher
	claimsBefore int
	madeState    bool
	throttles    bool
	failed       bool
	trail        locationTrail
}

// Enter begins a request's time in the block. The caller defers Leave, calls Judge, and ends with
// Refuse or Finish.
func (b *Block) Enter(r *http.Request) *Frame {
	s, made := b.engine.StateOf(r)
	if !made && (b.position.AfterContent || inErrorRoute(r)) {
		s.finalClaims = len(s.claims)
	}
	if s.depth == len(s.frames) {
		s.frames = append(s.frames, new(Frame))
	}
	s.Body = &r.Body
	frame := s.frames[s.depth]
	s.depth++
	frame.block, frame.state, frame.madeState, frame.claimsBefore = b, s, made, len(s.claims)
	return frame
}

// Judge takes the request through the block's rules. It returns the writer for the response, and a
// refusal or nil.
func (f *Frame) Judge(w http.ResponseWriter) (http.ResponseWriter, *Refusal) {
	s := f.state
	if x := f.block.exemption; x != nil && s.exemption == untried && x.MayApply(s.HTTP) && !inErrorRoute(s.HTTP) {
		return f.judgeOrExempt(w)
	}
	if f.block.usesClient {
		s.NoticeUndeclaredProxy()
	}
	if !s.engine.Blocks.Idle() && s.isBlocked() {
		return w, blockedClient
	}
	w, refused := f.enforceLocation(w)
	return w, s.endJudging(refused)
}

// endJudging follows the last of a frame's rules, and returns the refusal that it is given.
func (s *RequestState) endJudging(refused *Refusal) *Refusal {
	if refused == nil && len(s.pending) > 0 {
		s.lingerInPlace()
	}
	if refused != nil && s.watcher != nil {
		s.watcher.answer(refused.Status) // nothing reached the backend, whether or not the client left
	}
	return refused
}

// enforceLocation applies the rules of the location that the request's path chooses, if any.
func (f *Frame) enforceLocation(w http.ResponseWriter) (_ http.ResponseWriter, refused *Refusal) {
	s, b := f.state, f.block
	if b.locations == nil {
		return f.enforce(w, b.scope, false)
	}
	if banning := b.banningScope(s); banning != nil {
		if w, refused = f.enforce(w, banning, false); refused != nil {
			return w, refused
		}
		f.trail.met = f.trail.met[:0] // the ban has just ended
	}
	f.trail.path, f.trail.strippedBefore = s.HTTP.URL.Path, len(s.files.stripped)
	chosen, second, err := b.findScopes(s, s.HTTP.URL.Path)
	if err != nil {
		return w, s.Fault(b.scope.At, err, http.StatusServiceUnavailable)
	}
	if w, refused = f.enforce(w, chosen, false); refused == nil && second != nil {
		return f.enforce(w, second, true)
	}
	return w, refused
}

// findScopes returns the scope that nginx would choose for a path. If Caddy's reading of the path
// chooses another, it returns that as second.
func (b *Block) findScopes(s *RequestState, path string) (chosen, second *Scope, err error) {
	if chosen, second, err = b.locations.FindBoth(path, &s.Regexes); err != nil {
		return nil, nil, err
	}
	chosen, second = cmp.Or(chosen, b.scope), cmp.Or(second, b.scope)
	if chosen == second {
		return chosen, nil, nil
	}
	return chosen, second, nil
}

// enforce applies one scope's settings and rules.
func (f *Frame) enforce(w http.ResponseWriter, scope *Scope, secondReading bool) (http.ResponseWriter, *Refusal) {
	s := f.state
	settings := s.settingsFor(f.block, scope, secondReading)
	s.engine.Observer.Entered(Entry{Request: s, Scope: scope, Settings: settings, SecondReading: secondReading})
	if f.block.followsFiles {
		f.trail.met = append(f.trail.met, metScope{scope, settings, secondReading})
	}
	if !secondReading {
		s.headers = settings.headers
		if settings.referers != nil {
			s.Vars[variables.ReferersVar] = settings.referers.list
		}
	}
	w, refused := f.limit(w, scope, settings)
	if refused == nil && settings.rate != nil {
		w, refused = f.limitRate(w, settings, secondReading)
	}
	return w, refused
}

// limit applies a scope's rules in nginx's order: rates, any delay, limit_conn, then access.
func (f *Frame) limit(w http.ResponseWriter, scope *Scope, settings *Settings) (http.ResponseWriter, *Refusal) {
	s := f.state
	if s.exemption == exempt {
		return w, s.checkAccessOfExempt(scope)
	}
	if s.watcher == nil && (scope.NeedsAnswer || settings.headers > headersOff || s.engine.recordsStatus) {
		f.watcher = s.watch(w)
		w = f.watcher
	}
	refused := s.Limit(scope, settings)
	if refused == nil {
		refused = s.checkAccess(scope)
	}
	if refused != nil {
		s.blockIfDue(refused, settings.Flood)
	}
	return w, refused
}

// Refuse answers a refused request, or returns the error that handle_errors will answer.
func (f *Frame) Refuse(w http.ResponseWriter, refused *Refusal) error {
	if refused == alreadyServed {
		return nil
	}
	f.state.tally(refused)
	if refused.Status != StatusClientLeft {
		refused.Describe(w.Header(), f.state.Vars)
	}
	switch {
	case refused.Status == StatusClose:
		panic(http.ErrAbortHandler)
	case refused.Status != StatusClientLeft && f.block.position.HandlesErrors && !inErrorRoute(f.state.HTTP):
		return f.Finish(refused.AsError())
	}
	// An error that nothing handles would cost the server a log line for every request.
	body := refused.Body(w.Header())
	w.WriteHeader(refused.Status)
	_, _ = w.Write(body) // a client that has gone is no error either
	return nil
}

// Finish takes the result of the handlers after the block, and returns it.
func (f *Frame) Finish(err error) error {
	if f.watcher != nil && f.watcher.state != nil {
		f.watcher.see(StatusOf(err))
	}
	f.failed = err != nil
	return err
}

// Leave gives back what the block holds for the request, also after a panic.
func (f *Frame) Leave() {
	s := f.state
	if f.watcher != nil {
		s.Settle(0) // only a panic leaves anything to settle
		s.SettleByTrailer(f.watcher.Header())
		f.watcher.state, s.watcher = nil, nil
	}
	if f.throttles {
		s.throttle = nil
	}
	s.releaseSlots(f.claimsBefore)
	s.depth--
	if s.depth == 0 {
		s.tally(nil)
	}
	// After an error, a block in handle_errors may still need to know what was charged.
	finished := f.madeState && (!f.failed || !f.block.position.HandlesErrors)
	clear(f.trail.met) // so that the pool keeps no config alive
	*f = Frame{trail: locationTrail{met: f.trail.met[:0]}}
	if finished {
		s.recycle()
	}
}

func inErrorRoute(r *http.Request) bool { return r.Context().Value(caddyhttp.ErrorCtxKey) != nil }
