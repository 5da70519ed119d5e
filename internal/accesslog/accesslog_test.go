package accesslog

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/klauspost/compress/zstd"
)

const (
	moment     = 1798880400_000000 // 2027-01-02T09:00:00Z
	commonLine = `192.0.2.1 - - [02/Jan/2027:10:00:00 +0100] "GET / HTTP/1.1" 200 5`
)

func readAll(t testing.TB, options Options, texts ...string) (entries []Entry, _ Summary) {
	t.Helper()
	var logs []Log
	for _, text := range texts {
		logs = append(logs, Log{"log", strings.NewReader(text)})
	}
	summary, err := Read(logs, options, func(batch []Entry) bool {
		entries = append(entries, batch...)
		return true
	})
	if err != nil {
		t.Fatal(err)
	}
	for i := range entries {
		entries[i].timing = timing{}
	}
	return entries, summary
}

// expectEntry reads text, which must give one entry and no unreadable line.
func expectEntry(t *testing.T, options Options, text string, want Entry) {
	t.Helper()
	entries, summary := readAll(t, options, text)
	if got, wanted := fmt.Sprintf("%+v", entries), fmt.Sprintf("%+v", []Entry{want}); got != wanted || summary.Unreadable > 0 {
		t.Errorf("%.300s\n got %.400s, %+v\nwant %.400s", text, got, summary, wanted)
	}
}

// expectCauses reads each line, which must be unreadable for the given cause.
func expectCauses(t *testing.T, options Options, causes map[string]string) {
	t.Helper()
	for line, cause := range causes {
		entries, summary := readAll(t, options, line)
		if len(entries) > 0 || summary.Unreadable != 1 || !strings.HasPrefix(summary.FirstUnreadable, "log:1: ") || !strings.Contains(summary.FirstUnreadable, cause) {
			t.Errorf("%.300s\n got %d entries, %+v\nwant %s", line, len(entries), summary, cause)
		}
	}
}

func TestLongLineIsSkippedWhole(t *testing.T) {
	const good = commonLine + "\n"
	entries, summary := readAll(t, Options{}, good+strings.Repeat("x", 3*MaxLine)+good+good)
	if len(entries) != 2 || summary.Unreadable != 1 || !strings.HasPrefix(summary.FirstUnreadable, "log:2: longer than") {
		t.Errorf("%d entries, %+v", len(entries), summary)
	}
}

func TestLogsComeOutInOrder(t *testing.T) {
	var logs [3]strings.Builder
	const count = 3 * Window
	for i := range count {
		second := 100 + i/100 - rand.IntN(30)
		fmt.Fprintf(&logs[rand.IntN(3)], `192.0.2.1 - - [02/Jan/2027:10:%02d:%02d +0000] "GET / HTTP/1.1" 200 5`+"\n", second/60, second%60)
	}
	entries, _ := readAll(t, Options{}, logs[0].String(), logs[1].String(), logs[2].String())
	if len(entries) != count || !slices.IsSortedFunc(entries, func(a, b Entry) int { return int((a.At - b.At) / 1e6) }) {
		t.Errorf("%d entries, or out of order", len(entries))
	}
}

func TestPackedLogs(t *testing.T) {
	for name, newPacker := range map[string]func(io.Writer) (io.WriteCloser, error){
		"gzip": func(w io.Writer) (io.WriteCloser, error) { return gzip.NewWriterLevel(w, gzip.BestSpeed) },
		"zstd": func(w io.Writer) (io.WriteCloser, error) { return zstd.NewWriter(w) },
	} {
		var packed bytes.Buffer
		packer, err := newPacker(&packed)
		if err != nil {
			t.Fatal(err)
		}
		if _, err := io.WriteString(packer, strings.Repeat(commonLine+"\n", 300)); err != nil || packer.Close() != nil {
			t.Fatal(name, err)
		}
		if entries, summary := readAll(t, Options{}, packed.String()+packed.String()); len(entries) != 600 {
			t.Errorf("%s, two files in one: %d entries, %+v", name, len(entries), summary)
		}
		packed.Truncate(packed.Len() - 10)
		if _, err := Read([]Log{{"log", &packed}}, Options{}, func([]Entry) bool { return true }); err == nil {
			t.Errorf("%s: a file that is cut short is read", name)
		}
	}
	if _, err := Read([]Log{{"log", strings.NewReader("\xfd7zXZ\x00")}}, Options{}, nil); err == nil || !strings.Contains(err.Error(), "xzcat") {
		t.Errorf("xz: %v", err)
	}
}

// Whatever is read as an entry has a peer and times that the limits can work with.
func FuzzLine(f *testing.F) {
	for line := range builtInLines {
		f.Add("", line)
	}
	for _, c := range formatCases {
		f.Add(c.format, c.line)
	}
	for _, wrap := range wrappers {
		f.Add("", wrap(consoleLine))
		f.Add("", wrap(caddyLine))
	}
	f.Fuzz(func(t *testing.T, format, line string) {
		options := Options{Proxies: proxies}
		options.Format, _ = ParseFormat(format)
		_, _ = Read([]Log{{"log", strings.NewReader(line)}}, options, func(batch []Entry) bool { // a damaged archive is an error
			for _, e := range batch {
				if ended := e.At + e.Duration; (!isAddress(e.Peer) && e.Peer != UnixPeer) || ended < year2000 || ended > year2100 || e.Duration < 0 {
					t.Fatalf("%+v", e)
				}
			}
			return true
		})
	})
}
