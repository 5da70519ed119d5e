// Package report collects what the owner of a migrated configuration should know.
package report

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"github.com/caddylimits/caddy-limits/internal/nginx"
)

// Level is a section of the report.
type Level int

// The sections, the most urgent first.
const (
	Action  Level = iota // the user must act; the exit status is not 0
	Differs              // carried, with another behaviour
	Left                 // not carried, and no protection
	Trap                 // carried, but probably not what the author meant
	Remark
)

var headings = [...]string{
	Action:  "Needs your action",
	Differs: "Differs from nginx",
	Left:    "Left as a comment",
	Trap:    "Traps in the original",
	Remark:  "Notes",
}

// A NameList is a line of the report that only names directives.
type NameList string

// The lists, each by its heading.
const (
	AccessoryList NameList = "Turned off, or only adjusting what is not carried"
	TuningList    NameList = "Tuning that cannot change an answer, left to Caddy"
	ownersList    NameList = "Otherwise left to your own Caddyfile"
)

// A finding is one message, with every line that it is about.
type finding struct {
	level   Level
	message string
}

// Report says what became of every statement.
type Report struct {
	findings map[finding][]nginx.Position
	seen     []nginx.Statement
	inexact  map[nginx.Position]bool
	lists    map[NameList]map[string]bool
}

// New returns a report with nothing in it.
func New() *Report {
	return &Report{findings: map[finding][]nginx.Position{}, inexact: map[nginx.Position]bool{}, lists: map[NameList]map[string]bool{}}
}

// Add records a finding about a statement.
func (r *Report) Add(level Level, s nginx.Statement, format string, args ...any) {
	f := finding{level, oneLine(nginx.Excerpt(s.Name) + ": " + fmt.Sprintf(format, args...))}
	if !slices.Contains(r.findings[f], s.At) {
		r.findings[f] = append(r.findings[f], s.At)
	}
	if level < Trap {
		r.inexact[s.At] = true
	}
}

// List adds a directive's name to a list.
func (r *Report) List(list NameList, name string) {
	if r.lists[list] == nil {
		r.lists[list] = map[string]bool{}
	}
	r.lists[list][nginx.Excerpt(name)] = true
}

// Carry records a statement as carried, unless a finding says otherwise.
func (r *Report) Carry(s nginx.Statement) { r.seen = append(r.seen, s) }

// LeaveUnused records a statement whose variable nothing in the Caddyfile reads.
func (r *Report) LeaveUnused(s nginx.Statement, variable string) {
	r.Add(Remark, s, "left out, because nothing that is carried reads %s", variable)
	r.inexact[s.At] = true
}

// LeaveOut moves the directives that are the owner's to carry into one line of their own.
func (r *Report) LeaveOut(isOwners func(name string) bool) {
	r.seen = slices.DeleteFunc(r.seen, func(s nginx.Statement) bool {
		if isOwners(s.Name) {
			r.List(ownersList, s.Name)
		}
		return isOwners(s.Name)
	})
	maps.DeleteFunc(r.findings, func(f finding, _ []nginx.Position) bool {
		name, _, _ := strings.Cut(f.message, ":")
		if isOwners(name) && f.level != Trap {
			r.List(ownersList, name)
		}
		return isOwners(name) && f.level != Trap
	})
}

// Actions counts the things that the user must do before the Caddyfile serves all that nginx did.
func (r *Report) Actions() int { return len(r.at(Action)) }

// ComparePositions orders lines by their file, then by their number.
func ComparePositions(a, b nginx.Position) int {
	return cmp.Or(strings.Compare(a.File, b.File), a.Line-b.Line)
}

func (r *Report) at(level Level) []finding {
	var list []finding
	for f, positions := range r.findings {
		if f.level == level {
			slices.SortFunc(positions, ComparePositions)
			list = append(list, f)
		}
	}
	slices.SortFunc(list, func(a, b finding) int {
		return cmp.Or(ComparePositions(r.findings[a][0], r.findings[b][0]), strings.Compare(a.message, b.message))
	})
	return list
}

// String gives the verdict and what to do, and then the findings.
func (r *Report) String() string {
	var b strings.Builder
	b.WriteString(r.verdict())
	for section, heading := range headings {
		for i, f := range r.at(Level(section)) {
			if i == 0 {
				fmt.Fprintf(&b, "\n%s:\n", heading)
			}
			fmt.Fprintf(&b, "  %s: %s\n", places(r.findings[f]), f.message)
		}
	}
	for _, list := range []NameList{ownersList, AccessoryList, TuningList} {
		if names := r.lists[list]; len(names) > 0 {
			fmt.Fprintf(&b, "\n%s: %s\n", list, strings.Join(slices.Sorted(maps.Keys(names)), ", "))
		}
	}
	return b.String()
}

func (r *Report) verdict() string {
	const verify = "compare it with nginx: caddy limits verify NGINX_CONF\n"
	switch actions, others := r.Actions(), len(r.at(Differs))+len(r.at(Left)); {
	case actions > 0:
		return fmt.Sprintf("The Caddyfile is not finished: %s your action.\nSee to what is listed first, then %s", count(actions, "point needs", "points need"), verify)
	case others > 0:
		return fmt.Sprintf("The Caddyfile is ready, with %s from nginx.\nRead the list below, then %s", count(others, "difference", "differences"), verify)
	}
	return "The Caddyfile is ready.\nNext, " + verify
}

func count(n int, one, several string) string {
	if n == 1 {
		return "1 " + one
	}
	return strconv.Itoa(n) + " " + several
}

// Carried lists the statements that no finding is about.
func (r *Report) Carried() string {
	byName := map[string][]nginx.Position{}
	for _, s := range r.seen {
		if !r.inexact[s.At] {
			byName[s.Name] = append(byName[s.Name], s.At)
		}
	}
	var b strings.Builder
	for i, name := range slices.Sorted(maps.Keys(byName)) {
		if i == 0 {
			b.WriteString("\nCarried:\n")
		}
		slices.SortFunc(byName[name], ComparePositions)
		fmt.Fprintf(&b, "  %s: %s\n", places(slices.Compact(byName[name])), name)
	}
	return b.String()
}

// oneLine keeps a configuration's text from moving the terminal's cursor.
func oneLine(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsControl(r) {
			return ' '
		}
		return r
	}, text)
}

// places writes sorted positions as "a.conf:3,7-9 b.conf:1".
func places(positions []nginx.Position) string {
	var b strings.Builder
	follows := func(i int) bool {
		return i > 0 && i < len(positions) && positions[i] == nginx.Position{File: positions[i-1].File, Line: positions[i-1].Line + 1}
	}
	for i, at := range positions {
		switch {
		case follows(i) && follows(i+1):
		case follows(i):
			b.WriteString("-" + strconv.Itoa(at.Line))
		case i > 0 && at.File == positions[i-1].File:
			b.WriteString("," + strconv.Itoa(at.Line))
		default:
			b.WriteString(" " + oneLine(at.String()))
		}
	}
	return strings.TrimSpace(b.String())
}
