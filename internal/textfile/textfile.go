// Package textfile reads text files as people save them.
package textfile

import (
	"bufio"
	"compress/gzip"
	"fmt"
	"io"
	"os"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// MaxSize is the longest text that is read. A list of ten million addresses fits.
const MaxSize = 256 << 20

// ErrTooLarge means that a text is longer than MaxSize.
var ErrTooLarge = fmt.Errorf("larger than the limit of %d MiB", MaxSize>>20)

// Read returns the text of a regular file. It follows a byte-order mark, if there is one, and
// ends every line with "\n". Other bytes stay as they are, so a comment may be in any encoding.
func Read(path string) (string, error) { return readFile(path, readSized) }

// ReadUnzipped is Read for a file that may be compressed with gzip.
func ReadUnzipped(path string) (string, error) { return readFile(path, ReadAllUnzipped) }

// ReadAll is Read for a stream, such as standard input.
func ReadAll(r io.Reader) (string, error) { return readSized(r, 0) }

// ReadAllUnzipped is ReadAll for a stream that may be compressed with gzip. size is its length, or 0.
func ReadAllUnzipped(r io.Reader, size int64) (string, error) {
	if size > MaxSize {
		return "", ErrTooLarge
	}
	r, err := Unzip(r)
	if err != nil {
		return "", err
	}
	return readSized(r, size)
}

// Size returns the size of a regular file. Call it before opening one, since opening a pipe blocks.
func Size(path string) (int64, error) {
	info, err := os.Stat(path)
	if err != nil {
		return 0, err
	}
	if !info.Mode().IsRegular() {
		return 0, fmt.Errorf("%s: not a regular file", path)
	}
	return info.Size(), nil
}

func readFile(path string, read func(io.Reader, int64) (string, error)) (string, error) {
	size, err := Size(path)
	if err != nil {
		return "", err
	}
	file, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer file.Close()
	text, err := read(file, size)
	if err != nil {
		return "", fmt.Errorf("%s: %w", path, err)
	}
	return text, nil
}

// readSized decodes straight into a string of the expected size, so that a long text is held once.
func readSized(r io.Reader, size int64) (string, error) {
	if size > MaxSize {
		return "", ErrTooLarge
	}
	var text strings.Builder
	text.Grow(int(size))
	// A config may include thousands of short files, which need no large buffers.
	bufferSize := int(min(max(size, 1<<10), 64<<10))
	decoded := io.LimitReader(NewReader(bufio.NewReaderSize(r, bufferSize)), MaxSize+1)
	if _, err := io.CopyBuffer(&text, decoded, make([]byte, bufferSize)); err != nil {
		return "", err
	}
	if text.Len() > MaxSize {
		return "", ErrTooLarge
	}
	return strings.ReplaceAll(strings.ReplaceAll(text.String(), "\r\n", "\n"), "\r", "\n"), nil
}

// NewReader follows a byte-order mark at the start of a stream too long to hold.
func NewReader(r io.Reader) io.Reader {
	return transform.NewReader(r, unicode.BOMOverride(transform.Nop))
}

// Unzip returns the stream's content, decompressed if it is in gzip format.
func Unzip(r io.Reader) (io.Reader, error) {
	buffered := bufio.NewReaderSize(r, 64<<10)
	magic, err := buffered.Peek(2)
	if err != nil && err != io.EOF {
		return nil, err
	}
	if string(magic) == "\x1f\x8b" {
		return gzip.NewReader(buffered)
	}
	return buffered, nil
}
