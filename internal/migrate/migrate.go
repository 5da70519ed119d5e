// Package migrate turns an nginx configuration into a Caddyfile that answers as nginx did. Whatever
// may be a protection and cannot be carried closes the routes that it applies to.
//
// Its parts, in the order in which they work:
//
//	source     reads the files
//	model      sorts the statements into nginx's levels, checks them, and answers questions about them
//	pathregex  tells the model which paths a location's regex can match
//	translate  writes each server as routes, in the order of nginx's phases
//	emit       holds a Caddyfile's lines, and prints them
//	report     collects what the owner should know
//
// The modules that a migrated site needs at run time are in nginxroute.
package migrate

import (
	"github.com/caddylimits/caddy-limits/internal/migrate/emit"
	"github.com/caddylimits/caddy-limits/internal/migrate/model"
	"github.com/caddylimits/caddy-limits/internal/migrate/report"
	"github.com/caddylimits/caddy-limits/internal/migrate/source"
	"github.com/caddylimits/caddy-limits/internal/migrate/translate"
	"github.com/caddylimits/caddy-limits/internal/nginx"
)

// Options say how to read a configuration and how much of it to carry.
type Options struct {
	// ConfDir stands in for nginx's configuration folder. By default it is the input's folder.
	ConfDir string
	// LimitsOnly asks for the global block and a snippet for each server, with no sites.
	LimitsOnly bool
	// Load, if set, tries the result. A failure is reported as needing the user's action.
	Load func(caddyfile string) error
}

// Result is a Caddyfile and what its owner should know of it.
type Result struct {
	Caddyfile string
	Report    *report.Report
}

// Run translates input, the text of the named file: a whole nginx.conf, a part of one, or the
// output of nginx -T. It fails, with file and line, on a configuration that nginx would reject.
func Run(name, input string, options Options) (*Result, error) {
	files, err := source.Read(name, input, options.ConfDir)
	if err != nil {
		return nil, err
	}
	if len(files.Statements) == 0 {
		return nil, nginx.Position{File: name, Line: 1}.Errorf("there is no nginx configuration here")
	}
	findings := report.New()
	config, err := model.Load(files, findings)
	if err != nil {
		return nil, err
	}
	lines, err := translate.Caddyfile(config, options.LimitsOnly)
	if err != nil {
		return nil, err
	}
	result := &Result{Caddyfile: emit.Print(lines, files.Comments), Report: findings}
	if options.Load != nil {
		if err := options.Load(result.Caddyfile + translate.TrialSites(lines)); err != nil {
			findings.Add(report.Action, nginx.Statement{At: nginx.Position{File: name, Line: 1}, Name: "the Caddyfile does not load here"}, "%v", err)
		}
	}
	return result, nil
}
