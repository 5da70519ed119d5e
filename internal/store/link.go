package store

import (
	"cmp"
	"errors"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/rueidis"
	"go.uber.org/zap"

	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/storeconfig"
	"github.com/caddylimits/caddy-limits/internal/table"
)

const (
	tick = 250 * time.Millisecond
	// The client looks for new masters this often. While nothing answers it is replaced as often,
	// which also gets past a connection that is stuck and a name that has moved.
	redialEvery = 2 * time.Second
	// The store is said to be back only after this long, so that one which comes and goes is logged once.
	steadyAfter = time.Second
	// A link that no config uses lasts this long after its last lease, for requests in flight.
	linger = time.Minute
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

	client    atomic.Pointer[rueidis.Client]
	pipelines [partitions]pipeline
	// width is how many pipelines are in use: none until the first connection, one for a single
	// server, and all for a Cluster.
	width   atomic.Int32
	dialErr atomic.Pointer[error]

	leases    leases
	tallies   tallies
	refusals  refusals
	calendars calendars
	counters  counters
	watchers  watchers

	begin     sync.Once
	changes   chan struct{}
	tried     chan struct{} // closed once requests have waited enough for the first connection
	markTried func()
	unused    atomic.Bool
	stopped   chan struct{}
	stop      func()
}

// NewLink returns a link that does nothing until a ledger on it is started.
func NewLink(settings *storeconfig.Settings) *Link {
	l := &Link{
		options: clientOptions(settings), prefix: settings.Prefix, script: newScript(luaSource()), now: clock.Now, node: rand.Int64N(1 << 53),
		changes: make(chan struct{}, 1), tried: make(chan struct{}), stopped: make(chan struct{}),
	}
	l.markTried = sync.OnceFunc(func() { close(l.tried) })
	l.stop = sync.OnceFunc(func() { close(l.stopped) })
	l.timeLimit.Store(int64(settings.Timeout))
	l.tallies.link = l
	for n, found := 0, 0; found < partitions; n++ {
		key := table.Key{byte(n >> 8), byte(n)}
		if pipe := &l.pipelines[partitionOf(&key)]; pipe.link == nil {
			pipe.link, pipe.probe, pipe.wake = l, key, make(chan struct{}, 1)
			found++
		}
	}
	return l
}

func clientOptions(s *storeconfig.Settings) rueidis.ClientOption {
	return rueidis.ClientOption{
		InitAddress: s.Addresses, SelectDB: s.Database, Username: s.Username, Password: s.Password, TLSConfig: s.TLS,
		Sentinel: rueidis.SentinelOption{
			MasterSet: s.Sentinel, Username: s.SentinelUsername, Password: s.SentinelPassword, TLSConfig: s.TLS,
			TopologyRefreshInterval: redialEvery,
		},
		ClusterOption: rueidis.ClusterOption{ShardsRefreshInterval: redialEvery, MaxMovedRedirections: 4},
		ClientName:    "caddy-limits", ClientSetInfo: rueidis.DisableClientSetInfo,
		DisableRetry: true, DisableCache: true,
		PipelineMultiplex:  -1, // one connection to each server
		ReadBufferEachConn: 64 << 10, WriteBufferEachConn: 64 << 10, RingScaleEachConn: 8,
	}
}

func (l *Link) changeUsers(change func([]*Ledger) []*Ledger) {
	l.usersMu.Lock()
	defer l.usersMu.Unlock()
	if l.users = change(l.users); len(l.users) > 0 {
		latest := l.users[len(l.users)-1]
		l.timeLimit.Store(int64(latest.timeout))
		l.logger.Store(latest.logger)
	}
}

func (l *Link) start() {
	l.begin.Do(func() {
		go l.keepConnected()
		go l.supervise()
	})
}

// Destruct sends what the store has yet to hear of. Leases are renewed until their requests end.
func (l *Link) Destruct() error {
	l.begin.Do(func() {
		l.markTried()
		l.stop()
	})
	l.unused.Store(true)
	// A key that is being reconciled sends its later charges only once that is done.
	for deadline, quiet := time.Now().Add(l.callTimeout()), 0; quiet < 2 && time.Now().Before(deadline); {
		l.tallies.flushAll()
		if quiet++; l.sending() {
			quiet = 0
			time.Sleep(time.Millisecond)
		}
	}
	return nil
}

func (l *Link) sending() bool {
	for i := range l.width.Load() {
		if pipe := &l.pipelines[i]; pipe.up.Load() && !pipe.idle() {
			return true
		}
	}
	return false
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
func (l *Link) callTimeout() time.Duration { return max(time.Second, l.timeout()) }

func (l *Link) pipelineNumber(key *table.Key) int {
	if l.width.Load() > 1 {
		return partitionOf(key)
	}
	return 0
}

func (l *Link) pipeline(key *table.Key) *pipeline { return &l.pipelines[l.pipelineNumber(key)] }

// awaitFirstTry keeps the first requests after a start from taking a store for down that has not
// been asked yet.
func (l *Link) awaitFirstTry() {
	select {
	case <-l.tried:
		return
	default:
	}
	l.start()
	select {
	case <-l.tried:
	case <-time.After(l.timeout()):
		l.markTried()
	}
}

func (l *Link) changed() {
	select {
	case l.changes <- struct{}{}:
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

func (l *Link) keepConnected() {
	var started int32
	for working := (time.Time{}); ; {
		if l.anyUp() {
			working = time.Now()
		} else if started == 0 || time.Since(working) >= redialEvery {
			for width := l.dial(); started < width; started++ {
				go l.pipelines[started].run()
			}
			working = time.Now()
			l.changed()
		}
		select {
		case <-time.After(probeEvery):
		case <-l.stopped:
			if client := l.client.Load(); client != nil {
				(*client).Close()
			}
			return
		}
	}
}

func (l *Link) anyUp() bool {
	for i := range l.width.Load() {
		if l.pipelines[i].up.Load() {
			return true
		}
	}
	return false
}

// dial replaces the client, and returns how many pipelines the new one needs, or 0 if it fails.
func (l *Link) dial() int32 {
	options := l.options
	options.InitAddress = slices.Clone(options.InitAddress)
	options.Dialer.Timeout, options.Sentinel.Dialer.Timeout = l.callTimeout(), l.callTimeout()
	options.ConnWriteTimeout = l.callTimeout()
	client, err := rueidis.NewClient(options)
	if err != nil {
		l.counters.errors.Add(1)
		l.dialErr.Store(&err)
		return 0
	}
	if old := l.client.Swap(&client); old != nil {
		time.AfterFunc(l.callTimeout(), (*old).Close) // its calls are over by then
	}
	width := int32(1)
	if client.Mode() == rueidis.ClientModeCluster {
		width = int32(partitions)
	}
	l.width.Store(width)
	return width
}

// supervise reports the store's health, and does the chores that no request prompts.
func (l *Link) supervise() {
	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	var report healthReport
	lastHeld := time.Now()
	for ticks := 0; ; {
		select {
		case <-l.stopped:
			return
		case <-l.changes:
		case <-ticker.C:
			if ticks++; l.renewLeases() || !l.unused.Load() {
				lastHeld = time.Now()
			} else if time.Since(lastHeld) > linger {
				l.stop()
			}
			if second := int(time.Second / tick); ticks%second == 0 {
				l.refusals.sweep(l.now())
				l.probe(ticks / second)
			}
		}
		l.tallies.resume()
		l.reportHealth(&report)
	}
}

func (l *Link) renewLeases() (holding bool) {
	renewals, holding := l.leases.due(l.now())
	for i := range renewals {
		if pipe := l.pipeline(&renewals[i].key); pipe.up.Load() {
			pipe.post(&pipe.bulk, &job{ops: renewals[i : i+1]})
		}
	}
	return holding
}

// probe tries one of the pipelines, so that a node without requests also knows when the store is down.
// The stride visits a Cluster's masters in turn.
func (l *Link) probe(turn int) {
	const stride = 11
	if pipe := &l.pipelines[turn*stride%max(1, int(l.width.Load()))]; pipe.up.Load() {
		pipe.enqueue(pipe.probeOp())
	}
}

// healthReport is what has been said of the store.
type healthReport struct {
	down   bool
	errors uint64
	steady time.Time // since when there has been no error
}

func (l *Link) reportHealth(report *healthReport) {
	tried, err := l.status()
	if tried {
		l.markTried()
	}
	failures, logger := l.counters.errors.Load(), l.logger.Load()
	if err != nil || failures != report.errors {
		report.errors, report.steady = failures, time.Now()
	}
	switch {
	case logger == nil || l.unused.Load():
	case err != nil && !report.down:
		report.down, err = true, l.withoutSecrets(err)
		logger.Error("store is down; on_error applies until it is back", zap.Strings("addresses", l.options.InitAddress), zap.Error(err))
		// The same master may serve other pipelines, whose requests should not each have to find out.
		for turn := range int(l.width.Load()) {
			go l.pipelines[turn].check()
		}
		l.watchers.notify(false, err)
	case tried && report.down && time.Since(report.steady) >= steadyAfter:
		report.down = false
		logger.Info("store is back; limits are shared again", zap.Strings("addresses", l.options.InitAddress))
		l.watchers.notify(true, nil)
	}
}

// withoutSecrets guards against a server that repeats the arguments of a command it does not know.
func (l *Link) withoutSecrets(err error) error {
	text := err.Error()
	for _, secret := range []string{l.options.Password, l.options.Sentinel.Password} {
		if secret != "" {
			text = strings.ReplaceAll(text, secret, "(password)")
		}
	}
	if len(l.options.InitAddress) > 1 && strings.Contains(text, "cluster support disabled") {
		text += `; several addresses must be a Cluster's, or sentinels' with a "sentinel MASTER_NAME" line`
	}
	return errors.New(text)
}
