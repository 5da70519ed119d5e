package engine

import (
	"slices"

	"github.com/caddylimits/caddy-limits/internal/zone"
)

var (
	// resultVars are the Caddy variables that say what each kind of limit did.
	resultVars = [...]string{zone.Req: "limit_req_status", zone.Window: "limit_window_status", zone.Conn: "limit_conn_status"}
	// resultWords are boxed once, so that setting one allocates nothing.
	resultWords = func() (words [zone.ResultCount]any) {
		for result := range zone.ResultCount {
			words[result] = result.String()
		}
		return words
	}()
)

// Severity orders the results of a request's lines. The most severe one is reported.
func Severity(result zone.Result) uint8 { return severities[result] }

var severities = [...]uint8{zone.Passed: 1, zone.DelayedDryRun: 2, zone.Delayed: 3, zone.RejectedDryRun: 4, zone.Rejected: 5}

// report makes a judged claim known, to Caddy's variables and to the observer.
func (s *RequestState) report(l *Line, c *zone.Claim, settings *Settings) {
	kind := l.Zone.Kind
	s.setResult(kind, c.Result())
	s.giveName(l, c)
	s.engine.Observer.Judged(Judgement{Request: s, Line: l, Claim: c, LogLevel: settings.Kinds[kind].LogLevel})
}

func (s *RequestState) setResult(kind zone.Kind, result zone.Result) {
	if Severity(result) > s.severities[kind] {
		s.severities[kind] = Severity(result)
		s.Vars[resultVars[kind]] = resultWords[result]
	}
}

// KeepEarlierResults stops a state from NewState from replacing a more severe result that the
// request already has, such as that of the site's own limits.
func (s *RequestState) KeepEarlierResults() {
	for kind, name := range resultVars {
		if word := s.Vars[name]; word != nil {
			s.severities[kind] = severities[max(0, slices.Index(resultWords[:], word))]
		}
	}
}
