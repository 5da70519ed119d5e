package testrig

import (
	"bufio"
	"io"
	"strings"
	"time"
)

// Redis is the installed redis-server, saving nothing unless told to.
type Redis struct {
	*Server
	binary string
	args   []string
}

// StartRedis starts a Redis on Addr. The config's text is added to its
// redis.conf, and args to its command line ("--sentinel" makes a sentinel). It
// skips the test if Redis is not installed.
func StartRedis(t T, config Config, args ...string) *Redis {
	t.Helper()
	r := &Redis{binary: Need(t, "redis-server"), Server: newServer(t, "Redis", config), args: args}
	r.Write("redis.conf", "bind 127.0.0.1\nport {$PORT}\ndir {$DIR}\nsave \"\"\n"+config.Text+"\n")
	r.Start()
	return r
}

// Start runs Redis again on the same port, after Stop or Kill.
func (r *Redis) Start() {
	r.t.Helper()
	check(r.t, r.launch(r.answers, r.binary, append([]string{r.Path("redis.conf")}, r.args...)...))
}

// Ask sends a command, such as "DBSIZE", and returns the first line of the reply, such as ":3".
func (r *Redis) Ask(command string) (string, error) {
	conn, err := r.Dial("")
	if err != nil {
		return "", err
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(maxWait)) // a fault in these shows in the reply
	_, _ = io.WriteString(conn, command+"\r\n")
	reply, err := bufio.NewReader(conn).ReadString('\n')
	return strings.TrimSpace(reply), err
}

// answers is false while Redis listens but is still reading its data. Any other
// reply will do, or none: a port that speaks TLS hangs up.
func (r *Redis) answers() bool {
	if !r.listening() {
		return false
	}
	reply, _ := r.Ask("PING")
	return !strings.HasPrefix(reply, "-LOADING")
}
