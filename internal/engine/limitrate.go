package engine

import (
	"errors"
	"net/http"

	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/throttle"
	"github.com/caddylimits/caddy-limits/internal/variables"
)

// byteCount is the value of limit_rate or limit_rate_after.
type byteCount struct {
	fixed    int64
	variable *variables.Template
	at       nginx.Position
}

func (c *Compiler) byteCount(value config.Value, at nginx.Position) (*byteCount, error) {
	if n, fixed := config.Size(value); fixed {
		return &byteCount{fixed: n}, nil
	}
	variable, err := c.Engine.Variables.Compile(string(value))
	if err != nil {
		return nil, err
	}
	return &byteCount{variable: variable, at: at}, c.Require(variable.Needs, at)
}

var errNotBytes = errors.New("the variable in limit_rate or limit_rate_after holds no number of bytes")

// bytes works out a count for the request. An empty value is 0, as in nginx.
func (s *RequestState) bytes(count *byteCount) (int64, *Refusal) {
	if count == nil {
		return 0, nil
	}
	if count.variable == nil {
		return count.fixed, nil
	}
	value := count.variable.Value(&s.Request)
	n, usable := config.Size(value)
	if s.Err == nil && !usable && len(value) > 0 {
		s.Err = errNotBytes
	}
	if s.Err != nil {
		return 0, s.Fault(count.at, s.Err, http.StatusServiceUnavailable)
	}
	return n, nil
}

// Bandwidth returns the request's limit_rate and limit_rate_after. A rate of 0 is no limit.
func (s *RequestState) Bandwidth(settings *Settings) (rate, after int64, refused *Refusal) {
	if rate, refused = s.bytes(settings.rate); refused == nil {
		after, refused = s.bytes(settings.rateAfter)
	}
	return rate, after, refused
}

// limitRate paces the response. An inner block's rate replaces an outer one's, but the second
// reading of a path can only slow it further.
func (f *Frame) limitRate(w http.ResponseWriter, settings *Settings, secondReading bool) (http.ResponseWriter, *Refusal) {
	s := f.state
	rate, after, refused := s.Bandwidth(settings)
	if s.engine.offersPlaceholders && !secondReading {
		s.Vars[variables.LimitRateVar] = rate
	}
	switch {
	case refused != nil:
	case s.throttle != nil && !secondReading:
		s.throttle.SetRate(rate, after)
	case rate > 0:
		paced := throttle.Wrap(w, s.HTTP.Context(), rate, after)
		if s.throttle == nil {
			s.throttle, f.throttles = paced, true
		}
		return paced, nil
	}
	return w, refused
}
