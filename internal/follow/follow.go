// Package follow keeps what was parsed from a file up to date with that file. A version that is
// missing, faulty or still being written leaves the last good one in force.
package follow

import (
	"errors"
	"fmt"
	"hash/maphash"
	"os"
	"strings"
	"sync/atomic"
	"time"

	"github.com/caddylimits/caddy-limits/internal/textfile"
)

// MaxBinarySize is the largest file that OpenBinary reads.
const MaxBinarySize = 1 << 30

// ErrUnfinished is what a parser returns for a last line that it will not trust. See Text.MayBeCut.
var ErrUnfinished = errors.New("the last line may be only half written; end it with a line break")

// Text is one version of a text file.
type Text struct {
	Content string
	// MayBeCut is set if the file was written in place and ends, with no line break, in a line
	// that is new. Its writer may have stalled there. The parser must then return an error that
	// wraps ErrUnfinished, unless its format shows that the line is whole.
	MayBeCut bool
}

// File is the value parsed from a file's last good version. It is safe for concurrent use.
type File[T any] struct {
	path    string
	opened  fileState
	current atomic.Pointer[version[T]]

	// One of these is set.
	parseText   func(Text) (*T, error)
	parseBinary func([]byte) (*T, error)
}

// version is what one content of the file gave.
type version[T any] struct {
	value *T
	at    time.Time

	// The text is not kept, since it may be long.
	textLength int
	textHash   uint64
	lastLines  string
}

var textSeed = maphash.MakeSeed()

// Open reads a text file, which may be compressed with gzip. parse is called for this version,
// and by Watch for each later one. Its errors are passed on as they are, so they should name the file.
func Open[T any](path string, parse func(Text) (*T, error)) (*File[T], error) {
	return open(&File[T]{path: path, parseText: parse})
}

// OpenBinary is Open for a format that shows by itself whether a file is whole. parse may keep the bytes.
func OpenBinary[T any](path string, parse func([]byte) (*T, error)) (*File[T], error) {
	return open(&File[T]{path: path, parseBinary: parse})
}

func open[T any](f *File[T]) (*File[T], error) {
	f.opened = stat(f.path) // before the read, so that a change during it is noticed later
	adopt, err := f.read(false)
	if err == nil {
		err = adopt()
	}
	if err != nil {
		return nil, err
	}
	return f, nil
}

// Current returns the value in force. It never waits for a reload.
func (f *File[T]) Current() *T { return f.current.Load().value }

// LoadedAt returns when the value in force was read.
func (f *File[T]) LoadedAt() time.Time { return f.current.Load().at }

// Path returns the path that was opened.
func (f *File[T]) Path() string { return f.path }

// read reads the file. adopt parses what was read and puts it in force, unless it is faulty.
func (f *File[T]) read(inPlace bool) (adopt func() error, err error) {
	if f.parseBinary != nil {
		data, err := readBinary(f.path)
		return func() error { return f.adoptBinary(data) }, err
	}
	text, err := textfile.ReadUnzipped(f.path)
	return func() error { return f.adoptText(Text{text, inPlace && f.endsInUnfinishedLine(text)}) }, err
}

func readBinary(path string) ([]byte, error) {
	size, err := textfile.Size(path)
	if err != nil {
		return nil, err
	}
	if size > MaxBinarySize {
		return nil, fmt.Errorf("%s: larger than the limit of %d MiB", path, MaxBinarySize>>20)
	}
	return os.ReadFile(path)
}

func (f *File[T]) adoptBinary(data []byte) error {
	value, err := f.parseBinary(data)
	if err == nil {
		f.current.Store(&version[T]{value: value, at: time.Now()})
	}
	return err
}

func (f *File[T]) adoptText(text Text) error {
	value, err := f.parseText(text)
	if err != nil {
		return err
	}
	const remembered = 4 << 10
	content := text.Content
	lastLines := "\n" + content[max(len(content)-remembered, 0):] + "\n"
	if len(content) > remembered {
		lastLines = lastLines[1:] // the first of them is not whole
	}
	f.current.Store(&version[T]{value, time.Now(), len(content), maphash.String(textSeed, content), lastLines})
	return nil
}

// endsInUnfinishedLine reports whether text ends without a line break, in a line that is not already
// in force. Some editors never write the last line break, and an edit further up must still apply.
func (f *File[T]) endsInUnfinishedLine(text string) bool {
	last := text[strings.LastIndexByte(text, '\n')+1:]
	return strings.TrimSpace(last) != "" && !strings.Contains(f.current.Load().lastLines, "\n"+last+"\n")
}

// adoptAppendedLines puts the file's whole lines in force if they start with the text in force.
// Such lines cannot be half of a rewritten file.
func (f *File[T]) adoptAppendedLines() bool {
	if f.parseText == nil {
		return false
	}
	text, err := textfile.ReadUnzipped(f.path)
	text = text[:strings.LastIndexByte(text, '\n')+1]
	v := f.current.Load()
	extended := len(text) > v.textLength && maphash.String(textSeed, text[:v.textLength]) == v.textHash
	return err == nil && extended && f.adoptText(Text{Content: text}) == nil
}
