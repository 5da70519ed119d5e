package pattern

import (
	"io"
	"strings"
	"sync"
	"time"
	"unsafe"

	"github.com/dlclark/regexp2/v2"
)

// Match is MatchWithin with a budget of its own, for use outside a request.
func (p *Pattern) Match(s string) (bool, error) { return p.MatchWithin(s, nil) }

// Groups is GroupsWithin with a budget of its own, for use outside a request.
func (p *Pattern) Groups(s string) ([]string, error) { return p.GroupsWithin(s, nil) }

// encodingBuffers let MatchWithin encode text without allocating.
var encodingBuffers = sync.Pool{New: func() any { return new([3 * 1024]byte) }}

// MatchWithin reports whether s contains a match.
func (p *Pattern) MatchWithin(s string, budget *Budget) (bool, error) {
	if !p.utf8 && !isASCII(s) {
		buffer := encodingBuffers.Get().(*[3 * 1024]byte)
		defer encodingBuffers.Put(buffer)
		encoded := appendEncoded(buffer[:0], s)
		s = unsafe.String(&encoded[0], len(encoded)) // neither engine keeps any of the text
	}
	return p.run(s, nil, budget)
}

// GroupsWithin returns the first match in s and its groups by number, or nil.
func (p *Pattern) GroupsWithin(s string, budget *Budget) ([]string, error) {
	encoded := !p.utf8 && !isASCII(s)
	if encoded {
		s = string(appendEncoded(nil, s))
	}
	var groups []string
	if matched, err := p.run(s, &groups, budget); !matched || err != nil {
		return nil, err
	}
	if encoded {
		for i, group := range groups {
			groups[i] = decodeBytes(group)
		}
	}
	return groups, nil
}

// run matches encoded text on the engine that suits it, and charges the time to the budget. It
// also finds the groups unless that pointer is nil.
func (p *Pattern) run(s string, groups *[]string, budget *Budget) (matched bool, err error) {
	linear := p.linear != nil && (!p.hasLineAnchor || !strings.HasSuffix(s, "\n"))
	work := int64(len(s)) * int64(p.size)
	if linear && work <= untimedWork {
		return p.runLinear(s, groups), nil
	}
	timeout, ok := budget.remaining()
	if !ok {
		return false, ErrTimeout
	}
	start := time.Now()
	switch {
	case !linear:
		matched, err = p.runBacktracking(s, groups, timeout)
	case work <= uninterruptedWork:
		matched = p.runLinear(s, groups)
	default:
		matched, err = p.runLinearUntil(s, groups, start.Add(timeout))
	}
	budget.charge(time.Since(start), err)
	return matched, err
}

func (p *Pattern) runLinear(s string, groups *[]string) bool {
	if groups == nil {
		return p.linear().MatchString(s)
	}
	*groups = p.linear().FindStringSubmatch(s)
	return *groups != nil
}

// runLinearUntil is slower than runLinear, but it can be stopped.
func (p *Pattern) runLinearUntil(s string, groups *[]string, deadline time.Time) (bool, error) {
	text := &deadlineReader{text: strings.NewReader(s), deadline: deadline}
	var matched bool
	if groups == nil {
		matched = p.linear().MatchReader(text)
	} else if spans := p.linear().FindReaderSubmatchIndex(text); spans != nil {
		matched, *groups = true, make([]string, len(spans)/2)
		for i := range *groups {
			if start := spans[2*i]; start >= 0 {
				(*groups)[i] = s[start:spans[2*i+1]]
			}
		}
	}
	if text.expired {
		return false, ErrTimeout
	}
	return matched, nil
}

// deadlineReader ends its text early once the deadline has passed.
type deadlineReader struct {
	text     *strings.Reader
	deadline time.Time
	reads    int
	expired  bool
}

func (r *deadlineReader) ReadRune() (rune, int, error) {
	r.reads++
	if r.expired || r.reads%64 == 0 && time.Until(r.deadline) < 0 {
		r.expired = true
		return 0, 0, io.EOF
	}
	return r.text.ReadRune()
}

// timedCopies hold a copy of a backtracking regexp for one match, because its time limit is a field.
var timedCopies = sync.Pool{New: func() any { return new(regexp2.Regexp) }}

func (p *Pattern) runBacktracking(s string, groups *[]string, timeout time.Duration) (matched bool, err error) {
	shared, err := p.backtracking()
	if err != nil {
		return false, err
	}
	re := timedCopies.Get().(*regexp2.Regexp)
	defer timedCopies.Put(re)
	*re = *shared
	re.MatchTimeout = timeout

	var match *regexp2.Match
	if groups == nil {
		matched, err = re.MatchString(s)
	} else {
		match, err = re.FindStringMatch(s)
	}
	if err != nil {
		return false, ErrTimeout
	}
	if match == nil {
		return matched, nil
	}
	*groups = make([]string, len(p.names))
	for i := range *groups {
		if group := match.GroupByNumber(i); group != nil {
			(*groups)[i] = group.String()
		}
	}
	return true, nil
}
