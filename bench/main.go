// Command bench compares servers by the requests that they answer for each
// second of CPU time, and prints a Markdown table.
//
//	go run ./bench [-time 10s] [-rounds 1] [-only PROGRAM] [-named] [-list] [SCENARIO...]
//	go run ./bench -floods -time 40s [-only PROGRAM] [WORD]
//
// A name also selects the scenarios below it: "core" runs "core/admitted" and
// its siblings. The servers of a scenario run at the same time on one core, with
// the load on another, so whatever disturbs one disturbs all. It needs Linux,
// two cores and wrk; servers whose program is missing are left out.
//
// To add scenarios, call add from a new file's init function.
package main

import (
	"flag"
	"fmt"
	"log"
	"os"
	"runtime"
	"slices"
	"strings"
	"time"
)

func main() {
	log.SetFlags(0)
	if description := os.Getenv(flooderVariable); description != "" {
		beFlooder(description)
		return
	}
	duration := flag.Duration("time", 10*time.Second, "how long to measure each scenario, in whole seconds")
	rounds := flag.Int("rounds", 1, "how many times to start the servers afresh; equal processes differ by a percent or two")
	list := flag.Bool("list", false, "list the scenarios and stop")
	only := flag.String("only", "", "run only this program's servers, so that others do not crowd the core's caches")
	named := flag.Bool("named", false, "give Caddy's site a host name, not just a port")
	flooding := flag.Bool("floods", false, "measure what floods cost, in place of the scenarios; give it -time 40s or more")
	flag.Parse()

	if *flooding {
		if !measureFloods(*only, flag.Arg(0), *duration) {
			os.Exit(1)
		}
		return
	}
	chosen, err := choose(flag.Args())
	if err != nil {
		log.Fatal(err)
	}
	if *list {
		for _, s := range chosen {
			fmt.Printf("%-24s %s\n", s.name, s.about)
		}
		return
	}
	if runtime.GOOS != "linux" || runtime.NumCPU() < 2 {
		log.Fatal("the benchmark needs Linux and two cores")
	}

	fmt.Println("A ratio compares a server with the scenario's first server of the same program.")
	fmt.Println()
	fmt.Println("| Scenario | Server | Requests per CPU-second | Ratio | Load | Reload | Peak memory |")
	fmt.Println("|---|---|--:|--:|--:|--:|--:|")
	failed := false
	for _, s := range chosen {
		if *only != "" {
			s.servers = slices.DeleteFunc(slices.Clone(s.servers), func(other server) bool { return other.program != *only })
		}
		if *named {
			s.servers = withHostNames(s.servers)
		}
		if len(s.servers) == 0 {
			continue
		}
		if results, ok := meanOf(s, max(1, *rounds), *duration); ok {
			printRows(s.name, results)
		} else {
			failed = true
		}
	}
	if failed {
		os.Exit(1)
	}
}

// meanOf returns each server's mean rate, and its other figures from the first round.
func meanOf(s scenario, rounds int, duration time.Duration) (mean []result, ok bool) {
	for round := range rounds {
		var results []result
		if run(s.name, func(t *task) { results = s.measure(t, duration) }) {
			return nil, false
		}
		if round == 0 {
			mean = results
		}
		for i := range mean {
			mean[i].rate += (results[i].rate - mean[i].rate) / float64(round+1)
		}
	}
	return mean, true
}

func choose(names []string) ([]scenario, error) {
	if len(names) == 0 {
		return scenarios, nil
	}
	var chosen []scenario
	for _, name := range names {
		before := len(chosen)
		for _, s := range scenarios {
			if strings.HasPrefix(s.name+"/", name+"/") {
				chosen = append(chosen, s)
			}
		}
		if len(chosen) == before {
			return nil, fmt.Errorf("no scenario is called %q; -list shows them", name)
		}
	}
	return chosen, nil
}

func printRows(name string, results []result) {
	for _, r := range results {
		baseline := results[slices.IndexFunc(results, func(other result) bool { return other.program == r.program })]
		reload := ""
		if r.reloadTime > 0 {
			reload = fmt.Sprintf("%.2f s", r.reloadTime.Seconds())
		}
		fmt.Printf("| %s | %s, %s | %.0f | %.3f | %.2f s | %s | %d MB |\n",
			name, r.program, r.name, r.rate, r.rate/baseline.rate, r.loadTime.Seconds(), reload, r.peakMemory>>20)
		name = ""
	}
}
