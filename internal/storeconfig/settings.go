package storeconfig

import (
	"cmp"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"net/url"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
)

// OnError is what shared zones do without the store.
type OnError string

// The values of on_error.
const (
	LimitLocally OnError = "local"
	AllowAll     OnError = "allow"
	DenyAll      OnError = "deny"
)

// Settings is a Config that has been expanded and checked.
type Settings struct {
	Timeout time.Duration
	OnError OnError
	Prefix  string

	Addresses          []string
	Database           int
	Username, Password string
	// TLS is nil for plain connections.
	TLS *tls.Config
	// Sentinel is the master's name, if the addresses are those of sentinels.
	Sentinel, SentinelUsername, SentinelPassword string

	identity [sha256.Size]byte
}

// Identity is equal for settings that can share a connection.
func (s *Settings) Identity() [sha256.Size]byte { return s.identity }

var errNoURL = errors.New("needs an address, such as redis://localhost:6379/0")

// Resolve expands the config's placeholders, checks it and reads its certificates.
// It connects to nothing.
func (c Config) Resolve(replace func(string) (string, error)) (*Settings, error) {
	expand := func(text string) (string, error) {
		if !hasPlaceholder(text) { // a password may have braces of its own
			return text, nil
		}
		return replace(text)
	}
	for _, option := range c.options() {
		var err error
		*option.value, err = expand(*option.value)
		if err == nil && option.check != nil {
			err = option.check(*option.value)
		}
		if err != nil {
			return nil, fmt.Errorf("%s: %w", option.name, err)
		}
	}
	s := &Settings{Sentinel: c.Sentinel, SentinelUsername: c.SentinelUsername, SentinelPassword: c.SentinelPassword}
	s.Timeout, _ = parseTimeout(c.Timeout) // all three are checked above
	s.OnError, _ = parseOnError(c.OnError)
	s.Prefix, _ = parsePrefix(c.Prefix)

	first, addresses, err := c.resolveURLs(expand)
	if err != nil {
		return nil, err
	}
	s.Addresses, s.Database = addresses, first.database
	s.Username, s.Password = cmp.Or(c.Username, first.username), cmp.Or(c.Password, first.password)
	switch {
	case c.Sentinel == "" && c.SentinelUsername+c.SentinelPassword != "":
		return nil, errors.New(`sentinel_username and sentinel_password need a "sentinel MASTER_NAME" line`)
	case c.Sentinel == "" && len(addresses) > 1 && first.database != 0:
		return nil, errors.New(`several addresses mean a Cluster, which has only database 0; for sentinels, add "sentinel MASTER_NAME"`)
	case !first.tls && c.TLSCA+c.TLSCert+c.TLSKey+c.TLSServerName != "":
		return nil, errors.New("the tls_ options need an address that starts with rediss://")
	}

	digest := sha256.New()
	fmt.Fprintf(digest, "%q %d %t %q", addresses, first.database, first.tls, []string{
		s.Prefix, s.Username, s.Password, c.Sentinel, c.SentinelUsername, c.SentinelPassword, c.TLSServerName,
	})
	if first.tls {
		if s.TLS, err = c.loadTLS(digest); err != nil {
			return nil, err
		}
	}
	digest.Sum(s.identity[:0])
	return s, nil
}

// resolveURLs returns what the URLs have in common, and their addresses.
func (c *Config) resolveURLs(expand func(string) (string, error)) (first endpoint, addresses []string, err error) {
	for _, text := range c.URLs {
		if text, err = expand(text); err != nil {
			return first, nil, err
		}
		e, err := parseURL(len(addresses), text)
		if err != nil {
			return first, nil, err
		}
		addresses = append(addresses, e.address)
		if len(addresses) == 1 {
			first = e
		}
		// Later URLs may leave out what the first one says.
		if (e.scheme && e.tls != first.tls) || !slices.Contains([]int{0, first.database}, e.database) ||
			cmp.Or(e.username, first.username) != first.username || cmp.Or(e.password, first.password) != first.password {
			return first, nil, fmt.Errorf("address %d differs from the first in scheme, user, password or database; all must belong to one store", len(addresses))
		}
	}
	if len(addresses) == 0 {
		return first, nil, errNoURL
	}
	return first, addresses, nil
}

// loadTLS also writes the certificates to seen, so that a reload picks up renewed ones.
func (c *Config) loadTLS(seen io.Writer) (*tls.Config, error) {
	config := &tls.Config{MinVersion: tls.VersionTLS12, ServerName: c.TLSServerName}
	if c.TLSCA != "" {
		pem, err := os.ReadFile(c.TLSCA)
		if err != nil {
			return nil, fmt.Errorf("tls_ca: %w", err)
		}
		config.RootCAs = x509.NewCertPool()
		if !config.RootCAs.AppendCertsFromPEM(pem) {
			return nil, fmt.Errorf("tls_ca: %s holds no certificate in PEM form", c.TLSCA)
		}
		fmt.Fprintf(seen, "%q", pem)
	}
	if (c.TLSCert == "") != (c.TLSKey == "") {
		return nil, errors.New("tls_cert and tls_key go together; give both or neither")
	}
	if c.TLSCert != "" {
		pair, err := tls.LoadX509KeyPair(c.TLSCert, c.TLSKey)
		if err != nil {
			return nil, fmt.Errorf("tls_cert and tls_key: %w", err)
		}
		config.Certificates = []tls.Certificate{pair}
		fmt.Fprintf(seen, "%q", pair.Certificate)
	}
	return config, nil
}

// endpoint is what a URL says.
type endpoint struct {
	address            string
	scheme, tls        bool
	database           int
	username, password string
}

// parseURL reads the URL at an index of the list. After the first, HOST:PORT alone will do.
// A URL may hold a password, so errors name it by its position.
func parseURL(index int, text string) (endpoint, error) {
	fail := func(problem string) (endpoint, error) {
		return endpoint{}, fmt.Errorf("address %d %s; write redis://HOST:PORT/DB, or rediss:// for TLS, and give a password on a line of its own", index+1, problem)
	}
	e := endpoint{scheme: strings.Contains(text, "://")}
	if !e.scheme && index > 0 {
		text = "redis://" + text
	}
	u, err := url.Parse(text)
	switch {
	case err != nil || u.Hostname() == "":
		return fail("is not a URL with a host")
	case !slices.Contains([]string{"redis", "rediss", "valkey", "valkeys"}, u.Scheme):
		return fail("has an unknown scheme")
	case strings.ContainsAny(text, "?#"):
		return fail(`has a "?" or "#"`)
	}
	port := cmp.Or(u.Port(), "6379")
	if number, err := strconv.ParseUint(port, 10, 16); err != nil || number == 0 {
		return fail("has a port outside 1 to 65535")
	}
	database, err := strconv.ParseUint(cmp.Or(strings.TrimPrefix(u.Path, "/"), "0"), 10, 31)
	if err != nil {
		return fail("has a database that is not a number")
	}
	e.address, e.database = net.JoinHostPort(u.Hostname(), port), int(database)
	e.tls = u.Scheme == "rediss" || u.Scheme == "valkeys"
	e.username = u.User.Username()
	e.password, _ = u.User.Password()
	return e, nil
}

const (
	// defaultTimeout outlasts one lost packet, which TCP sends again after 200 ms.
	defaultTimeout = "500ms"
	// longestTimeout keeps a frozen store from holding requests for long.
	longestTimeout = 10 * time.Second
)

func parseTimeout(text string) (time.Duration, error) {
	timeout, err := time.ParseDuration(cmp.Or(text, defaultTimeout))
	if err != nil || timeout < time.Millisecond || timeout > longestTimeout {
		return 0, fmt.Errorf("%.40q is not a time from 1ms to %s, such as 500ms", text, longestTimeout)
	}
	return timeout, nil
}

func parseOnError(text string) (OnError, error) {
	choice := cmp.Or(OnError(text), LimitLocally)
	if choice != LimitLocally && choice != AllowAll && choice != DenyAll {
		return "", fmt.Errorf("%.40q is not local, allow or deny", text)
	}
	return choice, nil
}

// Braces in a prefix would choose the Cluster slot.
var prefixForm = regexp.MustCompile(`^[\w.:-]{1,64}$`)

func parsePrefix(text string) (string, error) {
	text = cmp.Or(text, "caddy-limits")
	if !prefixForm.MatchString(text) {
		return "", fmt.Errorf("%.80q is not 1 to 64 letters, digits and the marks _ . : -", text)
	}
	return text, nil
}
