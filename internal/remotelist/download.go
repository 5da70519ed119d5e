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
	mostRedirects   = 5
)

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

func download(ctx context.Context, from *url.URL, known validators) (answer, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, from.String(), nil)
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
	client := http.Client{Timeout: downloadTimeout, CheckRedirect: checkRedirect}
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
	case len(earlier) > mostRedirects:
		return fmt.Errorf("more than %d redirects", mostRedirects)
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
