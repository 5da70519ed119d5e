// Package geoip2 looks addresses up in a MaxMind DB file, and spells the values as nginx's geoip2 module does.
package geoip2

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/oschwald/maxminddb-golang/v2"

	"github.com/caddylimits/caddy-limits/internal/follow"
)

// Path leads to a value in a record. Each step is a key of a map or an index of an array.
type Path []string

func (p Path) String() string { return strings.Join(p, " ") }

// Database follows a file. It is safe for concurrent use.
type Database struct {
	file *follow.File[version]
}

// version is held in memory and not mapped, because overwriting a mapped file crashes the process.
type version struct {
	reader *maxminddb.Reader
	// absent is the paths that lead to no value in the records that were tried.
	absent []Path
}

// Open reads a database. paths are those that will be looked up.
func Open(name string, paths []Path) (*Database, error) {
	var inForce *version
	file, err := follow.OpenBinary(name, func(data []byte) (*version, error) {
		reader, err := maxminddb.OpenBytes(data)
		if err != nil {
			return nil, fmt.Errorf("%s: not a whole MaxMind DB file (unpack an archive first): %w", name, err)
		}
		v := &version{reader: reader}
		if v.absent, err = absentPaths(reader, paths); err != nil {
			return nil, fmt.Errorf("%s: %w", name, err)
		}
		// With a database of another kind, every client would get the defaults.
		if inForce != nil && len(v.absent) == len(paths) && len(inForce.absent) < len(paths) {
			return nil, fmt.Errorf("%s: the new version, of type %q, has no %q", name, reader.Metadata.DatabaseType, paths[0])
		}
		inForce = v
		return v, nil
	})
	return &Database{file}, err
}

// absentPaths tries the paths on the first records, which takes a bounded time.
func absentPaths(reader *maxminddb.Reader, paths []Path) ([]Path, error) {
	const maxRecords = 50_000
	absent, tried := slices.Clone(paths), 0
	for record := range reader.Networks() {
		err := record.Err()
		absent = slices.DeleteFunc(absent, func(path Path) bool {
			var found bool
			if err == nil {
				_, found, err = appendValue(nil, record, path)
			}
			return found
		})
		tried++
		if err != nil || len(absent) == 0 || tried == maxRecords {
			return absent, err
		}
	}
	return absent, nil
}

// Absent returns the paths that seem to be in no record, and so may be misspelt.
func (d *Database) Absent() []Path { return d.file.Current().absent }

// Append appends the value at path in the address's record, if there is one. An error means a damaged file.
func (d *Database) Append(dst []byte, address netip.Addr, path Path) (_ []byte, found bool, _ error) {
	reader := d.file.Current().reader
	if !address.IsValid() || address.Is6() && reader.Metadata.IPVersion == 4 {
		return dst, false, nil
	}
	return appendValue(dst, reader.Lookup(address), path)
}

// BuiltAt returns when the database in force was made.
func (d *Database) BuiltAt() time.Time { return d.file.Current().reader.Metadata.BuildTime() }

// LoadedAt returns when the database in force was read.
func (d *Database) LoadedAt() time.Time { return d.file.LoadedAt() }

// Path returns the file's path.
func (d *Database) Path() string { return d.file.Path() }

// Watch follows the file until ctx ends. See follow.File.Watch.
func (d *Database) Watch(ctx context.Context, report func(error)) { d.file.Watch(ctx, report) }
