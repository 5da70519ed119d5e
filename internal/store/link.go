package store

import (
	"cmp"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/rueidis"
	"go.uber.org/zap"

	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/storeconfig"
	"github.com/caddylimits/caddy-limits/internal/table"
)

// Link is a process's connection to one store, with all that it holds there. It outlives reloads.
type Link struct {
	options rueidis.ClientOption
	prefix  string
	script  script
	now     func() clock.Time
	// node names this link in leases. It fits a double.
	node int64

	// The latest of the started ledgers sets the time limit and the logger.
	usersMu   sync.Mutex
	users     []*Ledger
	timeLimit atomic.Int64
	logger    atomic.Pointer[zap.Logger]

	clients   atomic.Pointer[clients]
	pipelines [partitions]pipeline
	// width is how many pipelines are in use: none until the first connection, one for a single
	// server, and all for a sharded store.
	width   atomic.Int32
	dialErr atomic.Pointer[error]

	zones     sharedZones
	changes   changes
	leases    leases
	tallies   tallies
	refusals  refusals
	calendars calendars
	counters  counters
	watchers  watchers

	// copies counts the zones that are being copied back.
	copies atomic.Int32
	// unbounded is set once the store has refused the commands that keep zones to their size.
	unbounded  atomic.Bool
	lossLogged clock.AtomicTime

	begin         sync.Once
	healthChanged chan struct{}
	tried         chan struct{} // closed once requests have waited enough for the first connection
	markTried     func()
	unused        atomic.Bool
	stopped       chan struct{}
	stop          func()
}

// NewLink returns a link that does nothing until a ledger on it is started.
func NewLink(settings *storeconfig.Settings) *Link {
	l := &Link{
		options: clientOptions(settings), prefix: settings.Prefix, script: newScript(luaSource()), now: clock.Now, node: rand.Int64N(1 << 53),
		healthChanged: make(chan struct{}, 1), tried: make(chan struct{}), stopped: make(chan struct{}),
	}
	l.markTried = sync.OnceFunc(func() { close(l.tried) })
	l.stop = sync.OnceFunc(func() { close(l.stopped) })
	l.timeLimit.Store(int64(settings.Timeout))
	l.logger.Store(zap.NewNop())
	l.tallies.link = l
	for i := range l.pipelines {
		p := &l.pipelines[i]
		p.link, p.number, p.wake = l, i, make(chan struct{}, 1)
	}
	return l
}

func (l *Link) changeUsers(change func([]*Ledger) []*Ledger) {
	l.usersMu.Lock()
	defer l.usersMu.Unlock()
	l.users = change(l.users)
	if len(l.users) > 0 {
		latest := l.users[len(l.users)-1]
		l.timeLimit.Store(int64(latest.timeout))
		l.logger.Store(latest.logger)
	}
}

func (l *Link) start() {
	l.begin.Do(func() {
		go l.keepConnected()
		go l.supervise()
		go l.everySecond(l.exchangeChanges)
		go l.everySecond(l.renewAllExpiries)
	})
}

// Destruct sends what the store has yet to hear of. Leases are renewed until their requests end.
func (l *Link) Destruct() error {
	l.begin.Do(func() {
		l.markTried()
		l.stop()
	})
	l.unused.Store(true)
	l.drain(max(time.Second, l.timeout()))
	return nil
}

// drain sends all that the store has yet to hear of, and reports whether it did so in time.
func (l *Link) drain(limit time.Duration) bool {
	deadline := time.Now().Add(limit)
	// A tally that is under way sends its later charges only in a second round.
	for range 2 {
		l.tallies.flushAll()
		if !l.catchUp(deadline) {
			return false
		}
	}
	return true
}

func (l *Link) catchUp(deadline time.Time) bool {
	return !l.anyPipeline(func(p *pipeline) bool { return !p.catchUp(deadline) })
}

func (l *Link) anyReachable() bool {
	return l.anyPipeline(func(p *pipeline) bool { return p.reachable.Load() })
}

func (l *Link) anyPipeline(is func(*pipeline) bool) bool {
	for i := range l.width.Load() {
		if is(&l.pipelines[i]) {
			return true
		}
	}
	return false
}

// checkUp returns an error unless all of the store answers.
func (l *Link) checkUp() error {
	l.awaitFirstTry()
	if tried, err := l.status(); err != nil || !tried {
		return errDown
	}
	return nil
}

func (l *Link) running() bool {
	select {
	case <-l.stopped:
		return false
	default:
		return l.width.Load() > 0
	}
}

// timeout is how long a request waits for the store.
func (l *Link) timeout() time.Duration { return time.Duration(l.timeLimit.Load()) }

// callTimeout is how long a pipeline waits, so that it learns what became of calls that came too late.
func (l *Link) callTimeout() time.Duration { return max(5*time.Second, l.timeout()) }

func (l *Link) pipeline(key *table.Key) *pipeline {
	if l.width.Load() > 1 {
		return &l.pipelines[partitionOf(key)]
	}
	return &l.pipelines[0]
}

// awaitFirstTry keeps the first requests after a start from taking a store for down that has not
// been asked yet.
func (l *Link) awaitFirstTry() {
	select {
	case <-l.tried:
		return
	default:
	}
	l.start()
	b := newBudget(l.timeout())
	if !b.wait(l.tried, time.NewTimer(time.Hour)) {
		l.markTried()
	}
}

func (l *Link) signalHealthChange() {
	select {
	case l.healthChanged <- struct{}{}:
	default:
	}
}

// status returns why the store or part of it is down, and whether all of it has been tried.
func (l *Link) status() (tried bool, err error) {
	width := l.width.Load()
	if width == 0 {
		if dialErr := l.dialErr.Load(); dialErr != nil {
			return true, *dialErr
		}
	}
	tried = width > 0
	for i := range width {
		pipelineTried, pipelineErr := l.pipelines[i].status()
		tried, err = tried && pipelineTried, cmp.Or(err, pipelineErr)
	}
	return tried, err
}
