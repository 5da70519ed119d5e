package sandbox

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"syscall"
	"time"
)

// Process is a running copy of a server.
type Process struct {
	cmd    *exec.Cmd
	output string
	ended  chan struct{}
}

// Start runs a program in the folder, with env as its whole environment, and waits until it has
// written readyFile. If it ends first, the error is its output. Its standard input stays open for
// as long as this process lives.
func (f *Folder) Start(ctx context.Context, readyFile string, env []string, program string, args ...string) (*Process, error) {
	os.Remove(readyFile)
	p := &Process{cmd: exec.Command(program, args...), output: readyFile + ".output", ended: make(chan struct{})}
	output, err := os.Create(p.output)
	if err != nil {
		return nil, err
	}
	defer output.Close()
	p.cmd.Dir, p.cmd.Stdout, p.cmd.Stderr = f.Files, output, output
	p.cmd.Env = append(env, "PATH="+os.Getenv("PATH"), "TMPDIR="+f.Dir, "HOME="+f.Dir)
	if _, err := p.cmd.StdinPipe(); err != nil {
		return nil, err
	}
	prepare(p.cmd)
	started := make(chan error)
	go func() {
		// Linux ends the child with the thread that started it, so that thread must stay.
		runtime.LockOSThread()
		defer close(p.ended)
		err := p.cmd.Start()
		started <- err
		if err == nil {
			_ = p.cmd.Wait() // the output tells more than the status
		}
	}()
	if err := <-started; err != nil {
		return nil, err
	}
	if err := p.await(ctx, readyFile); err != nil {
		p.Stop()
		return nil, err
	}
	return p, nil
}

func (p *Process) await(ctx context.Context, readyFile string) error {
	deadline := time.After(time.Minute)
	for {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-deadline:
			return errors.New("it did not start within a minute")
		case <-p.ended:
			return p.Failure()
		case <-time.After(5 * time.Millisecond):
			if info, err := os.Stat(readyFile); err == nil && info.Size() > 0 {
				return nil
			}
		}
	}
}

// Failure returns the end of the output of a process that has ended, or nil if it still runs.
func (p *Process) Failure() error {
	select {
	case <-p.ended:
	default:
		return nil
	}
	output, _ := os.ReadFile(p.output)
	if text := strings.TrimSpace(string(output[max(0, len(output)-2000):])); text != "" {
		return errors.New(text)
	}
	return errors.New("it ended with " + p.cmd.ProcessState.String())
}

// Stop ends the process and waits for it. It first gets a moment to finish its logs.
func (p *Process) Stop() {
	_ = p.cmd.Process.Signal(syscall.SIGTERM) // it may have ended already
	select {
	case <-p.ended:
	case <-time.After(2 * time.Second):
		_ = p.cmd.Process.Kill()
		<-p.ended
	}
}
