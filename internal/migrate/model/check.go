package model

import (
	"cmp"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/nginxroute"
	"github.com/caddylimits/caddy-limits/internal/pattern"
)

// checkSetting has the nginx block's own reader check a line that is copied into it.
func checkSetting(s nginx.Statement) error {
	if !isSetting(s.Name) || slices.Contains([]string{"types", "access_log", "server_name", "valid_referers"}, s.Name) {
		return nil
	}
	return nginxroute.CheckLines(nginxroute.Line{Name: s.Name, Args: s.Args, At: s.At})
}

func checkTime(s nginx.Statement, text string) error {
	if _, ok := nginxroute.ParseTime(text); !ok {
		return s.Errorf("%q is not a time, such as 30s or 1h", text)
	}
	return nil
}

func checkServer(server nginx.Statement) error {
	if len(server.Args) == 0 || !IsAddress(server.Args[0]) {
		return server.Errorf("needs an address, such as 127.0.0.1:8080; if this is a template, fill it in first")
	}
	for _, name := range []string{"weight", "max_conns", "max_fails"} {
		if !isNumber(Parameter(server, name, "0")) {
			return server.Errorf("%s takes a whole number", name)
		}
	}
	return checkTime(server, Parameter(server, "fail_timeout", "0"))
}

// checkValues finds the faults in arguments that later steps rely on.
func checkValues(s nginx.Statement) error {
	var err error
	switch s.Name {
	case "listen":
		_, err = ParseListen(s)
	case "upstream":
		if len(s.Block) == 0 {
			err = s.Errorf("has no server")
		}
		for _, server := range s.Block {
			if server.Name == "server" {
				err = cmp.Or(err, checkServer(server))
			}
		}
	case "error_page":
		_, err = parseErrorPage(s)
	case "client_header_timeout", "client_body_timeout", "send_timeout", "auth_delay",
		"proxy_connect_timeout", "proxy_send_timeout", "grpc_connect_timeout", "grpc_send_timeout":
		err = checkTime(s, s.Args[0])
	case "satisfy":
		if s.Args[0] != "any" && s.Args[0] != "all" {
			err = s.Errorf("takes any or all")
		}
	case "try_files":
		if code, ok := strings.CutPrefix(s.Args[len(s.Args)-1], "="); ok && !IsStatus(code) {
			err = s.Errorf("%q is not a status", code)
		}
	case "proxy_pass":
		if url := strings.ToLower(s.Args[0]); !strings.HasPrefix(url, "http://") && !strings.HasPrefix(url, "https://") && IsConstant(url) {
			err = s.Errorf("%q must start with http:// or https://", s.Args[0])
		} else {
			err = checkUpstream(s)
		}
	case "fastcgi_pass", "grpc_pass", "uwsgi_pass", "scgi_pass":
		err = checkUpstream(s)
		if strings.HasPrefix(s.Args[0], "suwsgi:") {
			err = s.Errorf("uwsgi over TLS is not carried; have the backend speak HTTPS, or plain uwsgi")
		}
	case "server_name", "valid_referers":
		for _, arg := range s.Args {
			if expr, ok := strings.CutPrefix(arg, "~"); ok && err == nil {
				_, err = Compile(s, expr)
			} else if s.Name == "server_name" && err == nil && templateGap.MatchString(arg) {
				// Left out, the name would bring its requests to another server, with other rules.
				err = s.Errorf("%q is not a host's name; if this is a template, fill it in first", arg)
			}
		}
	}
	return err
}

// templateGap is the mark of envsubst, Jinja, ERB and their like.
var templateGap = regexp.MustCompile(`\$\{?[A-Z]|\{\{|<%|%%`)

// checkUpstream finds a mangled socket or port. Any other text may be an upstream's name.
func checkUpstream(s nginx.Statement) error {
	t := SplitUpstream(s.Args[0])
	if IsConstant(s.Args[0]) && (t.Host == "" || strings.Contains(t.Host, ":") && !IsAddress(t.Host) || t.URI != "" && s.Name != "proxy_pass") {
		return s.Errorf("%q is not an address, such as 127.0.0.1:8080 or unix:/run/app.sock", s.Args[0])
	}
	return nil
}

// IsStatus reports whether text is a status code.
func IsStatus(text string) bool {
	code, err := strconv.Atoi(text)
	return err == nil && len(text) == 3 && code >= 100
}

// Compile compiles one of a statement's regexes.
func Compile(s nginx.Statement, expr string) (*pattern.Pattern, error) {
	regex, err := pattern.Compile(expr, false)
	if err != nil {
		return nil, s.Errorf("%w", err)
	}
	return regex, nil
}
