package follow

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"time"
)

const (
	// pollInterval is how often a file is looked at. A poll costs
	// one stat, and unlike change notifications it follows renames and symlinks
	// at any depth and works on network and container mounts.
	pollInterval = 250 * time.Millisecond

	// settlePolls is for how many polls a file must stay as it is to be read.
	settlePolls = 3

	// busyPolls is how often a file that will not settle is read for appended lines.
	busyPolls = 6
)

// Watch reads the file again whenever it has changed and settled, until ctx ends. It calls
// report once for each change: with nil, or with the reason why the last good version was kept.
func (f *File[T]) Watch(ctx context.Context, report func(error)) {
	w := f.newWatcher(report)
	ticker := time.NewTicker(pollInterval)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
			w.poll()
		}
	}
}

type watcher[T any] struct {
	file   *File[T]
	report func(error)

	latest       fileState
	inPlace      bool // latest did not arrive whole, by a rename
	pending      bool // latest has yet to be read
	reported     bool // that latest cannot be read
	quietPolls   int  // since latest was first seen
	pendingPolls int
}

func (f *File[T]) newWatcher(report func(error)) *watcher[T] {
	return &watcher[T]{file: f, report: report, latest: f.opened}
}

func (w *watcher[T]) poll() {
	if state := stat(w.file.path); state.equal(w.latest) {
		w.quietPolls++
	} else {
		w.inPlace = !state.replaces(w.latest)
		w.latest, w.pending, w.reported, w.quietPolls = state, true, false, 0
	}
	if !w.pending {
		return
	}
	w.pendingPolls++
	if w.quietPolls >= settlePolls {
		w.reload()
	} else if w.pendingPolls%busyPolls == 0 && w.file.adoptAppendedLines() {
		w.report(nil) // faults are reported once the file has settled
	}
}

func (w *watcher[T]) reload() {
	adopt, err := w.file.read(w.inPlace)
	switch {
	case !stat(w.file.path).equal(w.latest): // written to while it was read
	case err == nil:
		w.pending, w.pendingPolls = false, 0
		if err = adopt(); errors.Is(err, ErrUnfinished) {
			w.file.adoptAppendedLines()
		}
		w.report(err)
	case !errors.As(err, new(*fs.PathError)): // the content is at fault, such as broken gzip
		w.pending, w.pendingPolls = false, 0
		w.report(err)
	case !w.reported:
		// It stays pending: a lack of descriptors or of rights can pass with
		// no change to the file.
		w.reported = true
		w.report(err)
	}
}

// fileState tells one version of a file from another. info is nil if it is missing.
type fileState struct{ info os.FileInfo }

func stat(path string) fileState {
	info, err := os.Stat(path)
	if err != nil {
		return fileState{}
	}
	// Windows reads a file's identity on first use; later the path may name another.
	os.SameFile(info, info)
	return fileState{info}
}

func (s fileState) equal(other fileState) bool {
	if s.info == nil || other.info == nil {
		return s.info == nil && other.info == nil
	}
	return os.SameFile(s.info, other.info) && s.info.Size() == other.info.Size() && s.info.ModTime().Equal(other.info.ModTime())
}

// replaces reports whether one file has taken another's place with no gap seen, as by a rename.
func (s fileState) replaces(earlier fileState) bool {
	return s.info != nil && earlier.info != nil && !os.SameFile(s.info, earlier.info)
}
