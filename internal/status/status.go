// Package status is what a running server tells operators about its limits: the JSON of the admin
// API, and the tables that the commands make of it. Text that came from a client is already safe to print.
package status

import "time"

// Server is the state of all limits.
type Server struct {
	Zones []Zone `json:"zones"`
	// Denied counts the requests that allow and deny rules refused.
	Denied uint64 `json:"denied"`
	// Waiting is how many requests are being delayed or stand in a queue.
	Waiting     int64       `json:"waiting"`
	Connections Connections `json:"connections"`
	Blocks      BlockCounts `json:"blocks"`
	Lists       []List      `json:"lists"`
	Store       *Store      `json:"store,omitempty"`
	Upstreams   []Upstream  `json:"upstreams"`
	// UndeclaredProxy is nil unless requests have come through one.
	UndeclaredProxy *UndeclaredProxy `json:"undeclared_proxy,omitempty"`
}

// Zone is a zone's declaration, its counts since it was made, and its present size.
type Zone struct {
	Name string `json:"name"`
	// Type is "req", "window" or "conn".
	Type string `json:"type"`
	Key  string `json:"key"`
	// Limit is the rate or the window in words. A limit_conn zone has none.
	Limit  string `json:"limit,omitempty"`
	Shared bool   `json:"shared"`
	Counts
	DelaySeconds float64 `json:"delay_seconds"`
	// Keys includes those that have drained but are not yet dropped.
	Keys      int64  `json:"keys"`
	Capacity  int64  `json:"capacity"`
	Bytes     int64  `json:"bytes"`
	Size      int64  `json:"size"`
	Evicted   uint64 `json:"evicted"`
	Coarsened uint64 `json:"coarsened"`
	InFlight  int64  `json:"in_flight"`
	Queued    int64  `json:"queued"`
}

// Counts are requests by what became of them.
type Counts struct {
	Passed uint64 `json:"passed"`
	Limited
}

// Limited are the requests that did not simply pass.
type Limited struct {
	Delayed        uint64 `json:"delayed"`
	Rejected       uint64 `json:"rejected"`
	DelayedDryRun  uint64 `json:"delayed_dry_run"`
	RejectedDryRun uint64 `json:"rejected_dry_run"`
}

// DryRun reports whether any of the requests were limited only in a dry run.
func (l Limited) DryRun() bool { return l.DelayedDryRun+l.RejectedDryRun > 0 }

// Connections counts those that limit_connections closed, by the limit that they were over.
type Connections struct {
	OverTotal      uint64 `json:"over_total"`
	OverPerAddress uint64 `json:"over_per_address"`
}

// List is a file= list.
type List struct {
	File    string `json:"file"`
	Entries int    `json:"entries"`
	// AgeSeconds is how long ago the entries in force were written.
	AgeSeconds float64 `json:"age_seconds"`
	// NotDownloaded is set for a url= list that has had no good download, and so has no age.
	NotDownloaded bool `json:"not_downloaded,omitempty"`
	// Error says why the last attempt to read the list failed, if it did.
	Error string `json:"error,omitempty"`
}

// Store is the state of the store that shared zones are in.
type Store struct {
	Up        bool   `json:"up"`
	Calls     uint64 `json:"calls"`
	Errors    uint64 `json:"errors"`
	Fallbacks uint64 `json:"fallbacks"`
	// LatencySeconds is the mean of all answered calls.
	LatencySeconds float64 `json:"latency_seconds"`
}

// Upstream is an upstream of a limited transport.
type Upstream struct {
	Address string `json:"address"`
	// Breaker is "closed", "half-open" or "open", or "" if there is none.
	Breaker string `json:"breaker,omitempty"`
	// Pauses counts the keys that the upstream has told to wait.
	Pauses              int     `json:"pauses"`
	LongestPauseSeconds float64 `json:"longest_pause_seconds"`
}

// Top is the keys of a zone that stand out.
type Top struct {
	Zone   string `json:"zone"`
	Period string `json:"period"`
	// Limited are the keys that this node limited most in the period.
	Limited []LimitedKey `json:"limited"`
	// Used are the keys that have used most.
	Used Ranking `json:"used"`
	// Near are the keys from the near threshold of a window's limit on, the nearest to it first.
	Near Ranking `json:"near"`
	// Banned are the keys with the longest bans left.
	Banned Ranking `json:"banned"`
	// Incomplete says why some keys were not looked at, if so.
	Incomplete string `json:"incomplete,omitempty"`
}

// Ranking is the first few of some keys, and how many there are in all.
type Ranking struct {
	Keys  []Key `json:"keys"`
	Total int64 `json:"total"`
}

// Name is what a key is called.
type Name struct {
	// Key is an address, a short text or a digest, in a form that the commands take.
	Key string `json:"key"`
	// Text is what a digest stands for, if that is known and no secret. Cut is set if it is only the start.
	Text string `json:"text,omitempty"`
	Cut  bool   `json:"cut,omitempty"`
}

// Label returns the most telling form of the name that the commands take.
func (n Name) Label() string {
	if n.Text == "" || n.Cut {
		return n.Key
	}
	return n.Text
}

// LimitedKey is a key's requests in a period. Among very many keys, counts may be too low.
type LimitedKey struct {
	Name
	Limited
}

// Key is the present state of a key.
type Key struct {
	Name
	// Used is in requests: a bucket's level, a window's count, or those in progress.
	Used float64 `json:"used"`
	// Limit includes Granted, which an operator has added. It is 0 where it is not known.
	Limit   int64 `json:"limit,omitempty"`
	Granted int64 `json:"granted,omitempty"`
	// Remaining is given where Limit is known.
	Remaining *int64 `json:"remaining,omitempty"`
	// ResetSeconds is how long it takes until the key may make one more request; 0 if it has used nothing.
	ResetSeconds float64 `json:"reset_seconds,omitempty"`
	// Previous is what the key used in the last finished calendar window.
	Previous int64 `json:"previous,omitempty"`
	// Near is set from the near threshold of a window's limit on.
	Near bool `json:"near"`
	// Over is set if the key has been refused and has not come well below its limit since.
	Over       bool    `json:"over"`
	BanSeconds float64 `json:"ban_seconds"`
}

// Detail is all that is known of one key.
type Detail struct {
	Zone string `json:"zone"`
	Key
	LastHour Limited `json:"last_hour"`
	// Note says so if the zone had no record of the key.
	Note string `json:"note,omitempty"`
}

// Order asks about a key, or changes it. It travels in a request's body, which Caddy does not log.
type Order struct {
	Zone string `json:"zone"`
	Key  string `json:"key"`
	// Duration is how long a ban lasts, such as "15m".
	Duration string `json:"duration,omitempty"`
	// Amount is what a grant adds.
	Amount int64 `json:"amount,omitempty"`
	// Headers, each "Name: value", take the place of Key: the key is that of a request with them.
	Headers []string `json:"headers,omitempty"`
	// Force bans or grants to a key that a map makes, though the zone has no record of it.
	Force bool `json:"force,omitempty"`
}

// Step is a zone's requests in one step of time.
type Step struct {
	Start time.Time
	Counts
}
