package engine

import (
	"maps"
	"net/http"

	"github.com/caddylimits/caddy-limits/internal/caddycompat"
)

// Exemption serves some of a block's requests ahead of its limits. Such a request never goes on to
// the block's next handler, so an exemption cannot carry it past a limit to anything else.
type Exemption struct {
	// MayApply is asked of every request, so it must be quick.
	MayApply caddycompat.RequestTest
	Serve    func(http.ResponseWriter, *RequestState) Served
}

// Served is what an exemption made of a request.
type Served struct {
	// Done is set if the request has had its answer.
	Done bool
	// Otherwise, if Status is not 0, it and Header ask the client to log in. They take the place of
	// a limit's refusal, since a browser sends no password until it is asked for one.
	Status int
	Header http.Header
}

// Exempt gives the block its exemption. It must come before the first request.
func (b *Block) Exempt(exemption *Exemption) { b.exemption = exemption }

// alreadyServed stops a request that an exemption has served.
var alreadyServed = new(Refusal)

// exemptionState is how far a request has got with an exemption.
type exemptionState uint8

const (
	untried exemptionState = iota
	tried
	// exempt marks the copy of a request that an exemption is trying to serve. It meets access rules
	// but no limit. Nothing of it is recorded, since if it is refused the request itself is judged.
	exempt
)

// ExemptState gives the copy of a request a state that no limit applies to. End it with Close.
func (e *Engine) ExemptState(r *http.Request) *RequestState {
	s, _ := e.StateOf(r)
	s.exemption, s.tallied, s.lookedForProxy = exempt, true, true
	return s
}

// judgeOrExempt is Judge for a request that the block's exemption may apply to.
func (f *Frame) judgeOrExempt(w http.ResponseWriter) (http.ResponseWriter, *Refusal) {
	s := f.state
	s.exemption = tried
	served := f.block.exemption.Serve(w, s)
	if served.Done {
		s.tallied = true
		return w, alreadyServed
	}
	w, refused := f.Judge(w)
	if refused != nil && refused.Zone != nil && refused.Status != StatusClose && served.Status != 0 {
		maps.Copy(w.Header(), served.Header)
		refused = &Refusal{Status: served.Status, Zone: refused.Zone}
	}
	return w, refused
}

func (s *RequestState) checkAccessOfExempt(scope *Scope) *Refusal {
	if list := scope.AccessFor(s.HTTP.Method); list != nil {
		if rule, matched, err := list.find(&s.Request); err != nil || (matched && !rule.Allow) {
			return forbidden
		}
	}
	return nil
}
