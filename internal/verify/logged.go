package verify

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"regexp"
	"slices"

	"github.com/caddylimits/caddy-limits/internal/accesslog"
	"github.com/caddylimits/caddy-limits/internal/verify/probe"
)

// loggedSample is how many of a log's requests are sent.
const loggedSample = 2000

// addLogged adds a sample of the log to the plan. It is evenly spread, and the same on each run.
func (c *comparison) addLogged() error {
	if c.Log == "" {
		return nil
	}
	file, err := os.Open(c.Log)
	if err != nil {
		return err
	}
	defer file.Close()
	var sample []probe.Logged
	random, count := rand.New(rand.NewPCG(1, 1)), 0
	_, err = accesslog.Read([]accesslog.Log{{Name: c.Log, Reader: file}}, accesslog.Options{}, func(entries []accesslog.Entry) bool {
		for _, entry := range entries {
			logged, ok := fromEntry(entry)
			if !ok {
				continue
			}
			count++
			if count <= loggedSample {
				sample = append(sample, logged)
			} else if i := random.IntN(count); i < loggedSample {
				sample[i] = logged
			}
		}
		return true
	})
	if err != nil {
		return err
	}
	if count == 0 {
		return fmt.Errorf("%s has no request in a format that can be read", c.Log)
	}
	c.progress("Adding %d of the %d requests in %s", len(sample), count, c.Log)
	for _, logged := range sample {
		c.plan.AddLogged(logged)
	}
	return nil
}

// unsent are the logged headers that would not fit a stand-in's file or a made-up body.
var unsent = regexp.MustCompile(`^(Host|Expect|Upgrade|Range|Accept-Encoding|If-.*)$`)

func fromEntry(entry accesslog.Entry) (_ probe.Logged, ok bool) {
	client, err := netip.ParseAddr(entry.Peer)
	logged := probe.Logged{Client: client.Unmap().WithZone(""), Method: entry.Method, Host: entry.Host, Target: entry.Target}
	for _, header := range entry.Headers {
		if !unsent.MatchString(header.Name) && !slices.Contains(transportHeaders, header.Name) {
			logged.Header = append(logged.Header, probe.Field{Name: header.Name, Value: header.Value})
		}
	}
	return logged, err == nil
}
