package history

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"slices"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/atomicfile"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/table"
	"github.com/caddylimits/caddy-limits/internal/topkeys"
)

// The saved file is JSON. Times are microseconds since 1970, and counts are in the order of
// zone.Result. A key is its 16 bytes, which never hold a secret, and neither does its text.
const fileVersion = 1

// A file holds at most so many steps and spans, and so many keys, which keeps it under largestFile.
const (
	mostSavedSteps = 50_000
	mostSavedKeys  = 20_000
	largestFile    = 32 << 20
)

type savedFile struct {
	Version   int                  `json:"version"`
	Histories map[string]savedPast `json:"histories"`
}

type savedPast struct {
	Spans [][2]clock.Time `json:"spans"`
	Hour  []savedStep     `json:"hour,omitempty"`
	Day   []savedStep     `json:"day,omitempty"`
}

type savedStep struct {
	Start  clock.Time     `json:"start"`
	Counts topkeys.Counts `json:"counts"`
	Keys   []savedKey     `json:"keys,omitempty"`
}

type savedKey struct {
	Key    []byte         `json:"key"`
	Counts topkeys.Counts `json:"counts"`
	Limit  algo.Cost      `json:"limit,omitempty"`
	// Text is bytes, since a client's text need not be UTF-8.
	Text []byte `json:"text,omitempty"`
	Cut  bool   `json:"cut,omitempty"`
}

// Save replaces the file with the histories, by their IDs. If they are too many for it, those that
// limited anyone come first, and each step keeps fewer keys.
func Save(path string, histories map[string]*History) error {
	pasts := map[string]past{}
	for id, h := range histories {
		pasts[id] = h.snapshot()
	}
	ids := slices.Sorted(maps.Keys(pasts))
	slices.SortStableFunc(ids, func(a, b string) int {
		return cmp.Or(pasts[b].stepsWithKeys()-pasts[a].stepsWithKeys(), len(pasts[b].steps[Day])-len(pasts[a].steps[Day]))
	})
	room, stepsWithKeys := mostSavedSteps, 0
	for i, id := range ids {
		room -= len(pasts[id].steps[Hour]) + len(pasts[id].steps[Day]) + len(pasts[id].spans)
		if room < 0 {
			ids = ids[:i]
			break
		}
		stepsWithKeys += pasts[id].stepsWithKeys()
	}
	file, keysPerStep := savedFile{fileVersion, map[string]savedPast{}}, mostSavedKeys/max(stepsWithKeys, 1)
	for _, id := range ids {
		saved := savedPast{Hour: savedSteps(pasts[id].steps[Hour], keysPerStep), Day: savedSteps(pasts[id].steps[Day], keysPerStep)}
		for _, span := range pasts[id].spans {
			saved.Spans = append(saved.Spans, [2]clock.Time{span.From, span.To})
		}
		file.Histories[id] = saved
	}
	return atomicfile.Write(path, func(w io.Writer) error { return json.NewEncoder(w).Encode(file) })
}

func (h *History) snapshot() past {
	h.mu.Lock()
	defer h.mu.Unlock()
	return past{[...][]Step{slices.Clone(h.steps[Hour]), slices.Clone(h.steps[Day])}, slices.Clone(h.spans)}
}

func (p past) stepsWithKeys() (count int) {
	for _, steps := range p.steps {
		for i := range steps {
			count += min(len(steps[i].Keys), 1)
		}
	}
	return count
}

func savedSteps(steps []Step, keysPerStep int) (saved []savedStep) {
	for _, step := range steps {
		var keys []savedKey
		for _, e := range step.Keys[:min(len(step.Keys), keysPerStep)] {
			keys = append(keys, savedKey{e.Key[:], e.Counts, e.Limit, []byte(e.Text), e.Cut})
		}
		saved = append(saved, savedStep{step.Start, step.Counts, keys})
	}
	return saved
}

// Load puts what a file has of each history before what that has now. A missing file is no fault,
// and a faulty one changes nothing.
func Load(path string, histories map[string]*History) error {
	content, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	defer content.Close()
	pasts, err := decode(io.LimitReader(content, largestFile))
	if err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	for id, h := range histories {
		if earlier, saved := pasts[id]; saved {
			h.prepend(earlier)
		}
	}
	return nil
}

var errDamaged = errors.New("the file is damaged")

func decode(content io.Reader) (map[string]past, error) {
	var file savedFile
	err := json.NewDecoder(content).Decode(&file)
	if file.Version > fileVersion {
		return nil, fmt.Errorf("the file is of version %d, and this build reads version %d", file.Version, fileVersion)
	} else if err != nil || file.Version != fileVersion {
		return nil, errDamaged
	}
	pasts := map[string]past{}
	for id, saved := range file.Histories {
		if pasts[id], err = saved.decode(); err != nil {
			return nil, err
		}
	}
	return pasts, nil
}

func (saved savedPast) decode() (p past, _ error) {
	const latest = clock.Time(1 << 60) // so that no sum overflows
	var end clock.Time
	for _, span := range saved.Spans {
		if span[0] < end || span[1] < span[0] || span[1] > latest {
			return p, errDamaged
		}
		p.spans, end = append(p.spans, Span{span[0], span[1]}), span[1]
	}
	if end == 0 {
		return p, errDamaged
	}
	for period, steps := range [...][]savedStep{Hour: saved.Hour, Day: saved.Day} {
		for _, step := range steps {
			if step.Start < 0 || step.Start > end {
				return p, errDamaged
			}
			var keys []topkeys.Entry
			for _, k := range step.Keys {
				if len(k.Key) != len(table.Key{}) || len(k.Text) > topkeys.LongestText {
					return p, errDamaged
				}
				keys = append(keys, topkeys.Entry{Key: table.Key(k.Key), Counts: k.Counts, Limit: k.Limit, Text: string(k.Text), Cut: k.Cut})
			}
			p.addStep(Period(period), Step{step.Start, step.Counts, keys})
		}
	}
	return p, nil
}

func (h *History) prepend(earlier past) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if overlap := earlier.end().Sub(h.spans[0].From); overlap > 0 {
		earlier.shift(-overlap)
	}
	for period, steps := range h.steps {
		for _, step := range steps {
			earlier.addStep(Period(period), step)
		}
	}
	earlier.spans = append(earlier.spans, h.spans...)
	h.past = earlier
	h.moveTo(h.end())
}
