// Package remotelist keeps an address list up to date with a URL, and its last good copy on disk.
package remotelist

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"net/http"
	"net/url"
	"sync/atomic"
	"time"

	"github.com/caddylimits/caddy-limits/internal/addrlist"
	"github.com/caddylimits/caddy-limits/internal/follow"
)

// A failed download is tried again after firstRetry, then after twice as long each time.
const (
	firstRetry   = 5 * time.Second
	longestRetry = time.Hour
)

// Config says what to download.
type Config struct {
	URL     *url.URL
	Refresh time.Duration
	Options addrlist.Options
	// CopyPath is where the last good download is kept.
	CopyPath string
}

// List is a downloaded list. It is empty until it has a copy or a download. It is safe for concurrent use.
type List struct {
	config    Config
	transport *http.Transport
	timeout   time.Duration // of one download
	current   atomic.Pointer[version]
}

// version is one good download.
type version struct {
	set *addrlist.Set
	validators
	// checked is when the server last gave or confirmed it. It is zero before the first download.
	checked time.Time
	saved   bool
}

// Open starts from the saved copy, if there is one. It makes no request and writes nothing.
// With an error, which says why the copy is unusable, the list is empty but can be used.
func Open(config Config) (*List, error) {
	l := &List{config: config, transport: newTransport(), timeout: downloadTimeout}
	l.current.Store(&version{set: &addrlist.Set{}})
	copied, err := l.readCopy()
	if err == nil {
		l.current.Store(copied)
	} else if !errors.Is(err, fs.ErrNotExist) {
		return l, err
	}
	return l, nil
}

// Inherit takes over what the same list of an earlier config has in force but could not save.
func (l *List) Inherit(earlier *List) {
	if v := earlier.current.Load(); !v.saved && !v.checked.IsZero() {
		l.current.Store(v)
	}
}

// RefreshAtLeastEvery serves a second line that names the same list. Call it before Watch.
func (l *List) RefreshAtLeastEvery(interval time.Duration) {
	l.config.Refresh = min(l.config.Refresh, interval)
}

// Current returns the addresses in force. It never waits for a download.
func (l *List) Current() *addrlist.Set { return l.current.Load().set }

// LoadedAt returns when the server last gave or confirmed the list, or the zero time.
func (l *List) LoadedAt() time.Time { return l.current.Load().checked }

// Name returns the URL without the parts that usually hold a secret.
func Name(u *url.URL) string {
	shown := url.URL{Scheme: u.Scheme, Host: u.Host, Path: u.Path, RawPath: u.RawPath}
	return shown.String()
}

// ErrNotSaved wraps the reason why a download that is in force has no copy on disk.
var ErrNotSaved = errors.New("the list is in force, but its copy could not be saved")

// Watch downloads the list whenever it is due, until ctx ends. It calls report after each
// download, unless the server says that nothing has changed.
func (l *List) Watch(ctx context.Context, report func(error)) {
	wait, retry := min(l.config.Refresh-time.Since(l.LoadedAt()), l.config.Refresh), firstRetry
	if l.LoadedAt().IsZero() {
		wait = 0
	}
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(jittered(wait)):
		}
		changed, err := l.update(ctx)
		if ctx.Err() != nil {
			return
		}
		if changed || err != nil {
			report(err)
		}
		if err == nil || changed {
			wait, retry = l.config.Refresh, firstRetry
		} else {
			wait, retry = min(retry, l.config.Refresh), min(2*retry, longestRetry)
		}
	}
}

// jittered takes up to a tenth off a wait, so that servers that started together do not ask together.
func jittered(wait time.Duration) time.Duration {
	return wait - rand.N(max(wait/10, 1)) //nolint:gosec // nothing depends on its being unguessable
}

// update downloads the list once, and puts it in force if it is good.
func (l *List) update(ctx context.Context) (changed bool, err error) {
	inForce := l.current.Load()
	var known validators
	if inForce.saved { // otherwise the text is needed again, to save it
		known = inForce.validators
	}
	got, err := l.download(ctx, known)
	if err != nil {
		return false, fmt.Errorf("%s: %w", Name(l.config.URL), err)
	}
	if got.notModified {
		l.current.Store(&version{inForce.set, known, time.Now(), l.touchCopy() == nil})
		return false, nil
	}
	set, err := l.parse(got.text)
	if err != nil {
		return false, err
	}
	if err := l.checkWidth(set, inForce); err != nil {
		return false, fmt.Errorf("%s: %w", Name(l.config.URL), err)
	}
	err = l.writeCopy(got)
	l.current.Store(&version{set, got.validators, time.Now(), err == nil})
	if err != nil {
		return true, fmt.Errorf("%w: %w", ErrNotSaved, err)
	}
	return true, nil
}

func (l *List) parse(text follow.Text) (*addrlist.Set, error) {
	set, err := addrlist.Parse(Name(l.config.URL), text, l.config.Options)
	if errors.Is(err, addrlist.ErrEmpty) || err == nil && set.Len() == 0 {
		return nil, fmt.Errorf("%s: the download holds no address", Name(l.config.URL))
	}
	return set, err
}

// A download may be maxGrowth times as wide as the last, and a little more, which lets a short list grow.
const (
	maxGrowth = 4
	spareIPv4 = 1 << 12 // addresses: a /20
	spareIPv6 = 1 << 32 // /64 networks: a /32
)

// checkWidth refuses a list that has suddenly taken in much of the Internet, as one wrong mask makes it.
func (l *List) checkWidth(set *addrlist.Set, inForce *version) error {
	ipv4, ipv6 := set.Width()
	if ipv4 >= 1<<31 || ipv6 >= 1<<64 {
		return errors.New("the download holds half of IPv4 or all of IPv6; if that is meant, save it and use file=")
	}
	if inForce.checked.IsZero() {
		return nil
	}
	oldIPv4, oldIPv6 := inForce.set.Width()
	const message = "the download is much wider than the list in force, with %.0f %s instead of %.0f; if that is right, delete %s and restart Caddy or reload it with --force"
	switch {
	case ipv4 > maxGrowth*oldIPv4+spareIPv4:
		return fmt.Errorf(message, ipv4, "IPv4 addresses", oldIPv4, l.config.CopyPath)
	case ipv6 > maxGrowth*oldIPv6+spareIPv6:
		return fmt.Errorf(message, ipv6, "IPv6 /64 networks", oldIPv6, l.config.CopyPath)
	}
	return nil
}
