package connlimit

import (
	"context"

	"github.com/quic-go/quic-go"
	"github.com/quic-go/quic-go/http3"
)

// AdmitQUIC counts an HTTP/3 connection of a UDP socket until it ends, or closes it if it is beyond
// the limits. With a limit for each address it waits for the handshake: before that, anyone could
// use up a client's connections by forging its address.
func (l Limits) AdmitQUIC(conn *quic.Conn, socket string, counts *Counts) {
	socket = "udp/" + socket
	refuse := func(limit string) {
		l.report(counts, limit, conn.RemoteAddr())
		_ = conn.CloseWithError(quic.ApplicationErrorCode(http3.ErrCodeExcessiveLoad), "") // it cannot fail
	}
	if !counts.bySocket.take(socket, l.Total) {
		refuse(Total)
		return
	}
	context.AfterFunc(conn.Context(), func() { counts.bySocket.release(socket) })

	judgeAddress := func() {
		select {
		case <-conn.HandshakeComplete():
		case <-conn.Context().Done():
			return
		}
		client := clientOf(socket, conn.RemoteAddr())
		if !counts.byClient.take(client, l.PerAddress) {
			refuse(PerAddress)
			return
		}
		context.AfterFunc(conn.Context(), func() { counts.byClient.release(client) })
	}
	if l.PerAddress > 0 {
		judgeAddress()
	} else {
		go judgeAddress() // it only counts, so early data need not wait
	}
}
