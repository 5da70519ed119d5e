package engine

import (
	"context"
	"errors"
	"net/netip"
	"testing"
	"testing/synctest"
	"time"

	"github.com/caddylimits/caddy-limits/internal/clock"
)

// sleepers has n requests of a client wait an hour, and returns the channel that gets their results.
func sleepers(t *testing.T, room *WaitingRoom, client byte, n, granted int) chan error {
	results := make(chan error, n)
	for range n {
		r := WaitingRequest{Context: t.Context(), Client: netip.AddrFrom4([4]byte{192, 0, 2, client}), Granted: granted}
		go func() { results <- room.Sleep(r, 3600*clock.Second) }()
	}
	synctest.Wait()
	return results
}

func expectRefused(t *testing.T, results chan error, n int, cause error) {
	t.Helper()
	if len(results) != n {
		t.Fatalf("%d requests were refused, want %d", len(results), n)
	}
	for range n {
		if err := <-results; !errors.Is(err, cause) {
			t.Fatalf("got %v, want %v", err, cause)
		}
	}
}

func TestOneClientCannotFillTheWaitingRoom(t *testing.T) {
	for granted, want := range map[int]int{5: 1000, 1500: 1500} {
		synctest.Test(t, func(t *testing.T) {
			room := &WaitingRoom{Capacity: 100_000}
			expectRefused(t, sleepers(t, room, 1, want+7, granted), 7, errClientsShare)
			expectRefused(t, sleepers(t, room, 2, 3, granted), 0, nil)
		})
	}
}

func TestTheLargestHolderGivesWay(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		room := &WaitingRoom{Capacity: 10}
		hog := sleepers(t, room, 1, 12, 0)
		expectRefused(t, hog, 2, errRoomFull)
		other := sleepers(t, room, 2, 4, 0)
		expectRefused(t, other, 0, nil)
		expectRefused(t, hog, 4, errRoomFull)
		expectRefused(t, sleepers(t, room, 2, 3, 0), 2, errRoomFull) // they end with five each
		expectRefused(t, hog, 1, errRoomFull)

		room.Close()
		expectRefused(t, sleepers(t, room, 3, 1, 0), 1, errShuttingDown)
		expectRefused(t, hog, 5, errShuttingDown)
	})
}

func TestARequestLingersOnlySoLong(t *testing.T) {
	for name, c := range map[string]struct {
		capacity      int
		answeredAfter time.Duration
		endsAfter     time.Duration
		timedOut      bool
	}{
		"until its answer":     {1, 5 * time.Second, 5 * time.Second, false},
		"or for a minute":      {1, time.Hour, time.Minute, true},
		"and only with a seat": {0, time.Hour, 0, false},
	} {
		synctest.Test(t, func(t *testing.T) {
			client, leave := context.WithCancel(t.Context())
			linger := &lingerContext{Context: client, waiter: &WaitingRoom{Capacity: c.capacity}}
			upstream, cancel := context.WithCancel(linger)
			defer cancel()
			defer time.AfterFunc(c.answeredAfter, linger.answer).Stop()
			began := time.Now()
			leave()
			<-upstream.Done()
			if took := time.Since(began); took != c.endsAfter || linger.timedOut.Load() != c.timedOut || linger.Err() == nil {
				t.Errorf("%s: it ended after %s, with %v", name, took, linger.Err())
			}
		})
	}
}
