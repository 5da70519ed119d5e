package store

import (
	"encoding/binary"
	"errors"
	"math"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// status says what became of a call. The script has the same list.
type status uint8

const (
	badClock status = iota
	ran
	repeated
	callsLost
)

// reply is the script's answer to a call that was made at sent, apart from the ops' own answers.
type reply struct {
	status    status
	sent, now clock.Time
	// lastCall and outcomes are from the receipt, if the call did not run.
	lastCall clock.Time
	outcomes []zone.Outcome
	// evicted is how many counts each zone has dropped, or -1 if the store cannot keep it to its size.
	evicted []int64
}

// answer is the record as a decision found it, or as any other op left it.
type answer struct {
	// outcome is by the limit alone. A ban overrules it.
	outcome zone.Outcome
	// beganBan is set if this op began the ban, and named if the record has its account's name.
	beganBan, named bool
	banLeft         clock.Duration
	// used is a bucket's level, or a window's requests.
	used int64
	// own and others are the slots or pending costs that this node and the others hold.
	own, others algo.Cost

	// The rest is for windows. Of the total, older requests were made by olderAt, and the others by latest.
	total, older    algo.Cost
	olderAt, latest clock.Time
	granted         algo.Cost
	grantLeft       clock.Duration
	// These come only when the verb asks for them.
	limit, previous algo.Cost
	name            string
	stamps          []algo.Stamp
}

// level returns used as a level, whatever the zone's kind.
func (a *answer) level(z *zone.Zone) algo.Level {
	if z.Kind == zone.Req {
		return algo.Level(a.used)
	}
	return algo.Cost(a.used).Level()
}

func (a *answer) verdict() zone.Outcome {
	if a.banLeft > 0 {
		return zone.Refused
	}
	return a.outcome
}

var errGarbled = errors.New("the store's answer is not the script's")

// reader takes the script's answer apart. Past the end it gives zeros, and remembers.
type reader struct {
	rest  []byte
	short bool
}

func (r *reader) take(size int) []byte {
	if size < 0 || len(r.rest) < size {
		r.rest, r.short = nil, true
		return make([]byte, 8)
	}
	taken := r.rest[:size]
	r.rest = r.rest[size:]
	return taken
}

func (r *reader) count() uint32 { return binary.LittleEndian.Uint32(r.take(4)) }

// text reads a length and so many bytes.
func (r *reader) text() []byte { return r.take(int(r.count())) }

func (r *reader) number() int64 {
	const largest = 1 << 60 // a debt can be of any size, and sums of these must not overflow
	return int64(max(-largest, min(largest, math.Float64frombits(binary.LittleEndian.Uint64(r.take(8))))))
}

// readReply also fills in the jobs' answers, if the script ran them.
func readReply(text []byte, jobs []*job, zones int) (reply, error) {
	r := reader{rest: text}
	result := reply{now: clock.Time(r.number()), status: status(r.take(1)[0])}
	switch result.status {
	case ran:
		for _, j := range jobs {
			for i := range j.ops {
				r.answer(&j.ops[i].answer)
			}
		}
		for range zones {
			result.evicted = append(result.evicted, r.number())
		}
	case repeated, callsLost:
		result.lastCall = clock.Time(r.number())
		for _, digit := range r.take(len(r.rest)) {
			result.outcomes = append(result.outcomes, min(zone.Outcome(digit-'0'), zone.Refused))
		}
	case badClock:
	}
	if r.short || len(r.rest) > 0 || result.status > callsLost {
		return reply{}, errGarbled
	}
	return result, nil
}

func (r *reader) answer(a *answer) {
	outcome, flags := r.take(1)[0], r.take(1)[0]
	*a = answer{outcome: min(zone.Outcome(outcome), zone.Refused), beganBan: flags&1 != 0, named: flags&2 != 0}
	a.used, a.own, a.others, a.banLeft = r.number(), algo.Cost(r.number()), algo.Cost(r.number()), clock.Duration(r.number())

	w := reader{rest: r.text()}
	if len(w.rest) > 0 {
		a.total, a.olderAt, a.older = algo.Cost(w.number()), clock.Time(w.number()), algo.Cost(w.number())
		a.latest, a.granted, a.grantLeft = clock.Time(w.number()), algo.Cost(w.number()), clock.Duration(w.number())
	}
	if len(w.rest) > 0 {
		a.limit, a.previous, a.name = algo.Cost(w.number()), algo.Cost(w.number()), string(w.text())
	}
	for len(w.rest) > 0 {
		a.stamps = append(a.stamps, algo.NewStamp(clock.Time(w.number()), algo.Cost(w.count())))
	}
	r.short = r.short || w.short
}
