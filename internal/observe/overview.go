package observe

import (
	"sync"

	"go.uber.org/zap"

	"github.com/caddylimits/caddy-limits/internal/history"
	"github.com/caddylimits/caddy-limits/internal/topkeys"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// Overview is the history of the server as a whole. It is kept while a config has a dashboard.
type Overview struct {
	// Requests has each request once, apart from those that an access rule denied.
	Requests *history.History
	// Denied has those, and Closed the connections that limit_connections closed, both as rejected.
	Denied, Closed *history.History
}

// archive is the part of Records that is saved.
type archive struct {
	opened   sync.Once
	overview Overview

	saving sync.Mutex
	// failing is set once a failure to save has been logged.
	failing bool
}

// KeepOverview makes the observer keep the overview, and save all histories at path. closed gives the
// number of connections closed so far. It must come before Start.
func (o *Observer) KeepOverview(path string, closed func() uint64) { o.path, o.closed = path, closed }

// Overview returns the overview of an observer that keeps it.
func (o *Observer) Overview() Overview { return o.records.archive.overview }

// openArchive begins the overview and loads the file, the first time that a config of this process asks.
func (o *Observer) openArchive() {
	r := o.records
	r.archive.opened.Do(func() {
		requests := history.New(history.Now(), func() topkeys.Counts { return r.Tally.Results() })
		r.archive.overview = Overview{requests, historyFromNow(r.Denied.Load), historyFromNow(o.closed)}
		if err := history.Load(o.path, r.histories()); err != nil {
			o.logger.Warn("the saved history cannot be used, so it starts again", zap.Error(err))
		}
	})
}

func historyFromNow(total func() uint64) *history.History {
	before := total()
	return history.New(history.Now(), func() topkeys.Counts { return topkeys.Counts{zone.Rejected: total() - before} })
}

// histories returns all of the process's histories. Their IDs are part of the saved file's format.
func (r *Records) histories() map[string]*history.History {
	overview := r.archive.overview
	all := map[string]*history.History{"requests": overview.Requests, "denied": overview.Denied, "closed": overview.Closed}
	r.zones.Range(func(id, value any) bool {
		record := value.(*zoneRecord)
		all[id.(string)], all[id.(string)+" clients"] = record.history, record.clients
		return true
	})
	return all
}

// save brings all histories up to date, and writes them. Once the config has stopped, only its last save does.
func (o *Observer) save(last bool) {
	a := &o.records.archive
	a.saving.Lock()
	defer a.saving.Unlock()
	if o.events.running.Err() != nil && !last {
		return
	}
	histories, now := o.records.histories(), history.Now()
	for _, h := range histories {
		h.Advance(now)
	}
	err := history.Save(o.path, histories)
	if err != nil && !a.failing {
		o.logger.Warn("the history cannot be saved, so a restart will lose it", zap.Error(err))
	}
	a.failing = err != nil
}
