package testrig

import (
	"fmt"
	"net"
	"os/exec"
	"strconv"
	"strings"
)

// URL returns the address as the store directive takes it.
func (r *Redis) URL() string { return "redis://" + r.Addr }

// Command sends a command through redis-cli, whose flags may come first, and returns the reply's text.
func (r *Redis) Command(words ...string) string {
	r.t.Helper()
	host, port, _ := net.SplitHostPort(r.Addr)
	// An error reply is text like any other, and a server that is down gives none.
	reply, _ := exec.Command(Need(r.t, "redis-cli"), append([]string{"-h", host, "-p", port}, words...)...).Output()
	return strings.TrimSpace(string(reply))
}

// Info returns a number from a section of the INFO command, or 0 if there is none. Its text
// follows after, as in Info("commandstats", "cmdstat_get:calls=").
func (r *Redis) Info(section, after string) float64 {
	r.t.Helper()
	_, rest, _ := strings.Cut(r.Command("INFO", section), "\n"+after)
	number, _ := strconv.ParseFloat(rest[:len(rest)-len(strings.TrimLeft(rest, "0123456789."))], 64)
	return number
}

// Freeze suspends the server, with its connections open, until thaw is called or the test ends.
func (r *Redis) Freeze() (thaw func()) {
	r.t.Helper()
	shell, pid, frozen := Need(r.t, "sh"), r.PID(), true
	signal := func(name string) { check(r.t, exec.Command(shell, "-c", fmt.Sprintf("kill -%s %d", name, pid)).Run()) }
	signal("STOP")
	thaw = func() {
		if frozen && r.process != nil {
			signal("CONT")
		}
		frozen = false
	}
	r.t.Cleanup(thaw)
	return thaw
}

// StartRedisCluster starts a Cluster of three masters, which share the slots evenly.
func StartRedisCluster(t T) []*Redis {
	t.Helper()
	const masters, slots = 3, 16384
	var nodes []*Redis
	for i := range masters {
		node := JoinRedisCluster(t, nodes)
		node.Command("CLUSTER", "ADDSLOTSRANGE", fmt.Sprint(i*slots/masters), fmt.Sprint((i+1)*slots/masters-1))
		nodes = append(nodes, node)
	}
	for _, node := range nodes {
		Eventually(t, "the Cluster to form", func() bool {
			info := node.Command("CLUSTER", "INFO")
			return strings.Contains(info, "cluster_state:ok") && strings.Contains(info, fmt.Sprint("cluster_slots_ok:", slots))
		})
	}
	return nodes
}

// JoinRedisCluster starts a Cluster node without slots, and introduces it to the others.
func JoinRedisCluster(t T, others []*Redis) *Redis {
	t.Helper()
	node := StartRedis(t, Config{Text: "cluster-enabled yes\ncluster-port {$PORT_BUS}\ncluster-node-timeout 3000\nrepl-diskless-sync-delay 0"})
	node.Command("CLUSTER", "SET-CONFIG-EPOCH", fmt.Sprint(len(others)+1))
	for _, other := range others {
		node.Command("CLUSTER", "MEET", "127.0.0.1", other.Expand("{$PORT}"), other.Expand("{$PORT_BUS}"))
	}
	return node
}

// SentinelMaster is the name under which StartRedisSentinel's sentinel knows the master.
const SentinelMaster = "limits"

// StartRedisSentinel starts a master, its replica, and a sentinel that is ready to promote the replica.
func StartRedisSentinel(t T) (sentinel, master, replica *Redis) {
	t.Helper()
	master = StartRedis(t, Config{Text: "repl-diskless-sync-delay 0"})
	address := master.Expand("127.0.0.1 {$PORT}")
	replica = StartRedis(t, Config{Text: "replicaof " + address})
	Eventually(t, "the replica to catch up", func() bool {
		return strings.Contains(replica.Command("INFO", "replication"), "master_link_status:up")
	})
	sentinel = StartRedis(t, Config{Text: fmt.Sprintf(
		"sentinel monitor %[1]s %s 1\nsentinel down-after-milliseconds %[1]s 2000\nsentinel failover-timeout %[1]s 5000",
		SentinelMaster, address)}, "--sentinel")
	Eventually(t, "the sentinel to find the replica", func() bool {
		return strings.Contains(sentinel.Command("SENTINEL", "REPLICAS", SentinelMaster), "master-link-status\nok")
	})
	return sentinel, master, replica
}

// StartShardedRedis starts what looks like one server, but refuses a script with keys of several
// slots, as hosted stores do that have shards behind one address.
func StartShardedRedis(t T) *Redis {
	t.Helper()
	node := JoinRedisCluster(t, nil)
	node.Command("CLUSTER", "ADDSLOTSRANGE", "0", "16383")
	Eventually(t, "the Cluster to form", func() bool { return strings.Contains(node.Command("CLUSTER", "INFO"), "cluster_state:ok") })
	node.Command("ACL", "SETUSER", "default", "-cluster")
	return node
}
