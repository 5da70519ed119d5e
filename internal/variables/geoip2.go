package variables

import (
	"fmt"
	"strconv"
	"time"

	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/geoip2"
)

// GeoIP2 is a variable of a geoip2 block, with its open database.
type GeoIP2 struct {
	config.GeoIP2Variable
	Database *geoip2.Database
	// Address says where the address to look up comes from, in the terms of a geo block.
	Address config.Geo
}

func (s *Set) compileGeoIP2(v *GeoIP2) (part, error) {
	if v.Metadata != "" {
		when := map[string]func() time.Time{
			"build_epoch": v.Database.BuiltAt,
			"last_change": v.Database.LoadedAt,
			"last_check":  time.Now, // the file is checked several times a second
		}[v.Metadata]
		return part{append: func(dst []byte, _ *Request) []byte { return strconv.AppendInt(dst, when().Unix(), 10) }}, nil
	}
	addressOf, uses, err := s.geoAddress(&v.Address)
	return part{Uses: uses, append: func(dst []byte, r *Request) []byte {
		value, found, err := v.Database.Append(dst, addressOf(dst, r), v.Path)
		if err != nil {
			r.Err = fmt.Errorf("%s is damaged: %w", v.Database.Path(), err)
		}
		if !found {
			return append(dst, v.Default...)
		}
		return value
	}}, err
}
