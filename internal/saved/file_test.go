package saved

import (
	"bytes"
	"compress/gzip"
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"testing"

	bolt "go.etcd.io/bbolt"
)

// withFile returns a process whose file has the content.
func withFile(t testing.TB, content []byte) *process {
	p := firstRun(t)
	must(t, os.MkdirAll(filepath.Dir(p.path), 0o700))
	must(t, os.WriteFile(p.path, content, 0o600))
	return p
}

// version1 returns a file that the first release wrote. It must never be written anew.
func version1(t testing.TB) []byte {
	if native.Uint16([]byte{1, 0}) != 1 {
		t.Skip("bbolt's files depend on the byte order, and this one is little-endian")
	}
	packed, err := os.ReadFile("testdata/version1.db.gz")
	must(t, err)
	reader, err := gzip.NewReader(bytes.NewReader(packed))
	must(t, err)
	content, err := io.ReadAll(reader)
	must(t, err)
	return content
}

func TestVersion1StillOpens(t *testing.T) {
	p := withFile(t, version1(t))
	p.now.Add(30 * minute)
	quota, log, rate := p.quota("quota"), p.sliding("log", hour), p.rate("rate")
	p.hold(quota, log, rate)
	p.expect(quota, 1, 1007, 0)
	p.expect(quota, 2, 0, 0) // reset
	p.expect(rate, 3, 0, day-30*minute)
	p.expect(rate, 4, 0, 0) // lifted
	p.expect(log, 5, 5, 0)
	p.now.Add(30 * minute)
	p.expect(log, 5, 3, 0)
}

// expectRefusal checks that the file stops a start, whether or not the config has a quota.
func (p *process) expectRefusal(want error) {
	p.t.Helper()
	before := p.bytes()
	_, quotaErr := p.tryOpen(p.quota("quota"))
	_, rateErr := p.tryOpen(p.rate("rate"))
	for _, err := range []error{quotaErr, rateErr} {
		if !errors.Is(err, want) || !strings.Contains(err.Error(), p.path) {
			p.t.Fatalf("got %v, want %v", err, want)
		}
	}
	if !bytes.Equal(before, p.bytes()) {
		p.t.Fatal("the file was changed")
	}
}

func TestFilesThatAreRefusedUntouched(t *testing.T) {
	good := version1(t)
	for name, content := range map[string][]byte{
		"empty":     {},
		"text":      []byte("quotas\n"),
		"zeros":     make([]byte, len(good)),
		"one page":  good[:4096],
		"cut short": good[:3*4096],
	} {
		t.Run(name, func(t *testing.T) { withFile(t, content).expectRefusal(errDamaged) })
	}
	quota := []byte("window:quota")
	for name, c := range map[string]struct {
		edit func(*bolt.Tx) error
		want error
	}{
		"newer": {func(tx *bolt.Tx) error {
			return tx.Bucket(metaBucket).Put(versionKey, []byte(strconv.Itoa(formatVersion+1)))
		}, errNewer},
		"someone else's": {func(tx *bolt.Tx) error { return tx.DeleteBucket(metaBucket) }, errDamaged},
		"no index":       {func(tx *bolt.Tx) error { return tx.Bucket(metaBucket).Delete(indexKey) }, errDamaged},
		"lost zone":      {func(tx *bolt.Tx) error { return tx.DeleteBucket(quota) }, errDamaged},
		"lost batch":     {func(tx *bolt.Tx) error { return tx.Bucket(quota).Delete(batchKey(1)) }, errDamaged},
		"misplaced batch": {func(tx *bolt.Tx) error {
			return tx.Bucket(quota).Put(batchKey(1), bytes.Clone(tx.Bucket(quota).Get(batchKey(0))))
		}, errDamaged},
	} {
		t.Run(name, func(t *testing.T) {
			p := withFile(t, good)
			db, err := bolt.Open(p.path, 0o600, nil)
			must(t, err)
			must(t, errors.Join(db.Update(c.edit), db.Close()))
			p.expectRefusal(c.want)
		})
	}
}

// Whatever is damaged, the file is either refused or gives every count and can be written.
func TestDamageIsNeverSilent(t *testing.T) {
	const keys, rounds = 300, 12
	p := firstRun(t)
	z := p.held(p.quota("quota"))
	for round := range rounds {
		for n := range keys {
			p.charge(z, n, 1)
		}
		p.journals[z.ID].stale = round == 4 // leaves free pages
		p.flush()
	}
	var used int
	pageSize := p.file.db.Info().PageSize
	must(t, p.file.db.View(func(tx *bolt.Tx) error { used = int(tx.Size()); return nil }))
	p.kill()
	good, random, refused := p.bytes(), rand.New(rand.NewPCG(3, 4)), 0

	const trials = 1200
	for trial := range trials {
		content := bytes.Clone(good)
		page := content[trial%(used/pageSize)*pageSize:][:pageSize]
		switch random.IntN(8) {
		case 0:
			clear(page)
		case 1:
			copy(page, good[random.IntN(used/pageSize)*pageSize:])
		case 2:
			page[random.IntN(pageSize)] ^= 1 << random.IntN(8)
		default: // where the structure is
			page[random.IntN(96)] ^= 1 << random.IntN(8)
		}
		if bytes.Equal(content[:pageSize], content[pageSize:2*pageSize]) {
			continue // a whole and valid earlier state, like a restored backup
		}
		must(t, os.WriteFile(p.path, content, 0o600))
		p := newProcess(t, p.path, noon)
		z := p.quota("quota")
		if _, err := p.tryOpen(z); err != nil {
			refused++
			if !errors.Is(err, errDamaged) && !errors.Is(err, errNewer) || !bytes.Equal(content, p.bytes()) {
				t.Fatalf("trial %d: %v", trial, err)
			}
			continue
		}
		p.file.db.NoSync = true
		p.charge(z, keys, 1)
		p.flush()
		p = p.restart(0)
		z = p.held(p.quota("quota"))
		for n := range keys {
			p.expect(z, n, rounds, 0)
		}
		p.kill()
	}
	if refused < trials/10 {
		t.Errorf("only %d files were refused", refused)
	}
}

func TestAFileThatIsHarmedWhileOpen(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("Windows protects an open file")
	}
	for _, cut := range []int64{-1, 0, 2} {
		p := firstRun(t)
		z := p.held(p.quota("q"))
		p.charge(z, 1, 5)
		p.flush()
		if cut >= 0 {
			must(t, os.Truncate(p.path, cut*int64(p.file.db.Info().PageSize)))
			for range 2 {
				p.charge(z, 2, 1)
				if err := p.save(); !errors.Is(err, errDamaged) {
					t.Fatalf("cut to %d pages: %v", cut, err)
				}
			}
		}
		must(t, os.RemoveAll(filepath.Dir(p.path)))
		p.flush()
		p.expectLogs("moved or deleted", 1)
		p = p.restart(0)
		p.expect(p.held(p.quota("q")), 1, 5, 0)
	}
}

func FuzzOpen(f *testing.F) {
	good := version1(f)
	f.Add(uint16(0), []byte{})
	f.Add(uint16(4096+40), []byte{0xff})
	f.Add(uint16(2*4096+10), []byte{0xff, 0xff, 0xff, 0xff, 0xff, 0xff})
	f.Fuzz(func(t *testing.T, at uint16, patch []byte) {
		content := bytes.Clone(good)
		copy(content[int(at)%len(content):], patch)
		p := withFile(t, content)
		z := p.quota("quota")
		if _, err := p.tryOpen(z); err == nil {
			p.expect(z, 1, 1007, 0)
		} else if !bytes.Equal(content, p.bytes()) {
			t.Fatal("a refused file was changed")
		}
	})
}
