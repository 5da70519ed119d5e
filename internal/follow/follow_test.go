package follow

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func write(t *testing.T, path, text string) string {
	t.Helper()
	must(t, os.WriteFile(path, []byte(text), 0o644))
	return path
}

func parseWords(text Text) (*[]string, error) {
	switch {
	case text.MayBeCut:
		return nil, ErrUnfinished
	case strings.Contains(text.Content, "<"):
		return nil, errors.New("not words")
	}
	return new(strings.Fields(text.Content)), nil
}

// watched is a file of words whose polls the test makes.
type watched struct {
	*watcher[[]string]
	t       *testing.T
	reports []string
}

func watch(t *testing.T, path string) *watched {
	t.Helper()
	file, err := Open(path, parseWords)
	must(t, err)
	w := &watched{t: t}
	w.watcher = file.newWatcher(func(err error) { w.reports = append(w.reports, fmt.Sprint(err)) })
	return w
}

// expect polls for a long while, and wants one report and those words in force.
func (w *watched) expect(report, words string) {
	w.t.Helper()
	for range 20 {
		w.poll()
	}
	if len(w.reports) != 1 || !strings.Contains(w.reports[0], report) {
		w.t.Errorf("reports %q, want one with %q", w.reports, report)
	}
	if got := *w.file.Current(); !slices.Equal(got, strings.Fields(words)) {
		w.t.Errorf("%q is in force, want %q", got, words)
	}
	w.reports = nil
}

func TestWrittenInPlaceOrRenamed(t *testing.T) {
	path := write(t, t.TempDir()+"/list", "a\n")
	w := watch(t, path)
	write(t, path, "b\nc\n") // before the first poll
	w.expect("<nil>", "b c")

	// Only its identity tells this file from the last.
	info, err := os.Stat(path)
	must(t, err)
	must(t, os.Chtimes(write(t, path+".new", "d\ne\n"), time.Time{}, info.ModTime()))
	must(t, os.Rename(path+".new", path))
	w.expect("<nil>", "d e")

	write(t, path, "f\ng\n")
	must(t, os.Chtimes(path, time.Time{}, info.ModTime().Add(-time.Hour)))
	w.expect("<nil>", "f g")
}

func TestSymlinkSwappedAsKubernetesDoes(t *testing.T) {
	dir := t.TempDir()
	publish := func(version, text string) {
		must(t, os.Mkdir(filepath.Join(dir, version), 0o755))
		write(t, filepath.Join(dir, version, "list"), text)
		must(t, os.Symlink(version, dir+"/..data_tmp"))
		must(t, os.Rename(dir+"/..data_tmp", dir+"/..data"))
	}
	publish("v1", "a\n")
	must(t, os.Symlink("..data/list", dir+"/list"))
	w := watch(t, dir+"/list")
	publish("v2", "b\n")
	w.expect("<nil>", "b")
}

func TestBadVersionsKeepTheLastGoodOne(t *testing.T) {
	path := write(t, t.TempDir()+"/list", "a\n")
	w := watch(t, path)
	loadedAt := w.file.LoadedAt()
	write(t, path, "b\n<html>\n")
	w.expect("not words", "a")
	write(t, path, "\x1f\x8b\x08")
	w.expect("unexpected EOF", "a")
	must(t, os.Remove(path))
	w.expect(path, "a")
	if w.file.LoadedAt() != loadedAt {
		t.Error("LoadedAt moved")
	}
	write(t, path, "c\n")
	w.expect("<nil>", "c")
}

func TestHalfWrittenFileIsNeverInForce(t *testing.T) {
	path := write(t, t.TempDir()+"/list", "a\n")
	w := watch(t, path)
	for lines := range 20 {
		write(t, path, strings.Repeat("b\n", lines))
		for range settlePolls {
			w.poll()
		}
	}
	w.expect("<nil>", strings.Repeat("b ", 19))
}

func TestLastLineWithoutALineBreak(t *testing.T) {
	path := write(t, t.TempDir()+"/list", "one\ntwo")
	w := watch(t, path)
	write(t, path, "zero\ntwo") // an edit further up
	w.expect("<nil>", "zero two")
	write(t, path, "one\ntw")
	w.expect("half written", "zero two")
	write(t, path, "zero\ntwo\nthree\nfo")
	w.expect("half written", "zero two three")
	must(t, os.Rename(write(t, path+".new", "five"), path))
	w.expect("<nil>", "five")

	must(t, os.Rename(path, path+".old"))
	w.poll()
	write(t, path, "si")
	w.expect("half written", "five")
}

func TestAppendedLinesCountWhileTheFileIsBusy(t *testing.T) {
	text := "a\n"
	path := write(t, t.TempDir()+"/list", text)
	w := watch(t, path)
	for range busyPolls {
		text += "b\n"
		write(t, path, text+"hal")
		w.poll()
	}
	if got := *w.file.Current(); !slices.Equal(got, strings.Fields(text)) {
		t.Errorf("%q is in force, reports %q", got, w.reports)
	}
}

func TestWatchABinaryFile(t *testing.T) {
	path := write(t, t.TempDir()+"/data", "old")
	file, err := OpenBinary(path, func(data []byte) (*[]byte, error) { return &data, nil })
	must(t, err)
	write(t, path, "\xff\xfe\r\n")
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	file.Watch(ctx, func(error) { cancel() })
	if got := string(*file.Current()); got != "\xff\xfe\r\n" {
		t.Errorf("got %q", got)
	}
}
