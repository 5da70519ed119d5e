package testrig

import (
	"bufio"
	"cmp"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"
)

// Request is an HTTP/1.1 request that is sent exactly as written, on a connection of its own.
type Request struct {
	Method  string   // GET
	Target  string   // "/"; never cleaned or escaped, and may be a whole URL
	Host    string   // the server's address
	Header  []string // lines such as "X-Api-Key: one"
	Body    string
	From    string        // the source address, such as 127.0.0.2; see NeedLoopbackRange
	Timeout time.Duration // when to give up and hang up
}

// Response is the outcome of a Request.
type Response struct {
	Status int // 0 if there was no whole answer, and then Err says why
	Header http.Header
	Body   string
	Took   time.Duration
	Err    error
}

// Client sends requests to one server. Many goroutines may use it at once.
type Client struct {
	Addr string // host:port, or unix/PATH
	t    T
}

// NewClient returns a client for host:port or unix/PATH.
func NewClient(t T, addr string) Client { return Client{addr, t} }

// Dial connects to the server from a source address, or from any if that is empty.
func (c Client) Dial(from string) (net.Conn, error) {
	dialer := net.Dialer{Timeout: maxWait}
	if path, ok := strings.CutPrefix(c.Addr, "unix/"); ok {
		return dialer.Dial("unix", path)
	}
	if from != "" {
		dialer.LocalAddr = &net.TCPAddr{IP: net.ParseIP(from)}
	}
	return dialer.Dial("tcp", c.Addr)
}

// Get requests a target, with header lines.
func (c Client) Get(target string, header ...string) Response {
	return c.Do(Request{Target: target, Header: header})
}

// Do sends one request, reads the whole answer, and waits for the server to hang up.
func (c Client) Do(r Request) Response {
	began := time.Now()
	response, err := c.exchange(r)
	response.Took, response.Err = time.Since(began), err
	return response
}

func (c Client) exchange(r Request) (Response, error) {
	conn, err := c.Dial(r.From)
	if err != nil {
		return Response{}, err
	}
	defer conn.Close()
	if err := conn.SetDeadline(time.Now().Add(cmp.Or(r.Timeout, maxWait))); err != nil {
		return Response{}, err
	}
	host := c.Addr
	if strings.HasPrefix(host, "unix/") {
		host = "localhost"
	}
	lines := append([]string{
		cmp.Or(r.Method, "GET") + " " + cmp.Or(r.Target, "/") + " HTTP/1.1",
		"Host: " + cmp.Or(r.Host, host),
		"Connection: close",
	}, r.Header...)
	if r.Body != "" {
		lines = append(lines, fmt.Sprint("Content-Length: ", len(r.Body)))
	}
	if _, err := io.WriteString(conn, strings.Join(lines, "\r\n")+"\r\n\r\n"+r.Body); err != nil {
		return Response{}, err
	}
	reader := bufio.NewReader(conn)
	answer, err := http.ReadResponse(reader, &http.Request{Method: r.Method})
	for err == nil && answer.StatusCode == http.StatusEarlyHints {
		answer, err = http.ReadResponse(reader, &http.Request{Method: r.Method})
	}
	if err != nil {
		return Response{}, err
	}
	body, err := io.ReadAll(answer.Body)
	if err != nil {
		return Response{}, err
	}
	// A server hangs up only once its handlers have returned, and so have given back their slots.
	_, _ = io.Copy(io.Discard, conn)
	return Response{Status: answer.StatusCode, Header: answer.Header, Body: string(body)}, nil
}

// Together sends n copies of a request at once. The answers are sorted by status, then by time.
func (c Client) Together(n int, r Request) []Response {
	responses := make([]Response, n)
	var all sync.WaitGroup
	for i := range responses {
		all.Go(func() { responses[i] = c.Do(r) })
	}
	all.Wait()
	slices.SortFunc(responses, func(a, b Response) int {
		return cmp.Or(cmp.Compare(a.Status, b.Status), cmp.Compare(a.Took, b.Took))
	})
	return responses
}

// Expect sends the request once for each status, in turn, and fails the test
// unless those are the answers. It returns the last answer.
func (c Client) Expect(r Request, statuses ...int) Response {
	c.t.Helper()
	var last Response
	got := make([]int, len(statuses))
	for i := range got {
		last = c.Do(r)
		got[i] = last.Status
	}
	if !slices.Equal(got, statuses) {
		c.t.Errorf("%+v: got %v, want %v (last error: %v)", r, got, statuses, last.Err)
	}
	return last
}

// SumMetric fetches /metrics and adds up a metric's values over all its labels.
func (c Client) SumMetric(name string) (sum float64) {
	c.t.Helper()
	for line := range strings.Lines(c.Get("/metrics").Body) {
		if fields := strings.Fields(line); strings.HasPrefix(line, name+" ") || strings.HasPrefix(line, name+"{") {
			value, err := strconv.ParseFloat(fields[len(fields)-1], 64)
			check(c.t, err)
			sum += value
		}
	}
	return sum
}

// Tally counts answers by status.
func Tally(responses []Response) map[int]int {
	counts := map[int]int{}
	for _, response := range responses {
		counts[response.Status]++
	}
	return counts
}
