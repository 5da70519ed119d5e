package config

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"
	_ "time/tzdata" // tz= must work on Windows and in bare containers too
	"unicode"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/suggest"
)

const (
	// DefaultZoneSize is the size of a zone that states none.
	DefaultZoneSize = 10 << 20
	// DefaultQuotaSize is the default for a zone whose counts are saved. It holds two million keys,
	// each with its limit or a ban, in any mode.
	DefaultQuotaSize = 320 << 20
)

var (
	modes         = []string{algo.ModeLog: "log", algo.ModeCounter: "counter", algo.ModeFixed: "fixed"}
	calendarUnits = []string{algo.Day: "day", algo.Week: "week", algo.Month: "month"}
	durationWords = map[string]string{"second": "1s", "minute": "1m", "hour": "1h"}
)

// params returns the parameters of a zone of z's type, without its name and key.
func (z *Zone) params() Params {
	params := Params{
		"empty=":       TextParam(&z.Empty),
		"ipv4_prefix=": PositiveParam(&z.IPv4Prefix),
		"ipv6_prefix=": PositiveParam(&z.IPv6Prefix),
		"sync":         flagParam(&z.Sync),
		"sync=": func(value string) error {
			z.Sync = true
			return DurationParam(&z.SyncEvery)(value)
		},
	}
	switch z.Type {
	case "req":
		params["rate="] = TextParam(&z.Rate)
	case "window":
		params["limit="] = TextParam(&z.Limit)
		params["window="] = TextParam(&z.Window)
		params["mode="] = TextParam(&z.Mode)
		params["precision="] = DurationParam(&z.Precision)
		params["tz="] = TextParam(&z.TZ)
	}
	return params
}

func (z *Zone) readSize(value string) error {
	size, ok := Size(value)
	switch {
	case !ok || size == 0:
		return fmt.Errorf("%q is not a size, such as 512k or 10m", value)
	case z.Size != 0:
		return errors.New("the size is given twice")
	}
	z.Size = size
	return nil
}

// readName reads NAME or NAME:SIZE.
func (z *Zone) readName(value string) error {
	name, size, sized := strings.Cut(value, ":")
	z.Name = name
	if sized {
		return z.readSize(size)
	}
	return nil
}

func readZone(r *Reader, s nginx.Statement, _ *Rule) error {
	z := Zone{Type: strings.Split(s.Name, "_")[1], At: s.At}
	params := z.params()
	params["zone="] = z.readName
	// As in nginx, the key is whichever argument is no parameter.
	key := slices.IndexFunc(s.Args, func(arg string) bool { name, _ := splitParam(arg); return params[name] == nil })
	if key < 0 || s.Args[key] == "" {
		return errors.New("needs a key, such as $binary_remote_addr")
	}
	z.Key = s.Args[key]
	if meant, named := strings.CutPrefix(z.Key, "key="); named {
		return fmt.Errorf("takes its key with no key= before it; write just %s", meant)
	}
	if err := params.Read(slices.Delete(slices.Clone(s.Args), key, key+1)); err != nil {
		return err
	}
	if name, _ := splitParam(z.Key); strings.HasSuffix(name, "=") && !Value(z.Key).Varies() {
		return params.unknown(z.Key, strings.TrimSuffix(name, "="))
	}
	if z.Type == "req" {
		z.Rate = cmp.Or(z.Rate, "1r/s") // nginx's default
	}
	r.global.Zones = append(r.global.Zones, z)
	return z.Check()
}

// readUse reads a limit's parameters together with those of a zone declared in place.
func readUse(use *Use, zoneType string, params Params, args []string) error {
	z := Zone{Type: zoneType}
	maps.Copy(params, z.params())
	params["key="], params["size="] = TextParam(&z.Key), z.readSize
	if zoneType != "conn" {
		params["zone="] = z.readName
	}
	if err := params.Read(args); err != nil {
		return err
	}
	use.Zone = cmp.Or(use.Zone, z.Name)
	z.Type, z.Name = "", ""
	if z != (Zone{}) {
		use.Declare = &z
	}
	return nil
}

// Declared returns the zone that a rule at the given position declares in place.
func (u *Use) Declared(zoneType string, at nginx.Position) Zone {
	z := *u.Declare
	z.Type, z.Name, z.At = zoneType, u.Zone, at
	return z
}

func (u *Use) check(zoneType string) error {
	if u.Declare == nil {
		return checkZoneName(u.Zone)
	}
	z := u.Declared(zoneType, nginx.Position{})
	return z.Check()
}

func checkZoneName(name string) error {
	const longest = 128
	switch {
	case name == "":
		return errors.New("needs a zone, written zone=NAME")
	case len(name) > longest || strings.ContainsFunc(name, func(r rune) bool { return !unicode.IsGraphic(r) || strings.ContainsRune(` "\:={}`, r) }):
		return fmt.Errorf("%q cannot name a zone; use up to %d letters, digits, dashes and underscores", nginx.Excerpt(name), longest)
	}
	return nil
}

// Check reports the first fault in the declaration.
func (z *Zone) Check() error {
	if err := cmp.Or(
		checkZoneName(z.Name),
		CheckRange("ipv4_prefix", z.IPv4Prefix, 0, 32),
		CheckRange("ipv6_prefix", z.IPv6Prefix, 0, 128),
		CheckDuration("sync", z.SyncEvery),
		CheckDuration("precision", z.Precision),
	); err != nil {
		return err
	}
	windowed := z.Limit != "" || z.Window != "" || z.Mode != "" || z.Precision != 0 || z.TZ != ""
	switch {
	case z.Size != 0 && (z.Size < MinZoneSize || z.Size > MaxZoneSize):
		return fmt.Errorf("the size of zone %q must be from 32k to %dm, such as %s:10m", z.Name, MaxZoneSize>>20, z.Name)
	case z.Empty != "" && z.Empty != "skip":
		return fmt.Errorf("empty= takes only skip, not %q; leave it out to count a missing key by client address", z.Empty)
	case z.SyncEvery != 0 && !z.Sync:
		return errors.New(`"sync_every" needs "sync"`)
	case z.Type != "req" && z.Rate != "", z.Type != "window" && windowed:
		return fmt.Errorf("zone %q of type %q has parameters of another type", z.Name, z.Type)
	}
	switch z.Type {
	case "req":
		return z.checkRate()
	case "window":
		if z.Limit == "" || z.Window == "" {
			return fmt.Errorf("declaring zone %q needs both limit= and window=, such as limit=600 window=1m", z.Name)
		}
		_, err := z.Shape()
		return cmp.Or(checkCount("limit", z.Limit, algo.MaxLimit), err)
	case "conn":
		return nil
	}
	return fmt.Errorf(`a zone's type is "req", "window" or "conn", not %q`, z.Type)
}

func (z *Zone) checkRate() error {
	if z.Rate == "" {
		return fmt.Errorf("declaring zone %q needs a rate, such as rate=10r/s", z.Name)
	}
	if _, ok := Rate(z.Rate); !ok && !z.Rate.Varies() {
		return fmt.Errorf("%q is not a rate; write a whole number from 1 to %d and r/s, r/m, r/h or r/d, such as 30r/m", string(z.Rate), MaxRate)
	}
	return nil
}

// Shape returns a window zone's algorithm. A calendar window's Length is the longest it can be.
func (z *Zone) Shape() (algo.Window, error) {
	mode := slices.Index(modes, cmp.Or(z.Mode, "log"))
	if mode < 0 {
		return algo.Window{}, fmt.Errorf("mode is log, counter or fixed, not %q%s", z.Mode, suggest.Hint(z.Mode, modes))
	}
	window := algo.Window{Mode: algo.Mode(mode), Precision: clock.FromStd(time.Duration(z.Precision))}
	if unit := slices.Index(calendarUnits, z.Window); unit >= 0 {
		location, err := loadLocation(z.TZ)
		if err != nil {
			return window, fmt.Errorf("tz: %q is not a time zone, such as Europe/Berlin", z.TZ)
		}
		if z.Mode != "" && window.Mode != algo.ModeFixed {
			return window, fmt.Errorf("window=%s is a fixed calendar window; for mode=%s write a duration, such as 24h", z.Window, z.Mode)
		}
		window.Mode, window.Calendar = algo.ModeFixed, &algo.Calendar{Unit: algo.Unit(unit), Location: location}
		window.Length = [...]clock.Duration{1, 7, 31}[unit] * clock.FromStd(24*time.Hour)
	} else {
		length, err := Duration(cmp.Or(durationWords[z.Window], z.Window))
		if err != nil {
			return window, fmt.Errorf("window: %w, nor minute, hour, day, week or month", err)
		}
		if z.TZ != "" {
			return window, errors.New("tz= is for window=day, week or month")
		}
		window.Length = clock.FromStd(length)
	}
	if window.Precision > 0 && (window.Mode != algo.ModeLog || window.Precision > window.Length) {
		return window, errors.New("precision= is for mode=log, and no longer than the window")
	}
	return window, nil
}

// locations has each time zone that was loaded, since one takes kilobytes and zones may be thousands.
var locations sync.Map

func loadLocation(name string) (*time.Location, error) {
	if known, ok := locations.Load(name); ok {
		return known.(*time.Location), nil
	}
	location, err := time.LoadLocation(name)
	if err == nil {
		locations.Store(name, location)
	}
	return location, err
}

// Equal reports whether two checked declarations mean the same, however they are spelled.
func (z Zone) Equal(other Zone) bool { return z.canonical() == other.canonical() }

func (z Zone) canonical() Zone {
	z.At, z.Size = nginx.Position{}, cmp.Or(z.Size, DefaultZoneSize)
	if rate, ok := Rate(z.Rate); ok {
		z.Rate = Value(fmt.Sprint(rate))
	}
	if window, err := z.Shape(); err == nil {
		z.Mode, z.Window, z.TZ = modes[window.Mode], fmt.Sprint(window.Length, window.Calendar != nil), cmp.Or(z.TZ, "UTC")
	}
	return z
}
