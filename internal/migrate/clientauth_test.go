package migrate

import (
	"strings"
	"testing"
)

func TestClientCertificatesThatCannotBeCheckedCloseTheServer(t *testing.T) {
	const shared = "ssl_certificate a.pem; ssl_certificate_key a.key; ssl_client_certificate ca.pem;"
	server := func(lines string) string { return "server { listen 443 ssl; " + lines + " }" }
	asking := func(lines string) string { return server("ssl_verify_client on; " + lines) }
	for input, why := range map[string]string{
		server("ssl_verify_client optional_no_ca;"):                     "no equal of optional_no_ca",
		"ssl_crl revoked.pem;" + asking(""):                             "revoked",
		asking("ssl_ocsp leaf;"):                                        "revoked",
		asking("ssl_client_certificate '';"):                            "no ssl_client_certificate",
		asking("ssl_verify_depth -1;"):                                  "whole number",
		asking("ssl_certificate $ssl_server_name.pem;"):                 "no fixed certificate",
		asking("error_page 421 /a;"):                                    "error page",
		asking("ssl_conf_command VerifyCAFile b.pem;"):                  "ssl_conf_command",
		server("ssl_ciphers @SECLEVEL=3;") + asking("server_name a;"):   "security level",
		server("server_name a;") + asking("server_name .b.test;"):       "another server's",
		server("server_name a;") + asking("server_name ~^b;"):           "another server's",
		server("server_name a;") + asking(""):                           "another server's",
		server("server_name *.test;") + asking("server_name b.test;"):   "another server's",
		asking("server_name b.test;") + server("server_name ~^other.;"): "another server's",
	} {
		result := must[*Result](t)(Run("in.conf", shared+input, Options{}))
		if !strings.Contains(result.Caddyfile, "respond @unfinished") || !strings.Contains(result.Report.String(), why) || result.Report.Actions() == 0 {
			t.Errorf("%s\nis not closed for %q:\n%s%s", input, why, result.Caddyfile, result.Report)
		}
	}
	if result := must[*Result](t)(Run("in.conf", shared+asking(""), Options{LimitsOnly: true})); !strings.Contains(result.Caddyfile, "deny all") {
		t.Errorf("a snippet cannot ask for certificates, yet is open:\n%s", result.Caddyfile)
	}
}
