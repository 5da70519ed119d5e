package store

import (
	"fmt"
	"math"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/storeconfig"
	"github.com/caddylimits/caddy-limits/internal/testrig"
)

const (
	saidDown = "store is down"
	saidBack = "store is back"
	saidLost = "store has lost data"
)

func (n *node) said(text string) int { return n.logs.FilterMessageSnippet(text).Len() }

func (n *node) awaitSaid(t *testing.T, text string) {
	t.Helper()
	testrig.Eventually(t, "the log to say "+text, func() bool { return n.said(text) > 0 })
}

func (n *node) reason() string {
	return fmt.Sprint(n.logs.FilterMessageSnippet(saidDown).All()[0].ContextMap()["error"])
}

// impatient gives a config a timeout that a test can afford to wait for, and a busy machine can meet.
func impatient(config storeconfig.Config) storeconfig.Config {
	config.Timeout = "1s"
	return config
}

func setConfig(t *testing.T, redis *testrig.Redis, command ...string) {
	t.Helper()
	expect(t, command[0], redis.Command(command...), "OK")
}

var outages = map[string]func(*testing.T, *testrig.Redis) (end func()){
	"killed and restarted empty": func(_ *testing.T, redis *testrig.Redis) func() {
		redis.Kill()
		return redis.Start
	},
	"frozen": func(_ *testing.T, redis *testrig.Redis) func() { return redis.Freeze() },
	"full": func(t *testing.T, redis *testrig.Redis) func() {
		setConfig(t, redis, "CONFIG", "SET", "maxmemory", "1")
		return func() { setConfig(t, redis, "CONFIG", "SET", "maxmemory", "0") }
	},
	"turned replica": func(t *testing.T, redis *testrig.Redis) func() {
		master := testrig.StartRedis(t, testrig.Config{Text: "requirepass other"})
		setConfig(t, redis, "REPLICAOF", "127.0.0.1", master.Expand("{$PORT}"))
		return func() { setConfig(t, redis, "REPLICAOF", "NO", "ONE") }
	},
}

func TestOutages(t *testing.T) {
	for name, begin := range outages {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			redis := startRedis(t)
			n := connect(t, impatient(at(redis)))
			var heard atomic.Int64
			n.Watch(func(bool, error) { heard.Add(1) })
			rate, conn := line{zone: bucket(), rate: 1, limit: 10}, line{zone: slots(), limit: 3}
			expect(t, "admitted before", n.admits(4, rate), 4)
			expect(t, "slots taken before", n.admits(1, conn), 1)

			end := begin(t, redis)
			began := time.Now()
			expect(t, "admitted without the store", n.admits(200, rate), 6)
			expect(t, "slots taken without it", n.admits(200, conn), 2)
			if took := time.Since(began); took > 20*time.Second {
				t.Errorf("400 requests took %s, as if each had waited", took)
			}
			n.awaitSaid(t, saidDown)
			time.Sleep(5 * probeEvery)
			if stats := n.Stats(); stats.Up || stats.Errors == 0 || stats.Fallbacks != 400 {
				t.Errorf("got %+v, want down, with errors and 400 fallbacks", stats)
			}

			end()
			began = time.Now()
			n.awaitUp(t)
			if took := time.Since(began); took > 5*time.Second {
				t.Errorf("sharing resumed after %s", took)
			}
			other := connect(t, at(redis))
			fresh := rate.by("fresh")
			expect(t, "admitted by two nodes afterwards", n.admits(6, fresh)+other.admits(6, fresh), 10)
			testrig.Eventually(t, "the store to learn of the slots", func() bool { return other.used(t, conn) == 3 })
			reconcile(n)
			expect(t, "the store's count, with what the node admitted alone", math.Ceil(other.used(t, rate)), 10)
			n.awaitSaid(t, saidBack)
			expect(t, "log lines", n.logs.Len()-n.said(saidLost), 2)
			testrig.Eventually(t, "both events", func() bool { return heard.Load() == 2 })
		})
	}
}

func TestOnErrorWhileTheStoreIsDownFromTheStart(t *testing.T) {
	redis := startRedis(t)
	redis.Kill()
	var nodes []*node
	for choice, want := range map[string]int{"": 2, "local": 2, "allow": 5, "deny": 0} {
		config := at(redis)
		config.OnError = choice
		n := startNode(t, config)
		for _, z := range []*spec{bucket(), bucket().syncing(milli), window(algo.ModeLog, hour), slots()} {
			expect(t, choice+" in "+z.id, n.admits(5, line{zone: z, rate: 1, limit: 2}), want)
		}
		own := line{zone: bucket().unshared(), rate: 1, limit: 1}
		mixed := n.admits(3, own, line{zone: bucket(), rate: 1, limit: 2})
		expect(t, choice+" beside a local zone", mixed, min(want, 1))
		expect(t, choice+", the local zone alone", n.admits(3, own), 1-mixed)
		nodes = append(nodes, n)
	}

	n, l := nodes[0], line{zone: bucket(), rate: 1, limit: 1}
	if err := n.Ban(clock.Now(), n.zone(l.zone), keyOf("banned"), hour); err == nil || !strings.Contains(err.Error(), "this node only") {
		t.Errorf("a ban without the store gave %v", err)
	}
	redis.Start()
	admitted := 0
	for _, n := range nodes {
		n.awaitUp(t)
		admitted += n.admits(1, l)
	}
	expect(t, "admitted once it is up", admitted, 1)
}

func TestTheFirstRequestsWaitForTheFirstConnection(t *testing.T) {
	config := at(startRedis(t))
	config.OnError = "deny"
	expect(t, "admitted", startNode(t, config).admits(1, line{zone: bucket(), rate: 1, limit: 1}), 1)
}

// The store runs the call after the request has stopped waiting: with its answer still awaited,
// and after the pipeline has given up too.
func TestALateCallChargesNothing(t *testing.T) {
	t.Parallel()
	for _, longer := range []time.Duration{0, 5500 * time.Millisecond} {
		redis := startRedis(t)
		n, other := connect(t, at(redis)), connect(t, at(redis))
		n.link.timeLimit.Store(int64(time.Second))
		n.timeout, n.onError = 50*time.Millisecond, storeconfig.DenyAll
		l := line{zone: window(algo.ModeLog, hour), limit: 5}
		thaw := redis.Freeze()
		expect(t, "admitted", n.admits(3, l), 0)
		time.Sleep(longer)
		thaw()
		n.awaitUp(t)
		n.rest()
		expect(t, "used", other.used(t, l), 0)
	}
}

func TestFlushedScriptsAreLoadedAgain(t *testing.T) {
	redis := startRedis(t)
	n, l := connect(t, at(redis)), line{zone: window(algo.ModeLog, hour), limit: 5}
	setConfig(t, redis, "SCRIPT", "FLUSH")
	expect(t, "admitted", n.admits(2, l), 2)
	expect(t, "used", n.used(t, l), 2)
	expect(t, "errors", n.Stats().Errors, 0)
}

func TestAClusterSharesWhatItsLiveMastersHoldAndFailsOver(t *testing.T) {
	t.Parallel()
	masters := testrig.StartRedisCluster(t)
	replica := testrig.JoinRedisCluster(t, masters)
	id := masters[0].Command("CLUSTER", "MYID")
	testrig.Eventually(t, "the replica to know its master", func() bool { return replica.Command("CLUSTER", "REPLICATE", id) == "OK" })
	for _, master := range masters {
		setConfig(t, master, "CONFIG", "SET", "cluster-require-full-coverage", "no")
		testrig.Eventually(t, "the masters to know the replica", func() bool { return master.Command("CLUSTER", "REPLICAS", id) != "" })
	}
	one, other := connect(t, impatient(at(masters[1]))), connect(t, impatient(at(masters[0], masters[2])))
	lost, kept := line{zone: window(algo.ModeLog, hour), limit: 4}, line{zone: window(algo.ModeLog, hour), limit: 4}
	for i := 0; lost.key == "" || kept.key == ""; i++ {
		if key := keyOf(fmt.Sprint(i)); partitionOf(&key) == 0 {
			lost.key = fmt.Sprint(i)
		} else if partitionOf(&key) == partitions-1 {
			kept.key = fmt.Sprint(i)
		}
	}
	expect(t, "admitted before", one.admits(2, lost), 2)
	name := recordID{lost.zone.id, keyOf(lost.key)}
	testrig.Eventually(t, "replication", func() bool {
		return strings.Contains(replica.Command("KEYS", "*"), string(name.appendName(nil, "caddy-limits")))
	})

	masters[0].Freeze()
	expect(t, "admitted by a live master", one.admits(3, kept)+other.admits(3, kept), 4)
	expect(t, "admitted without the frozen one", one.admits(3, lost), 2)
	for _, n := range []*node{one, other} {
		n.awaitSaid(t, saidBack)
	}
	expect(t, "used, by the new master", other.used(t, lost), 4)
	expect(t, "times that it was logged as down", one.said(saidDown), 1)
}

func TestLimitingGoesOnThroughASentinelFailover(t *testing.T) {
	t.Parallel()
	sentinel, master, replica := testrig.StartRedisSentinel(t)
	config := impatient(at(sentinel))
	config.Sentinel, config.SentinelUsername, config.SentinelPassword = testrig.SentinelMaster, "watcher", "word"
	setConfig(t, sentinel, "ACL", "SETUSER", "watcher", "on", ">word", "allchannels", "+@all")
	setConfig(t, sentinel, "ACL", "SETUSER", "default", "off")
	one, other := connect(t, config), connect(t, config)
	l := line{zone: window(algo.ModeLog, hour), limit: 4}
	expect(t, "admitted before", one.admits(2, l)+other.admits(3, l), 4)
	testrig.Eventually(t, "replication", func() bool {
		offset := master.Info("replication", "master_repl_offset:")
		time.Sleep(50 * time.Millisecond)
		return replica.Info("replication", "master_repl_offset:") >= offset
	})

	master.Kill()
	testrig.Eventually(t, "the failover", func() bool {
		expect(t, "admitted meanwhile", other.admits(1, l), 0)
		return one.said(saidBack) > 0 && other.said(saidBack) > 0
	})
	expect(t, "admitted afterwards", one.admits(1, l), 0)
	fresh := l.by("fresh")
	expect(t, "admitted for a new key", one.admits(3, fresh)+other.admits(3, fresh), 4)
}

func TestTLSAndAUserWithFewRights(t *testing.T) {
	const password = "p@ss/{w0rd}#"
	redis := testrig.StartRedis(t, testrig.Config{Text: `
		# The first line writes the files: {$TLS}
		tls-port {$PORT_TLS}
		tls-cert-file cert.pem
		tls-key-file key.pem
		tls-ca-cert-file cert.pem
		user default off
		user caddy on ">` + password + `" ~caddy-limits:* ` + neededRights})
	config := storeconfig.Config{
		URLs: []string{redis.Expand("rediss://127.0.0.1:{$PORT_TLS}/3")}, Username: "caddy", Password: password,
		TLSCA: "cert.pem", TLSCert: "cert.pem", TLSKey: "key.pem",
	}
	config.Anchor(redis.Dir)
	n, l := connect(t, config), line{zone: window(algo.ModeLog, 200*milli), limit: 1000}
	for range 300 { // long enough to write and drop pages
		n.ask(l)
		time.Sleep(time.Millisecond)
	}
	must(t, n.Reset(clock.Now(), n.zone(l.zone), keyOf("")))
	expect(t, "errors", n.Stats().Errors, 0)

	for reason, spoil := range map[string]func(*storeconfig.Config){
		"WRONGPASS":         func(c *storeconfig.Config) { c.Password = "wrong-" + password },
		"unknown authority": func(c *storeconfig.Config) { c.TLSCA = "" },
		"not elsewhere":     func(c *storeconfig.Config) { c.TLSServerName = "elsewhere" },
	} {
		spoilt := config
		spoil(&spoilt)
		n := startNode(t, spoilt)
		n.awaitSaid(t, saidDown)
		if logged := fmt.Sprint(n.logs.All()[0].ContextMap()); !strings.Contains(logged, reason) || strings.Contains(logged, password) {
			t.Errorf("logged %s, want %q and no password", logged, reason)
		}
	}
}

// neededRights are those that docs/cluster.md lists.
const neededRights = "+eval +evalsha +time +mget +set +hget +hset +hdel +del +pexpire +scan +ping +select +role +asking +cluster|slots +cluster|shards " + indexRights

func TestSeveralPlainServersAreExplained(t *testing.T) {
	n := startNode(t, at(startRedis(t), startRedis(t)))
	n.awaitSaid(t, saidDown)
	if !strings.Contains(n.reason(), "sentinel MASTER_NAME") {
		t.Errorf("logged %q", n.reason())
	}
}

func TestAServerThatRepeatsThePasswordIsNotQuoted(t *testing.T) {
	config := at(testrig.StartRedis(t, testrig.Config{Text: "rename-command AUTH \"\"\nrename-command HELLO \"\""}))
	config.Password = "hunter2"
	n := startNode(t, config)
	n.awaitSaid(t, saidDown)
	if !strings.Contains(n.reason(), "(password)") || strings.Contains(n.reason(), config.Password) {
		t.Errorf("logged %q", n.reason())
	}
}

func TestAFrozenStoreIsExplainedOnAnIdleNode(t *testing.T) {
	redis := startRedis(t)
	n := connect(t, impatient(at(redis)))
	defer redis.Freeze()()
	n.awaitSaid(t, saidDown)
	expect(t, "the reason", n.reason(), "no answer within 1s")
}

func TestAFailedReloadLeavesTheLinkAsItWas(t *testing.T) {
	redis := startRedis(t)
	n, changed := connect(t, at(redis)), impatient(at(redis))
	failed := NewLedger(n.link, settingsOf(t, changed))
	failed.Start(zap.NewNop())
	failed.Stop()
	expect(t, "the timeout", n.link.timeout(), n.timeout)
	redis.Kill()
	n.awaitSaid(t, saidDown)
}
