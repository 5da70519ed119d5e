package forwarded

import (
	"context"
	"net"
	"net/http"

	"github.com/pires/go-proxyproto"
)

type proxyConnKey struct{}

// WithProxyConn notes in a connection's context that it may start with a PROXY header.
func WithProxyConn(ctx context.Context, conn *proxyproto.Conn) context.Context {
	return context.WithValue(ctx, proxyConnKey{}, conn)
}

// Socket returns the connection under a request's PROXY header, whose addresses are the real ones.
// It returns nil if no such header gave the request its address.
func Socket(r *http.Request) net.Conn {
	conn, _ := r.Context().Value(proxyConnKey{}).(*proxyproto.Conn)
	if conn == nil {
		return nil
	}
	if header := conn.ProxyHeader(); header == nil || header.Command.IsLocal() {
		return nil
	}
	return conn.Raw()
}
