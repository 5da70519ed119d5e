package integration

import (
	"strings"
	"testing"
)

func TestForwardedAddresses(t *testing.T) {
	const steps = `
		/ 'client=192.0.2.12, [2001:db8:4::1]:8080' => 403
		/ 'client=192.0.2.12, unknown' => 403
		/ 'client=unknown, 192.0.2.12:8080' => 200`
	play(t, pasted, []scenario{
		{name: "allow", modes: everyMode, server: "allow 192.0.2.0/24;\ndeny all;", steps: steps},
		{name: "access-list", caddy: "@out not access_list {\nallow 192.0.2.0/24\n}\nrespond @out 403" + proxies, steps: steps},
		{name: "caddys-matcher-on-a-line", server: "@out not client_ip 192.0.2.0/24\ndeny @out all", steps: steps},
		{name: "set-by-a-handler", server: "vars client_ip {query.ip}\nallow 192.0.2.0/24\ndeny all", steps: "/?ip=192.0.2.1 client=198.51.100.1 => 200"},
	})
}

func TestClientsCannotChooseTheirAddress(t *testing.T) {
	proxyProtocol := func(line string) string { return block("listener_wrappers", block("proxy_protocol", line)) }
	const forged = `Caddyfile:\d+: .*any client can forge: .*`
	play(t, pasted, []scenario{
		{name: "proxy-protocol", servers: proxyProtocol("allow 0.0.0.0/0"), server: "deny 192.0.2.1", refused: forged + "allows 0.0.0.0/0"},
		{name: "in-a-matcher", servers: proxyProtocol("allow ::/0"), caddy: "@a access_list {\nallow ::1\n}\nrespond @a 200", refused: forged + "allows ::/0"},
		{name: "fallback", servers: proxyProtocol("fallback_policy require"), server: quota("key={remote_host}"), refused: forged + "fallback_policy"},
		{name: "in-halves", servers: "trusted_proxies static 0.0.0.0/1 128.0.0.0/1\ntrusted_proxies_strict", server: "deny 192.0.2.1", refused: forged + "/1 range"},
		{name: "unused", servers: proxyProtocol("allow 0.0.0.0/0\nfallback_policy skip\ndeny ::1/128"), server: quota("key=$host"), steps: "/ => 200 429"},
	})
}

func TestUndeclaredProxy(t *testing.T) {
	t.Parallel()
	s := scenario{servers: "protocols h1", server: "allow 127.0.0.0/8\ndeny all", caddy: "limits_dashboard /limits {\nallow 127.0.0.1\n}" + proxies}
	server := s.mustStart(t, pasted)
	status := func() string {
		output := server.caddy.Run("limits", "status", "--address", server.caddy.Admin.Addr)
		must(t, output.Err)
		return output.Stdout
	}
	const advice, logged = `add "trusted_proxies static 127.0.0.1"`, "a proxy that is not in trusted_proxies"
	expectSteps(t, server, "/ => 200\n/limits => 200")
	if got := status(); strings.Contains(got, advice) || strings.Contains(server.Log(), logged) {
		t.Errorf("with no forwarded request:\n%s", got)
	}
	expectSteps(t, server, "/ client=203.0.113.9 => 200*3\n/limits client=203.0.113.9 => 403\n/limits header=Forwarded:for=x => 403")
	server.WaitLog(logged)
	if got := status(); !strings.Contains(got, advice) || !strings.Contains(got, "Requests so far: 5.") || strings.Count(server.Log(), logged) != 1 {
		t.Errorf("after five:\n%s\n%s", got, server.Log())
	}
	s.servers = strictProxy
	must(t, server.caddy.Reload(s.caddyfile()))
	expectSteps(t, server, "/ client=203.0.113.9 => 403")
	if got := status(); strings.Contains(got, advice) {
		t.Errorf("once it is declared:\n%s", got)
	}
}
