//go:build linux

package caddycompat

import (
	"net"
	"testing"

	"github.com/caddyserver/caddy/v2"
)

func TestOnlyCaddysOwnListenerIsLookedInto(t *testing.T) {
	opened, err := caddy.NetworkAddress{Network: "tcp", Host: "127.0.0.1"}.Listen(t.Context(), 0, net.ListenConfig{})
	if err != nil {
		t.Fatal(err)
	}
	listener := opened.(net.Listener)
	defer listener.Close()
	bare := BareTCPListener(listener)
	if bare == nil || bare.Addr() != listener.Addr() {
		t.Fatalf("got %v inside Caddy's listener", bare)
	}
	if BareTCPListener(struct{ net.Listener }{bare}) != nil {
		t.Error("another wrapper was passed over")
	}
}
