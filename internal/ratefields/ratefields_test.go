package ratefields

import (
	"net/http"
	"reflect"
	"strings"
	"testing"
	"time"
)

// now is 1800000000.25 in epoch seconds.
var now = time.Date(2027, time.January, 15, 8, 0, 0, 250e6, time.UTC)

func headerOf(text string) http.Header {
	header := http.Header{}
	for line := range strings.SplitSeq(text, "\n") {
		if name, value, ok := strings.Cut(line, ": "); ok {
			header.Add(name, value)
		}
	}
	return header
}

const spent = "X-RateLimit-Remaining: 0\n"

var waits = []struct {
	status int
	header string
	want   time.Duration
}{
	{429, "Retry-After: 7", 7 * time.Second},
	{503, "Retry-After: 0.5", 500 * time.Millisecond},
	{429, "Retry-After: Fri, 15 Jan 2027 08:00:10 GMT", 9750 * time.Millisecond},
	{429, "Retry-After: Friday, 15-Jan-27 08:00:10 GMT\nDate: Fri, 15 Jan 2027 08:00:00 GMT", 9750 * time.Millisecond},
	{429, "Retry-After: Fri, 15 Jan 2027 07:00:10 GMT\nDate: Fri, 15 Jan 2027 07:00:00 GMT", 10 * time.Second},
	{429, "Retry-After: Fri, 15 Jan 2027 07:00:10 GMT", 0},
	{429, "Retry-After: " + strings.Repeat("9", 400), longestWait},
	{429, "Retry-After: Fri, 31 Dec 9999 23:59:59 GMT", longestWait},
	{429, "Retry-After: -5", 0},
	{429, "Retry-After: NaN", 0},
	{429, "Retry-After: 1e3", 0},
	{429, "Retry-After: 1.2.3", 0},
	{429, "", 0},
	{200, "Retry-After: 7", 0},
	{301, "Retry-After: 7", 0},
	{429, "Retry-After: 2\n" + spent + "X-RateLimit-Reset: 60", 2 * time.Second},
	{429, "Retry-After: soon\n" + spent + "X-RateLimit-Reset: 60", time.Minute},

	{200, spent + "X-RateLimit-Reset: 30", 30 * time.Second},
	{403, spent + "X-RateLimit-Reset: 1800000030", 29750 * time.Millisecond},
	{200, spent + "X-RateLimit-Reset: 1800000030500", 30250 * time.Millisecond},
	{200, spent + "X-RateLimit-Reset: 1799996430\nDate: Fri, 15 Jan 2027 07:00:00 GMT", 30 * time.Second},
	{200, spent + "X-RateLimit-Reset: 1700000000", 0},
	{200, spent + "X-RateLimit-Reset: 2027-01-15T08:00:05Z", 4750 * time.Millisecond},
	{200, spent + "X-RateLimit-Reset: 1800000030\nX-RateLimit-Reset-After: 1.5", 1500 * time.Millisecond},
	{200, spent, time.Second},
	{200, "X-RateLimit-Remaining: 0.0\nX-RateLimit-Reset: 3", 3 * time.Second},
	{200, "X-RateLimit-Remaining: 1\nX-RateLimit-Reset: 30", 0},
	{200, "X-RateLimit-Remaining: -1\nX-RateLimit-Reset: 30", 0},
	{200, "X-RateLimit-Remaining: \nX-RateLimit-Reset: 30", 0},
	{200, "X-Rate-Limit-Remaining: 0\nX-Rate-Limit-Reset: 4", 4 * time.Second},
	{200, "RateLimit-Remaining: 0\nRateLimit-Reset: 5", 5 * time.Second},

	{200, `RateLimit: "day";r=0;t=40`, 40 * time.Second},
	{200, `RateLimit: "day";r=9;t=4000, "second";r=0;t=1, "hour";r=0;t=50`, 50 * time.Second},
	{200, `RateLimit: "a;r=0;t=9";r=5;t=2`, 0},
	{200, `RateLimit: day;a=0;w=40;c=2;pk=:YQ==:, "year";a=7;w=9000`, 40 * time.Second},
	{200, `RateLimit: "day";r=0`, time.Second},
	{200, "RateLimit: limit=100, remaining=0, reset=30", 30 * time.Second},
	{200, "RateLimit: limit=100, remaining=2, reset=30", 0},
	{200, "RateLimit: \"a\";r=0;t=3\n" + spent + "X-RateLimit-Reset: 8", 8 * time.Second},
}

func TestWait(t *testing.T) {
	for _, c := range waits {
		if got := Wait(c.status, headerOf(c.header), func() time.Time { return now }); got != c.want {
			t.Errorf("%d with %.80q: got %s, want %s", c.status, c.header, got, c.want)
		}
	}
}

func TestWritingKeepsTheTighterFields(t *testing.T) {
	ours := State{Limit: 10, Remaining: 3, Reset: 20}
	const oursX = "X-RateLimit-Limit: 10\nX-RateLimit-Remaining: 3\nX-RateLimit-Reset: 20"
	const oursDraft = "RateLimit-Policy: \"a%22b\";q=10;w=60\nRateLimit: \"a%22b\";r=3;t=20"
	writeX := func(header http.Header) { WriteX(header, ours) }
	writeDraft := func(header http.Header) { Draft11.Write(header, Policy{`a"b`, 60, ours}) }
	for _, c := range []struct {
		write         func(http.Header)
		present, want string
	}{
		{writeX, "", oursX},
		{writeX, "X-RateLimit-Remaining: 4", oursX},
		{writeX, "X-RateLimit-Remaining: many", oursX},
		{writeX, "X-RateLimit-Remaining: 2", "X-RateLimit-Remaining: 2"},
		{writeDraft, "", oursDraft},
		{writeDraft, `RateLimit: "up";r=3;t=19`, oursDraft},
		{writeDraft, `RateLimit: up;a=2;w=1`, `RateLimit: up;a=2;w=1`},
		{writeDraft, `RateLimit: "up";r=3;t=21`, `RateLimit: "up";r=3;t=21`},
	} {
		header := headerOf(c.present)
		c.write(header)
		if !reflect.DeepEqual(header, headerOf(c.want)) {
			t.Errorf("over %q: got %v, want %q", c.present, header, c.want)
		}
	}
}

func FuzzWait(f *testing.F) {
	for _, c := range waits {
		f.Add(c.status, c.header)
	}
	f.Fuzz(func(t *testing.T, status int, text string) {
		if got := Wait(status, headerOf(text), func() time.Time { return now }); got < 0 || got > longestWait {
			t.Errorf("got %s", got)
		}
	})
}

func FuzzDraftReadsWhatIsWritten(f *testing.F) {
	f.Add("api", uint32(3), uint32(20))
	f.Add(`";r=0, "\`, uint32(1), uint32(0))
	f.Add("remaining=0", uint32(5), uint32(1))
	f.Fuzz(func(t *testing.T, policy string, remaining, reset uint32) {
		for _, draft := range []Draft{Draft11, Draft12} {
			header, want := http.Header{}, State{Remaining: int64(remaining), Reset: int64(reset)}
			draft.Write(header, Policy{policy, 60, want})
			if got, found := ReadDraft(header); !found || got != want {
				t.Errorf("%v reads as %+v", header, got)
			}
		}
	})
}
