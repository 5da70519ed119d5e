package testrig

import (
	"bufio"
	"encoding/json"
	"os"
	"runtime"
	"strings"
	"time"
)

// Browser is one tab of headless Chromium, driven over its DevTools pipe.
type Browser struct {
	t        T
	commands *os.File
	pipe     *os.File
	replies  *bufio.Reader
	session  string
	calls    int
	loaded   bool
	requests []string
	faults   []string
}

// Screen is what a page is shown on.
type Screen struct {
	Width int
	Dark  bool
}

type object = map[string]any

// StartBrowser starts Chromium, which can reach nothing but 127.0.0.1. It skips the test if
// Chromium is not installed.
func StartBrowser(t T) *Browser {
	t.Helper()
	if runtime.GOOS == "windows" {
		Lacks(t, "pipes that a child process inherits")
	}
	program := Need(t, "chromium")
	theirCommands, commands, err := os.Pipe()
	check(t, err)
	defer theirCommands.Close()
	pipe, theirReplies, err := os.Pipe()
	check(t, err)
	defer theirReplies.Close()

	home := newServer(t, "Chromium", Config{})
	cmd := home.command(program, "--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage", "--hide-scrollbars",
		"--remote-debugging-pipe", "--user-data-dir="+home.Dir, "--no-first-run", "--no-proxy-server",
		"--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
	cmd.ExtraFiles = []*os.File{theirCommands, theirReplies}
	check(t, cmd.Start())
	t.Cleanup(func() {
		commands.Close() // which ends it
		timer := time.AfterFunc(maxWait, func() { _ = cmd.Process.Kill() })
		_ = cmd.Wait() // how it ends is of no interest
		timer.Stop()
		pipe.Close()
	})

	b := &Browser{t: t, commands: commands, pipe: pipe, replies: bufio.NewReader(pipe)}
	var tab struct{ TargetID, SessionID string }
	b.call("Target.createTarget", object{"url": "about:blank"}, &tab)
	b.call("Target.attachToTarget", object{"targetId": tab.TargetID, "flatten": true}, &tab)
	b.session = tab.SessionID
	for _, domain := range []string{"Page", "Log", "Runtime", "Network"} {
		b.call(domain+".enable", nil, nil)
	}
	return b
}

type browserMessage struct {
	ID                    int
	Method                string
	Params, Result, Error json.RawMessage
}

func (b *Browser) call(method string, params object, result any) {
	b.t.Helper()
	b.calls++
	command := object{"id": b.calls, "method": method, "params": params}
	if b.session != "" {
		command["sessionId"] = b.session
	}
	text, err := json.Marshal(command)
	check(b.t, err)
	_, err = b.commands.Write(append(text, 0))
	check(b.t, err)
	reply := b.next()
	for reply.ID != b.calls {
		reply = b.next()
	}
	if reply.Error != nil {
		b.t.Fatalf("%s: %s", method, reply.Error)
	}
	if result != nil {
		check(b.t, json.Unmarshal(reply.Result, result))
	}
}

// next reads a message, and takes note of it if it is an event.
func (b *Browser) next() (message browserMessage) {
	b.t.Helper()
	check(b.t, b.pipe.SetReadDeadline(time.Now().Add(maxWait)))
	text, err := b.replies.ReadBytes(0)
	check(b.t, err)
	check(b.t, json.Unmarshal(text[:len(text)-1], &message))
	switch message.Method {
	case "Page.loadEventFired":
		b.loaded = true
	case "Log.entryAdded", "Runtime.exceptionThrown", "Page.javascriptDialogOpening":
		b.faults = append(b.faults, string(message.Params))
	case "Network.requestWillBeSent":
		var event struct{ Request struct{ URL string } }
		check(b.t, json.Unmarshal(message.Params, &event))
		if !strings.HasPrefix(event.Request.URL, "data:") {
			b.requests = append(b.requests, event.Request.URL)
		}
	}
	return message
}

// Open shows a page, and waits until it has loaded.
func (b *Browser) Open(url string, screen Screen) {
	b.t.Helper()
	scheme := "light"
	if screen.Dark {
		scheme = "dark"
	}
	b.call("Emulation.setEmulatedMedia", object{"features": []object{{"name": "prefers-color-scheme", "value": scheme}}}, nil)
	b.call("Emulation.setDeviceMetricsOverride", object{"width": screen.Width, "height": 800, "deviceScaleFactor": 1.5, "mobile": false}, nil)
	b.loaded = false
	b.call("Page.navigate", object{"url": url}, nil)
	for !b.loaded {
		b.next()
	}
}

// Eval returns the value of a JavaScript expression, or of the promise that it gives, as JSON has it.
func (b *Browser) Eval(expression string) any {
	b.t.Helper()
	var reply struct {
		Result           struct{ Value any }
		ExceptionDetails json.RawMessage
	}
	b.call("Runtime.evaluate", object{"expression": expression, "returnByValue": true, "awaitPromise": true}, &reply)
	if reply.ExceptionDetails != nil {
		b.t.Fatalf("%s: %s", expression, reply.ExceptionDetails)
	}
	return reply.Result.Value
}

// Screenshot saves the whole page as a PNG file.
func (b *Browser) Screenshot(path string) {
	b.t.Helper()
	var picture struct{ Data []byte }
	clip := b.Eval("({x: 0, y: 0, scale: 1, width: innerWidth, height: document.body.scrollHeight})")
	b.call("Page.captureScreenshot", object{"captureBeyondViewport": true, "clip": clip}, &picture)
	check(b.t, os.WriteFile(path, picture.Data, 0o644))
}

// Requests returns the URLs that pages have asked for.
func (b *Browser) Requests() []string { return b.requests }

// Complaints returns what the console has shown: script errors, breaches of a page's policy and
// failed requests.
func (b *Browser) Complaints() []string { return b.faults }
