package cli

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"sync/atomic"
	"time"

	"github.com/spf13/cobra"

	"github.com/caddylimits/caddy-limits/internal/accesslog"
)

func init() { addCommand(replayCommand) }

func replayCommand() *cobra.Command {
	var host string
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "replay [--config FILE] [--host NAME] [--json] LOG...",
		Short: "Runs access logs through the limits",
		Long: `Runs access logs through the config's real rules, on the logs' own clock, and reports what
would have been delayed and refused, for whom, and which burst would have been enough.

A log is in nginx's combined format or Caddy's JSON, gzipped or not; - is standard input.
It contacts nothing and touches no saved state.`,
		Args: cobra.MinimumNArgs(1),
		RunE: func(cmd *cobra.Command, paths []string) error {
			r, err := newReplayer(cmd, host)
			if err != nil {
				return err
			}
			skipped, err := replayFiles(cmd, r, paths)
			if err != nil {
				return err
			}
			report := r.report(skipped)
			if report.Requests == 0 && report.Unreadable > 0 {
				return fmt.Errorf("no line could be read; the first: %s", report.FirstUnreadable)
			}
			if !asJSON {
				_, err = io.WriteString(cmd.OutOrStdout(), report.Text())
				return err
			}
			encoder := json.NewEncoder(cmd.OutOrStdout())
			encoder.SetIndent("", "  ")
			return encoder.Encode(report)
		},
	}
	addConfigFlags(cmd)
	cmd.Flags().StringVar(&host, "host", "", "The site of lines that name no host")
	cmd.Flags().BoolVar(&asJSON, "json", false, "Print JSON")
	return cmd
}

// replayFiles reads on one goroutine and judges on another.
func replayFiles(cmd *cobra.Command, r *replayer, paths []string) (accesslog.Skipped, error) {
	var logs []accesslog.Log
	progress := &replayProgress{out: cmd.ErrOrStderr(), shown: time.Now()}
	for _, path := range paths {
		file := os.Stdin
		if path != "-" {
			var err error
			if file, err = os.Open(path); err != nil {
				return accesslog.Skipped{}, err
			}
			defer file.Close()
		}
		if info, err := file.Stat(); err == nil {
			progress.total += info.Size()
		}
		logs = append(logs, accesslog.Log{Name: path, Reader: io.TeeReader(file, progress)})
	}

	var skipped accesslog.Skipped
	var readErr error
	batches, stop := make(chan []accesslog.Entry, 1), make(chan struct{})
	defer close(stop)
	go func() {
		defer close(batches)
		skipped, readErr = accesslog.Read(logs, func(batch []accesslog.Entry) bool {
			select {
			case batches <- batch:
				return true
			case <-stop:
				return false
			}
		})
	}()
	for batch := range batches {
		for i := range batch {
			if err := r.judge(&batch[i]); err != nil {
				return accesslog.Skipped{}, err
			}
		}
		progress.show(r.counts.Requests)
	}
	return skipped, readErr
}

// replayProgress counts the bytes that are written to it.
type replayProgress struct {
	out   io.Writer
	read  atomic.Int64
	total int64
	shown time.Time
}

func (p *replayProgress) Write(b []byte) (int, error) {
	p.read.Add(int64(len(b)))
	return len(b), nil
}

func (p *replayProgress) show(requests int64) {
	if time.Since(p.shown) < 2*time.Second {
		return
	}
	p.shown = time.Now()
	share := ""
	if read := p.read.Load(); read <= p.total {
		share = fmt.Sprintf(", %d%%", 100*read/max(p.total, 1))
	}
	_, _ = fmt.Fprintf(p.out, "replayed %d requests%s\n", requests, share) // the report matters, not this
}
