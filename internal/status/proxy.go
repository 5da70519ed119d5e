package status

import "time"

// UndeclaredProxy tells of requests that came through what seems to be a proxy that Caddy does not
// trust, since the config was loaded.
type UndeclaredProxy struct {
	// Address is where the last of them came from. It is "unix:" for a Unix socket.
	Address  string    `json:"address"`
	Requests uint64    `json:"requests"`
	Last     time.Time `json:"last"`
}

// Advice says what is wrong, and what to do.
func (p UndeclaredProxy) Advice() string {
	line := "trusted_proxies static " + p.Address
	if p.Address == "unix:" {
		line = "trusted_proxies_unix"
	}
	return p.Address + " forwards requests but is not a trusted proxy, so limits, allow and deny see its address instead of each client's. " +
		`If it is your proxy, add "` + line + `" and "trusted_proxies_strict" to the servers options.`
}
