package model

import (
	"cmp"
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/migrate/report"
	"github.com/caddylimits/caddy-limits/internal/nginx"
)

// A replacement says what Caddy does in the place of some directives.
type replacement struct {
	Globs
	topic, how string
}

// Directives that are not carried fall into the lists below, which addNotCarried tries in this order.
// One that is in none of them may be a protection, so it closes the routes that it applies to.
var (
	// protections are named only because a later list would take them for harmless.
	protections = NewGlobs(`ssl_verify_client ssl_*_by_lua* *_ssl_crl *_catch_stderr`)

	// otherContent answer requests in a way that Caddy has no directive for.
	otherContent = NewGlobs(`memcached_pass redis*_pass postgres_pass passenger_enabled
		stub_status api empty_gif echo echo_* report_uploads vhost_traffic_status_display check_status rtmp_stat
		nchan_publisher nchan_subscriber push_stream_publisher push_stream_subscriber *_cache_purge image_filter`)

	// features change responses but refuse nothing.
	features = NewGlobs(`proxy_cache fastcgi_cache uwsgi_cache scgi_cache proxy_store fastcgi_store proxy_bind fastcgi_bind grpc_bind
		sub_filter subs_filter ssi add_before_body add_after_body add_trailer xslt_stylesheet mirror userid pagespeed brotli
		brotli_static zstd zstd_static gunzip dav_methods dav_ext_methods mp4 flv hls slice random_index fancyindex
		track_uploads health_check log_by_lua* post_action recursive_error_pages opentracing otel_trace acme_certificate
		add_header_inherit early_hints msie_refresh client_body_in_file_only *_force_ranges *_ignore_client_abort
		source_charset charset_map uwsgi_modifier? http2_push http2_push_preload`)

	// otherVariables define the variable that is their first argument to start with "$".
	otherVariables = NewGlobs(`js_set js_var perl_set set_by_lua* keyval auth_jwt_claim_set set_*`)

	// replaced are those for which Caddy has a behaviour of its own.
	replaced = []replacement{
		{NewGlobs(`ssl_ciphers ssl_prefer_server_ciphers ssl_ecdh_curve ssl_dhparam ssl_stapling* ssl_trusted_certificate ssl_early_data
			ssl_conf_command *_ssl_protocols *_ssl_ciphers *_ssl_conf_command *_ssl_server_name *_ssl_verify_depth`),
			"TLS options", "Caddy chooses its own ciphers and curves, staples OCSP answers, and names the server to an upstream"},
		{NewGlobs(`gzip_types gzip_min_length gzip_proxied gzip_disable gzip_http_version gzip_vary`),
			"gzip options", "Caddy compresses the usual text types from 512 bytes up; see the match option of its encode directive"},
		{NewGlobs(`server_tokens`), "", "the Server header says Caddy, with no version"},
		{NewGlobs(`error_log`), "", "Caddy writes errors to standard error, as JSON"},
		{NewGlobs(`resolver`), "", "Caddy looks names up with the system's resolver, for each new connection"},
		{NewGlobs(`merge_slashes`), "", "locations are always chosen with slashes merged"},
		{NewGlobs(`ignore_invalid_headers`), "", "Caddy refuses an invalid header name, and drops one with a dot"},
		{NewGlobs(`if_modified_since`), "", "Caddy answers 304 unless the file is newer than the client's date"},
		{NewGlobs(`max_ranges max_headers`), "", "Caddy bounds these only by the size of the request's head"},
		{NewGlobs(`chunked_transfer_encoding`), "", "Caddy sends a response of unknown length in chunks"},
		{NewGlobs(`autoindex_*`), "", "a listing is Caddy's own page"},
		{NewGlobs(`*_next_upstream_timeout`), "", "only the number of tries is bounded"},
	}

	// accessories only adjust something that is not carried, and is reported where it is turned on.
	accessories = NewGlobs(`proxy_cache_* fastcgi_cache_* uwsgi_cache_* scgi_cache_* *_no_cache *_store_access brotli_* zstd_* gunzip_buffers
		memcached_* passenger_* fancyindex_* sub_filter_* subs_filter_* ssi_* addition_types userid_* mp4_* hls_* mirror_* dav_*
		create_full_put_path min_delete_depth image_filter_* upload_progress* vhost_traffic_status* status_zone opentracing_* otel_*
		lua_* init_by_lua* init_worker_by_lua* js_import js_path js_include js_engine perl_modules perl_require geoip_* secure_link*
		modsecurity_* match acme_* ancient_browser* modern_browser* ssl_crl ssl_ocsp*`)

	// tuning cannot change an answer: it is about memory, disks, kept connections and nginx's own log.
	tuning = NewGlobs(`sendfile sendfile_max_chunk tcp_nodelay tcp_nopush keepalive_* *_hash_max_size *_hash_bucket_size aio aio_write
		directio directio_alignment read_ahead postpone_output send_lowat output_buffers open_file_cache* open_log_file_cache lingering_*
		reset_timedout_connection connection_pool_size request_pool_size client_body_buffer_size client_body_temp_path
		client_body_in_single_buffer subrequest_output_buffer_size msie_padding log_not_found log_subrequest rewrite_log
		uninitialized_variable_warn resolver_timeout ssl_session_* ssl_buffer_size http2_* http3 http3_* quic_* spdy_*
		gzip_buffers gzip_comp_level gzip_window gzip_hash *_buffering *_buffers *_buffer_size *_busy_buffers_size *_max_temp_file_size
		*_temp_file_write_size *_temp_path *_socket_keepalive fastcgi_keep_conn *_ssl_session_reuse proxy_http_version
		worker_* load_module user pid daemon`)
)

// clientAuthInputs decide whether ssl_verify_client can be carried. That also depends on the other
// servers of a port, so it is an obstacle until package translate has seen them all.
var clientAuthInputs = NewGlobs(`ssl_verify_client ssl_client_certificate ssl_verify_depth ssl_trusted_certificate ssl_crl ssl_ocsp
	ssl_conf_command ssl_ciphers`)

// advice says what happens without a directive, and what to use.
var advice = []struct {
	Globs
	text string
}{
	{NewGlobs("ssl_verify_client"), "require client certificates with client_auth in the tls directive"},
	{NewGlobs("*lua*"), "Caddy does not run Lua; rebuild what the script does"},
	{NewGlobs("*_cache"), "nothing is cached, so every request reaches the backend; for a cache, build Caddy with the cache-handler plugin"},
	{NewGlobs("stub_status api"), "for figures use Caddy's metrics directive, or caddy limits status"},
	{NewGlobs("sub_filter subs_filter"), "bodies go out unchanged; the replace-response plugin can edit them"},
	{NewGlobs("brotli* zstd*"), "encode gives gzip and zstd, and file_server's precompressed option sends .br files"},
	{NewGlobs("dav_*"), "such methods get 405; the webdav plugin has them"},
	{NewGlobs("ssl_password_file"), "Caddy reads only keys with no password; decrypt the key with openssl pkey"},
}

// AdviceOn returns "" for a directive that there is no advice on.
func AdviceOn(directive string) string {
	for _, a := range advice {
		if a.Has(directive) {
			return a.text
		}
	}
	return ""
}

// addNotCarried takes a directive that is not carried.
func (cfg *Config) addNotCarried(sc *Scope, s nginx.Statement) {
	name, off := s.Name, len(s.Args) == 1 && strings.EqualFold(s.Args[0], "off")
	leave := func(why string) {
		cfg.Report.Add(report.Left, s, "%s", cmp.Or(AdviceOn(name), why))
		sc.Left = append(sc.Left, s)
	}
	isClientAuthInput := clientAuthInputs.Has(name) && sc.Context&(InHTTP|InServer) != 0 && len(s.Args) > 0
	if isClientAuthInput {
		sc.addOwn(s)
	}
	switch i := slices.IndexFunc(replaced, func(r replacement) bool { return r.Has(name) }); {
	case isClientAuthInput && (name == "ssl_client_certificate" || name == "ssl_verify_depth"):
		cfg.Report.Carry(s)
	case protections.Has(name):
		sc.addObstacle(s, off)
	case otherContent.Has(name) && !off:
		sc.Handler = &s
	case features.Has(name) && !off:
		leave("Caddy has no equal of this")
	case otherVariables.Has(name):
		leave("Caddy cannot work out this variable")
		if strings.Contains(name, "lua") && sc.Context != InHTTP {
			sc.addObstacle(s, false)
		}
	case i >= 0:
		cfg.Report.Add(report.Differs, nginx.Statement{At: s.At, Name: cmp.Or(replaced[i].topic, name)}, "%s", replaced[i].how)
	case tuning.Has(name):
		cfg.Report.List(report.TuningList, name)
	case accessories.Has(name) || off:
		cfg.Report.List(report.AccessoryList, name)
		sc.addObstacle(s, true)
	default:
		sc.addObstacle(s, false)
	}
}

// addObstacle records a possible protection, or that an inherited one is turned off.
func (sc *Scope) addObstacle(s nginx.Statement, off bool) {
	why := "it is not carried and may be a protection; rebuild it, or make sure that it is none"
	if text := AdviceOn(s.Name); text != "" {
		why = "it is not carried; " + text
	}
	if off {
		why = ""
	}
	sc.ObstacleOf[s.Name] = Obstacle{s, why}
}

// Obstacles returns what is in force at sc and cannot be carried.
func (sc *Scope) Obstacles() []Obstacle {
	var list []Obstacle
	seen := map[string]bool{}
	for ; sc != nil; sc = sc.Parent {
		for name, o := range sc.ObstacleOf {
			if !seen[name] && o.Why != "" {
				list = append(list, o)
			}
			seen[name] = true
		}
	}
	slices.SortFunc(list, func(a, b Obstacle) int {
		return cmp.Or(report.ComparePositions(a.At, b.At), strings.Compare(a.String(), b.String()))
	})
	return list
}

// OwnObstacles leaves out those that sc inherits.
func (sc *Scope) OwnObstacles() []Obstacle { return (&Scope{ObstacleOf: sc.ObstacleOf}).Obstacles() }
