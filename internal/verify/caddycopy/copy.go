// Package caddycopy runs a harmless copy of a Caddy config. The copy keeps only what is on an
// allow-list (modules.go): it has no admin endpoint, logs, store or certificate issuer, reaches only
// stand-ins, and writes only in the sandbox's folder.
package caddycopy

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/verify/backend"
	"github.com/caddylimits/caddy-limits/internal/verify/sandbox"
)

// Source is a config, and how to run it.
type Source struct {
	// Name is the file's name, and JSON the config that it adapts to.
	Name string
	JSON []byte
	// Command is a program and its arguments that call Serve with one more argument.
	Command []string
}

// Copy starts copies of one config.
type Copy struct {
	// Omitted lists what is not on the allow-list.
	Omitted []sandbox.Omission
	// Sizes are the config's limits.
	Sizes sandbox.Sizes

	source   Source
	workDir  string
	echoed   []string
	folder   *sandbox.Folder
	backends *backend.Set
}

// findings are what a rewriter collects from a config.
type findings struct {
	omitted  []sandbox.Omission
	sizes    sandbox.Sizes
	requests []object // the rules that are limit_req lines
}

// New checks that a copy can be made, and starts nothing yet. If the config has no site, the copy
// gets one that shows the echoed variables.
func New(source Source, echoed []string, folder *sandbox.Folder, backends *backend.Set) (*Copy, error) {
	workDir, err := os.Getwd()
	if err != nil {
		return nil, err
	}
	c := &Copy{source: source, workDir: workDir, echoed: echoed, folder: folder, backends: backends}
	_, found, err := c.rewrite(sandbox.Limits{})
	c.Omitted, c.Sizes = found.omitted, found.sizes
	return c, err
}

func (c *Copy) rewrite(limits sandbox.Limits) ([]byte, findings, error) {
	var original object
	decoder := json.NewDecoder(bytes.NewReader(c.source.JSON))
	decoder.UseNumber()
	if err := decoder.Decode(&original); err != nil {
		return nil, findings{}, fmt.Errorf("%s: %w", c.source.Name, err)
	}
	w := &rewriter{Copy: c, limits: limits, rates: map[string]sandbox.Rate{}}
	config := w.config(original)
	w.adjustRequestLimits()
	if w.err != nil {
		return nil, w.found, w.err
	}
	encoded, err := json.Marshal(config)
	return encoded, w.found, err
}

// Server is a running copy.
type Server struct {
	*sandbox.Process
	// Addr takes the requests for all of the config's addresses. See Serve.
	Addr string
}

var envPlaceholder = regexp.MustCompile(`\{env\.(\w+)\}`)

// Start runs a copy with the given limits in force, and with nothing saved by an earlier one.
func (c *Copy) Start(ctx context.Context, limits sandbox.Limits) (*Server, error) {
	config, _, err := c.rewrite(limits)
	if err != nil {
		return nil, err
	}
	path, data := c.folder.Path("caddy.json"), c.folder.Path("caddy-data")
	if err := os.WriteFile(path, config, 0o600); err != nil {
		return nil, err
	}
	if err := os.RemoveAll(data); err != nil {
		return nil, err
	}
	var env []string
	for _, match := range envPlaceholder.FindAllSubmatch(config, -1) {
		name := string(match[1])
		if value, ok := os.LookupEnv(name); ok && !strings.HasSuffix(strings.ToUpper(name), "_PROXY") && name != "NOTIFY_SOCKET" {
			env = append(env, name+"="+value)
		}
	}
	env = append(env, "XDG_DATA_HOME="+data, "XDG_CONFIG_HOME="+data)
	command := append(slices.Clone(c.source.Command), path)
	process, err := c.folder.Start(ctx, addrFile(path), env, command[0], command[1:]...)
	if err != nil {
		return nil, fmt.Errorf("%s does not load: %w", c.source.Name, err)
	}
	addr, err := os.ReadFile(addrFile(path))
	if err != nil {
		process.Stop()
		return nil, err
	}
	return &Server{Process: process, Addr: string(addr)}, nil
}
