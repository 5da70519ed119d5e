package admin

import (
	"errors"
	"maps"
	"mime"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddylimits/caddy-limits/internal/app"
	"github.com/caddylimits/caddy-limits/internal/dashboard"
	"github.com/caddylimits/caddy-limits/internal/history"
)

// pages answers the requests that a dashboard has admitted.
type pages struct {
	runtime   *app.Runtime
	inventory func() *inventory

	// lookingUp has lookups take turns, since no limit applies to viewers.
	lookingUp sync.Mutex

	mu       sync.Mutex
	rendered map[pageID]renderedPage
}

type renderedPage struct {
	body  []byte
	until time.Time
}

func (p *pages) answer(w http.ResponseWriter, r *http.Request) ([]byte, error) {
	kind, _, _ := mime.ParseMediaType(r.Header.Get("Content-Type"))
	if r.Method == http.MethodPost && kind == "application/x-www-form-urlencoded" {
		return p.lookup(w, r)
	}
	if r.Method != http.MethodGet && r.Method != http.MethodHead {
		w.Header().Set("Allow", "GET, HEAD, POST")
		return nil, caddyhttp.Error(http.StatusMethodNotAllowed, errors.New("the dashboard is read-only"))
	}
	query := r.URL.Query()
	period, ok := history.ParsePeriod(query.Get("period"))
	focus := dashboard.Focus{Zone: query.Get("zone"), List: query.Get("list")}
	switch lists := []string{"", dashboard.QuotaList, dashboard.BanList, dashboard.BlockList}; {
	case !ok:
		return nil, caddyhttp.Error(http.StatusBadRequest, errors.New("the period is hour or day"))
	case !slices.Contains(lists, focus.List) || (focus.Zone != "" && (focus.List != "" || p.runtime.Engine.Zone(focus.Zone) == nil)):
		return nil, caddyhttp.Error(http.StatusNotFound, errors.New("the dashboard has no such zone or list"))
	}
	return p.page(pageID{period, focus})
}

// lookup takes the client from the body alone, since a URL is logged.
func (p *pages) lookup(w http.ResponseWriter, r *http.Request) ([]byte, error) {
	r.Body = http.MaxBytesReader(w, r.Body, 128<<10)
	if r.ParseForm() != nil { // its error may quote the key
		return nil, caddyhttp.Error(http.StatusBadRequest, errors.New("the body is not a form of up to 128 KiB"))
	}
	p.lookingUp.Lock()
	defer p.lookingUp.Unlock()
	return dashboard.RenderLookup(lookUp(p.runtime, p.inventory(), strings.TrimSpace(r.PostForm.Get("client"))))
}

// page renders a page, or returns a recent one. It takes a pass over every key, so however many
// people look and however large the zones are, it gets only a small share of one core.
func (p *pages) page(id pageID) ([]byte, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	inventory, began := p.inventory(), time.Now()
	maps.DeleteFunc(p.rendered, func(_ pageID, page renderedPage) bool { return !began.Before(page.until) })
	if page, recent := p.rendered[id]; recent {
		return page.body, nil
	}
	body, err := dashboard.Render(pictureOf(p.runtime, inventory, id))
	// During a flood, drawing mostly waits for a core. The page must still not grow old.
	const longestReuse = 30 * time.Second
	if err == nil {
		p.rendered[id] = renderedPage{body, time.Now().Add(min(20*time.Since(began), longestReuse))}
	}
	return body, err
}
