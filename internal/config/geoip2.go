package config

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/addrlist"
	"github.com/caddylimits/caddy-limits/internal/nginx"
)

// GeoIP2 defines variables from a MaxMind DB file, and follows that file.
type GeoIP2 struct {
	Path      string           `json:"path"`
	Variables []GeoIP2Variable `json:"variables,omitempty"`

	At nginx.Position `json:"at,omitzero"`
}

// GeoIP2Variable is one value of an address's record, or a fact about the database.
type GeoIP2Variable struct {
	// The variable's name, without "$".
	Name string `json:"name"`
	// The keys and indexes that lead to the value, such as ["country", "iso_code"].
	Path []string `json:"path,omitempty"`
	// The value where the database has none. Default: empty.
	Default string `json:"default,omitempty"`
	// A variable that holds the address. Default: the client's.
	Source string `json:"source,omitempty"`
	// In place of a path: "build_epoch", "last_change" or "last_check".
	Metadata string `json:"metadata,omitempty"`

	At nginx.Position `json:"at,omitzero"`
}

// Check reports a fault in the variable's fields.
func (v *GeoIP2Variable) Check() error {
	switch {
	case v.Metadata == "" && len(v.Path) == 0:
		return errors.New("needs the path to a value, such as: country iso_code")
	case v.Metadata != "" && (len(v.Path) > 0 || !slices.Contains([]string{"build_epoch", "last_change", "last_check"}, v.Metadata)):
		return errors.New("metadata takes one of build_epoch, last_change and last_check")
	case slices.ContainsFunc(v.Path, func(step string) bool { return strings.HasPrefix(step, "$") }):
		return errors.New(`a path holds no variable; put a ";" or a line break before the next one, or source= before an address`)
	case slices.ContainsFunc(v.Path, func(step string) bool { return strings.Contains(step, "=") }):
		return errors.New("default= and source= come before the path")
	}
	return nil
}

func readGeoIP2(r *Reader, s nginx.Statement, _ *Rule) error {
	if len(s.Args) != 1 {
		return errors.New("takes the path of one MaxMind DB file")
	}
	database := GeoIP2{Path: r.files.Resolve(s.Args[0]), At: s.At}
	for _, line := range s.Block {
		var err error
		switch {
		case line.Block != nil:
			err = errors.New("takes no block")
		case line.Name == "auto_reload" && len(line.Args) == 1: // the file is always followed
		case !strings.HasPrefix(line.Name, "$"):
			err = errors.New("a line of geoip2 is auto_reload INTERVAL, or a variable and its path, such as: $country country iso_code")
		default:
			var variable GeoIP2Variable
			variable, err = readGeoIP2Variable(line)
			database.Variables = append(database.Variables, variable)
		}
		if err != nil {
			return &positionedError{line.Errorf("%w", err)}
		}
	}
	r.global.GeoIP2 = append(r.global.GeoIP2, database)
	return nil
}

func readGeoIP2Variable(s nginx.Statement) (GeoIP2Variable, error) {
	v, args := GeoIP2Variable{Name: s.Name[1:], At: s.At}, s.Args
	if len(args) > 0 && args[0] == "metadata" {
		v.Metadata = strings.Join(args[1:], " ")
		return v, v.Check()
	}
	var parameters []string
	for ; len(args) > 0 && strings.Contains(args[0], "="); args = args[1:] {
		if args[0] != "default=" { // nginx takes it for no default
			parameters = append(parameters, args[0])
		}
	}
	v.Path = args
	if err := (Params{"default=": TextParam(&v.Default), "source=": TextParam(&v.Source)}).Read(parameters); err != nil {
		return v, err
	}
	return v, v.Check()
}

func readGeoIP2Proxy(r *Reader, s nginx.Statement, _ *Rule) error {
	if len(s.Args) != 1 {
		return errors.New("takes one address or CIDR range")
	}
	r.global.GeoIP2Proxies = append(r.global.GeoIP2Proxies, s.Args[0])
	_, _, err := addrlist.ParseRange(s.Args[0])
	return err
}

func readGeoIP2ProxyRecursive(r *Reader, s nginx.Statement, _ *Rule) error {
	value := strings.ToLower(strings.Join(s.Args, " "))
	if value != "on" && value != "off" {
		return fmt.Errorf("takes on or off, not %q", value)
	}
	r.global.GeoIP2ProxyRecursive = value == "on"
	return nil
}

// endsGeoIP2Line reports whether a line break ends a line of a geoip2 block. Its path may start on the next.
func endsGeoIP2Line(words []string, next string) bool {
	return strings.HasPrefix(next, "$") || next == "auto_reload" || !strings.HasPrefix(words[0], "$") ||
		len(words) > 1 && !strings.Contains(words[len(words)-1], "=")
}
