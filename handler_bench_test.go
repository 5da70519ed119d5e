package limits

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"slices"
	"sync"
	"testing"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"golang.org/x/time/rate"
)

const oneLine = "limit_req zone=a:100m rate=1r/d burst=100000000 nodelay"

// caller sends a handler one prepared request again and again, from each of its addresses in turn.
type caller struct {
	handler   caddyhttp.MiddlewareHandler
	response  *httptest.ResponseRecorder
	request   *http.Request
	vars      map[string]any
	addresses []any
	next      int
	admitted  int
	_         [128]byte // keeps two callers off one cache line
}

func newCaller(handler caddyhttp.MiddlewareHandler, addresses []any) *caller {
	c := &caller{handler: handler, response: httptest.NewRecorder(), addresses: addresses}
	c.request = caddyhttp.PrepareRequest(httptest.NewRequest(http.MethodGet, "/", nil), caddy.NewReplacer(), c.response, &caddyhttp.Server{})
	c.vars = c.request.Context().Value(caddyhttp.VarsCtxKey).(map[string]any)
	c.vars[caddyhttp.ClientIPVarKey] = addresses[0]
	return c
}

func (c *caller) ServeHTTP(http.ResponseWriter, *http.Request) error {
	c.admitted++
	return nil
}

func (c *caller) call() {
	if len(c.addresses) > 1 {
		c.next++
		if c.next == len(c.addresses) {
			c.next = 0
		}
		c.vars[caddyhttp.ClientIPVarKey] = c.addresses[c.next]
	}
	_ = c.handler.ServeHTTP(c.response, c.request, c) // admitted tells
}

func randomAddresses(n int, ipv6 bool) []any {
	addresses := make([]any, n)
	for i := range addresses {
		bytes := [16]byte{0x20, 0x01}
		for j := 2; j < len(bytes); j++ {
			bytes[j] = byte(rand.Uint32())
		}
		addresses[i] = netip.AddrFrom4([4]byte(bytes[4:])).String()
		if ipv6 {
			addresses[i] = netip.AddrFrom16(bytes).String()
		}
	}
	return addresses
}

// siteHandler provisions a Caddyfile's global limits and its only site's lines.
func siteHandler(t testing.TB, global, site string) caddyhttp.MiddlewareHandler {
	t.Helper()
	config, err := adapt("Caddyfile", "{\nlimits {\n"+global+"\n}\n}\n:80 {\n"+site+"\n}")
	if err != nil {
		t.Fatal(err)
	}
	servers, err := provision(t, config).App("http")
	if err != nil {
		t.Fatal(err)
	}
	return servers.(*caddyhttp.App).Servers["srv0"].Routes[0].Handlers[0]
}

const ample = " rate=1000000r/s burst=1000000 nodelay\n"

// siteShapes are sites that admit every request, as their global limits and their own lines.
var siteShapes = map[string][2]string{
	"typical": {
		"geo $office {\ndefault 0\n172.16.0.0/12 1\n}\nmap $office $client {\n0 $binary_remote_addr\n1 ''\n}",
		"limit_req zone=a key=$client" + ample + "limit_conn c 100 key=$client\ndeny 172.32.0.0/24\n" +
			"location /admin/ {\ndeny all\n}\nlocation ~* \\.(css|js|png)$ {\nlimit_req zone=b" + ample + "}",
	},
	"window": {"", "limit_window zone=a limit=1000000 window=1s mode=counter"},
	"four zones": {"", "limit_req zone=a" + ample + "limit_req zone=b key=$http_x_key" + ample +
		"limit_req zone=c key=$host$uri" + ample + "limit_req zone=d key=$host" + ample},
	"limit_conn": {"", "limit_conn c 100 key=$binary_remote_addr queue=10"},
	"locations":  {"", "location = / {\nlimit_req zone=a" + ample + "}\nlocation /Shop/ {\nlimit_req zone=a" + ample + "}"},
	"dashboard":  {"", "limit_req zone=a" + ample + "limits_dashboard /limits {\nallow all\n}"},
	"one line":   {"", "limit_req zone=a" + ample},
	"full zone":  {"", "limit_req zone=a:32k rate=1r/m burst=1000 nodelay"},
}

func shapeCaller(t testing.TB, shape [2]string) *caller {
	c := newCaller(siteHandler(t, shape[0], shape[1]), randomAddresses(10_000, false))
	c.request.URL.Path = "/Shop/item"
	c.request.Header.Set("X-Key", "a key that is longer than sixteen bytes")
	for range c.addresses { // tables grow as keys arrive
		c.call()
	}
	c.admitted = 0
	return c
}

const allocationRuns = 501

// medianAllocations returns those of a usual call. A mean would not do, because under the race
// detector a pool drops a quarter of what it is given.
func medianAllocations(call func()) float64 {
	counts := make([]float64, allocationRuns)
	for i := range counts {
		counts[i] = testing.AllocsPerRun(1, call) // which calls twice
	}
	slices.Sort(counts)
	return counts[allocationRuns/2]
}

func TestNoShapeOfSiteAllocates(t *testing.T) {
	for name, shape := range siteShapes {
		c := shapeCaller(t, shape)
		if allocations := medianAllocations(c.call); allocations != 0 || c.admitted != 2*allocationRuns {
			t.Errorf("%s: %v allocations a request, %d admitted", name, allocations, c.admitted)
		}
	}
}

func BenchmarkSite(b *testing.B) {
	for name, shape := range siteShapes {
		b.Run(name, func(b *testing.B) {
			c := shapeCaller(b, shape)
			b.ReportAllocs()
			for b.Loop() {
				c.call()
			}
		})
	}
}

func TestAdmittingAllocatesNothing(t *testing.T) {
	for _, ipv6 := range []bool{false, true} {
		c := newCaller(siteHandler(t, "", oneLine), randomAddresses(1, ipv6))
		if allocations := medianAllocations(c.call); allocations != 0 || c.admitted != 2*allocationRuns {
			t.Errorf("IPv6 %t: %v allocations a request, %d admitted", ipv6, allocations, c.admitted)
		}
	}
}

// BenchmarkAdmit times the whole handler beside the least that one could write by hand. At one
// request a day no key drains, so the zone really holds them all.
func BenchmarkAdmit(b *testing.B) {
	for _, keys := range []int{1, 1000, 1_000_000} {
		addresses := randomAddresses(keys, false)
		b.Run(fmt.Sprintf("keys=%d/by=baseline", keys), func(b *testing.B) { benchmarkBaseline(b, addresses) })
		b.Run(fmt.Sprintf("keys=%d/by=handler", keys), func(b *testing.B) { benchmarkHandler(b, addresses) })
		b.Run(fmt.Sprintf("keys=%d/by=handler-ipv6", keys), func(b *testing.B) { benchmarkHandler(b, randomAddresses(keys, true)) })
		b.Run(fmt.Sprintf("keys=%d/by=two-cores", keys), func(b *testing.B) { benchmarkHandler(b, addresses, randomAddresses(keys, false)) })
		if keys == 1 {
			b.Run("keys=1/by=two-cores-one-key", func(b *testing.B) { benchmarkHandler(b, addresses, addresses) })
		}
	}
}

func benchmarkBaseline(b *testing.B, addresses []any) {
	var mutex sync.Mutex
	limiters := map[string]*rate.Limiter{}
	allow := func(address string) bool {
		mutex.Lock()
		limiter := limiters[address]
		if limiter == nil {
			limiter = rate.NewLimiter(1.0/86400, 1<<30)
			limiters[string([]byte(address))] = limiter // a server's keys are not its requests' own strings
		}
		mutex.Unlock()
		return limiter.Allow()
	}
	for _, i := range rand.Perm(len(addresses)) { // nor do its clients come back in the order they first came
		allow(addresses[i].(string))
	}
	for i := 0; b.Loop(); i++ {
		if i == len(addresses) {
			i = 0
		}
		if !allow(addresses[i].(string)) {
			b.Fatal("refused")
		}
	}
}

// benchmarkHandler runs a goroutine for each set of addresses.
func benchmarkHandler(b *testing.B, addressSets ...[]any) {
	handler := siteHandler(b, "", oneLine)
	var callers []*caller
	for _, addresses := range addressSets {
		c := newCaller(handler, addresses)
		for range addresses {
			c.call()
		}
		callers, c.admitted = append(callers, c), 0
	}
	each := b.N / len(callers)
	b.ReportAllocs()
	b.ResetTimer()
	var group sync.WaitGroup
	for _, c := range callers {
		group.Go(func() {
			for range each {
				c.call()
			}
		})
	}
	group.Wait()
	for _, c := range callers {
		if c.admitted != each {
			b.Fatalf("admitted %d of %d", c.admitted, each)
		}
	}
}
