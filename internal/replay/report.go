package replay

import (
	"fmt"
	"strings"
	"text/tabwriter"
	"time"
)

// Report is the outcome of a replay. Each request counts once, by its most severe result.
type Report struct {
	Counts
	// Denied requests met a deny rule.
	Denied int64     `json:"denied"`
	From   time.Time `json:"from,omitzero"`
	To     time.Time `json:"to,omitzero"`
	Zones  []Zone    `json:"zones"`

	Unreadable      int64  `json:"unreadable"`
	FirstUnreadable string `json:"first_unreadable,omitempty"`
	// Notes say what the log cannot tell.
	Notes []string `json:"notes"`
}

func (c Counts) String() string {
	share := func(n int64, what string) string {
		return fmt.Sprintf("%d %s (%.2f%%)", n, what, 100*float64(n)/float64(max(c.Requests, 1)))
	}
	text := fmt.Sprintf("%d requests, %s, %s", c.Requests, share(c.Delayed, "delayed"), share(c.Rejected, "rejected"))
	if c.DelayedDryRun+c.RejectedDryRun > 0 {
		text += fmt.Sprintf("; in dry run %s, %s", share(c.DelayedDryRun, "delayed"), share(c.RejectedDryRun, "rejected"))
	}
	return text
}

// String writes the report for people.
func (r *Report) String() string {
	var b strings.Builder
	fmt.Fprintf(&b, "%s, %d denied\n", r.Counts, r.Denied)
	if r.Requests > 0 {
		fmt.Fprintf(&b, "from %s to %s\n", r.From.Format(time.RFC3339), r.To.Format(time.RFC3339))
	}
	for i := range r.Zones {
		r.Zones[i].write(&b)
	}
	if r.Unreadable > 0 {
		fmt.Fprintf(&b, "\nUnreadable lines: %d. The first:\n  %s\n", r.Unreadable, r.FirstUnreadable)
	}
	if len(r.Notes) > 0 {
		fmt.Fprintf(&b, "\nNotes:\n  - %s\n", strings.Join(r.Notes, "\n  - "))
	}
	return b.String()
}

func (z *Zone) write(b *strings.Builder) {
	fmt.Fprintf(b, "\nzone %s (limit_%s): %s\n", z.Name, z.Type, z.Counts)
	if z.LongestDelay > 0 {
		fmt.Fprintf(b, "  longest delay: %.3fs\n", z.LongestDelay)
	}
	if s := z.Bursts; s != nil {
		about := ""
		if s.Estimate {
			about = "about "
		}
		fmt.Fprintf(b, "  burst=%d would have passed 99%% of %s%d clients, and burst=%d 99.9%%\n", s.For99, about, s.Clients, s.For999)
	}
	if len(z.MostLimited) == 0 {
		return
	}
	rows := "  KEY\tREJECTED\tDELAYED\n"
	for _, limited := range z.MostLimited {
		rows += fmt.Sprintf("  %s\t%d\t%d\n", limited.Key, limited.Rejected, limited.Delayed)
	}
	columns := tabwriter.NewWriter(b, 0, 0, 2, ' ', 0)
	_, _ = columns.Write([]byte(rows)) // a strings.Builder takes everything
	_ = columns.Flush()
}
