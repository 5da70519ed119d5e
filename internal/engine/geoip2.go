package engine

import (
	"context"
	"fmt"

	"go.uber.org/zap"

	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/geoip2"
	"github.com/caddylimits/caddy-limits/internal/variables"
)

// openGeoIP2 reads the databases of the geoip2 blocks, and returns their variables.
func (e *Engine) openGeoIP2(global *config.Global) (defined []variables.GeoIP2, _ error) {
	for _, block := range global.GeoIP2 {
		var paths []geoip2.Path
		for _, v := range block.Variables {
			if err := v.Check(); err != nil {
				return nil, v.At.Errorf("$%s: %w", v.Name, err)
			}
			if v.Metadata == "" {
				paths = append(paths, v.Path)
			}
		}
		database, err := geoip2.Open(block.Path, paths)
		if err != nil {
			return nil, block.At.Errorf("geoip2: %w", err)
		}
		// It is no error, because nginx loads a block that asks a country database for cities.
		for _, path := range database.Absent() {
			e.logger.Warn(fmt.Sprintf("%s: geoip2: %s seems to have no %q, so that variable will have its default", block.At, block.Path, path))
		}
		e.Lists.databases = append(e.Lists.databases, database)
		for _, v := range block.Variables {
			address := config.Geo{Address: v.Source}
			if v.Source == "" {
				address.Proxies, address.ProxyRecursive = global.GeoIP2Proxies, global.GeoIP2ProxyRecursive
			}
			defined = append(defined, variables.GeoIP2{GeoIP2Variable: v, Database: database, Address: address})
		}
	}
	return defined, nil
}

func watchDatabase(ctx context.Context, database *geoip2.Database, logger *zap.Logger) {
	logger = logger.With(zap.String("file", database.Path()))
	database.Watch(ctx, func(err error) {
		if err != nil {
			logger.Error("keeping the last good database", zap.Error(err))
		} else {
			logger.Info("database reloaded", zap.Time("built", database.BuiltAt()))
		}
	})
}
