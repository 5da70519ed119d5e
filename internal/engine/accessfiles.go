package engine

import (
	"context"

	"go.uber.org/zap"

	"github.com/caddylimits/caddy-limits/internal/addrlist"
	"github.com/caddylimits/caddy-limits/internal/caddycompat"
	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/nginx"
)

// AccessFiles are the files that a config's access rules name, each read once.
type AccessFiles struct {
	// Live has the file= lists, by path.
	Live     map[string]*addrlist.Live
	included map[string]*AccessLines
}

// Include reads the allow and deny lines of the file that a rule includes.
func (c *Compiler) Include(rule *config.Rule) (*AccessLines, error) {
	f, logger := &c.Engine.Lists, c.Engine.logger
	if lines := f.included[rule.Include.Path]; lines != nil {
		return lines, nil
	}
	lines, warnings := &AccessLines{}, 0
	err := rule.Include.Each(rule.At, func(text string, allow bool, at nginx.Position) error {
		clients, warning, err := config.ParseClients(text)
		if err != nil {
			return err
		}
		if warning != "" && warnings < caddycompat.MostWarnings {
			warnings++
			logger.Warn(at.String() + ": " + warning)
		}
		lines.add(clients, AccessRule{allow, at})
		return nil
	})
	if f.included == nil {
		f.included = map[string]*AccessLines{}
	}
	f.included[rule.Include.Path] = lines
	return lines, err
}

// OpenList reads the list of a file= line.
func (c *Compiler) OpenList(path string, allow bool) (*addrlist.Live, error) {
	f, logger := &c.Engine.Lists, c.Engine.logger
	file := f.Live[path]
	if file == nil {
		var warnings []string
		var err error
		if file, warnings, err = addrlist.Open(path); err != nil {
			return nil, err
		}
		for _, warning := range warnings {
			logger.Warn(warning)
		}
		if f.Live == nil {
			f.Live = map[string]*addrlist.Live{}
		}
		f.Live[path] = file
	}
	if allow {
		return file, file.UseFor("allow")
	}
	return file, file.UseFor("deny")
}

// Watch follows the file= lists until ctx ends.
func (f *AccessFiles) Watch(ctx context.Context, logger *zap.Logger) {
	for path, file := range f.Live {
		go file.Watch(ctx, func(entries int, err error) {
			if err != nil {
				logger.Error("keeping the last good list", zap.String("file", path), zap.Int("entries", entries), zap.Error(err))
			} else {
				logger.Info("list reloaded", zap.String("file", path), zap.Int("entries", entries))
			}
		})
	}
}
