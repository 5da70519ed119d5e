package fairqueue

import (
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
)

// play runs steps. A name such as "a1" arrives in group a, and "+a1" with a higher priority.
// "." serves one item and "x" drops one. It returns what was served, and what was dropped with "-".
func play(steps string) string {
	var q Queue[byte, string]
	var out []string
	for step := range strings.FieldsSeq(steps) {
		switch name, urgent := strings.CutPrefix(step, "+"); {
		case step == ".":
			out = append(out, q.Next().Value)
			q.Remove(q.Next(), true)
		case step == "x":
			out = append(out, "-"+q.Victim().Value)
			q.Remove(q.Victim(), false)
		case urgent:
			q.Add(1, name[0], name)
		default:
			q.Add(0, name[0], name)
		}
	}
	return strings.Join(out, " ")
}

func TestOrder(t *testing.T) {
	for name, c := range map[string]struct{ steps, want string }{
		"one group is first in, first out":     {"a1 a2 a3 . . .", "a1 a2 a3"},
		"so are groups of one":                 {"a1 b1 c1 . d1 . . .", "a1 b1 c1 d1"},
		"groups take turns":                    {"a1 a2 a3 b1 b2 b3 . . . . . .", "a1 b1 a2 b2 a3 b3"},
		"a visitor does not wait for them all": {"a1 a2 a3 a4 b1 b2 b3 c1 c2 c3 . . . . . . v1 .", "a1 b1 a2 c1 b2 a3 v1"},
		"newcomers starve nobody":              {"a1 a2 a3 . b1 c1 d1 . . . .", "a1 b1 a2 c1 a3"},
		"priority goes first":                  {"a1 a2 +b1 +a3 . . .", "b1 a3 a1"},
		"the largest group gives way":          {"a1 a2 a3 b1 x x", "-a3 -a2"},
		"of equals, the newest":                {"a1 b1 c1 x", "-c1"},
		"the lowest priority gives way first":  {"b1 +a1 +a2 x x", "-b1 -a2"},
	} {
		if got := play(c.steps); got != c.want {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}

func TestAgainstAPlainList(t *testing.T) {
	type entry struct{ priority, key int }
	var q Queue[int, entry]
	var plain []*Item[int, entry] // oldest first
	random := rand.New(rand.NewPCG(1, 2))
	for range 20_000 {
		if len(plain) < 3 || random.IntN(60) > len(plain) {
			e := entry{random.IntN(3), random.IntN(6)}
			plain = append(plain, q.Add(int64(e.priority), e.key, e))
		} else {
			item, served := plain[random.IntN(len(plain))], random.IntN(2) == 0
			if served {
				item = q.Next()
			}
			q.Remove(item, served)
			q.Remove(item, served)
			plain = slices.DeleteFunc(plain, (*Item[int, entry]).Removed)
		}
		sizes := map[entry]int{}
		for _, item := range plain {
			sizes[item.Value]++
		}
		victim, highest := plain[0], 0
		for _, item := range plain {
			e, v := item.Value, victim.Value
			if e.priority < v.priority || (e.priority == v.priority && sizes[e] >= sizes[v]) {
				victim = item
			}
			highest = max(highest, e.priority)
		}
		next := q.Next()
		oldest := plain[slices.IndexFunc(plain, func(item *Item[int, entry]) bool { return item.Value == next.Value })]
		if q.Len() != len(plain) || q.Victim() != victim || next.Value.priority != highest || next != oldest {
			t.Fatalf("with %v: next %+v, victim %+v", sizes, next.Value, q.Victim().Value)
		}
	}
}
