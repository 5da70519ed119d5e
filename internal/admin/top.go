package admin

import (
	"cmp"
	"slices"

	"github.com/caddylimits/caddy-limits/internal/history"
	"github.com/caddylimits/caddy-limits/internal/status"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// top returns at most count keys of each sort.
func (s zoneInspector) top(period history.Period, count int) status.Top {
	top := status.Top{Zone: s.zone.Name, Period: period.String(), Limited: []status.LimitedKey{}}
	_, entries := s.history.Read(history.Now(), period)
	for _, entry := range entries[:min(count, len(entries))] {
		if limited := namedCounts(entry.Counts).Limited; limited != (status.Limited{}) {
			top.Limited = append(top.Limited, status.LimitedKey{Name: s.name(s.localUsage(entry.Key)), Limited: limited})
		}
	}

	s.listedLimits = s.runtime.Engine.ListedLimits(s.zone)
	used := leaders{most: count, score: func(u zone.Usage) float64 { return u.Used }}
	near := leaders{most: count, score: s.nearness}
	banned := leaders{most: count, score: func(u zone.Usage) float64 { return float64(u.BanLeft) }}
	err := s.each(func(usage zone.Usage) {
		used.consider(usage)
		near.consider(usage)
		banned.consider(usage)
	})
	if err != nil {
		top.Incomplete = err.Error()
	}
	top.Used, top.Near, top.Banned = s.ranking(used), s.ranking(near), s.ranking(banned)
	return top
}

// leaders counts the keys that have a score, and keeps those with the highest.
type leaders struct {
	most   int
	score  func(zone.Usage) float64
	kept   []scored
	lowest float64 // the score to beat
	total  int64
}

type scored struct {
	zone.Usage
	score float64
}

func (l *leaders) consider(usage zone.Usage) {
	score := l.score(usage)
	if score > 0 {
		l.total++
	}
	if score > l.lowest {
		l.kept = append(l.kept, scored{usage, score})
	}
	if len(l.kept) == 2*l.most {
		l.kept = l.best()
		l.lowest = l.kept[l.most-1].score
	}
}

// best returns the leaders, highest first. Those that tie are in the same order every time.
func (l *leaders) best() []scored {
	slices.SortFunc(l.kept, func(a, b scored) int {
		return cmp.Or(cmp.Compare(b.score, a.score), slices.Compare(a.Key[:], b.Key[:]))
	})
	return l.kept[:min(len(l.kept), l.most)]
}

func (s zoneInspector) ranking(l leaders) status.Ranking {
	ranking := status.Ranking{Keys: []status.Key{}, Total: l.total}
	for _, leader := range l.best() {
		ranking.Keys = append(ranking.Keys, s.describe(leader.Usage, s.limit(leader.Usage)))
	}
	return ranking
}
