package testrig

import (
	"io"
	"net"
	"sync"
	"time"
)

// Fault is what a RedisProxy does to the traffic. The zero value passes it on.
type Fault struct {
	// Delay holds up each answer.
	Delay time.Duration
	// Freeze holds up all commands until another fault is set.
	Freeze bool
	// LoseCommands and LoseAnswers close a connection in place of passing one on.
	LoseCommands, LoseAnswers bool
}

// RedisProxy stands for the network between a node and its Redis.
type RedisProxy struct {
	// URL is the proxy's address as the store directive takes it.
	URL string

	mu      sync.Mutex
	fault   Fault
	changed *sync.Cond
}

// StartRedisProxy starts a proxy on loopback that passes its connections on to a Redis.
func StartRedisProxy(t T, redis *Redis) *RedisProxy {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	p := &RedisProxy{URL: "redis://" + listener.Addr().String()}
	p.changed = sync.NewCond(&p.mu)
	t.Cleanup(func() {
		listener.Close()
		p.Set(Fault{LoseCommands: true})
	})
	go func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			server, err := net.Dial("tcp", redis.Addr)
			if err != nil {
				client.Close()
				continue
			}
			go relay(client, server, p.passCommand)
			go relay(server, client, p.passAnswer)
		}
	}()
	return p
}

// Set replaces the proxy's fault.
func (p *RedisProxy) Set(fault Fault) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.fault = fault
	p.changed.Broadcast()
}

func (p *RedisProxy) passCommand() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	for p.fault.Freeze {
		p.changed.Wait()
	}
	return !p.fault.LoseCommands
}

func (p *RedisProxy) passAnswer() bool {
	p.mu.Lock()
	fault := p.fault
	p.mu.Unlock()
	time.Sleep(fault.Delay)
	return !fault.LoseAnswers
}

func relay(from, to io.ReadWriteCloser, pass func() bool) {
	defer from.Close()
	defer to.Close()
	buffer := make([]byte, 256<<10)
	for {
		n, err := from.Read(buffer)
		if err != nil || !pass() {
			return
		}
		if _, err := to.Write(buffer[:n]); err != nil {
			return
		}
	}
}
