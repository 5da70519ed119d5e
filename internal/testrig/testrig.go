// Package testrig starts the real Caddy binary, nginx and Redis on loopback for
// tests and benchmarks, and sends them requests. Whatever it starts is stopped
// when the test ends.
//
//	caddy := testrig.StartCaddy(t, testrig.Config{Text: testrig.Caddyfile("", `
//		limit_req zone=a rate=1r/m
//		reverse_proxy {$BACKEND}`)})
//	caddy.Expect(testrig.Request{Target: "/"}, 200, 503)
//
// These environment variables steer it:
//
//	CADDY_LIMITS_NO_SKIP=1   a missing program fails the test instead of skipping it
//	CADDY_LIMITS_SKIP_LOG    a file that gets a line for each skipped test
//	CADDY_LIMITS_BINARY      a Caddy to run, instead of one built from this tree
package testrig

import (
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"time"
)

// maxWait bounds every wait. It is long because it only matters when something is broken.
const maxWait = 90 * time.Second

// T is the part of testing.TB that the rig uses, so that a program can use it too.
type T interface {
	Cleanup(func())
	Errorf(format string, args ...any)
	Failed() bool
	Fatalf(format string, args ...any)
	Helper()
	Logf(format string, args ...any)
	Name() string
	Skipf(format string, args ...any)
}

// Find returns the path of a program, or "" if it is not installed.
func Find(program string) string {
	// Debian keeps nginx in a folder that is not on an ordinary user's PATH.
	for _, name := range []string{program, "/usr/sbin/" + program} {
		if path, err := exec.LookPath(name); err == nil {
			return path
		}
	}
	return ""
}

// Need returns the path of a program, or skips the test if it is not installed.
func Need(t T, program string) string {
	t.Helper()
	path := Find(program)
	if path == "" {
		Lacks(t, program)
	}
	return path
}

// NeedLoopbackRange skips the test where 127.0.0.1 is the only loopback address, as on macOS.
func NeedLoopbackRange(t T) {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.2:0")
	if err != nil {
		Lacks(t, "the loopback address 127.0.0.2")
		return
	}
	listener.Close()
}

// Lacks skips the test for want of something, and notes that for test.sh to report.
func Lacks(t T, what string) {
	t.Helper()
	if os.Getenv("CADDY_LIMITS_NO_SKIP") == "1" {
		t.Fatalf("this test needs %s, and CADDY_LIMITS_NO_SKIP=1 forbids skipping it", what)
	}
	if name := os.Getenv("CADDY_LIMITS_SKIP_LOG"); name != "" {
		file := openLog(t, name)
		defer file.Close()
		fmt.Fprintf(file, "%s\t%s\n", what, t.Name())
	}
	t.Skipf("skipped for want of %s", what)
}

// Eventually waits until done reports true, and fails the test if it never does.
func Eventually(t T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(maxWait); !done(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

var portsGiven sync.Map

// FreePort returns a port that is free on loopback for TCP and UDP. It lies below
// the range that systems give to outgoing connections, so none of those can take it.
func FreePort(t T) int {
	t.Helper()
	for range 1000 {
		port := 10000 + rand.IntN(22000)
		if _, given := portsGiven.LoadOrStore(port, true); !given && isFree(port) {
			return port
		}
	}
	t.Fatalf("found no free port")
	return 0
}

func isFree(port int) bool {
	tcp, err := net.Listen("tcp", loopback(port))
	if err != nil {
		return false
	}
	defer tcp.Close()
	udp, err := net.ListenPacket("udp", loopback(port))
	if err != nil {
		return false
	}
	return udp.Close() == nil
}

func loopback(port int) string { return fmt.Sprintf("127.0.0.1:%d", port) }

// tempDir differs from testing's in being short enough for a Unix socket and open to nginx's workers.
func tempDir(t T) string {
	t.Helper()
	dir, err := os.MkdirTemp("", "limits")
	check(t, err)
	t.Cleanup(func() { os.RemoveAll(dir) })
	check(t, os.Chmod(dir, 0o755))
	return filepath.ToSlash(dir)
}

func openLog(t T, name string) *os.File {
	t.Helper()
	file, err := os.OpenFile(name, os.O_APPEND|os.O_CREATE|os.O_WRONLY, 0o644)
	check(t, err)
	return file
}

func check(t T, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%v", err)
	}
}
