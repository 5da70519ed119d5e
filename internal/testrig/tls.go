package testrig

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"net"
	"sync"
	"time"
)

// ClientTLS returns a client's TLS settings that trust the certificate behind {$TLS}.
func ClientTLS() *tls.Config {
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM([]byte(certificate().cert))
	return &tls.Config{RootCAs: roots, ServerName: "localhost"}
}

// CertificateAndKey returns both files behind {$TLS} as one text.
func CertificateAndKey() string { return certificate().cert + certificate().key }

type pemPair struct{ cert, key string }

var certificate = sync.OnceValue(func() pemPair {
	key := must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	template := &x509.Certificate{
		DNSNames:    []string{"localhost"},
		IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
		NotBefore:   time.Now().Add(-time.Hour),
		NotAfter:    time.Now().AddDate(0, 1, 0),
	}
	encode := func(kind string, der []byte) string {
		return string(pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}))
	}
	return pemPair{
		cert: encode("CERTIFICATE", must(x509.CreateCertificate(rand.Reader, template, template, key.Public(), key))),
		key:  encode("PRIVATE KEY", must(x509.MarshalPKCS8PrivateKey(key))),
	}
})

// must is for calls whose input is fixed, so that only a broken system could fail them.
func must[V any](value V, err error) V {
	if err != nil {
		panic(err)
	}
	return value
}
