package remotelist

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/caddylimits/caddy-limits/internal/atomicfile"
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
	var text strings.Builder // it was decoded when it was downloaded
	text.Grow(int(min(info.Size(), textfile.MaxSize)))
	if _, err := io.Copy(&text, io.LimitReader(content, textfile.MaxSize)); err != nil || text.Len() != header.Length {
		return nil, errors.Join(fmt.Errorf("%s: the saved list is damaged", l.config.CopyPath), err)
	}
	set, err := l.parse(follow.Text{Content: text.String()})
	return &version{set, header.validators, info.ModTime(), true}, err
}

func (l *List) writeCopy(got answer) error {
	return atomicfile.Write(l.config.CopyPath, func(file io.Writer) error {
		headerErr := json.NewEncoder(file).Encode(copyHeader{copyVersion, len(got.text.Content), got.validators})
		_, textErr := io.WriteString(file, got.text.Content)
		return errors.Join(headerErr, textErr)
	})
}

func (l *List) touchCopy() error { return os.Chtimes(l.config.CopyPath, time.Time{}, time.Now()) }
