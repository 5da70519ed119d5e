package caddycopy

import "strings"

// This file is the allow-list. What it does not name is not run.

// plainHandlers run as written. None opens a connection, writes a file or runs code.
var plainHandlers = strings.Fields(`
	copy_response copy_response_headers encode error headers invoke map request_body rewrite
	static_response timeouts metrics limits_dashboard reroute reroute_point nginx_files nginx_rewrite nginx_upstream
`)

// ignoredHandlers are left out silently, since they change no answer.
var ignoredHandlers = strings.Fields(`log_append push tracing`)

// plainMatchers run as written.
var plainMatchers = strings.Fields(`
	client_ip expression header header_regexp host method path path_regexp protocol query remote_ip
	tls url_pattern vars vars_regexp limit_var location nginx_try_files
`)

// plainListenerWrappers run as written.
var plainListenerWrappers = strings.Fields(`http_redirect proxy_protocol tls limit_connections`)

// fields says what becomes of the fields of one kind of object. Any other field is an omission.
type fields struct{ kept, ignored string }

var (
	appsFields = fields{
		kept:    `http limits`,
		ignored: `tls pki events`,
	}
	httpFields = fields{
		kept:    `http_port https_port servers`,
		ignored: `grace_period shutdown_delay metrics`,
	}
	serverFields = fields{
		kept: `listen listener_wrappers routes errors named_routes tls_connection_policies automatic_https
			max_header_bytes enable_full_duplex expected_underscore_headers expected_dot_headers strict_sni_host
			trusted_proxies trusted_proxies_strict trusted_proxies_unix client_ip_headers`,
		ignored: `logs metrics protocols listen_protocols allow_0rtt packet_conn_wrappers max_write_chunk
			read_timeout read_header_timeout read_idle_timeout read_min_rate write_timeout write_idle_timeout
			write_min_rate idle_timeout keepalive_interval keepalive_idle keepalive_count`,
	}
	tlsPolicyFields = fields{
		kept:    `match drop`,
		ignored: `certificate_selection cipher_suites curves alpn protocol_min protocol_max default_sni fallback_sni insecure_secrets_log`,
	}
	proxyFields = fields{
		kept: `handler upstreams transport headers rewrite handle_response flush_interval trusted_proxies
			request_buffers response_buffers proxy_status_name`,
		ignored: `load_balancing health_checks circuit_breaker stream_timeout stream_buffer_size stream_close_delay verbose_logs`,
	}
	httpTransportFields = fields{
		kept: `protocol tls compression versions keep_alive max_response_header_size`,
		ignored: `resolver network_proxy forward_proxy_url local_address max_conns_per_host dial_timeout dial_fallback_delay
			response_header_timeout expect_continue_timeout read_timeout write_timeout read_buffer_size write_buffer_size`,
	}
	fastCGIFields = fields{
		kept:    `protocol root split_path env resolve_root_symlink`,
		ignored: `dial_timeout read_timeout write_timeout capture_stderr`,
	}
	fileServerFields = fields{
		kept: `handler root hide index_names browse canonical_uris status_code pass_thru precompressed
			precompressed_order etag_file_extensions`,
	}
	fileMatcherFields = fields{kept: `root try_files try_policy split_path`}
	limitsFields      = fields{
		kept:    `zones geos maps split_clients geoip2 geoip2_proxies geoip2_proxy_recursive rules near_percent`,
		ignored: `store`,
	}
	ruleFields = fields{
		kept: `limit_req limit_window limit_conn allow deny include location limit_except settings list
			valid_referers match at`,
		ignored: `block limit_flood`, // a block would shut verify itself out, and hide every later answer
	}
)
