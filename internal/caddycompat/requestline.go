package caddycompat

import (
	"errors"
	"net/http"
)

var (
	errNotAPath   = errors.New("the request target is not a path")
	errNotAMethod = errors.New("the method is not in capital letters")
)

// CheckRequestLine refuses what nginx refuses and Go lets in, where a backend would see more than
// the rules do: "x:/admin" has no path here, and "post" is not POST.
func CheckRequestLine(r *http.Request) error {
	if r.URL.Opaque != "" {
		return errNotAPath
	}
	if r.Method != http.MethodGet {
		for _, c := range []byte(r.Method) {
			if (c < 'A' || c > 'Z') && c != '_' && c != '-' {
				return errNotAMethod
			}
		}
	}
	return nil
}
