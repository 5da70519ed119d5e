package saved

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"strconv"
	"time"

	bolt "go.etcd.io/bbolt"

	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// formatVersion must rise with any change that an older release would misread.
const formatVersion = 2

// Besides this bucket there is one for each zone, named by its ID.
var (
	metaBucket = []byte("meta")
	versionKey = []byte("version")
	indexKey   = []byte("zones")
)

// extent is what the file holds of a zone.
type extent struct {
	// The zone's batches are numbered from First to just before Next.
	First uint64 `json:"first"`
	Next  uint64 `json:"next"`
	// Size is their bytes, and Snapshot those of the last whole snapshot.
	Size     int64 `json:"size"`
	Snapshot int64 `json:"snapshot"`
	// Expires is the wall clock's time from which none of them matters.
	Expires clock.Time `json:"expires"`
	// Origin is one more than the zone's zone.Origin. Version 1 has none.
	Origin zone.Origin `json:"origin,omitempty"`
}

func (e extent) empty() bool { return e.First == e.Next }

// change gives a zone a new extent, which ends with the batches.
type change struct {
	extent
	batches [][]byte
}

// file is the open file, locked against other processes.
type file struct {
	db    *bolt.DB
	info  fs.FileInfo
	index map[string]extent
	// broken is set once bbolt has panicked, after which it may hold its own locks for ever.
	broken error
}

// createFile makes a file with no zones, unless there is one. The file appears whole or not at
// all, so an empty or short one is always damage.
func createFile(path string) error {
	if _, err := os.Stat(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	draft, err := os.CreateTemp(filepath.Dir(path), filepath.Base(path)+".new*")
	if err != nil {
		return err
	}
	draft.Close()
	defer os.Remove(draft.Name())
	db, err := bolt.Open(draft.Name(), 0o600, nil)
	if err != nil {
		return err
	}
	err = db.Update(func(tx *bolt.Tx) error {
		if _, err := tx.CreateBucket(metaBucket); err != nil {
			return err
		}
		return putIndex(tx, map[string]extent{})
	})
	if err := errors.Join(err, db.Close()); err != nil {
		return err
	}
	defer syncFolder(filepath.Dir(path))
	// Unlike a rename, a link cannot replace the file of a Caddy that was quicker.
	if err := os.Link(draft.Name(), path); err == nil || errors.Is(err, fs.ErrExist) {
		return nil
	}
	return os.Rename(draft.Name(), path) // the file system has no links
}

// syncFolder makes a new name outlast a power cut, on the systems that need and allow that.
func syncFolder(path string) {
	if folder, err := os.Open(path); err == nil {
		_ = folder.Sync()
		folder.Close()
	}
}

// openFile checks all of the file before anything can write to it. It waits so long for
// another process to let go.
func openFile(path string, wait time.Duration) (*file, error) {
	if err := inspect(path, wait); err != nil {
		return nil, damaged(err)
	}
	f, _, err := openBolt(path, bolt.Options{Timeout: wait})
	if err != nil {
		return nil, damaged(err)
	}
	f.db.AllocSize = 1 << 20
	if err := f.view(f.readIndex); err != nil {
		f.close()
		return nil, damaged(err)
	}
	return f, nil
}

func openBolt(path string, options bolt.Options) (f *file, raw *os.File, err error) {
	f = new(file)
	options.Timeout = max(options.Timeout, time.Nanosecond) // 0 would be for ever
	options.OpenFile = func(name string, flag int, mode fs.FileMode) (_ *os.File, err error) {
		if raw, err = os.OpenFile(name, flag&^os.O_CREATE, mode); err != nil {
			return nil, err
		}
		f.info, err = raw.Stat()
		if err == nil && f.info.Size() == 0 {
			err = errors.New("it is empty") // and bbolt would start afresh in it
		}
		return raw, err
	}
	err = guard(func() (err error) {
		f.db, err = bolt.Open(path, 0o600, &options)
		return err
	})
	return f, raw, err
}

// inspect checks the file's pages and its version, without the right to write.
func inspect(path string, wait time.Duration) error {
	f, raw, err := openBolt(path, bolt.Options{Timeout: wait, ReadOnly: true})
	if err != nil {
		return err
	}
	defer f.db.Close()
	info, err := raw.Stat() // it may have grown while we waited
	if err != nil {
		return err
	}
	return f.view(func(tx *bolt.Tx) error {
		if err := checkPages(raw, info.Size(), int64(f.db.Info().PageSize)); err != nil {
			return err
		}
		var version int
		if meta := tx.Bucket(metaBucket); meta != nil {
			version, _ = strconv.Atoi(string(meta.Get(versionKey))) // 0 if it is no number
		}
		switch {
		case version > formatVersion:
			return fmt.Errorf("%w, in format version %d, and this one reads version %d", errNewer, version, formatVersion)
		case version < 1:
			return errors.New("it has no format version")
		}
		return nil
	})
}

func (f *file) view(read func(*bolt.Tx) error) error {
	return guard(func() error { return f.db.View(read) })
}

// readIndex also checks that every batch which the index names is whole.
func (f *file) readIndex(tx *bolt.Tx) error {
	text, whole := unseal(metaBucket, indexKey, tx.Bucket(metaBucket).Get(indexKey))
	if !whole || json.Unmarshal(text, &f.index) != nil || f.index == nil {
		return errors.New("the list of zones fails its checksum")
	}
	for id := range f.index {
		if err := f.eachBatch(tx, id, func([]byte) error { return nil }); err != nil {
			return err
		}
	}
	return nil
}

// read calls use with each of a zone's batches, oldest first.
func (f *file) read(id string, use func(batch []byte) error) error {
	if f.broken != nil {
		return f.broken
	}
	return damaged(f.view(func(tx *bolt.Tx) error { return f.eachBatch(tx, id, use) }))
}

func (f *file) eachBatch(tx *bolt.Tx, id string, use func(batch []byte) error) error {
	name, held := []byte(id), f.index[id]
	bucket := tx.Bucket(name)
	for n := held.First; n < held.Next; n++ {
		if bucket == nil {
			return fmt.Errorf("zone %s is missing", id)
		}
		batch, whole := unseal(name, batchKey(n), bucket.Get(batchKey(n)))
		if !whole {
			return fmt.Errorf("batch %d of zone %s is missing or fails its checksum", n, id)
		}
		if err := use(batch); err != nil {
			return err
		}
	}
	return nil
}

// write makes all the changes or none.
func (f *file) write(changes map[string]change) error {
	if f.broken != nil || len(changes) == 0 {
		return f.broken
	}
	index := maps.Clone(f.index)
	err := guard(func() error {
		return f.db.Update(func(tx *bolt.Tx) error {
			for id, c := range changes {
				if err := c.apply(tx, []byte(id)); err != nil {
					return err
				}
				index[id] = c.extent
				if c.empty() {
					delete(index, id)
				}
			}
			return putIndex(tx, index)
		})
	})
	if err == nil {
		f.index = index
	} else if errors.Is(err, errDamaged) {
		f.broken = err
	}
	return err
}

func (c change) apply(tx *bolt.Tx, name []byte) error {
	bucket, err := tx.CreateBucketIfNotExists(name)
	if err != nil {
		return err
	}
	if c.empty() {
		return tx.DeleteBucket(name)
	}
	if oldest, _ := bucket.Cursor().First(); oldest != nil {
		for n := binary.BigEndian.Uint64(oldest); n < c.First; n++ {
			if err := bucket.Delete(batchKey(n)); err != nil {
				return err
			}
		}
	}
	bucket.FillPercent = 1 // nothing is ever put between two batches
	for i, batch := range c.batches {
		key := batchKey(c.Next - uint64(len(c.batches)-i))
		if err := bucket.Put(key, seal(name, key, batch)); err != nil {
			return err
		}
	}
	return nil
}

// putIndex also marks the file with this version of the format, which includes all of version 1.
func putIndex(tx *bolt.Tx, index map[string]extent) error {
	text, err := json.Marshal(index)
	if err != nil {
		return err
	}
	meta := tx.Bucket(metaBucket)
	return errors.Join(meta.Put(versionKey, []byte(strconv.Itoa(formatVersion))), meta.Put(indexKey, seal(metaBucket, indexKey, text)))
}

// isAt reports whether the file is still at its path. What is written to a deleted one is lost.
func (f *file) isAt(path string) bool {
	info, err := os.Stat(path)
	if err != nil {
		return !errors.Is(err, fs.ErrNotExist)
	}
	return os.SameFile(info, f.info)
}

// close cannot lose anything, since each write is synced.
func (f *file) close() {
	if f.broken != nil {
		go f.db.Close()
	} else {
		f.db.Close()
	}
}

func batchKey(n uint64) []byte { return binary.BigEndian.AppendUint64(nil, n) }

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// checksum covers where a value is as well as what it is.
func checksum(bucket, key, content []byte) []byte {
	var sum uint32
	for _, part := range [][]byte{bucket, key, content} {
		sum = crc32.Update(sum, castagnoli, part)
	}
	return binary.BigEndian.AppendUint32(nil, sum)
}

func seal(bucket, key, content []byte) []byte {
	return append(content, checksum(bucket, key, content)...)
}

func unseal(bucket, key, value []byte) (content []byte, whole bool) {
	content = value[:max(0, len(value)-crc32.Size)]
	return content, bytes.Equal(value[len(content):], checksum(bucket, key, content))
}
