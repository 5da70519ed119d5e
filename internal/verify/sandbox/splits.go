package sandbox

import (
	"regexp"

	"github.com/caddylimits/caddy-limits/internal/variables"
)

var ownName = regexp.MustCompile(`(?i)[${.](request_id|uuid|connection|connection_requests|pid)\b`)

// IsRandom reports whether the source of a split_clients differs between two servers for one
// request. Both copies then hash FixedSource, or chance would be reported as a difference.
func IsRandom(source string) bool { return ownName.MatchString(source) || variables.NamesClock(source) }

// FixedSource stands in for such a source.
const FixedSource = "verify"
