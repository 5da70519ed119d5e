package remotelist

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/caddylimits/caddy-limits/internal/follow"
	"github.com/caddylimits/caddy-limits/internal/textfile"
)

// A copy is a line of JSON, then the list's text. The file's time is when the server last
// gave or confirmed it.
type copyHeader struct {
	Version int `json:"version"`
	// Length is that of the text, which shows a copy that was cut short.
	Length int `json:"length"`
	validators
}

const copyVersion = 1

func (l *List) readCopy() (*version, error) {
	file, err := os.Open(l.config.CopyPath)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	content := bufio.NewReader(file)
	var header copyHeader
	if line, err := content.ReadBytes('\n'); err != nil || json.Unmarshal(line, &header) != nil || header.Version != copyVersion {
		return nil, fmt.Errorf("%s: not a saved list of version %d", l.config.CopyPath, copyVersion)
	}
	text, err := textfile.ReadAllUnzipped(content, int64(max(header.Length, 0)))
	if err != nil || len(text) != header.Length {
		return nil, errors.Join(fmt.Errorf("%s: the saved list is damaged", l.config.CopyPath), err)
	}
	set, err := l.parse(follow.Text{Content: text})
	return &version{set, header.validators, info.ModTime(), true}, err
}

// writeCopy replaces the copy in one step, so that a crash leaves the old one or the new.
func (l *List) writeCopy(got answer) error {
	folder := filepath.Dir(l.config.CopyPath)
	if err := os.MkdirAll(folder, 0o700); err != nil {
		return err
	}
	file, err := os.CreateTemp(folder, "download-*")
	if err != nil {
		return err
	}
	defer os.Remove(file.Name())
	headerErr := json.NewEncoder(file).Encode(copyHeader{copyVersion, len(got.text.Content), got.validators})
	_, textErr := file.WriteString(got.text.Content)
	if err := errors.Join(headerErr, textErr, file.Sync(), file.Close()); err != nil {
		return err
	}
	return os.Rename(file.Name(), l.config.CopyPath)
}

func (l *List) touchCopy() error { return os.Chtimes(l.config.CopyPath, time.Time{}, time.Now()) }
