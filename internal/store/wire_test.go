package store

import "testing"

func FuzzReadReply(f *testing.F) {
	f.Add(append(appendNumbers(nil, noon), byte(badClock)))
	f.Add(append(appendNumbers(append(appendNumbers(nil, noon), byte(repeated)), noon), "012"...))
	f.Add(append(appendNumbers[int64](append(appendNumbers(nil, noon), byte(ran), 0, 0), 1, 2, 3, 4), 0xff, 0xff, 0xff, 0xff))
	f.Fuzz(func(t *testing.T, text []byte) {
		j := &job{ops: make([]op, 1)}
		r, err := readReply(text, []*job{j}, 1)
		a := &j.ops[0].answer
		fixed := len(text) - len(a.name) - stampSize*len(a.stamps) - (9 + 38 + 8)
		if err == nil && r.status == ran && fixed != 0 && fixed != 48 && fixed != 68 {
			t.Errorf("took %d bytes for the answer %+v", len(text), a)
		}
	})
}
