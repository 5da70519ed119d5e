package config

import (
	"fmt"

	"github.com/caddylimits/caddy-limits/internal/nginx"
)

// RedeclaredError is that of a zone with two declarations that cannot both hold. The two positions
// are equal if one line was imported twice.
type RedeclaredError struct {
	First, Second nginx.Position
	Message       string
}

func (e *RedeclaredError) Error() string { return e.Message }

// CheckZoneNames fails if two of the block's zones have one name.
func (g *Global) CheckZoneNames() error {
	declared := map[string]nginx.Position{}
	for _, z := range g.Zones {
		if first, taken := declared[z.Name]; taken {
			return z.At.Errorf("%w", &RedeclaredError{first, z.At, fmt.Sprintf("zone %q is already declared at %s", z.Name, first)})
		}
		declared[z.Name] = z.At
	}
	return nil
}
