package adaptive

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
)

const (
	millisecond = 1000
	second      = 1000 * millisecond
)

// model is a backend with so many workers and a queue, behind proxies that each have a cap.
type model struct {
	caps        []Cap // one for each proxy
	least, most algo.Cost
	workers     []clock.Time // when each is next free
	service     func() clock.Duration
	failing     float64 // the share of requests

	random     *rand.Rand
	now        clock.Time
	pending    []request         // by end
	inProgress map[int]algo.Cost // by proxy
}

type request struct {
	began, end clock.Time
	inProgress algo.Cost
	proxy      int
}

func newModel(workers int, service clock.Duration) *model {
	return &model{caps: make([]Cap, 1), inProgress: map[int]algo.Cost{}, least: 1, most: 1000, workers: make([]clock.Time, workers),
		service: func() clock.Duration { return service }, random: rand.New(rand.NewPCG(1, 2))}
}

type result struct {
	perSecond, refused float64
	p99                clock.Duration
}

// run offers requests at random moments, so many a second on average.
func (m *model) run(perSecond float64, duration clock.Duration) result {
	var latencies []clock.Duration
	var offered, refused float64
	for end := m.now.Add(duration); m.now < end; offered++ {
		m.now = m.now.Add(clock.Duration(m.random.ExpFloat64() / perSecond * second))
		for len(m.pending) > 0 && m.pending[0].end <= m.now {
			r, outcome := m.pending[0], Answered
			if m.random.Float64() < m.failing {
				outcome = Failed
			}
			m.inProgress[r.proxy]--
			m.caps[r.proxy].Observe(r.end, r.end.Sub(r.began), r.inProgress, outcome)
			m.pending, latencies = m.pending[1:], append(latencies, r.end.Sub(r.began))
		}
		proxy := m.random.IntN(len(m.caps))
		if m.inProgress[proxy] >= m.caps[proxy].Limit(m.now, m.least, m.most) {
			refused++
			continue
		}
		free := &m.workers[slices.Index(m.workers, slices.Min(m.workers))]
		*free = max(*free, m.now).Add(m.service())
		at, _ := slices.BinarySearchFunc(m.pending, *free, func(r request, end clock.Time) int { return cmp.Compare(r.end, end) })
		m.inProgress[proxy]++
		m.pending = slices.Insert(m.pending, at, request{m.now, *free, m.inProgress[proxy], proxy})
	}
	slices.Sort(latencies)
	return result{float64(len(latencies)) * second / float64(duration), refused / offered, latencies[len(latencies)*99/100]}
}

func (m *model) cap() algo.Cost { return m.caps[0].Limit(m.now, m.least, m.most) }

func (r result) holds(t *testing.T, peak float64, unloaded clock.Duration) {
	t.Helper()
	share, slowdown := r.perSecond/peak, float64(r.p99)/float64(unloaded)
	t.Logf("%.3f of the peak, p99 %.2f times the unloaded", share, slowdown)
	if share < 0.9 || slowdown >= 3 {
		t.Fail()
	}
}

func TestFiveTimesTheCapacity(t *testing.T) {
	for _, workers := range []int{1, 2, 4, 16, 100} {
		for _, service := range []clock.Duration{5 * millisecond, 50 * millisecond, 2 * second} {
			t.Run(fmt.Sprint(workers, " workers, ", service/millisecond, " ms"), func(t *testing.T) {
				m, peak := newModel(workers, service), float64(workers)*second/float64(service)
				m.run(5*peak, 2000*service).holds(t, peak, service)
			})
		}
	}
}

func TestFiveTimesTheCapacityWithMixedRequests(t *testing.T) {
	m := newModel(16, 0)
	m.service = func() clock.Duration { return clock.Duration(m.random.ExpFloat64() * 20 * millisecond) }
	unloaded := m.run(10, 200*second).p99
	m.run(5*800, 120*second).holds(t, 800, unloaded)
}

func TestSeveralProxiesDoNotDriftUpward(t *testing.T) {
	for _, proxies := range []int{2, 5, 10} {
		for _, service := range []clock.Duration{20 * millisecond, 43 * millisecond, 500 * millisecond} {
			m, peak := newModel(40, service), 40.0*second/float64(service)
			m.caps = make([]Cap, proxies)
			m.run(5*peak, 3000*service)
			m.run(5*peak, 1000*service).holds(t, peak, service)
		}
	}
}

func TestFollowsABackendThatChanges(t *testing.T) {
	m := newModel(20, 0)
	for _, service := range []clock.Duration{10 * millisecond, 80 * millisecond, 20 * millisecond, 35 * millisecond} {
		m.service = func() clock.Duration { return service }
		peak := 20.0 * second / float64(service)
		m.run(5*peak, 600*service)
		m.run(5*peak, 600*service).holds(t, peak, service)
	}
}

func TestRefusesLittleWhileTheBackendIsHealthy(t *testing.T) {
	for name, service := range map[string]func(*rand.Rand) float64{
		"even":        func(*rand.Rand) float64 { return 50 },
		"exponential": func(r *rand.Rand) float64 { return 50 * r.ExpFloat64() },
		"cached":      func(r *rand.Rand) float64 { return []float64{1, 1, 1, 1, 246}[r.IntN(5)] },
	} {
		m := newModel(500, 0)
		m.service = func() clock.Duration { return clock.Duration(service(m.random) * millisecond) }
		m.run(400, 30*second)
		if got := m.run(400, 300*second).refused; got > 0.002 {
			t.Errorf("%s: refused %.4f of the requests", name, got)
		}
	}
}

func TestFailuresLowerTheCapWithinItsBounds(t *testing.T) {
	m := newModel(500, 20*millisecond)
	m.least, m.most = 3, 40
	if got := m.cap(); got != 3 {
		t.Errorf("the cap starts at %d, want 3", got)
	}
	for _, step := range []struct {
		failing float64
		want    algo.Cost
	}{{0, 40}, {0.8, 3}, {0, 40}, {1, 3}} {
		m.failing = step.failing
		m.run(5000, 5*second)
		if m.cap() != step.want {
			t.Errorf("with %.1f failing the cap is %d, want %d", step.failing, m.cap(), step.want)
		}
	}
	if got := m.caps[0].Limit(m.now, 3, 2); got != 2 {
		t.Errorf("a tier of 2 has the cap %d", got)
	}
}

func TestAbandonedRequestsCountOnlyIfSlow(t *testing.T) {
	m := newModel(500, 20*millisecond)
	m.most = 40
	m.run(5000, 5*second)
	abandon := func(after clock.Duration) algo.Cost {
		for range 150 {
			m.now += 10 * millisecond
			m.caps[0].Observe(m.now, after, 40, Abandoned)
		}
		return m.cap()
	}
	if got := abandon(millisecond); got != 40 {
		t.Errorf("impatient clients moved the cap to %d", got)
	}
	if got := abandon(second); got >= 40 {
		t.Errorf("a backend that hangs left the cap at %d", got)
	}
}
