package pattern

import "math/bits"

// Set finds the first of many patterns that matches. It is safe for
// concurrent use.
//
// Most patterns can only match text that contains some literal. Each literal is
// indexed by one n-gram, a run of up to four of its bytes. One pass looks up all
// of the text's n-grams, and only the patterns whose literal it finds are run.
type Set struct {
	patterns []*Pattern
	always   []uint64 // a bit for each pattern that has no literal

	// reach has, for each length of gram, how many of a text's last bytes can hold one that matters.
	reach   [maxGramLength + 1]int
	buckets []int32 // by a gram's hash: its first entry, or 0
	shift   int     // turns a 32-bit hash into an index of buckets
	entries []entry // the first is unused
}

// entry is one literal of one pattern.
type entry struct {
	literal
	gram    uint32
	gramEnd int32 // where the gram ends in the literal
	pattern int32
	next    int32 // in the same bucket, or 0
}

const maxGramLength = 4

// NewSet indexes patterns, in the order in which they are to be tried.
func NewSet(patterns []*Pattern) *Set {
	s := &Set{patterns: patterns, always: make([]uint64, (len(patterns)+63)/64)}
	literals := 0
	popularity := map[string]int{}
	for _, p := range patterns {
		literals += len(p.literals)
		for _, literal := range p.literals {
			for end := maxGramLength; end <= len(literal.text); end++ {
				popularity[literal.text[end-maxGramLength:end]]++
			}
		}
	}
	// Mostly empty buckets make the usual miss a single, well-predicted load.
	bucketBits := min(max(bits.Len(uint(literals))+3, 8), 24)
	s.buckets, s.shift = make([]int32, 1<<bucketBits), 32-bucketBits
	s.entries = make([]entry, 1, literals+1)

	for i, p := range patterns {
		if p.literals == nil {
			s.always[i/64] |= 1 << (i % 64)
		}
		for _, literal := range p.literals {
			start, end := rarestGram(literal.text, popularity)
			s.reach[end-start] = max(s.reach[end-start], p.reach)
			var gram uint32
			for _, b := range []byte(literal.text[start:end]) {
				gram = gram<<8 | uint32(b)
			}
			bucket := s.bucket(gram)
			s.entries = append(s.entries, entry{literal, gram, int32(end), int32(i), *bucket})
			*bucket = int32(len(s.entries) - 1)
		}
	}
	return s
}

// rarestGram picks the n-gram that the fewest literals share, so that thousands
// of domains are not all indexed by ".com".
func rarestGram(literal string, popularity map[string]int) (start, end int) {
	end = min(len(literal), maxGramLength)
	least := popularity[literal[:end]]
	for i := 1; i+maxGramLength <= len(literal) && least > 1; i++ {
		if count := popularity[literal[i:i+maxGramLength]]; count < least {
			start, end, least = i, i+maxGramLength, count
		}
	}
	return start, end
}

func (s *Set) bucket(gram uint32) *int32 {
	return &s.buckets[gram*0x9E3779B1>>(s.shift&31)]
}

// First returns the index of the first pattern that matches text, or -1.
func (s *Set) First(text string, budget *Budget) (index int, err error) {
	var candidates [4]uint64 // a bit for each pattern
	switch words := len(s.always); {
	case words == 0:
		return -1, nil
	case words <= len(candidates):
		return s.first(text, candidates[:words], budget)
	default:
		return s.firstOfMany(text, budget)
	}
}

// firstOfMany is a function of its own so that only a large set pays for its large stack frame.
//
//go:noinline
func (s *Set) firstOfMany(text string, budget *Budget) (int, error) {
	var candidates [256]uint64
	if words := len(s.always); words <= len(candidates) {
		return s.first(text, candidates[:words], budget)
	}
	return s.first(text, make([]uint64, len(s.always)), budget)
}

func (s *Set) first(text string, candidates []uint64, budget *Budget) (int, error) {
	copy(candidates, s.always)
	for length, reach := range &s.reach {
		if reach > 0 {
			s.markCandidates(text, length, candidates)
		}
	}
	for word, marks := range candidates {
		for ; marks != 0; marks &= marks - 1 {
			index := word*64 + bits.TrailingZeros64(marks)
			matched, err := s.patterns[index].MatchWithin(text, budget)
			if err != nil {
				return -1, err
			}
			if matched {
				return index, nil
			}
		}
	}
	return -1, nil
}

func (s *Set) markCandidates(text string, gramLength int, candidates []uint64) {
	mask := ^uint32(0) >> (32 - 8*gramLength)
	var gram uint32
	for i := max(0, len(text)-s.reach[gramLength]); i < len(text); i++ {
		gram = (gram<<8 | uint32(lower(text[i]))) & mask
		for at := *s.bucket(gram); at != 0; at = s.entries[at].next {
			e := &s.entries[at]
			if e.gram == gram && e.foundAt(text, i+1-int(e.gramEnd)) {
				candidates[e.pattern/64] |= 1 << (e.pattern % 64)
			}
		}
	}
}
