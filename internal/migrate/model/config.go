// Package model sorts an nginx configuration into its levels, checks it as nginx would, and answers
// questions about it: what is in force where, which location a path chooses, what a variable reads.
package model

import (
	"slices"

	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/migrate/report"
	"github.com/caddylimits/caddy-limits/internal/migrate/source"
	"github.com/caddylimits/caddy-limits/internal/nginx"
)

// Config is an nginx configuration, sorted into its levels.
type Config struct {
	Source *source.Source
	Report *report.Report
	reader *config.Reader

	// Whole is true of a complete nginx.conf, where a name that nothing declares is a fault.
	Whole     bool
	HTTP      *Scope
	Servers   []*Scope
	Upstreams map[string]nginx.Statement
	// Declarations are the zones, and the blocks that define variables, in written order.
	Declarations []nginx.Statement
	zones        map[string]nginx.Statement
	Variables    VariableTable
	// Needed holds the variables that something carried reads.
	Needed map[string]bool
	// BrokenRules says why a rule cannot be carried, by its text.
	BrokenRules map[string]string
}

// Load sorts and checks the statements, and reports what they hold that cannot be carried.
func Load(files *source.Source, findings *report.Report) (*Config, error) {
	cfg := &Config{
		Source: files, Report: findings, reader: config.NewReader(&nginx.Files{}),
		Upstreams: map[string]nginx.Statement{}, zones: map[string]nginx.Statement{}, BrokenRules: map[string]string{},
		Variables: newVariableTable(),
	}
	for _, s := range files.Includes {
		findings.Carry(s)
	}
	for _, note := range files.Notes {
		findings.Add(report.Remark, note.Statement, "%s", note.Text)
	}
	if err := cfg.checkCharacters(files.Statements); err != nil {
		return nil, err
	}
	if err := cfg.load(files.Statements); err != nil {
		return nil, err
	}
	cfg.Variables.findCycles()
	cfg.checkProxyProtocol()
	if err := cfg.checkRules(); err != nil {
		return nil, err
	}
	cfg.findTraps() // first, since an if that does nothing still makes nginx look a map up
	cfg.dropUnused()
	return cfg, nil
}

// checkProxyProtocol notes that Caddy reads a PROXY header only from the proxies that it trusts.
func (cfg *Config) checkProxyProtocol() {
	if !slices.ContainsFunc(cfg.Scopes(), (*Scope).ReadsProxyProtocol) {
		for _, name := range []string{"proxy_protocol_addr", "proxy_protocol_port"} {
			cfg.Variables.broken[name] = "$" + name + " needs set_real_ip_from and real_ip_header proxy_protocol; add them and migrate again"
		}
	}
}

// ReadsProxyProtocol reports whether the client's address comes from a PROXY header.
func (sc *Scope) ReadsProxyProtocol() bool { return sc.Value("real_ip_header", "") == "proxy_protocol" }

// LogFormat returns the log_format of a name.
func (cfg *Config) LogFormat(name string) (nginx.Statement, bool) {
	i := slices.IndexFunc(cfg.HTTP.Own["log_format"], func(s nginx.Statement) bool { return s.Args[0] == name })
	if i < 0 {
		return nginx.Statement{}, false
	}
	return cfg.HTTP.Own["log_format"][i], true
}
