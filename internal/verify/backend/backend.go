// Package backend stands in for a configuration's upstreams. Each stand-in listens on loopback,
// speaks HTTP, HTTPS and FastCGI, and records what it receives.
package backend

import (
	"bufio"
	"context"
	"crypto/tls"
	"fmt"
	"hash/crc32"
	"io"
	"log"
	"net"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/caddylimits/caddy-limits/internal/verify/sandbox"
)

const (
	// Body is the text of every stand-in's answer.
	Body = "the backend's answer"
	// Variable names the stand-in for all upstreams that a request chooses. A copy sends it the
	// chosen address in the header ChosenHeader.
	Variable = "an address from a variable"
	// ChosenHeader holds that address.
	ChosenHeader = "X-Verify-Upstream"
)

// Received is a request as a stand-in got it.
type Received struct {
	// Upstream is the real address, or the addresses of a group.
	Upstream string
	// Protocol is http, https or fastcgi.
	Protocol       string
	Method, Target string
	Header         http.Header
	// Params are a FastCGI request's parameters, other than its headers.
	Params map[string]string
	// Body gives the length and a checksum.
	Body string
}

// Reply says how the stand-ins answer. The zero value is a short 200.
type Reply struct {
	Status int
	// Size is how many bytes follow the usual text.
	Size int64
	// Arrived, if set, is told of each request, which then gets no answer until Release is closed.
	Arrived chan<- struct{}
	Release <-chan struct{}
}

// Set holds the stand-ins for one of the two servers.
type Set struct {
	folder  *sandbox.Folder
	headers []string

	mu       sync.Mutex
	addrs    map[string]string // by upstream
	servers  []*http.Server
	reply    Reply
	received []*Received
}

// NewSet returns an empty set. Its answers will carry the named headers, so that hiding them shows.
func NewSet(folder *sandbox.Folder, headers []string) *Set {
	return &Set{folder: folder, headers: headers, addrs: map[string]string{}}
}

// Name returns the name of an upstream with the given addresses.
func Name(addresses []string) string {
	return strings.Join(slices.Compact(slices.Sorted(slices.Values(addresses))), ", ")
}

// For returns the address of the upstream's stand-in, which it starts on first use.
func (s *Set) For(upstream string) (string, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if addr, ok := s.addrs[upstream]; ok {
		return addr, nil
	}
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return "", err
	}
	server := &http.Server{
		Handler:   http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { s.serveHTTP(upstream, w, r) }),
		ErrorLog:  log.New(io.Discard, "", 0),
		Protocols: new(http.Protocols),
	}
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetHTTP2(true)
	server.Protocols.SetUnencryptedHTTP2(true)
	s.addrs[upstream], s.servers = ln.Addr().String(), append(s.servers, server)
	httpConns := sandbox.NewQueue(ln.Addr())
	go func() {
		_ = server.Serve(httpConns) // it returns when the set is closed
		ln.Close()
	}()
	go func() {
		for conn, err := ln.Accept(); err == nil; conn, err = ln.Accept() {
			go s.dispatch(upstream, conn, httpConns)
		}
	}()
	return s.addrs[upstream], nil
}

// dispatch tells the protocols apart by their first byte.
func (s *Set) dispatch(upstream string, raw net.Conn, httpConns *sandbox.Queue) {
	const fastCGIVersion, tlsHandshake = 1, 22
	conn := &sandbox.Conn{Conn: raw, Reader: bufio.NewReader(raw), Local: raw.LocalAddr(), Remote: raw.RemoteAddr()}
	first, err := conn.Reader.Peek(1)
	switch {
	case err != nil:
		conn.Close()
	case first[0] == fastCGIVersion:
		s.serveFastCGI(upstream, conn)
	case first[0] == tlsHandshake:
		httpConns.Put(tls.Server(conn, &tls.Config{Certificates: []tls.Certificate{s.folder.Certificate}, NextProtos: []string{"http/1.1", "h2"}}))
	default:
		httpConns.Put(conn)
	}
}

// Close stops the stand-ins.
func (s *Set) Close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, server := range s.servers {
		server.Close()
	}
}

// Expect forgets what was received, and sets the reply to what comes next.
func (s *Set) Expect(reply Reply) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.reply, s.received = reply, nil
}

// Received returns the requests since the last Expect.
func (s *Set) Received() (list []Received) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, r := range s.received {
		list = append(list, *r)
	}
	return list
}

// Restore replaces the stand-ins' addresses in text with the real upstreams' names.
func (s *Set) Restore(text string) string {
	if !strings.Contains(text, "127.0.0.1:") {
		return text
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for upstream, addr := range s.addrs {
		text = strings.ReplaceAll(text, addr, upstream)
	}
	return text
}

func (s *Set) serveHTTP(upstream string, w http.ResponseWriter, r *http.Request) {
	got := &Received{Upstream: upstream, Protocol: "http", Method: r.Method, Target: r.RequestURI, Header: r.Header.Clone()}
	if r.TLS != nil {
		got.Protocol = "https"
	}
	got.Header.Set("Host", r.Host)
	if chosen := r.Header.Get(ChosenHeader); chosen != "" && upstream == Variable {
		got.Upstream = chosen
		got.Header.Set("Host", strings.ReplaceAll(s.Restore(r.Host), Variable, chosen))
	}
	origin := got.Protocol + "://" + got.Header.Get("Host")
	reply := s.take(r.Context(), got, r.Body)
	s.addHeaders(w.Header(), reply, origin)
	w.WriteHeader(reply.Status)
	writeBody(w, reply)
}

// take records a request and returns the reply once it is due.
func (s *Set) take(ctx context.Context, got *Received, body io.Reader) Reply {
	s.mu.Lock()
	reply := s.reply
	s.received = append(s.received, got)
	s.mu.Unlock()
	sum := crc32.NewIEEE()
	if n, _ := io.Copy(sum, body); n > 0 {
		s.mu.Lock()
		got.Body = fmt.Sprintf("%d bytes with checksum %x", n, sum.Sum32())
		s.mu.Unlock()
	}
	if reply.Arrived != nil {
		select {
		case reply.Arrived <- struct{}{}:
		case <-reply.Release:
		}
		select {
		case <-reply.Release:
		case <-ctx.Done():
		}
	}
	if reply.Status == 0 {
		reply.Status = http.StatusOK
	}
	return reply
}

func (s *Set) addHeaders(h http.Header, reply Reply, origin string) {
	for _, name := range s.headers {
		h.Set(name, "from-the-backend")
	}
	h.Set("Content-Type", "text/html")
	h.Set("Content-Length", strconv.FormatInt(int64(len(Body))+reply.Size, 10))
	h.Set("Cache-Control", "private")
	h.Set("Set-Cookie", "session=1; Path=/")
	if reply.Status == http.StatusFound {
		h.Set("Location", origin+"/moved")
	}
}

func writeBody(w io.Writer, reply Reply) {
	// A server that hangs up has seen enough.
	_, _ = io.Copy(w, io.MultiReader(strings.NewReader(Body), sandbox.Filler(reply.Size)))
}
