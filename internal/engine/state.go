package engine

import (
	"errors"
	"io"
	"net/http"
	"reflect"
	"sync"
	"sync/atomic"

	"github.com/caddylimits/caddy-limits/internal/caddycompat"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/forwarded"
	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/throttle"
	"github.com/caddylimits/caddy-limits/internal/variables"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// RequestState is what a request carries from one of our handlers or matchers to the next, so that
// a zone charges it once. States are pooled.
type RequestState struct {
	variables.Request
	// Body points to the request's body if that may be read ahead while the request waits.
	Body *io.ReadCloser

	engine *Engine
	// owner is the address of the request's table of Caddy variables, or 0 in the pool.
	owner atomic.Uintptr

	// claims are those made so far, and lines[i] made claims[i].
	claims []zone.Claim
	lines  []*Line
	// now is when the request met the present scope's limits, or last stopped waiting for them.
	now clock.Time
	// lastKey made the last claim's key, if that was in the present scope. Lines often share a key.
	lastKey *variables.Key
	// finalClaims is how many of them paid for work that has been done, and so are never refunded.
	finalClaims int
	// pending has the indexes of the claims that await the answer.
	pending []int
	linger  *lingerContext
	// severities has that of each kind's worst result so far.
	severities [3]uint8

	// frames[:depth] are those of the blocks that the request is in. They are here to keep the stack small.
	frames []*Frame
	depth  int

	files fileState

	inherited []inheritedSettings
	merged    []Settings // the storage of those that are worked out for this request

	lookedForProxy bool
	exemption      exemptionState
	// tallied is set once the request needs no counting in Engine.Tally, where the state has a stripe.
	tallied bool
	stripe  uint8
	// denial is the block= of the deny line that has just refused the request, or nil.
	denial *Penalty
	// floodClaim is here so that counting a refusal allocates nothing.
	floodClaim [1]zone.Claim

	// status is that of the response, for settle=.
	status int
	// peeked are the claims that placeholders have made.
	peeked []zone.Claim

	headers  headerStyle
	watcher  *watcher
	throttle *throttle.Writer
}

// inheritedSettings are those that a block passes on to the blocks inside it.
type inheritedSettings struct {
	from     *Block
	settings *Settings
}

// stateVar is the Caddy variable that holds a request's state.
const stateVar = "limits.state"

var states = sync.Pool{New: func() any { return &RequestState{stripe: randomStripe()} }}

// StateOf returns the request's state, and whether it was made just now.
func (e *Engine) StateOf(r *http.Request) (s *RequestState, made bool) {
	vars := caddycompat.Vars(r)
	if s = sharedState(vars); s != nil {
		s.Point(r, vars)
		return s, false
	}
	s = e.NewState(r, vars)
	s.owner.Store(addressOf(vars))
	vars[stateVar] = s
	if e.offersPlaceholders {
		e.OfferPlaceholders(r)
	}
	return s, true
}

// sharedState returns the state in a request's variables, or nil. A recycled state is left there,
// because a proxy's goroutine may still be reading the table when the request ends.
func sharedState(vars map[string]any) *RequestState {
	if s, ok := vars[stateVar].(*RequestState); ok && s.owner.Load() == addressOf(vars) {
		return s
	}
	return nil
}

func addressOf(vars map[string]any) uintptr { return reflect.ValueOf(vars).Pointer() }

// NewState returns a state that the request's other handlers do not share. End it with Close.
func (e *Engine) NewState(r *http.Request, vars map[string]any) *RequestState {
	s := states.Get().(*RequestState)
	s.engine = e
	caddycompat.CorrectClientIP(r, vars)
	s.Point(r, vars)
	return s
}

// Close gives back the state's limit_conn slots, and ends its use.
func (s *RequestState) Close() {
	s.releaseSlots(0)
	s.recycle()
}

// Withdraw is Close for an outbound request that was not sent. It also gives back what windows
// were charged. A place in limit_req's schedule stays taken, since later requests stand behind it.
func (s *RequestState) Withdraw() {
	s.release(0, zone.Window)
	s.Close()
}

// release gives back what the claims of one kind hold, starting at the claim with index from.
func (s *RequestState) release(from int, kind zone.Kind) {
	for i := from; i < len(s.claims); i++ {
		switch c := &s.claims[i]; {
		case !c.Held || c.Zone.Kind != kind:
		case kind == zone.Conn && !c.Zone.Shared: // a local slot has no age, and the clock is slow to read
			s.engine.Ledger.Release(s.now, c)
		default:
			s.engine.Ledger.Release(s.engine.Now(), c)
		}
	}
}

func (s *RequestState) recycle() {
	s.owner.Store(0)
	s.files.stripped = s.files.stripped[:0]
	s.Reset()
	s.status, s.peeked = 0, s.peeked[:0]
	s.lookedForProxy, s.exemption, s.tallied = false, untried, false
	s.claims, s.lines, s.inherited, s.merged = s.claims[:0], s.lines[:0], s.inherited[:0], s.merged[:0]
	s.engine, s.lastKey, s.finalClaims, s.severities = nil, nil, 0, [3]uint8{}
	s.Body, s.pending, s.linger = nil, s.pending[:0], nil
	states.Put(s)
}

// settingsFor returns a scope's settings, with the gaps filled from the blocks around its block.
func (s *RequestState) settingsFor(b *Block, scope *Scope, secondReading bool) *Settings {
	settings := &scope.Settings // complete in a site, which inherited the rest when it was compiled
	if !b.position.InSite {
		outer := &s.engine.Global.Settings
		for _, earlier := range s.inherited {
			if earlier.from != b && earlier.from.position.Encloses(&b.position) {
				outer = earlier.settings
			}
		}
		if *settings == (Settings{}) {
			settings = outer
		} else {
			s.merged = append(s.merged, settings.over(outer))
			settings = &s.merged[len(s.merged)-1]
		}
	}
	if !secondReading {
		s.inherited = append(s.inherited, inheritedSettings{b, settings})
	}
	return settings
}

// NoticeUndeclaredProxy tells the observer, once for a request, if the client address that a rule
// is about to use seems to be that of a proxy.
func (s *RequestState) NoticeUndeclaredProxy() {
	if !s.lookedForProxy && forwarded.FromUndeclaredProxy(s.HTTP, s.Vars) {
		s.engine.Observer.SawUndeclaredProxy(s.Peer())
		s.engine.NeverBlocked.noteUndeclared(s.Peer())
	}
	s.lookedForProxy = true
}

// Fault reports a rule that could not be worked out for the request, and returns its refusal.
func (s *RequestState) Fault(at nginx.Position, err error, status int) *Refusal {
	s.Err = nil
	if errors.Is(err, variables.ErrRepeated) {
		status = http.StatusBadRequest
	}
	s.engine.Observer.Faulted(Fault{s, at, err})
	return &Refusal{Status: status, Cause: err}
}
