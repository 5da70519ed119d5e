package app

import (
	"crypto/sha256"
	"fmt"
	"path/filepath"
	"slices"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

// AddDashboard notes that a server has a dashboard. Once for each such server, ready is called with
// all routes loaded and before any request.
func (r *Runtime) AddDashboard(server *caddyhttp.Server, ready func()) {
	if r.dashboards == nil {
		r.dashboards = map[*caddyhttp.Server]func(){}
	}
	r.dashboards[server] = ready
}

// startDashboards begins the counts that only a dashboard reads.
func (r *Runtime) startDashboards() {
	if len(r.dashboards) == 0 {
		return
	}
	var addresses []string
	for server, ready := range r.dashboards {
		addresses = append(addresses, server.Listen...)
		ready()
	}
	// Two Caddys may share a data folder, but not an address.
	slices.Sort(addresses)
	digest := sha256.Sum256(fmt.Append(nil, addresses[:min(len(addresses), 1)]))
	path := filepath.Join(caddy.AppDataDir(), "limits", fmt.Sprintf("history-%x.json", digest[:4]))

	connections := &r.Process.Connections
	r.Engine.Tally = &r.Process.Records.Tally
	r.Observer.KeepOverview(path, func() uint64 { return connections.OverTotal.Load() + connections.OverPerAddress.Load() })
}
