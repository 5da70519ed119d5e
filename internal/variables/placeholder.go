package variables

import (
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"

	"github.com/caddylimits/caddy-limits/internal/suggest"
)

var placeholderPattern = regexp.MustCompile(`^\{[A-Za-z%?][^\s{}"':,]*\}`)

// Shorthands are the Caddyfile's short placeholders that could also name an nginx variable.
var Shorthands = strings.Fields(`host hostport port orig_method orig_uri orig_path orig_dir orig_file orig_query method uri
	path dir file query remote remote_host remote_port scheme uuid tls_cipher tls_version tls_client_fingerprint
	tls_client_issuer tls_client_serial tls_client_subject upstream_hostport client_ip`)

var shorthands = sync.OnceValue(httpcaddyfile.NewShorthandReplacer)

// ExpandShorthands spells out placeholders as Caddy does in a site, but leaves ${name} alone.
func ExpandShorthands(text string) string {
	if !strings.Contains(text, "{") {
		return text
	}
	var pieces caddyfile.Segment
	for piece := range strings.SplitSeq(text, "${") {
		pieces = append(pieces, caddyfile.Token{Text: piece})
	}
	shorthands().ApplyToSegment(&pieces)
	expanded := pieces[0].Text
	for _, piece := range pieces[1:] {
		expanded += "${" + piece.Text
	}
	return expanded
}

// standard lists Caddy's own placeholders that have a value during a request. A name that ends in "." or
// "/" is a family, and "#" stands for a number.
var standard = func() []string {
	names := strings.Fields(`env. file. http.vars. http.regexp. http.matchers. http.auth.user. http.auth.candidate. http.error
		http.error. http.reverse_proxy. http.intercept. http.handlers. http.shutting_down http.time_until_shutdown
		system.hostname system.slash system.os system.wd system.arch time.now time.now.http time.now.rfc3339
		time.now.common_log time.now.year time.now.unix time.now.unix_ms`)
	for name := range strings.FieldsSeq(`body body_base64 cookie. duration duration_ms header. host host.labels.# hostport local local.host
		local.port method orig_method orig_uri orig_uri.path orig_uri.path.# orig_uri.path.dir orig_uri.path.file
		orig_uri.path.file_escaped orig_uri.prefixed_query orig_uri.query port proto
		proto_name remote remote.host remote.host/ remote.port scheme uri uri.path uri.path.# uri.path.dir uri.path.file
		uri.path.file.base uri.path.file.ext uri.path_escaped uri.prefixed_query
		uri.query uri.query. uri.query_escaped uri_escaped uuid tls.cipher_suite tls.ech tls.proto tls.proto_mutual tls.resumed
		tls.server_name tls.version tls.client.certificate_pem tls.client.certificate_der_base64 tls.client.fingerprint
		tls.client.issuer tls.client.public_key tls.client.public_key_sha256 tls.client.san. tls.client.serial tls.client.subject`) {
		names = append(names, "http.request."+name)
	}
	return names
}()

// neverSecret are the placeholders whose values may be shown.
var neverSecret = strings.Fields(`http.auth.user.id http.request.port http.request.proto
	http.request.hostport http.reverse_proxy.upstream.hostport`)

func isStandard(name string) bool {
	return slices.ContainsFunc(standard, func(known string) bool {
		if strings.HasSuffix(known, ".") || strings.HasSuffix(known, "/") {
			return strings.HasPrefix(name, known) && name != known
		}
		if family, numbered := strings.CutSuffix(known, "#"); numbered {
			number, inFamily := strings.CutPrefix(name, family)
			_, err := strconv.ParseUint(number, 10, 16)
			return inFamily && err == nil
		}
		return name == known
	})
}

func (s *Set) placeholder(name string) (part, error) {
	// These bypass Caddy's replacer, which allocates and does not normalise hosts or paths.
	switch name {
	case "http.vars.client_ip":
		return s.variable("remote_addr")
	case "http.request.remote.host":
		return part{Uses: reads(NeedsPeer|NamesClient, PeerInput, name), append: peer.append}, nil
	case "http.request.host":
		return s.variable("host")
	case "http.request.uri.path":
		return uri, nil
	case "http.request.method":
		return builtins["request_method"], nil
	case "http.request.scheme":
		return builtins["scheme"], nil
	}
	if field, ok := strings.CutPrefix(name, "http.request.header."); ok && field != "" {
		return header(field), nil
	}
	if field, ok := strings.CutPrefix(name, "http.request.uri.query."); ok && field != "" {
		return decodedArgument(field), nil
	}
	if variable, ok := strings.CutPrefix(name, "limits."); ok {
		return s.variable(strings.ToLower(variable))
	}
	known := isStandard(name)
	if !known {
		if err := checkForeign(name); err != nil {
			return part{}, err
		}
	}
	found := viaReplacer(name, known)
	found.Add(usesOfPlaceholder(name))
	found.sentByClient = strings.HasPrefix(name, "http.request.cookie.") || name == "http.request.uri.query"
	if strings.HasPrefix(name, "http.auth.user.") {
		return orClient(found), nil
	}
	return found, nil
}

// usesOfPlaceholder returns what a placeholder that Caddy's replacer evaluates depends on.
func usesOfPlaceholder(name string) Uses {
	in := func(prefix string) bool { return strings.HasPrefix(name, prefix) }
	switch {
	case in("http.auth.user."):
		return reads(NamesClient, UserInput, name)
	case in("http.vars."):
		return reads(NamesClient, CaddyVarInput, strings.TrimPrefix(name, "http.vars."))
	case in("http.request.cookie."):
		return reads(NamesClient, HeaderInput, "Cookie")
	case in("http.request.tls.client.") && !in("http.request.tls.client.issuer"):
		return Uses{Needs: NamesClient}
	case in("http.reverse_proxy.upstream."):
		return Uses{Needs: NeedsUpstream}
	case in("http.reverse_proxy.header."), in("http.reverse_proxy.status_"), in("http.reverse_proxy.duration"):
		return reads(0, ProxyResponseInput, name)
	case in("http.intercept."):
		return reads(0, InterceptedInput, name)
	case name == "http.request.remote":
		return reads(NeedsPeer, PeerAndPortInput, name)
	case in("http.request.remote.host/"):
		return reads(NeedsPeer|NamesClient, PeerInput, name)
	case in("http.request.remote."):
		return Uses{Needs: NeedsPeer}
	}
	return Uses{}
}

// checkForeign accepts a placeholder that another module may define, unless it looks like a
// misspelling of one of Caddy's own.
func checkForeign(name string) error {
	family, _, dotted := strings.Cut(name, ".")
	closest := suggest.Closest(name, standard)
	switch {
	case strings.HasSuffix(name, "remote_ip"), strings.HasSuffix(name, "remote_addr"), strings.HasSuffix(name, "client_ip"), name == "ip":
		closest = "client_ip"
	case strings.HasPrefix(name, "http.auth"):
		closest = "http.auth.user.id"
	case strings.HasPrefix(name, "http.response."):
		return fmt.Errorf("{%s} is always empty here: limits act before there is a response", name)
	case (isReserved(name) || isRequestField(name)) && !dotted:
		return fmt.Errorf("unknown placeholder {%s}; the nginx variable is written $%s", name, name)
	case closest == "" && !dotted && len(name) > 5:
		closest = suggest.Closest(name, Shorthands)
	case closest == "" && dotted:
		if meant := suggest.Closest(family, []string{"header", "cookie", "query", "vars", "http"}); meant != "" && meant != family {
			closest = meant + name[len(family):]
		}
	}
	if closest != "" {
		return fmt.Errorf("unknown placeholder {%s}; did you mean {%s}?", name, closest)
	}
	if slices.Contains([]string{"http", "system", "time", "header", "cookie", "query", "vars"}, family) && dotted {
		return fmt.Errorf("unknown placeholder {%s}; see Caddy's list of placeholders", name)
	}
	return nil
}

func viaReplacer(name string, known bool) part {
	shown, needs := slices.Contains(neverSecret, name), NeedsSecrecy
	if shown {
		needs = 0
	}
	return part{Uses: Uses{Needs: needs}, append: func(dst []byte, r *Request) []byte {
		value, found := replacer(r.HTTP).GetString(name)
		if !found && !known {
			// Taking it as empty would switch the limit off.
			r.Err = fmt.Errorf("no handler before this line sets the placeholder {%s}", name)
		}
		if shown {
			return append(dst, value...)
		}
		return r.appendSecret(dst, value)
	}}
}

func replacer(r *http.Request) *caddy.Replacer {
	if repl, ok := r.Context().Value(caddy.ReplacerCtxKey).(*caddy.Replacer); ok {
		return repl
	}
	return caddy.NewReplacer()
}

// orClient counts by address the requests for which a key finds no authenticated user.
func orClient(user part) part {
	user.Needs |= NeedsClient
	return part{Uses: user.Uses, append: func(dst []byte, r *Request) []byte {
		before := len(dst)
		if dst = user.append(dst, r); len(dst) > before || !r.key.building {
			return dst
		}
		return r.appendAddress(dst, r.Client(), r.key.grouping.orDefault(), false)
	}}
}
