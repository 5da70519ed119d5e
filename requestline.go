package limits

import (
	"errors"
	"net/http"

	"github.com/caddylimits/caddy-limits/internal/clock"
)

var (
	notAPath   = &refusal{status: http.StatusBadRequest, wait: clock.Never, cause: errors.New("the request target is not a path")}
	notAMethod = &refusal{status: http.StatusBadRequest, wait: clock.Never, cause: errors.New("the method is not in capital letters")}
)

// checkRequestLine refuses what nginx refuses and Go lets in, where a backend would see more than
// the rules do: "x:/admin" has no path here, and "post" is not POST.
func checkRequestLine(r *http.Request) *refusal {
	if r.URL.Opaque != "" {
		return notAPath
	}
	if r.Method != http.MethodGet {
		for _, c := range []byte(r.Method) {
			if (c < 'A' || c > 'Z') && c != '_' && c != '-' {
				return notAMethod
			}
		}
	}
	return nil
}
