package store

import (
	"context"
	"crypto/rand"
	_ "embed"
	"errors"
	"net/netip"
	"strconv"
	"strings"
	"time"

	"github.com/redis/rueidis"
	"go.uber.org/zap"

	"github.com/caddylimits/caddy-limits/internal/blocklist"
	"github.com/caddylimits/caddy-limits/internal/clock"
)

const (
	// blocksEvery gets a block from one node to the store, and on to another, within a second.
	blocksEvery = 350 * time.Millisecond
	// blocksPerCall keeps each call of the script to a few milliseconds.
	blocksPerCall = 500
	millisecond   = clock.Second / 1000
)

//go:embed blocks.lua
var blocksSource string

var blocksScript = rueidis.NewLuaScript(blocksSource)

// blockExchange is how far a node has got with a store's blocks.
type blockExchange struct {
	list *blocklist.List
	keys []string
	// capacity is how many of the rules' blocks the store keeps.
	capacity      int
	epoch, serial string
}

func (l *Link) newBlockExchange(list *blocklist.List) *blockExchange {
	name := l.prefix + ":" + formatVersion + ":{blocks}:"
	keys := []string{name + "records", name + "changes", name + "expiry", name + "operators"}
	return &blockExchange{list: list, keys: keys, capacity: blocklist.Capacity, serial: "0"}
}

// ShareBlocks keeps the list and the store's in step until ctx ends. No request waits for it, and
// while the store is down the list goes on by itself.
func (l *Ledger) ShareBlocks(ctx context.Context, list *blocklist.List) {
	e := l.link.newBlockExchange(list)
	list.Resend(clock.Now())
	ticker := time.NewTicker(blocksEvery)
	defer ticker.Stop()
	for failures := 0; ctx.Err() == nil; {
		var more bool
		err := l.link.do(ctx, func(ctx context.Context, client rueidis.Client) (err error) {
			more, err = e.exchange(ctx, client)
			return err
		})
		// An outage has a log line of its own. This one is for a fault such as a missing right.
		const lasting = 10
		failures++
		if err == nil || !l.Stats().Up {
			failures = 0
		} else if failures == lasting {
			l.logger.Error("blocks cannot be shared through the store; each node keeps its own", zap.Error(err))
		}
		if !more {
			select {
			case <-ticker.C:
			case <-ctx.Done():
			}
		}
	}
}

// exchange makes one call, and reports whether another should follow at once.
func (e *blockExchange) exchange(ctx context.Context, client rueidis.Client) (more bool, _ error) {
	changes, now := e.list.Unsent(blocksPerCall), clock.Now()
	args := []string{e.epoch, e.serial, rand.Text(), strconv.Itoa(e.capacity), strconv.Itoa(blocksPerCall)}
	fromNow := func(t clock.Time) string { return strconv.FormatInt(int64(t.Sub(now)/millisecond), 10) }
	for _, b := range changes {
		changed := ""
		if b.Changed != 0 {
			changed = fromNow(b.Changed)
		}
		args = append(args, b.Network.String(), changed, fromNow(b.Until), fromNow(b.Forget), strconv.Itoa(int(b.Offences)), b.Rule)
	}
	reply, err := blocksScript.Exec(ctx, client, e.keys, args).AsStrSlice()
	if err != nil {
		return false, err
	}
	if len(reply) < 3 {
		return false, errors.New("the store's answer about blocks is too short")
	}
	e.list.Sent(changes)
	lost := e.epoch != "" && e.epoch != reply[0]
	e.epoch, e.serial = reply[0], reply[1]
	if lost {
		// What the store said is asked for again once it has judged this node's blocks.
		e.list.Resend(now)
		e.serial = "0"
		return true, nil
	}
	storeNow, _ := strconv.ParseInt(reply[2], 10, 64)
	for _, record := range reply[3:] {
		if b, ok := parseBlock(record, storeNow, now); ok {
			e.list.Adopt(now, b)
		}
	}
	return len(changes) == blocksPerCall || len(reply)-3 == blocksPerCall, nil
}

// parseBlock reads "NETWORK CHANGED UNTIL FORGET OFFENCES RULE". storeNow is now on the store's clock.
func parseBlock(record string, storeNow int64, now clock.Time) (b blocklist.Block, ok bool) {
	words := strings.SplitN(record, " ", 6)
	if len(words) < 6 {
		return b, false
	}
	network, err := netip.ParsePrefix(words[0])
	offences, offencesErr := strconv.ParseUint(words[4], 10, 8)
	b = blocklist.Block{Network: blocklist.Widen(network), Offences: uint8(offences), Rule: words[5]}
	for i, moment := range []*clock.Time{&b.Changed, &b.Until, &b.Forget} {
		inStore, timeErr := strconv.ParseInt(words[1+i], 10, 64)
		err = errors.Join(err, timeErr)
		if inStore != 0 {
			*moment = now.Add(clock.Duration(inStore-storeNow) * millisecond)
		}
	}
	return b, err == nil && offencesErr == nil
}
