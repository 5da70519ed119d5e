package caddycopy

import (
	"fmt"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/verify/sandbox"
)

func (w *rewriter) limitsApp(app object) {
	w.only(app, limitsFields, "the limits option")
	for _, zone := range children(app, "zones") {
		w.rates[text(zone, "name")] = w.zone(zone)
	}
	for _, database := range children(app, "geoip2") {
		database["path"] = w.absolute(text(database, "path"))
	}
	for _, table := range children(app, "maps") {
		for i, path := range items(table, "files") {
			items(table, "files")[i] = w.absolute(fmt.Sprint(path))
		}
	}
	for _, split := range children(app, "split_clients") {
		if sandbox.IsRandom(text(split, "source")) {
			w.omit(text(split, "at"), "split_clients")
			split["source"] = sandbox.FixedSource
		}
	}
	w.rules(app)
}

// zone keeps a zone's counts in this process, slows it, and returns the rate that it had.
func (w *rewriter) zone(zone object) sandbox.Rate {
	delete(zone, "sync")
	delete(zone, "sync_every")
	rate := text(zone, "rate")
	if rate != "" {
		zone["rate"] = sandbox.SlowestRate
	}
	return sandbox.ParseRate(rate)
}

func (w *rewriter) rules(holder object) { filter(holder, "rules", w.rule) }

// rule reports whether the rule can run.
func (w *rewriter) rule(rule object) bool {
	isFlood := rule["limit_flood"] != nil
	isWhole := w.only(rule, ruleFields, "the rule")
	if isFlood || !isWhole || !w.matchers(child(rule, "match")) {
		return false
	}
	for _, verb := range []string{"allow", "deny"} {
		clients := text(rule, verb)
		if path, ok := strings.CutPrefix(clients, "file="); ok {
			rule[verb] = "file=" + w.absolute(path)
		} else if strings.Contains(clients, "=") {
			source, _, _ := strings.Cut(clients, "=")
			w.omit(text(rule, "at"), verb+" "+source+"=")
			return false
		}
	}
	if include := child(rule, "include"); include != nil {
		include["path"] = w.absolute(text(include, "path"))
	}
	for _, kind := range []string{"limit_req", "limit_window", "limit_conn"} {
		delete(child(rule, kind), "block")
		if zone := child(child(rule, kind), "declare"); zone != nil {
			w.rates[text(child(rule, kind), "zone")] = w.zone(zone)
		}
	}
	if child(rule, "limit_req") != nil {
		w.found.requests = append(w.found.requests, rule)
	}
	if conn := child(rule, "limit_conn"); conn != nil {
		limit, _ := strconv.Atoi(text(conn, "limit"))
		w.found.sizes.Connections = append(w.found.sizes.Connections, limit)
		if !w.limits.Connections {
			conn["limit"] = sandbox.LiftedConnections
		}
	}
	w.found.sizes.AddSpeed(text(child(rule, "settings"), "limit_rate"))
	w.found.sizes.AddFreeBytes(text(child(rule, "settings"), "limit_rate_after"))
	for _, block := range []string{"location", "limit_except"} {
		w.only(child(rule, block), fields{kept: "modifier pattern methods rules"}, "the "+block+" option")
		w.rules(child(rule, block))
	}
	return true
}

func (w *rewriter) absolute(path string) string {
	if filepath.IsAbs(path) {
		return path
	}
	return filepath.Join(w.workDir, path)
}

// adjustRequestLimits runs last, since a line may use a zone that a later one declares.
func (w *rewriter) adjustRequestLimits() {
	for _, rule := range w.found.requests {
		req := child(rule, "limit_req")
		rate := w.rates[text(req, "zone")]
		burst, _ := strconv.Atoi(text(req, "burst"))
		w.found.sizes.AddBurst(rate, burst)
		if rate == w.limits.Rate && !w.limits.NoBurst {
			continue
		}
		for _, name := range []string{"burst", "capacity", "delay", "nodelay"} {
			delete(req, name)
		}
		if rate != w.limits.Rate {
			req["burst"], req["nodelay"] = sandbox.LiftedBurst, true
		}
	}
}
