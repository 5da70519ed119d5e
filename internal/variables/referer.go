package variables

import (
	"fmt"

	"github.com/caddylimits/caddy-limits/internal/lookup"
)

// ReferersVar is the Caddy variable that holds the *lookup.Referers in force.
const ReferersVar = "limits.valid_referers"

// invalidReferer is $invalid_referer: "1", or else empty. Without valid_referers all are valid.
var invalidReferer = part{Uses: reads(0, HeaderInput, "Referer"), append: func(dst []byte, r *Request) []byte {
	list, _ := r.Vars[ReferersVar].(*lookup.Referers)
	if list == nil {
		return dst
	}
	valid, err := list.Accepts(r.HTTP.Header["Referer"], &r.Regexes)
	if err != nil {
		r.Err = fmt.Errorf("valid_referers: %w", err)
	}
	return append(dst, choose(valid, "", "1")...)
}}
