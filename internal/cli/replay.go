package cli

import (
	"fmt"
	"io"
	"os"
	"strings"
	"sync/atomic"
	"time"

	"github.com/spf13/cobra"

	"github.com/caddylimits/caddy-limits/internal/accesslog"
)

func init() { addCommand(replayCommand) }

func replayCommand() *cobra.Command {
	var host string
	var asJSON bool
	var formats logFormatFlags
	cmd := &cobra.Command{
		Use:   "replay [--config FILE] [--host NAME] [--log-format FORMAT] [--json] LOG...",
		Short: "Runs access logs through the limits",
		Long: `Runs access logs through the config's real rules, on the logs' own clock, and reports what
would have been delayed and refused, for whom, and which burst would have been enough.

A log is Caddy's, or nginx's in the combined or main format or in JSON; for any other, give
--log-format. It may be packed, or come from Docker or journalctl; - is standard input.
It contacts nothing and touches no saved state.`,
		Args: cobra.MinimumNArgs(1),
		RunE: func(cmd *cobra.Command, paths []string) error {
			options, err := formats.options()
			if err != nil {
				return err
			}
			r, err := newReplayer(cmd, host)
			if err != nil {
				return err
			}
			options.Proxies = r.proxies()
			summary, err := replayFiles(cmd, r, options, paths)
			if err != nil {
				return err
			}
			report := r.report(summary)
			if report.Requests == 0 && report.Unreadable > 0 {
				return fmt.Errorf("no line could be read; the first: %s", report.FirstUnreadable)
			}
			if report.Requests == 0 && len(r.leftOut(summary)) > 0 {
				return fmt.Errorf("no request could be replayed. %s", strings.Join(r.leftOut(summary), " "))
			}
			return printResult(cmd, report, asJSON)
		},
	}
	addConfigFlags(cmd)
	cmd.Flags().StringVar(&host, "host", "", "The site of lines that name no host")
	cmd.Flags().StringVar(&formats.log, "log-format", "", "The log's format, as nginx's log_format has it")
	cmd.Flags().StringVar(&formats.time, "time-format", "", "Caddy's time_format, if it is a layout of your own")
	cmd.Flags().StringVar(&formats.duration, "duration-format", "", "Caddy's duration_format: s, ms or ns (default: as the numbers suggest)")
	cmd.Flags().BoolVar(&asJSON, "json", false, "Print JSON")
	return cmd
}

// logFormatFlags are the flags that say how a log was written.
type logFormatFlags struct{ log, time, duration string }

// durationUnits has the values of Caddy's duration_format. Strings carry their own unit.
var durationUnits = map[string]time.Duration{
	"": 0, "string": 0,
	"s": time.Second, "second": time.Second, "seconds": time.Second,
	"ms": time.Millisecond, "milli": time.Millisecond, "millis": time.Millisecond,
	"ns": time.Nanosecond, "nano": time.Nanosecond, "nanos": time.Nanosecond,
}

func (f logFormatFlags) options() (options accesslog.Options, err error) {
	unit, known := durationUnits[f.duration]
	if !known {
		return options, fmt.Errorf("--duration-format is s, ms or ns, not %q", f.duration)
	}
	options.TimeLayout, options.DurationUnit = f.time, unit
	if f.log != "" {
		if options.Format, err = accesslog.ParseFormat(f.log); err != nil {
			return options, fmt.Errorf("--log-format: %w", err)
		}
	}
	return options, nil
}

// replayFiles reads on one goroutine and judges on another.
func replayFiles(cmd *cobra.Command, r *replayer, options accesslog.Options, paths []string) (accesslog.Summary, error) {
	var logs []accesslog.Log
	progress := &replayProgress{out: cmd.ErrOrStderr(), shown: time.Now()}
	for _, path := range paths {
		file := os.Stdin
		if path != "-" {
			var err error
			if file, err = os.Open(path); err != nil {
				return accesslog.Summary{}, err
			}
			defer file.Close()
		}
		if info, err := file.Stat(); err == nil {
			progress.total += info.Size()
		}
		logs = append(logs, accesslog.Log{Name: path, Reader: io.TeeReader(file, progress)})
	}

	var summary accesslog.Summary
	var readErr error
	batches, stop := make(chan []accesslog.Entry, 1), make(chan struct{})
	defer close(stop)
	go func() {
		defer close(batches)
		summary, readErr = accesslog.Read(logs, options, func(batch []accesslog.Entry) bool {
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
				return accesslog.Summary{}, err
			}
		}
		progress.show(r.counts.Requests)
	}
	return summary, readErr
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
