package testrig

import (
	"errors"
	"fmt"
	"maps"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"time"
)

// Config is a server's configuration. In Text and Files these words are replaced:
//
//	{$PORT}              a free port; Server.Addr is 127.0.0.1 at that port
//	{$PORT2}, {$PORT_X}  further free ports, one for each name; see Server.At
//	{$DIR}               the server's own folder
//	{$BACKEND}           the address of Server.Backend, started at the first mention
//	{$TLS}               the files of a certificate for localhost and of its key
//	{$NAME}              Vars["NAME"], which also overrides any of the above
type Config struct {
	Text    string            // the whole main file
	Files   map[string]string // files beside it, by relative path
	Vars    map[string]string
	Env     []string // more environment, as NAME=value
	Wrapper []string // a command to run the server under, such as taskset
}

// Server is a program running in a folder of its own.
type Server struct {
	Client           // sends requests to Addr
	Dir     string   // holds the configuration, the log and the data
	Backend *Backend // nil unless the configuration mentions {$BACKEND}

	name    string
	config  Config
	process *os.Process
	exited  chan struct{}
}

func newServer(t T, name string, config Config) *Server {
	t.Helper()
	s := &Server{Client: Client{t: t}, Dir: tempDir(t), name: name, config: config}
	s.config.Vars = map[string]string{"DIR": s.Dir}
	maps.Copy(s.config.Vars, config.Vars)
	s.Client = s.At("PORT")
	for file, text := range config.Files {
		s.Write(file, text)
	}
	t.Cleanup(func() {
		s.Stop()
		if log := s.Log(); t.Failed() && log != "" {
			t.Logf("%s's log ends:\n%s", name, tail(log))
		}
	})
	return s
}

// StartServer writes config.Text to "server.conf", runs the command in that
// folder, and waits until it listens on {$PORT}.
func StartServer(t T, config Config, program string, args ...string) *Server {
	t.Helper()
	path := Need(t, program)
	s := newServer(t, program, config)
	s.Write("server.conf", config.Text)
	check(t, s.launch(s.listening, path, args...))
	return s
}

// At returns a client for the port that {$name} stands for.
func (s *Server) At(name string) Client {
	return NewClient(s.t, "127.0.0.1:"+s.Expand("{$"+name+"}"))
}

var variable = regexp.MustCompile(`\{\$\w+\}`)

// Expand replaces the words that Config lists, and leaves any other as it is.
func (s *Server) Expand(text string) string {
	return variable.ReplaceAllStringFunc(text, func(word string) string {
		name := word[2 : len(word)-1]
		value, known := s.config.Vars[name]
		switch {
		case known:
		case strings.HasPrefix(name, "PORT"):
			value = fmt.Sprint(FreePort(s.t))
		case name == "BACKEND":
			s.Backend = StartBackend(s.t)
			value = s.Backend.Addr
		case name == "TLS":
			s.Write("cert.pem", certificate().cert)
			s.Write("key.pem", certificate().key)
			value = s.Path("cert.pem") + " " + s.Path("key.pem")
		default:
			return word
		}
		s.config.Vars[name] = value
		return value
	})
}

// Path returns the full path of a file in the server's folder.
func (s *Server) Path(file string) string { return s.Dir + "/" + file }

// Write creates or overwrites a file in the server's folder with the expanded text.
func (s *Server) Write(file, text string) {
	s.t.Helper()
	check(s.t, os.MkdirAll(filepath.Dir(s.Path(file)), 0o755))
	check(s.t, os.WriteFile(s.Path(file), []byte(s.Expand(text)), 0o644))
}

// Log returns all that the server has printed, over all its starts.
func (s *Server) Log() string {
	text, _ := os.ReadFile(s.Path("output.log")) // absent until the first start
	return string(text)
}

// WaitLog waits until the log holds the text.
func (s *Server) WaitLog(text string) {
	s.t.Helper()
	Eventually(s.t, fmt.Sprintf("%q in %s's log", text, s.name), func() bool { return strings.Contains(s.Log(), text) })
}

// PID returns the running server's process id.
func (s *Server) PID() int { return s.process.Pid }

// Signal sends the running server a signal.
func (s *Server) Signal(signal os.Signal) {
	s.t.Helper()
	check(s.t, s.process.Signal(signal))
}

// Stop asks the server to end, and waits until it has. It does nothing to a stopped server.
func (s *Server) Stop() {
	if s.process == nil {
		return
	}
	if s.process.Signal(syscall.SIGTERM) == nil {
		select {
		case <-s.exited:
		case <-time.After(maxWait):
			s.t.Errorf("%s did not stop when asked", s.name)
		}
	}
	s.Kill()
}

// Kill ends the server as kill -9 does.
func (s *Server) Kill() {
	if s.process == nil {
		return
	}
	_ = s.process.Kill() // fails only if it has ended already
	<-s.exited
	s.process = nil
}

func (s *Server) command(program string, args ...string) *exec.Cmd {
	words := slices.Concat(s.config.Wrapper, []string{program}, args)
	cmd := exec.Command(words[0], words[1:]...)
	cmd.Dir = s.Dir
	cmd.Env = append(os.Environ(), s.config.Env...)
	endWithParent(cmd)
	return cmd
}

// launch starts the program and waits until it is ready. If it exits first, the error is what it printed.
func (s *Server) launch(ready func() bool, program string, args ...string) error {
	s.t.Helper()
	if s.process != nil {
		s.t.Fatalf("%s is running already", s.name)
	}
	earlier := len(s.Log())
	log := openLog(s.t, s.Path("output.log"))
	defer log.Close()
	cmd := s.command(program, args...)
	cmd.Stdout, cmd.Stderr = log, log
	check(s.t, cmd.Start())
	exited := make(chan struct{})
	s.process, s.exited = cmd.Process, exited
	go func() {
		_ = cmd.Wait() // the log says why it ended
		close(exited)
	}()

	var err error
	Eventually(s.t, s.name+" to start", func() bool {
		select {
		case <-exited:
			s.process = nil
			err = errors.New(s.name + " did not start:\n" + tail(s.Log()[earlier:]))
			return true
		default:
			return ready()
		}
	})
	return err
}

func (s *Server) listening() bool {
	conn, err := net.Dial("tcp", s.Addr)
	return err == nil && conn.Close() == nil
}

var routineLine = regexp.MustCompile(`(?m)^\{"level":"info".*\n`)

// tail returns the end of a log, less Caddy's routine lines.
func tail(log string) string {
	log = routineLine.ReplaceAllString(log[max(0, len(log)-100_000):], "")
	return log[max(0, len(log)-4000):]
}
