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
	outer := &Scope{}
	if position.InSite {
		outer = e.Global
	}
	b, c := &Block{engine: e, position: position}, e.Compiler(ctx)
	var specs []locationSpec
	if b.scope, specs, err = c.scopeAndLocations(rules, config.Site, outer); err != nil {
		return nil, err
	}
	if len(specs) > 0 {
		b.scope.At = specs[0].Value.At
		b.locations, err = location.New(specs)
	}
	if fault, ok := errors.AsType[*location.SpecError[*Scope]](err); ok {
		return nil, fault.Value.At.Errorf("location: %w", fault.Err)
	}
	b.usesClient = c.clientAddressUse != nil
	return b, cmp.Or(err, c.checkInputs(), c.CheckClientAddress())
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
	*frame = Frame{block: b, state: s, madeState: made, claimsBefore: len(s.claims)}
	return frame
}

// Judge takes the request through the block's rules. It returns the writer for the response, and a
// refusal or nil.
func (f *Frame) Judge(w http.ResponseWriter) (http.ResponseWriter, *Refusal) {
	s := f.state
	if f.block.usesClient {
		s.NoticeUndeclaredProxy()
	}
	chosen, second, refused := f.block.chooseLocation(s)
	if refused == nil {
		w, refused = f.enforce(w, chosen, false)
	}
	if refused == nil && second != nil {
		w, refused = f.enforce(w, second, true)
	}
	if refused == nil && len(s.pending) > 0 {
		s.lingerInPlace()
	}
	if refused != nil && s.watcher != nil {
		s.watcher.answer(refused.Status) // nothing reached the backend, whether or not the client left
	}
	return w, refused
}

// chooseLocation returns the scope that nginx would choose. If Caddy's reading of the path
// chooses another, it returns that as second.
func (b *Block) chooseLocation(s *RequestState) (chosen, second *Scope, _ *Refusal) {
	if b.locations == nil {
		return b.scope, nil, nil
	}
	chosen, second, err := b.locations.FindBoth(s.HTTP.URL.Path, &s.Regexes)
	if err != nil {
		return nil, nil, s.Fault(b.scope.At, err, http.StatusServiceUnavailable)
	}
	chosen, second = cmp.Or(chosen, b.scope), cmp.Or(second, b.scope)
	if chosen == second {
		return chosen, nil, nil
	}
	return chosen, second, nil
}

// enforce applies one scope's rules in nginx's order: rates, any delay, limit_conn, then access.
func (f *Frame) enforce(w http.ResponseWriter, scope *Scope, secondReading bool) (http.ResponseWriter, *Refusal) {
	s := f.state
	settings := s.settingsFor(f.block, scope, secondReading)
	s.engine.Observer.Entered(Entry{s, scope, settings, secondReading})
	if !secondReading {
		s.headers = settings.headers
		if settings.referers != nil {
			s.Vars[variables.ReferersVar] = settings.referers.list
		}
	}
	if s.watcher == nil && (scope.NeedsAnswer || settings.headers > headersOff || s.engine.recordsStatus) {
		f.watcher = s.watch(w)
		w = f.watcher
	}
	refused := s.Limit(scope, settings)
	if refused == nil {
		refused = s.checkAccess(scope)
	}
	if refused == nil && settings.rate != nil {
		w, refused = f.limitRate(w, settings, secondReading)
	}
	return w, refused
}

// Refuse answers a refused request, or returns the error that handle_errors will answer.
func (f *Frame) Refuse(w http.ResponseWriter, refused *Refusal) error {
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
	// After an error, a block in handle_errors may still need to know what was charged.
	finished := f.madeState && (!f.failed || !f.block.position.HandlesErrors)
	*f = Frame{} // so that the pool keeps no config alive
	if finished {
		s.recycle()
	}
}

func inErrorRoute(r *http.Request) bool { return r.Context().Value(caddyhttp.ErrorCtxKey) != nil }
