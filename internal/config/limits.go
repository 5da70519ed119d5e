package config

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/nginx"
)

func readReq(r *Reader, s nginx.Statement, rule *Rule) error {
	req := &Req{}
	rule.Req = req
	params := req.params()
	params["block="] = rule.Block.read
	params["burst="], params["capacity="] = countParam(&req.Burst, NumberParam), countParam(&req.Capacity, PositiveParam)
	params["nodelay"], params["delay="] = flagParam(&req.NoDelay), NumberParam(&req.Delay)
	if err := readUse(&req.Use, "req", params, s.Args); err != nil {
		return err
	}
	place := func(prefix string) int {
		return slices.IndexFunc(s.Args, func(arg string) bool { return strings.HasPrefix(arg, prefix) })
	}
	if req.NoDelay && place("delay=") >= 0 {
		r.warn(s.At, "limit_req: has both nodelay and delay=; as in nginx, only the later one holds")
		if req.NoDelay = place("nodelay") > place("delay="); req.NoDelay {
			req.Delay = 0
		}
	}
	if req.Capacity != "" {
		if place("burst=") >= 0 || place("delay=") >= 0 {
			return errors.New("capacity=N means burst=N-1 nodelay; write one or the other")
		}
		req.NoDelay = false
	}
	if capacity, fixed := Whole(req.Capacity); fixed {
		req.Burst, req.Capacity, req.NoDelay = Value(strconv.FormatInt(capacity-1, 10)), "", true
	}
	if req.Burst == "0" {
		req.Burst = ""
	}
	return nil
}

// countParam stores a variable, or a number that the given kind of parameter accepts.
func countParam(target *Value, number func(*int64) func(string) error) func(string) error {
	return func(value string) error {
		*target = Value(value)
		if target.Varies() {
			return nil
		}
		return number(new(int64))(value)
	}
}

func (r *Req) check() error {
	if r.NoDelay && r.Delay != 0 {
		return errors.New(`has both "nodelay" and "delay"`)
	}
	if r.Capacity != "" && (r.Burst != "" || r.Delay != 0) {
		return errors.New(`"capacity" takes the place of "burst" and "delay"`)
	}
	return cmp.Or(r.Use.check("req"), r.Charge.check(), checkCount("capacity", cmp.Or(r.Capacity, "1"), algo.MaxCapacity),
		checkNumber("burst", cmp.Or(r.Burst, "0"), 0, algo.MaxCapacity-1), CheckRange("delay", r.Delay, 0, algo.MaxCapacity-1))
}

func readWindow(_ *Reader, s nginx.Statement, rule *Rule) error {
	window := &Window{}
	rule.Window = window
	params := window.params()
	params["block="] = rule.Block.read
	params["count="] = StatusesParam(&window.Count)
	params["hold="] = TextParam(&window.Hold)
	return readUse(&window.Use, "window", params, s.Args)
}

func (w *Window) check() error {
	if w.Hold != "" && (len(w.Count) == 0 || (w.Hold != "on" && w.Hold != "off")) {
		return errors.New("hold= takes on or off, on a line with count=")
	}
	if len(w.Count) > 0 && (w.Settle != "" || len(w.Refund) > 0) {
		return errors.New("count= charges only the statuses that it names, so it takes no settle= or refund=; leave it out, and refund the other statuses")
	}
	for _, status := range w.Count {
		if err := CheckRange("a status in count", int64(status), 101, 599); err != nil {
			return err
		}
	}
	return cmp.Or(w.Use.check("window"), w.Charge.check())
}

func readConn(_ *Reader, s nginx.Statement, rule *Rule) error {
	if len(s.Args) < 2 || strings.Contains(s.Args[0], "=") {
		return errors.New("takes a zone's name and a number, such as: limit_conn addr 10")
	}
	conn := &Conn{Use: Use{Zone: s.Args[0]}, Limit: Value(s.Args[1])}
	rule.Conn = conn
	return readUse(&conn.Use, "conn", Params{
		"queue=":    NumberParam(&conn.Queue),
		"timeout=":  DurationParam(&conn.Timeout),
		"priority=": TextParam(&conn.Priority),
		"fair=":     TextParam(&conn.Fair),
		"adaptive=": PositiveParam(&conn.Adaptive),
	}, s.Args[2:])
}

func (c *Conn) check() error {
	if c.Timeout != 0 && c.Queue == 0 {
		return errors.New("timeout= is how long a request waits in the queue; add queue=N")
	}
	if (c.Priority != "" || c.Fair != "") && c.Queue == 0 {
		return errors.New("priority= and fair= order the queue; add queue=N")
	}
	if _, err := strconv.ParseInt(string(c.Priority), 10, 64); err != nil && c.Priority != "" && !c.Priority.Varies() {
		return fmt.Errorf("priority takes a whole number or a variable, not %q", c.Priority)
	}
	if c.Fair != "" && !Value(c.Fair).Varies() {
		return errors.New("fair takes a variable that tells groups of clients apart, such as $binary_remote_addr")
	}
	most, fixed := Whole(c.Limit)
	if !fixed {
		most = algo.MaxLimit
	}
	return cmp.Or(c.Use.check("conn"), checkCount("the number", c.Limit, algo.MaxLimit),
		CheckRange("queue", c.Queue, 0, MaxWaiting), CheckDuration("timeout", c.Timeout), CheckRange("adaptive", c.Adaptive, 0, most))
}
