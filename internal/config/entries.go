package config

import (
	"encoding/json"
	"fmt"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/nginx"
)

// Entries are the pairs of a geo or map, in order. In JSON they are a list of pairs, or one string
// in nginx's syntax, such as "192.0.2.0/24 1;198.51.100.7 2;".
//
// A long table is written as the string. Caddy decodes its whole config into generic values and
// keeps them, which for a list of pairs takes several times the memory of the table itself.
type Entries [][2]string

// maxListedEntries is the longest table that is written as a list.
const maxListedEntries = 10_000

// MarshalJSON implements json.Marshaler.
func (e Entries) MarshalJSON() ([]byte, error) {
	if len(e) <= maxListedEntries {
		return json.Marshal([][2]string(e))
	}
	size := 0
	for _, entry := range e {
		size += len(entry[0]) + len(entry[1]) + len(" ;")
	}
	var text strings.Builder
	text.Grow(size)
	for _, entry := range e {
		text.WriteString(nginx.Quote(entry[0]))
		text.WriteByte(' ')
		text.WriteString(nginx.Quote(entry[1]))
		text.WriteByte(';')
	}
	return json.Marshal(text.String())
}

// UnmarshalJSON implements json.Unmarshaler.
func (e *Entries) UnmarshalJSON(data []byte) error {
	if data[0] != '"' {
		return json.Unmarshal(data, (*[][2]string)(e))
	}
	var text string
	if err := json.Unmarshal(data, &text); err != nil {
		return err
	}
	*e = make(Entries, 0, min(strings.Count(text, ";"), nginx.MaxStatements))
	return nginx.Scan("entries", text, "", nginx.Dialect{}, func(s *nginx.Statement) error {
		if len(s.Args) != 1 || s.Block != nil {
			return fmt.Errorf("entries: %w", notAPair(*s))
		}
		*e = append(*e, [2]string{s.Name, s.Args[0]})
		return nil
	})
}
