package nginxcopy

import (
	"regexp"
	"strings"
)

func set(words string) map[string]bool {
	members := map[string]bool{}
	for _, word := range strings.Fields(words) {
		members[word] = true
	}
	return members
}

// kept is the allow-list of directives that run as written. None of them opens a connection,
// resolves a name, writes a file or runs code.
var kept = set(`
	absolute_redirect add_header add_trailer allow auth_basic auth_delay auth_request auth_request_set
	autoindex autoindex_exact_size autoindex_format autoindex_localtime break charset charset_types
	client_header_buffer_size client_max_body_size default_type deny empty_gif error_page etag expires
	if_modified_since ignore_invalid_headers index internal large_client_header_buffers
	limit_conn_dry_run limit_conn_status limit_conn_zone limit_rate limit_rate_after limit_req_dry_run
	limit_req_status max_ranges merge_slashes override_charset port_in_redirect recursive_error_pages
	return rewrite satisfy secure_link secure_link_md5 secure_link_secret server_name
	server_name_in_redirect set source_charset ssl_reject_handshake stub_status sub_filter
	sub_filter_once sub_filter_types try_files underscores_in_headers valid_referers
	map_hash_bucket_size map_hash_max_size server_names_hash_bucket_size server_names_hash_max_size
	types_hash_bucket_size types_hash_max_size variables_hash_bucket_size variables_hash_max_size
	referer_hash_bucket_size referer_hash_max_size
	proxy_buffering proxy_cookie_domain proxy_cookie_flags proxy_cookie_path proxy_headers_hash_bucket_size
	proxy_headers_hash_max_size proxy_hide_header proxy_http_version proxy_ignore_headers
	proxy_intercept_errors proxy_limit_rate proxy_method proxy_pass_header proxy_pass_request_body
	proxy_pass_request_headers proxy_redirect proxy_request_buffering proxy_set_body proxy_set_header
	fastcgi_buffering fastcgi_hide_header fastcgi_ignore_headers fastcgi_index fastcgi_intercept_errors
	fastcgi_limit_rate fastcgi_param fastcgi_pass_header fastcgi_pass_request_body
	fastcgi_pass_request_headers fastcgi_request_buffering fastcgi_split_path_info
	grpc_hide_header grpc_intercept_errors grpc_pass_header grpc_set_header
`)

// keptTables are the blocks whose entries are data.
var keptTables = set(`map geo split_clients types charset_map`)

// modules gives the module of each allowed directive that may need one loaded. Only a file in
// nginx's own modules folder is loaded, whatever load_module says.
var modules = map[string]string{
	"more_set_headers":         headersMore,
	"more_clear_headers":       headersMore,
	"more_set_input_headers":   headersMore,
	"more_clear_input_headers": headersMore,
	"geoip2":                   geoIP2,
	"geoip2_proxy":             geoIP2,
	"geoip2_proxy_recursive":   geoIP2,
}

const (
	headersMore = "headers_more_filter"
	geoIP2      = "geoip2"
)

// ignored directives are left out silently, since they affect nothing that verify compares:
// logs, caches, buffers, time-outs, compression, TLS and the process itself.
var ignored = regexp.MustCompile(`^(` + strings.Join(strings.Fields(`
	access_log error_log log_\w+ open_log_file_cache rewrite_log uninitialized_variable_warn limit_\w+_log_level
	aio\w* directio\w* sendfile\w* tcp_no\w+ output_buffers postpone_output read_ahead send_lowat
	open_file_cache\w* \w+_pool_size chunked_transfer_encoding msie_\w+ server_tokens disable_symlinks
	keepalive\w* lingering_\w+ reset_timedout_connection \w+_timeout resolver subrequest_output_buffer_size
	client_body_(buffer_size|temp_path|in_file_only|in_single_buffer)
	gzip\w* gunzip\w* brotli\w* zstd\w* mp4\w* flv http2\w* http3\w* quic_\w+
	ssl ssl_(buffer_size|certificate|certificate_key|certificate_cache|ciphers|conf_command|dhparam|early_data|ecdh_curve)
	ssl_(password_file|prefer_server_ciphers|protocols|session_\w+|stapling\w*|trusted_certificate)
	ssl_(client_certificate|crl|verify_depth|ocsp\w*)
	(proxy|fastcgi|grpc|uwsgi|scgi)_(cache\w*|no_cache|buffers|buffer_size|busy_buffers_size|temp_\w+|max_temp_file_size)
	(proxy|fastcgi|grpc|uwsgi|scgi)_(next_upstream\w*|ssl_\w+|bind|socket_keepalive|keep_conn|force_ranges|ignore_client_abort|store\w*)
	(uwsgi|scgi)_param
	daemon debug_points env events load_module lock_file master_process pcre_jit pid ssl_engine thread_pool
	timer_resolution user worker_\w+ working_directory
`), "|") + `)$`)

// isIgnored never ignores code, whatever else its name looks like.
func isIgnored(directive string) bool {
	return ignored.MatchString(directive) && !strings.Contains(directive, "_by_lua")
}
