package store

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/redis/rueidis"

	"github.com/caddylimits/caddy-limits/internal/storeconfig"
)

// The client looks for new masters this often. While nothing answers it is replaced as often,
// which also gets past a connection that is stuck and a name that has moved.
const redialEvery = 2 * time.Second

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

// clients are a link's connections. A client is quickest while it has one command at a time, as a
// single pipeline gives it, so other commands then have a client of their own.
type clients struct{ decisions, background rueidis.Client }

func (c *clients) close() {
	c.decisions.Close()
	if c.background != c.decisions {
		c.background.Close()
	}
}

func (l *Link) keepConnected() {
	var started int32
	for working := (time.Time{}); ; {
		if l.anyReachable() {
			working = time.Now()
		} else if started == 0 || time.Since(working) >= redialEvery {
			if err := l.dial(); err != nil {
				l.counters.errors.Add(1)
				l.dialErr.Store(&err)
			}
			for ; started < l.width.Load(); started++ {
				go l.pipelines[started].run()
			}
			working = time.Now()
			l.signalHealthChange()
		}
		select {
		case <-time.After(probeEvery):
		case <-l.stopped:
			if current := l.clients.Load(); current != nil {
				current.close()
			}
			return
		}
	}
}

// dial replaces the clients, and finds out how many pipelines the store needs.
func (l *Link) dial() error {
	options := l.options
	options.InitAddress = slices.Clone(options.InitAddress)
	options.Dialer.Timeout, options.Sentinel.Dialer.Timeout = l.callTimeout(), l.callTimeout()
	options.ConnWriteTimeout = l.callTimeout()
	client, err := rueidis.NewClient(options)
	if err != nil {
		return err
	}
	sharded, err := l.isSharded(client)
	if err != nil {
		client.Close()
		return err
	}
	fresh := &clients{decisions: client, background: client}
	if !sharded {
		options.InitAddress, options.AlwaysPipelining = slices.Clone(l.options.InitAddress), true
		fresh.background, err = rueidis.NewClient(options)
		if err != nil {
			client.Close()
			return err
		}
	}
	if old := l.clients.Swap(fresh); old != nil {
		time.AfterFunc(l.callTimeout(), old.close) // their calls are over by then
	}
	if sharded {
		l.width.Store(int32(partitions))
	} else if l.width.CompareAndSwap(0, 1) {
		for i := 1; i < partitions; i++ {
			p := &l.pipelines[i]
			p.update(func() { p.newRestores = nil })
		}
	}
	return nil
}

// isSharded reports whether a script's keys must lie in one slot. Some hosted stores look like
// one server and have shards behind it, and only say so when a script asks for two slots.
func (l *Link) isSharded(client rueidis.Client) (bool, error) {
	if client.Mode() == rueidis.ClientModeCluster {
		return true, nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), l.callTimeout())
	defer cancel()
	first, last := l.keyName(0, "probe", "slot"), l.keyName(partitions-1, "probe", "slot")
	err := client.Do(ctx, client.B().Arbitrary("EVAL").Args("return 1", "2").Keys(first).Args(last).Build()).Error()
	if refusal, ok := rueidis.IsRedisErr(err); ok && strings.Contains(strings.ToLower(refusal.Error()), "slot") {
		return true, nil
	}
	return false, err
}

// do runs commands outside the pipelines, within a time limit. It fails at once while the store is
// down, and its errors hold no password.
func (l *Link) do(ctx context.Context, commands func(context.Context, rueidis.Client) error) error {
	if !l.anyReachable() {
		return errDown
	}
	ctx, cancel := context.WithTimeout(ctx, l.callTimeout())
	defer cancel()
	if err := commands(ctx, l.clients.Load().background); err != nil {
		return l.withoutSecrets(err)
	}
	return nil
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
