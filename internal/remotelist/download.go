package remotelist

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/caddylimits/caddy-limits/internal/follow"
	"github.com/caddylimits/caddy-limits/internal/textfile"
)

const (
	downloadTimeout = 2 * time.Minute
	maxRedirects    = 5
)

// newTransport keeps no connection. HTTP/2 would send each retry down the one that has stalled.
func newTransport() *http.Transport {
	return &http.Transport{Proxy: http.ProxyFromEnvironment, ForceAttemptHTTP2: true, DisableKeepAlives: true}
}

// validators are what lets a server answer that nothing has changed.
type validators struct {
	ETag         string `json:"etag,omitempty"`
	LastModified string `json:"last_modified,omitempty"`
}

// answer is what a server gave.
type answer struct {
	validators
	text        follow.Text
	notModified bool
}

// download asks for the list once, under the time limit.
func (l *List) download(ctx context.Context, known validators) (answer, error) {
	ctx, cancel := context.WithTimeout(ctx, l.timeout)
	defer cancel()
	got, err := l.get(ctx, known)
	if err != nil && errors.Is(ctx.Err(), context.DeadlineExceeded) {
		err = fmt.Errorf("the download took over %s", l.timeout)
	}
	return got, err
}

func (l *List) get(ctx context.Context, known validators) (answer, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, l.config.URL.String(), nil)
	if err != nil {
		return answer{}, withoutURL(err)
	}
	request.Header.Set("User-Agent", "caddy-limits")
	if known.ETag != "" {
		request.Header.Set("If-None-Match", known.ETag)
	}
	if known.LastModified != "" {
		request.Header.Set("If-Modified-Since", known.LastModified)
	}
	client := http.Client{Transport: l.transport, CheckRedirect: checkRedirect}
	response, err := client.Do(request)
	if err != nil {
		return answer{}, withoutURL(err)
	}
	defer response.Body.Close()
	if response.StatusCode == http.StatusNotModified && known != (validators{}) {
		return answer{notModified: true}, nil
	}
	if response.StatusCode != http.StatusOK {
		return answer{}, fmt.Errorf("the server answered with status %d", response.StatusCode)
	}
	text, err := textfile.ReadAllUnzipped(response.Body, max(response.ContentLength, 0))
	// A body that ends where the connection does may have been cut off with it.
	framed := response.ContentLength >= 0 || len(response.TransferEncoding) > 0 || response.ProtoMajor > 1 || response.Uncompressed
	return answer{
		validators: validators{response.Header.Get("ETag"), response.Header.Get("Last-Modified")},
		text:       follow.Text{Content: text, MayBeCut: !framed && !strings.HasSuffix(text, "\n")},
	}, err
}

// checkRedirect lets plain HTTP lead only to the server that the config names. So a list's
// server can neither take the encryption away nor send Caddy to a local service such as its admin API.
func checkRedirect(next *http.Request, earlier []*http.Request) error {
	next.Header.Del("Referer") // the URL may hold a token
	last := earlier[len(earlier)-1].URL
	switch {
	case len(earlier) > maxRedirects:
		return fmt.Errorf("more than %d redirects", maxRedirects)
	case next.URL.Scheme != "https" && (last.Scheme == "https" || next.URL.Host != last.Host):
		return fmt.Errorf("a redirect to %s, which is not HTTPS; if that is meant, write it in url=", Name(next.URL))
	}
	return nil
}

// withoutURL keeps a token in the URL out of the log.
func withoutURL(err error) error {
	if wrapper, ok := errors.AsType[*url.Error](err); ok {
		return wrapper.Err
	}
	return err
}
