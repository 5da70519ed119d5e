package config

import (
	"errors"

	"github.com/caddylimits/caddy-limits/internal/lookup"
	"github.com/caddylimits/caddy-limits/internal/nginx"
)

// Split defines a variable by the hash of other text, as nginx's split_clients does.
type Split struct {
	// The variable's name, without "$".
	Name   string `json:"name"`
	Source string `json:"source"`
	// Pairs of a percentage such as "0.5%", or "*" for the rest, and its value, in order.
	Entries Entries `json:"entries,omitempty"`

	At nginx.Position `json:"at,omitzero"`
}

func readSplit(r *Reader, s nginx.Statement, _ *Rule) (err error) {
	if len(s.Args) != 2 {
		return errors.New("takes a source and the variable to define, such as: split_clients $remote_addr $variant")
	}
	split := Split{Source: s.Args[0], At: s.At}
	if split.Name, err = variableName(s.Args[1]); err != nil {
		return err
	}
	var groups lookup.Split
	err = r.entries(s.Name, s.Block, func(s nginx.Statement) error {
		if len(s.Args) != 1 {
			return notAPair(s)
		}
		split.Entries = append(split.Entries, [2]string{s.Name, s.Args[0]})
		return groups.Add(s.Name)
	})
	r.global.Splits = append(r.global.Splits, split)
	return err
}
