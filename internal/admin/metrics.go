package admin

import (
	"errors"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/caddylimits/caddy-limits/internal/app"
	"github.com/caddylimits/caddy-limits/internal/connlimit"
	"github.com/caddylimits/caddy-limits/internal/status"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// metric is one family. No label holds a key.
type metric struct {
	desc *prometheus.Desc
	kind prometheus.ValueType
}

var allMetrics []*prometheus.Desc

func newMetric(name, help string, labels ...string) metric {
	m := metric{prometheus.NewDesc("caddy_limits_"+name, help, labels, nil), prometheus.GaugeValue}
	if strings.HasSuffix(name, "_total") {
		m.kind = prometheus.CounterValue
	}
	allMetrics = append(allMetrics, m.desc)
	return m
}

var (
	metricRequests  = newMetric("requests_total", "Requests that a zone judged, by what became of them.", "zone", "result")
	metricDelay     = newMetric("delay_seconds_total", "Time for which a zone delayed requests.", "zone")
	metricKeys      = newMetric("zone_keys", "Keys that a zone holds, with those that have drained but are not yet dropped.", "zone")
	metricCapacity  = newMetric("zone_capacity_keys", "The most keys that a zone can hold.", "zone")
	metricBytes     = newMetric("zone_used_bytes", "Memory that a zone's keys take.", "zone")
	metricSize      = newMetric("zone_size_bytes", "The most memory that a zone may take.", "zone")
	metricEvicted   = newMetric("zone_evictions_total", "Keys that a full zone dropped before they had drained.", "zone")
	metricCoarsened = newMetric("zone_coarsenings_total", "Times that a window's log was merged into coarser slots for want of room.", "zone")
	metricInFlight  = newMetric("requests_in_flight", "Requests that hold a limit_conn slot, or whose answer will decide whether they count.", "zone")
	metricQueued    = newMetric("requests_queued", "Requests that stand in a zone's queues.", "zone")

	metricWaiting       = newMetric("requests_waiting", "Requests that are being delayed or stand in any queue.")
	metricDenials       = newMetric("denials_total", "Requests that allow and deny rules refused.")
	metricConnections   = newMetric("connections_refused_total", "Connections that limit_connections closed, by the limit that they were over.", "limit")
	metricEventsDropped = newMetric("events_dropped_total", "Events that were dropped because their handlers fell behind.")
	metricListEntries   = newMetric("list_entries", "Entries in force from a file= list.", "file")
	metricListAge       = newMetric("list_age_seconds", "Time since the entries in force from a file= list were written.", "file")

	metricStoreUp        = newMetric("store_up", "Whether the store answers.")
	metricStoreCalls     = newMetric("store_calls_total", "Calls to the store.")
	metricStoreErrors    = newMetric("store_errors_total", "Calls and connection attempts that failed or came too late.")
	metricStoreFallbacks = newMetric("store_fallbacks_total", "Decisions that on_error made in the store's place.")
	metricStoreLatency   = newMetric("store_latency_seconds", "Time that the store took to answer a call.")

	metricBreaker = newMetric("breaker_state", "1 for the state that an upstream's breaker is in, and 0 for the others.", "upstream", "state")
	metricPauses  = newMetric("upstream_pauses", "Keys that an upstream has told to wait.", "upstream")
)

// collector reads the config that is in force, whichever config's registry it is in: the admin
// endpoint serves the new registry while a config loads, and goes on doing so if the load fails.
type collector struct{}

// RegisterMetrics adds our metrics to the config's registry, unless they are there.
func RegisterMetrics(ctx caddy.Context) error {
	registry := ctx.GetMetricsRegistry()
	if registry == nil {
		return nil
	}
	err := registry.Register(collector{})
	if _, again := errors.AsType[prometheus.AlreadyRegisteredError](err); again {
		return nil
	}
	return err
}

// Describe implements prometheus.Collector.
func (collector) Describe(out chan<- *prometheus.Desc) {
	for _, desc := range allMetrics {
		out <- desc
	}
}

// Collect implements prometheus.Collector.
func (collector) Collect(out chan<- prometheus.Metric) {
	runtime := app.Running()
	if runtime == nil {
		return
	}
	s, state := scrape(out), serverStatus(runtime)
	for _, z := range state.Zones {
		s.zone(z)
	}
	s.put(metricWaiting, float64(state.Waiting))
	s.put(metricDenials, float64(state.Denied))
	s.put(metricConnections, float64(state.Connections.OverTotal), connlimit.Total)
	s.put(metricConnections, float64(state.Connections.OverPerAddress), connlimit.PerAddress)
	s.blocks(state.Blocks)
	s.put(metricEventsDropped, float64(runtime.Process.Records.EventsDropped()))
	for _, list := range state.Lists {
		s.put(metricListEntries, float64(list.Entries), list.File)
		if !list.NotDownloaded {
			s.put(metricListAge, list.AgeSeconds, list.File)
		}
	}
	for _, upstream := range state.Upstreams {
		s.put(metricPauses, float64(upstream.Pauses), upstream.Address)
		if upstream.Breaker != "" {
			for _, breaker := range breakerStates {
				s.put(metricBreaker, oneIf(upstream.Breaker == breaker), upstream.Address, breaker)
			}
		}
	}
	if runtime.Store != nil {
		stats := runtime.Store.Stats()
		s.put(metricStoreUp, oneIf(stats.Up))
		s.put(metricStoreCalls, float64(stats.Commands))
		s.put(metricStoreErrors, float64(stats.Errors))
		s.put(metricStoreFallbacks, float64(stats.Fallbacks))
		out <- prometheus.MustNewConstHistogram(metricStoreLatency.desc, stats.LatencyCount, stats.LatencySum, stats.LatencyBuckets)
	}
}

type scrape chan<- prometheus.Metric

func (s scrape) put(m metric, value float64, labels ...string) {
	s <- prometheus.MustNewConstMetric(m.desc, m.kind, value, labels...)
}

func (s scrape) zone(z status.Zone) {
	for result, count := range [...]uint64{
		zone.Passed: z.Passed, zone.Delayed: z.Delayed, zone.Rejected: z.Rejected,
		zone.DelayedDryRun: z.DelayedDryRun, zone.RejectedDryRun: z.RejectedDryRun,
	} {
		s.put(metricRequests, float64(count), z.Name, strings.ToLower(zone.Result(result).String()))
	}
	s.put(metricDelay, z.DelaySeconds, z.Name)
	s.put(metricKeys, float64(z.Keys), z.Name)
	s.put(metricCapacity, float64(z.Capacity), z.Name)
	s.put(metricBytes, float64(z.Bytes), z.Name)
	s.put(metricSize, float64(z.Size), z.Name)
	s.put(metricEvicted, float64(z.Evicted), z.Name)
	s.put(metricCoarsened, float64(z.Coarsened), z.Name)
	s.put(metricInFlight, float64(z.InFlight), z.Name)
	s.put(metricQueued, float64(z.Queued), z.Name)
}

func oneIf(condition bool) float64 {
	if condition {
		return 1
	}
	return 0
}
