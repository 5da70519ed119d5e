package caddycopy

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"strconv"
	"sync"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddylimits/caddy-limits/internal/verify/sandbox"
)

// network is the name of the copy's listeners, which keep their real addresses and open no socket.
const network = "verify"

func addrFile(configFile string) string { return configFile + ".addr" }

// Serve runs a copy in this process, until its standard input is closed.
//
// It opens one socket, on loopback. A connection there begins with a PROXY line, and is handed to
// the listener of the address in that line as if it came from the client in it. So Caddy sees the
// real ports and addresses, and a config's own proxy_protocol wrapper still has its work to do.
func Serve(configFile string) error {
	config, err := os.ReadFile(configFile)
	if err != nil {
		return err
	}
	// The allow-list leaves nothing that uses these two. They are closed in case it is wrong.
	refuse := func(context.Context, string, string) (net.Conn, error) {
		return nil, errors.New("verify contacts nothing")
	}
	net.DefaultResolver = &net.Resolver{PreferGo: true, Dial: refuse}
	http.DefaultTransport = &http.Transport{DialContext: refuse}

	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin) // any end of it means that verify has gone
		os.Exit(0)
	}()
	var listeners listenerTable
	caddy.RegisterNetwork(network, listeners.listen)
	if err := caddy.Load(config, true); err != nil {
		return err
	}
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	if err := os.WriteFile(addrFile(configFile), []byte(ln.Addr().String()), 0o600); err != nil {
		return err
	}
	for {
		conn, err := ln.Accept()
		if err != nil {
			return err
		}
		go listeners.connect(conn.(*net.TCPConn))
	}
}

// listenerTable holds the listeners by address. One on all addresses has the zero netip.Addr.
type listenerTable struct{ queues sync.Map }

func (s *listenerTable) listen(_ context.Context, _, host, portRange string, portOffset uint, _ net.ListenConfig) (any, error) {
	var first uint
	if _, err := fmt.Sscanf(portRange, "%d", &first); err != nil {
		return nil, err
	}
	ip, _ := netip.ParseAddr(host)
	if ip.IsUnspecified() {
		ip = netip.Addr{}
	}
	addr := netip.AddrPortFrom(ip, uint16(first+portOffset))
	queue := sandbox.NewQueue(net.TCPAddrFromAddrPort(addr))
	s.queues.Store(addr, queue)
	return queue, nil
}

func (s *listenerTable) connect(conn *net.TCPConn) {
	reader := bufio.NewReader(conn)
	line, _ := reader.ReadString('\n')
	var family, client, server string
	var clientPort, serverPort int
	_, err := fmt.Sscanf(line, "PROXY %s %s %s %d %d", &family, &client, &server, &clientPort, &serverPort)
	remote, remoteErr := netip.ParseAddrPort(net.JoinHostPort(client, strconv.Itoa(clientPort)))
	local, localErr := netip.ParseAddrPort(net.JoinHostPort(server, strconv.Itoa(serverPort)))
	queue, found := s.queues.Load(local)
	if !found {
		queue, found = s.queues.Load(netip.AddrPortFrom(netip.Addr{}, local.Port()))
	}
	if !found || errors.Join(err, remoteErr, localErr) != nil {
		conn.Close()
		return
	}
	_ = conn.SetWriteBuffer(64 << 10) // a small buffer lets an unread download stall
	queue.(*sandbox.Queue).Put(&sandbox.Conn{Conn: conn, Reader: reader, Local: net.TCPAddrFromAddrPort(local), Remote: net.TCPAddrFromAddrPort(remote)})
}
