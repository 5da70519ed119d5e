package engine

import (
	"cmp"
	"net/http"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// Settings are a block's settings. A zero field is one that the block leaves to the outer ones.
type Settings struct {
	// Kinds is indexed by zone.Kind.
	Kinds           [3]KindSettings
	headers         headerStyle
	rate, rateAfter *byteCount
	referers        *referers
	Flood           *Flood
}

// KindSettings are the settings that limit_req, limit_window and limit_conn each have.
type KindSettings struct {
	Status   int
	dryRun   toggle
	LogLevel LogLevel
}

// DryRun reports whether the kind's lines only report what they would do.
func (k *KindSettings) DryRun() bool { return k.dryRun == on }

func (k *KindSettings) unlessDryRun(refused *Refusal) *Refusal {
	if k.DryRun() {
		return nil
	}
	return refused
}

// LogLevel is one of nginx's levels.
type LogLevel uint8

// The levels, lowest first.
const (
	LevelDebug LogLevel = iota + 1
	LevelInfo
	LevelNotice
	LevelWarn
	LevelError
)

var logLevels = map[config.Value]LogLevel{"info": LevelInfo, "notice": LevelNotice, "warn": LevelWarn, "error": LevelError}

type toggle uint8

const (
	off toggle = iota + 1
	on
)

var defaultSettings = Settings{
	Kinds: [3]KindSettings{
		zone.Req:    {http.StatusServiceUnavailable, off, LevelError},
		zone.Window: {http.StatusTooManyRequests, off, LevelError},
		zone.Conn:   {http.StatusServiceUnavailable, off, LevelError},
	},
	headers: headersOff,
}

// over returns the settings with the gaps filled from outer.
func (s Settings) over(outer *Settings) Settings {
	for i, kind := range outer.Kinds {
		own := s.Kinds[i]
		s.Kinds[i] = KindSettings{cmp.Or(own.Status, kind.Status), cmp.Or(own.dryRun, kind.dryRun), cmp.Or(own.LogLevel, kind.LogLevel)}
	}
	s.headers, s.referers = cmp.Or(s.headers, outer.headers), cmp.Or(s.referers, outer.referers)
	s.Flood = cmp.Or(s.Flood, outer.Flood)
	s.rate, s.rateAfter = cmp.Or(s.rate, outer.rate), cmp.Or(s.rateAfter, outer.rateAfter)
	return s
}

// set compiles a setting whose name and value have been checked.
func (c *Compiler) set(s *Settings, name string, value config.Value, at nginx.Position) (err error) {
	switch name {
	case "limit_rate":
		s.rate, err = c.byteCount(value, at)
		return err
	case "limit_rate_after":
		s.rateAfter, err = c.byteCount(value, at)
		return err
	case "limit_headers":
		s.headers = headerStyles[value]
		return nil
	}
	kindName, setting, _ := strings.Cut(strings.TrimPrefix(name, "limit_"), "_")
	switch kind := &s.Kinds[zoneKinds[kindName]]; setting {
	case "status":
		status, _ := config.Whole(value)
		kind.Status = int(status)
	case "dry_run":
		kind.dryRun = map[config.Value]toggle{"on": on, "off": off}[value]
	case "log_level":
		kind.LogLevel = logLevels[value]
	}
	return nil
}
