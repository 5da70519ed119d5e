// Package storeconfig reads and checks the store directive. It connects to nothing.
package storeconfig

import (
	"path/filepath"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/nginx"
)

// Config is the store directive. Every text in it may hold {env.*} and {file.*} placeholders,
// which are expanded when the config is loaded.
type Config struct {
	// URLs are of the form redis://HOST:PORT/DB, or rediss:// for TLS. One names a single server or
	// any node of a Cluster. Several name nodes of one Cluster or, with Sentinel, the sentinels.
	URLs []string `json:"urls"`
	// Timeout is the longest that a request waits for the store. Default: 500ms.
	Timeout string `json:"timeout,omitempty"`
	// OnError is what shared zones do while the store does not answer: "local" (the default) goes on
	// limiting on this node alone, "allow" admits every request and "deny" refuses every request.
	OnError string `json:"on_error,omitempty"`
	// Prefix starts the name of every stored key. Default: caddy-limits.
	Prefix string `json:"prefix,omitempty"`
	// Username is the ACL user, if it is not the default one.
	Username string `json:"username,omitempty"`
	// Password is the user's password. It overrides one in a URL.
	Password string `json:"password,omitempty"`
	// Sentinel is the name under which the sentinels at URLs know the master.
	Sentinel string `json:"sentinel,omitempty"`
	// SentinelUsername is the ACL user at the sentinels.
	SentinelUsername string `json:"sentinel_username,omitempty"`
	// SentinelPassword is the password at the sentinels.
	SentinelPassword string `json:"sentinel_password,omitempty"`
	// TLSCA is a PEM file of the authorities to trust, in place of the system's.
	TLSCA string `json:"tls_ca,omitempty"`
	// TLSCert is the PEM file of a client certificate.
	TLSCert string `json:"tls_cert,omitempty"`
	// TLSKey is the PEM file of the client certificate's key.
	TLSKey string `json:"tls_key,omitempty"`
	// TLSServerName is the name that servers' certificates must have, if not the one dialled.
	TLSServerName string `json:"tls_server_name,omitempty"`
}

// option is a line of the directive's block.
type option struct {
	name  string
	value *string
	check func(string) error // nil if any text will do
}

func (c *Config) options() []option {
	return []option{
		{"timeout", &c.Timeout, checkWith(parseTimeout)},
		{"on_error", &c.OnError, checkWith(parseOnError)},
		{"prefix", &c.Prefix, checkWith(parsePrefix)},
		{"username", &c.Username, nil},
		{"password", &c.Password, nil},
		{"sentinel", &c.Sentinel, nil},
		{"sentinel_username", &c.SentinelUsername, nil},
		{"sentinel_password", &c.SentinelPassword, nil},
		{"tls_ca", &c.TLSCA, nil},
		{"tls_cert", &c.TLSCert, nil},
		{"tls_key", &c.TLSKey, nil},
		{"tls_server_name", &c.TLSServerName, nil},
	}
}

func checkWith[V any](parse func(string) (V, error)) func(string) error {
	return func(text string) error {
		_, err := parse(text)
		return err
	}
}

// Parse reads the directive "store URL... { ... }". Its errors never quote a URL or a password.
func Parse(statement nginx.Statement) (*Config, error) {
	if len(statement.Args) == 0 {
		return nil, statement.Errorf("%w", errNoURL)
	}
	config := &Config{URLs: statement.Args}
	for i, text := range config.URLs {
		if _, err := parseURL(i, text); err != nil && !hasPlaceholder(text) {
			return nil, statement.Errorf("%w", err)
		}
	}
	for _, line := range statement.Block {
		if err := config.set(line); err != nil {
			return nil, err
		}
	}
	return config, nil
}

func (c *Config) set(line nginx.Statement) error {
	var names []string
	for _, option := range c.options() {
		names = append(names, option.name)
		if option.name != line.Name {
			continue
		}
		switch {
		case len(line.Args) != 1 || line.Args[0] == "" || line.Block != nil:
			return line.Errorf("takes one value; put it in quotes if it has spaces")
		case *option.value != "":
			return line.Errorf("is given twice; keep one")
		}
		*option.value = line.Args[0]
		if option.check != nil && !hasPlaceholder(*option.value) {
			if err := option.check(*option.value); err != nil {
				return line.Errorf("%w", err)
			}
		}
		return nil
	}
	// A stray word here may be part of a password, so it is not repeated.
	return line.At.Errorf("store: unknown option; the options are %s", strings.Join(names, ", "))
}

func hasPlaceholder(text string) bool {
	return strings.Contains(text, "{env.") || strings.Contains(text, "{file.")
}

// Anchor resolves the config's relative file names against the Caddyfile's folder.
func (c *Config) Anchor(dir string) {
	for _, path := range []*string{&c.TLSCA, &c.TLSCert, &c.TLSKey} {
		if *path != "" && !filepath.IsAbs(*path) && !strings.HasPrefix(*path, "{") {
			*path = filepath.Join(dir, *path)
		}
	}
}
