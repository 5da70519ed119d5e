package accesslog

import (
	"cmp"
	"io"
	"slices"
	"time"
)

const (
	// MaxLine is the longest line that is read. A longer one counts as unreadable.
	MaxLine = 1 << 20
	// Window is how far out of place, in lines, a line may be and still be put in order.
	Window = 1 << 15
	// maxHeld bounds the bytes of the lines that wait to be put in order.
	maxHeld = 128 << 20
)

// Log is a log to read. It may be packed with gzip, zstd or bzip2.
type Log struct {
	Name string
	io.Reader
}

// Summary counts the lines that gave no entry, and says what the others could not tell.
type Summary struct {
	// NoRequest lines are valid, but no limit would have seen them.
	NoRequest  int64
	Unreadable int64
	// FirstUnreadable says where the first unreadable line is, why, and how it starts.
	FirstUnreadable string
	// WholeSeconds and NoDurations are set if any entry has a time in whole seconds, or no duration.
	WholeSeconds, NoDurations bool
	// AssumedUnit is what whole durations were taken to count, unless that is seconds or was given.
	AssumedUnit time.Duration
}

// Read merges the logs, in whatever order they are given, and hands their entries to take in
// sorted batches. take may keep a batch. It stops the reading by returning false.
func Read(logs []Log, options Options, take func([]Entry) bool) (summary Summary, _ error) {
	var sources []*source // by the time of their next entries
	for _, log := range logs {
		s, err := open(log, options, &summary)
		if err != nil {
			return summary, err
		}
		defer s.closer.Close()
		if err := s.readAhead(); err != nil {
			return summary, err
		}
		if len(s.ahead) > 0 {
			sources = append(sources, s)
		}
	}
	slices.SortStableFunc(sources, func(a, b *source) int { return cmp.Compare(a.ahead[0].At, b.ahead[0].At) })

	// Entries are held until there are enough to sort, and then the earlier half is handed on.
	var held []Entry
	size := 0
	for len(sources) > 0 {
		first := sources[0]
		held, size = append(held, first.ahead[0]), size+first.lineSize
		if len(held) == 2*Window || size > maxHeld {
			held = sorted(held)
			half := len(held) / 2
			batch := held[:half]
			held, size = append(make([]Entry, 0, 2*Window), held[half:]...), size/2
			if !take(batch) {
				return summary, nil
			}
		}
		first.ahead = first.ahead[1:]
		if len(first.ahead) == 0 {
			if err := first.readAhead(); err != nil {
				return summary, err
			}
		}
		if len(first.ahead) == 0 {
			sources = sources[1:]
		}
		// Only the first source has moved on, so it is the only one that can be out of order.
		for i := 1; i < len(sources) && sources[i].ahead[0].At < sources[i-1].ahead[0].At; i++ {
			sources[i], sources[i-1] = sources[i-1], sources[i]
		}
	}
	take(sorted(held))
	return summary, nil
}

// sorted orders entries by time, keeping the log's order among equals.
func sorted(entries []Entry) []Entry {
	type sortKey struct {
		at    int64
		index int
	}
	// Entries are large, so their times and indexes are sorted instead.
	keys, inOrder := make([]sortKey, len(entries)), true
	for i := range entries {
		keys[i] = sortKey{entries[i].At, i}
		inOrder = inOrder && (i == 0 || keys[i-1].at <= keys[i].at)
	}
	if inOrder {
		return entries
	}
	slices.SortFunc(keys, func(a, b sortKey) int { return cmp.Or(cmp.Compare(a.at, b.at), a.index-b.index) })
	ordered := make([]Entry, len(entries))
	for i, p := range keys {
		ordered[i] = entries[p.index]
	}
	return ordered
}
