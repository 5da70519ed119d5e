package readahead

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"strings"
	"testing"
	"testing/iotest"
	"testing/synctest"
)

func TestABodyComesBackWhole(t *testing.T) {
	for _, size := range []int{0, 1, smallBody + 1, maxPerBody, 2*maxPerBody + 7} {
		for _, waits := range []bool{false, true} {
			synctest.Test(t, func(t *testing.T) {
				want, budget := make([]byte, size), new(Budget)
				_, _ = rand.NewChaCha8([32]byte{}).Read(want)
				source := bytes.NewReader(want)
				ctx, end := context.WithCancel(t.Context())
				body := budget.Start(ctx, io.NopCloser(source))
				if waits {
					synctest.Wait()
					if read := size - source.Len(); read != min(size, maxPerBody) {
						t.Errorf("%d of %d bytes were read ahead", read, size)
					}
				}
				if got, err := io.ReadAll(budget.Start(ctx, body)); err != nil || !bytes.Equal(got, want) {
					t.Errorf("got %d of %d bytes: %v", len(got), size, err)
				}
				end()
				synctest.Wait()
				if left := budget.taken.Load(); left != 0 {
					t.Errorf("%d bytes of the budget stay taken", left)
				}
			})
		}
	}
}

func TestASpentBudgetLeavesOnlySmallBodies(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var budget Budget
		budget.taken.Store(maxTotal)
		source := bytes.NewReader(make([]byte, maxPerBody))
		budget.Start(t.Context(), io.NopCloser(source))
		synctest.Wait()
		if read := maxPerBody - source.Len(); read < smallBody || read > 2*smallBody {
			t.Errorf("%d bytes were read ahead", read)
		}
	})
}

func TestAnErrorFollowsWhatWasRead(t *testing.T) {
	cut := errors.New("cut")
	body := new(Budget).Start(t.Context(), io.NopCloser(io.MultiReader(strings.NewReader("half"), iotest.ErrReader(cut))))
	if got, err := io.ReadAll(body); string(got) != "half" || !errors.Is(err, cut) {
		t.Errorf("got %q, %v", got, err)
	}
}
