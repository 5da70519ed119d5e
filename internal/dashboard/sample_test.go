package dashboard

import (
	"math"
	"math/rand/v2"
	"time"

	"github.com/caddylimits/caddy-limits/internal/status"
)

// samplePicture is made-up traffic, from addresses that are reserved for documentation.
func samplePicture() Picture {
	at := time.Date(2027, 1, 4, 14, 30, 52, 0, time.UTC)
	random := rand.New(rand.NewPCG(1, 2))
	hump := func(minute, middle, width int, height float64) uint64 {
		return uint64(height * math.Exp(-math.Pow(float64(minute-middle)/float64(width), 2)) * (0.8 + 0.4*random.Float64()))
	}
	steps := func(counts func(minute int) status.Counts) (steps []status.Step) {
		for minute := range 60 {
			steps = append(steps, status.Step{Start: at.Truncate(time.Minute).Add(time.Duration(minute-59) * time.Minute), Counts: counts(minute)})
		}
		return steps
	}
	limited := func(key string, counts status.Limited) status.LimitedKey {
		return status.LimitedKey{Name: status.Name{Key: key}, Limited: counts}
	}
	used := func(key string, used float64, limit int64) status.Key {
		near := used >= 0.8*float64(limit)
		return status.Key{Name: status.Name{Key: key}, Used: used, Limit: limit, Near: near, Remaining: new(limit - int64(math.Ceil(used))), Over: used == float64(limit)}
	}
	banned := func(key string, seconds float64) status.Key {
		return status.Key{Name: status.Name{Key: key}, BanSeconds: seconds}
	}

	site := Zone{
		Zone:     status.Zone{Name: "site", Type: "req", Key: "$binary_remote_addr", Limit: "10r/s", Capacity: 34_176, Bytes: 600 << 10, Size: 1 << 20},
		Rules:    Rules{{Text: "limit_req burst=40 delay=20 ban=2h", At: "Caddyfile:14", Places: []string{"example.com except /static"}, Status: 429}},
		ByClient: true, LimitedKeys: 23,
		Recent: Recent{Limited: status.Limited{Rejected: 4630}, Key: limited("198.51.100.23", status.Limited{Rejected: 4412})},
		Steps: steps(func(m int) status.Counts {
			return status.Counts{Passed: hump(m, 44, 70, 6400), Limited: status.Limited{
				Delayed: hump(m, 38, 8, 900) + hump(m, 13, 3, 600), Rejected: hump(m, 38, 5, 3900) + hump(m, 13, 2, 1100) + hump(m, 59, 2, 2000),
			}}
		}),
		Top: status.Top{
			Limited: []status.LimitedKey{
				limited("203.0.113.66", status.Limited{Rejected: 19_204}), limited("2001:db8:4f::/64", status.Limited{Rejected: 9870}),
				limited("198.51.100.23", status.Limited{Rejected: 4412}), limited("203.0.113.140", status.Limited{Rejected: 1530}),
				limited("192.0.2.201", status.Limited{Delayed: 2218}),
			},
			Used: status.Ranking{Total: 11_842, Keys: []status.Key{
				used("198.51.100.23", 41, 41), used("192.0.2.201", 23.4, 41), used("2001:db8:a1::/64", 14.2, 41),
				used("192.0.2.58", 8.9, 41), used("198.51.100.7", 5.5, 41),
			}},
			Banned: status.Ranking{Total: 4, Keys: []status.Key{
				banned("198.51.100.99", 520_000), banned("203.0.113.66", 6060), banned("2001:db8:4f::/64", 5820), banned("203.0.113.140", 754),
			}},
		},
	}
	quotas := []status.Key{
		used("sha256:9f2c41d7a05be3186c7d20e4b9a1", 10_000, 10_000), used("sha256:3b7e08c95d41f6a2e0c8137d5f64", 9412, 10_000),
		used("sha256:c04a6e1f82d39b57a6f0e2c4d718", 8655, 10_000), used("sha256:71d5f3a8e60c24b9d8a15e7f03c2", 8120, 10_000),
		used("sha256:e8b2094c7f1a53d6b04c9e82a7f5", 3278, 10_000),
	}
	api := Zone{
		Zone:  status.Zone{Name: "api", Type: "window", Key: "$http_x_api_key", Limit: "10000 per day", Shared: true},
		Rules: Rules{{Text: "limit_window count=2xx", At: "Caddyfile:22", Places: []string{"api.example.com /v1/*"}, Status: 429, DryRun: true}},
		Quota: true,
		Steps: steps(func(m int) status.Counts {
			return status.Counts{Passed: 500 + hump(m, 20, 14, 520) + hump(m, 52, 9, 380), Limited: status.Limited{RejectedDryRun: hump(m, 57, 9, 260)}}
		}),
		Top: status.Top{
			Limited: []status.LimitedKey{limited(quotas[0].Key, status.Limited{})},
			Used:    status.Ranking{Total: 318, Keys: quotas},
			Near:    status.Ranking{Total: 4, Keys: quotas[:4]},
		},
	}
	api.Top.Limited[0].RejectedDryRun = totalsOf(api.Steps...)[rejectedDryRun]
	quiet := func(name, kind, limit string, height float64) Zone {
		return Zone{
			Zone:  status.Zone{Name: name, Type: kind, Key: "$binary_remote_addr", Limit: limit},
			Rules: Rules{{Text: "limit_" + kind, At: "Caddyfile:30", Status: 503}},
			Steps: steps(func(m int) status.Counts { return status.Counts{Passed: hump(m, 30, 90, height)} }),
		}
	}
	all := totalsOf(site.Steps...)
	picture := Picture{
		At: at, Period: "hour", Step: time.Minute, Zones: []Zone{api, quiet("downloads", "conn", "", 9), quiet("login", "req", "5r/m", 30), site},
		Requests: status.Counts{Passed: all[passed], Limited: status.Limited{Delayed: all[delayed], Rejected: all[rejected], RejectedDryRun: api.Top.Limited[0].RejectedDryRun}},
		Denied:   5127, Closed: 312,
		Blocks: status.Blocks{Total: 1, Blocks: []status.Block{{Address: "203.0.113.9", Rule: "Caddyfile:17", Offences: 2, SecondsLeft: 3100}}},
	}
	picture.Server = status.Server{
		Store: &status.Store{Up: true, Calls: 812_331, LatencySeconds: 0.00031},
		Lists: []status.List{{File: "/etc/caddy/blocked.txt", Entries: 48_210, AgeSeconds: 7500}},
		Upstreams: []status.Upstream{
			{Address: "192.0.2.10:443", Breaker: "closed"},
			{Address: "192.0.2.11:443", Breaker: "half-open"},
		},
	}
	return picture
}
