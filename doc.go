// Package limits gives Caddy nginx's limit_req, limit_conn, allow and deny,
// with nginx's behaviour, and adds sliding windows, quotas, bans and queues.
//
// This package has the Caddy modules, and a file for each family of directives.
// docs/architecture.md shows the packages behind it.
package limits
