package gate

import (
	"bytes"
	"encoding/binary"
	"io"
	"net"
	"net/http"
	"strings"
)

// A certificate authority may check a site from an address that is blocked, such as one in a
// cloud's range. These are the marks of its HTTP-01 and TLS-ALPN-01 challenges.
const (
	challengePath    = "/.well-known/acme-challenge/"
	challengeRequest = "GET " + challengePath
	// challengeALPN is the whole extension, since a challenge offers no other protocol (RFC 8737).
	challengeALPN = "\x00\x10\x00\x0d\x00\x0b\x0aacme-tls/1"

	tlsHandshake    = 22
	tlsRecordHeader = 5
	longestOpening  = 4096
)

// readOpening reads as much of a connection as opensChallenge needs: the first TLS record, or the
// start of a request. It returns less if the client sends less.
func readOpening(conn io.Reader) []byte {
	opening := make([]byte, len(challengeRequest))
	if n, err := io.ReadFull(conn, opening); err != nil || opening[0] != tlsHandshake {
		return opening[:n]
	}
	record := make([]byte, min(max(tlsRecordHeader+int(binary.BigEndian.Uint16(opening[3:])), len(opening)), longestOpening))
	start := copy(record, opening)
	n, _ := io.ReadFull(conn, record[start:]) // a record that is cut short is judged as it is
	return record[:start+n]
}

func opensChallenge(opening []byte) bool {
	return string(opening) == challengeRequest || len(opening) > 0 && opening[0] == tlsHandshake && bytes.Contains(opening, []byte(challengeALPN))
}

// AdmitsChallenge reports whether a blocked client's request may go on as a certificate authority's.
// Caddy answers its own challenges before it asks, so this one is for another program.
func (g *Gate) AdmitsChallenge(r *http.Request) bool { return IsChallenge(r) && g.challenges.Allow() }

// IsChallenge reports whether a request has exactly the form of an HTTP-01 challenge.
func IsChallenge(r *http.Request) bool {
	const base64URL = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_"
	token, found := strings.CutPrefix(r.RequestURI, challengePath)
	return found && r.Method == http.MethodGet && token != "" && strings.Trim(token, base64URL) == ""
}

// replayedConn is a connection whose opening has been read already.
type replayedConn struct {
	net.Conn
	unread []byte
}

func (c *replayedConn) Read(p []byte) (int, error) {
	if len(c.unread) == 0 {
		return c.Conn.Read(p)
	}
	n := copy(p, c.unread)
	c.unread = c.unread[n:]
	return n, nil
}
