package model

import (
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/nginx"
)

// ErrorStatus is the status of an error page that keeps its error's.
const ErrorStatus = "{err.status_code}"

// ErrorPage is an error_page directive.
type ErrorPage struct {
	Codes  []string
	Status string // ErrorStatus, a number, or empty for the target's own
	Target string
}

func parseErrorPage(s nginx.Statement) (ErrorPage, error) {
	last := len(s.Args) - 1
	page := ErrorPage{Codes: s.Args[:last], Status: ErrorStatus, Target: s.Args[last]}
	if status, ok := strings.CutPrefix(s.Args[last-1], "="); ok {
		page.Codes, page.Status = s.Args[:last-1], status
		if status != "" && !IsStatus(status) {
			return page, s.Errorf("%q is not a status", status)
		}
	}
	if len(page.Codes) == 0 || slices.ContainsFunc(page.Codes, func(code string) bool { return !IsStatus(code) }) {
		return page, s.Errorf("takes statuses, perhaps =STATUS, and a target")
	}
	return page, nil
}

// PageOf reads an error_page that has been checked.
func PageOf(s nginx.Statement) ErrorPage {
	page, _ := parseErrorPage(s) // checked when it was read
	return page
}

// PageCodes returns the statuses that have an error page at sc.
func PageCodes(sc *Scope) []string {
	var codes []string
	for _, st := range sc.All("error_page") {
		codes = append(codes, PageOf(st).Codes...)
	}
	return codes
}
