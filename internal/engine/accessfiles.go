package engine

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyserver/caddy/v2"
	"go.uber.org/zap"

	"github.com/caddylimits/caddy-limits/internal/addrlist"
	"github.com/caddylimits/caddy-limits/internal/caddycompat"
	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/geoip2"
	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/remotelist"
)

// firstDownloadWait is how long a start waits for lists that have never been downloaded.
const firstDownloadWait = 2 * time.Second

// AccessFiles are the lists, included files and databases that a config names, each read once.
type AccessFiles struct {
	live      map[listID]*LiveList
	included  map[config.Include]*AccessLines
	databases []*geoip2.Database
}

// listID is all that decides a list's content.
type listID struct{ source, pick, verb string }

// LiveList is the list of a file= or url= line.
type LiveList struct {
	listSource
	// Name is the path, or the URL without its secrets, and any pick=.
	Name string
	// Path is empty for a URL.
	Path string

	failure atomic.Pointer[listFailure]
}

type listFailure struct {
	err error
	at  time.Time
}

// Failure returns why the last attempt to read the list failed, or nil.
func (l *LiveList) Failure() error {
	// A server that confirms the list in force is not reported, but renews LoadedAt.
	if failure := l.failure.Load(); failure != nil && !failure.at.Before(l.LoadedAt()) {
		return failure.err
	}
	return nil
}

type listSource interface {
	Current() *addrlist.Set
	// LoadedAt is zero for a list that has not been downloaded.
	LoadedAt() time.Time
	Watch(ctx context.Context, report func(error))
}

// Include reads the allow and deny lines of the file that a rule includes.
func (c *Compiler) Include(rule *config.Rule) (*AccessLines, error) {
	f, logger := &c.Engine.Lists, c.Engine.logger
	if lines := f.included[*rule.Include]; lines != nil {
		return lines, nil
	}
	lines, warnings := &AccessLines{}, 0
	err := rule.Include.Each(rule.At, func(clients config.Clients, allow bool, at nginx.Position, warning string) {
		if warning != "" && warnings < caddycompat.MostWarnings {
			warnings++
			logger.Warn(at.String() + ": " + warning)
		}
		lines.add(clients, AccessRule{Allow: allow, At: at})
	})
	lines.ranges.Seal()
	if f.included == nil {
		f.included = map[config.Include]*AccessLines{}
	}
	f.included[*rule.Include] = lines
	return lines, err
}

// OpenList reads the list of a file= line, or the saved copy of a url= line's.
func (c *Compiler) OpenList(named *config.List) (_ *LiveList, err error) {
	f := &c.Engine.Lists
	id := listID{named.Path, named.PickText, named.Options.Verb}
	list := &LiveList{Name: named.Path, Path: named.Path}
	if named.URL != nil {
		id.source, list.Name = named.URL.String(), remotelist.Name(named.URL)
	}
	if named.PickText != "" {
		list.Name += " pick=" + named.PickText
	}
	if earlier := f.live[id]; earlier != nil {
		if remote, ok := earlier.listSource.(*remotelist.List); ok {
			remote.RefreshAtLeastEvery(named.Refresh)
		}
		return earlier, nil
	}
	if named.URL != nil {
		list.listSource = c.openRemoteList(named, id)
	} else if list.listSource, err = addrlist.Open(named.Path, named.Options); err != nil {
		return nil, err
	}
	for _, warning := range list.Current().Warnings() {
		c.Engine.logger.Warn(warning)
	}
	if f.live == nil {
		f.live = map[listID]*LiveList{}
	}
	f.live[id] = list
	return list, nil
}

func (c *Compiler) openRemoteList(named *config.List, id listID) *remotelist.List {
	digest := sha256.Sum256(fmt.Appendf(nil, "%q %q %q", id.source, id.pick, id.verb))
	copyPath := filepath.Join(caddy.AppDataDir(), "limits", "lists", fmt.Sprintf("%x", digest[:16]))
	list, err := remotelist.Open(remotelist.Config{URL: named.URL, Refresh: named.Refresh, Options: named.Options, CopyPath: copyPath})
	if err != nil {
		c.Warn(fmt.Errorf("the saved copy of %s cannot be used: %w", remotelist.Name(named.URL), err))
	}
	return list
}

// All returns the file= and url= lists, sorted by name.
func (f *AccessFiles) All() []*LiveList {
	return slices.SortedFunc(maps.Values(f.live), func(a, b *LiveList) int {
		return cmp.Or(cmp.Compare(a.Name, b.Name), a.LoadedAt().Compare(b.LoadedAt()))
	})
}

// Inherit takes over the downloads that the running config could not save. Call it before Watch.
func (f *AccessFiles) Inherit(running *AccessFiles) {
	for id, list := range f.live {
		if remote, ok := list.listSource.(*remotelist.List); ok && running.live[id] != nil {
			if earlier, ok := running.live[id].listSource.(*remotelist.List); ok {
				remote.Inherit(earlier)
			}
		}
	}
}

// Watch follows the lists and databases until ctx ends. It waits a moment for lists that have
// no saved copy, so that the first requests usually meet them too.
func (f *AccessFiles) Watch(ctx context.Context, logger *zap.Logger) {
	for _, database := range f.databases {
		go watchDatabase(ctx, database, logger)
	}
	waiting, stop := context.WithTimeout(ctx, firstDownloadWait)
	defer stop()
	var firstReports []chan struct{}
	for _, list := range f.live {
		reported := make(chan struct{})
		if list.LoadedAt().IsZero() {
			firstReports = append(firstReports, reported)
		}
		noteReport := sync.OnceFunc(func() { close(reported) })
		go list.Watch(ctx, func(err error) {
			list.report(logger, err)
			noteReport()
		})
	}
	for _, reported := range firstReports {
		select {
		case <-reported:
		case <-waiting.Done():
		}
	}
}

func (l *LiveList) report(logger *zap.Logger, err error) {
	if !errors.Is(err, remotelist.ErrNotSaved) {
		l.failure.Store(&listFailure{err, time.Now()})
	}
	source := zap.String("file", l.Name)
	if l.Path == "" {
		source.Key = "url"
	}
	logger = logger.With(source, zap.Int("entries", l.Current().Len()), zap.Error(err))
	switch {
	case err == nil:
		logger.Info("list reloaded")
	case errors.Is(err, remotelist.ErrNotSaved):
		logger.Error("list reloaded, but not saved")
	case l.LoadedAt().IsZero():
		logger.Error("list not downloaded yet, so its line matches no client")
	default:
		logger.Error("keeping the last good list")
	}
}
