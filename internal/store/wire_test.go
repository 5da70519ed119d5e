package store

import "testing"

func FuzzReadAnswers(f *testing.F) {
	f.Add(append(appendNumbers(nil, noon), 0))
	f.Add(append(appendNumbers[int64](append(appendNumbers(nil, noon), 1, 0, 0), 1, 2, 3, 4, 5, 6, 7), 0xff, 0xff, 0xff, 0xff))
	f.Fuzz(func(t *testing.T, reply []byte) {
		j := &job{ops: make([]op, 1)}
		if _, ran, err := readAnswers(reply, []*job{j}); err == nil && ran && len(reply) != 9+62+12*len(j.ops[0].answer.stamps) {
			t.Errorf("took %d bytes for an answer with %d stamps", len(reply), len(j.ops[0].answer.stamps))
		}
	})
}
